"""A captured graph as the judge of other results: what it gives, and how far rounding could move that."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from recexport.backends.devices import devices_of
from recexport.batch.schema import Schema
from recexport.batch.tree import Leaf, Path, Tree
from recexport.ir.constants import is_random
from recexport.ir.graph import Graph
from recexport.ir.lookups import Lookup
from recexport.ir.matmuls import is_matmul
from recexport.ir.nodes import argument, arguments, is_call, is_tensor, is_view, operand, value, weight_name
from recexport.ir.recurrent import RECURRENT
from recexport.ops.errors import InputError
from recexport.passes.convolutions import is_convolution
from recexport.verification.comparison import (
    NARROW,
    TOLERANCES,
    Mismatch,
    Output,
    coarsest,
    paired,
    precision_on_a_gpu,
)

aten = torch.ops.aten
_ORDERING = (aten.topk.default, aten.sort.default, aten.sort.stable, aten.argsort.default, aten.argsort.stable)
_DROPOUT = {"dropout", "dropout_p", "train", "training"}  # torch calls any operator with such a parameter random
# How far each disturbed run moves a float, as a share of the tolerance. Each tips a near tie with a chance of one half.
_DISTURBANCES = [0.04] * 16 + [0.3] * 16
_LEAST_SCALE = 1e-3  # kernels flush, or only approximate, the tails of exp, sigmoid and gelu
_LEEWAY = 4  # times the most that a disturbed run has moved a sample's result


def _paths(tree: Tree, path: Path = ()) -> Iterator[Path]:
    """Where each flat output lies in the model's result."""
    if tree.kind in ("keyed_jagged", "jagged"):
        yield from ((*path, role) for role in tree.detail)
    elif tree.kind in ("tensor", "number", "keyed_tensor"):
        yield path
    for name, child in zip(tree.names, tree.children):
        yield from _paths(child, (*path, name))


def _draws(node: fx.Node) -> bool:
    """Whether a call draws random numbers. One with a dropout parameter does not, as export refuses dropout."""
    return is_random(node) and _DROPOUT.isdisjoint(arguments(node))


def _drawn(module: fx.GraphModule) -> set[fx.Node]:
    """The nodes whose values depend on random numbers."""
    found: set[fx.Node] = set()
    for node in module.graph.nodes:
        is_random_branch = node.op == "get_attr" and isinstance(held := getattr(module, node.target), fx.GraphModule)
        if _draws(node) or (is_random_branch and _drawn(held)) or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _narrowest(graph: Graph) -> str:
    """The coarsest precision in which the graph computes, or in which TorchRec sums one of its tables."""
    values = (value(node) for node in graph.nodes)
    found = {NARROW.get(each.dtype, "fp32") for each in values if isinstance(each, Tensor)}
    found |= {table.format for node in graph.lookups() for table in Lookup.of(node).layout.tables}
    if any(device.type == "cuda" for device in devices_of(graph)):
        found.add(precision_on_a_gpu(any(is_convolution(node) or is_call(node, *RECURRENT) for node in graph.nodes)))
    return coarsest(*found & {"tf32", "fp16", "bf16"})


class _Disturbed(fx.Interpreter):
    """Runs a graph as other kernels might: each float is a little off, and ties may fall another way."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self._random = torch.Generator().manual_seed(0)
        self.share = 0.0  # of a value, by which it may move

    def _shuffled(self, node: fx.Node) -> Any:
        """The result of a `topk` or a sort that meets its elements in a random order."""
        given = {name: fx.node.map_arg(each, self.env.__getitem__) for name, each in arguments(node).items()}
        scores, dim = given.pop("self"), given["dim"]
        order = torch.randperm(scores.shape[dim], generator=self._random).to(scores.device)
        result = node.target(scores.index_select(dim, order), **given)  # type: ignore[operator]
        return order[result] if isinstance(result, Tensor) else (result[0], order[result[1]])

    def _is_exact(self, node: fx.Node, result: Tensor) -> Tensor:
        """The elements that every kernel computes exactly: whole numbers, unless a product rounded them."""
        if result.dtype in NARROW:
            return result.isinf()
        is_whole = result == result.round()
        if is_matmul(node):
            return is_whole & ((result.abs() < 1 / torch.finfo(result.dtype).eps) | result.isinf())
        if is_call(node, aten.mul.Tensor) and all(map(is_tensor, node.args)):
            first, second = (self.env[operand(node, name)].double() for name in ("self", "other"))
            return is_whole & ((first * second == result) | result.isinf())
        return is_whole

    def run_node(self, n: fx.Node) -> Any:
        leaves_ties_open = is_call(n, *_ORDERING) and not argument(n, "stable")
        result = self._shuffled(n) if leaves_ties_open else super().run_node(n)
        if not isinstance(result, Tensor) or not result.is_floating_point() or is_view(n) or weight_name(n):
            return result
        if result.itemsize == 1:  # torch has no arithmetic in float8
            return result
        noise = torch.rand(result.shape, generator=self._random).to(result.device) * 2 - 1
        share = max(self.share, 2 * torch.finfo(result.dtype).eps)
        return torch.where(self._is_exact(n, result), result, result + (result * noise * share).to(result.dtype))


class Reference:
    """A graph that runs in torch, one operator at a time, and is taken to be right.

    check_sizes: raises for flat inputs that break the schema, which the graph itself does not check.
    """

    def __init__(self, graph: Graph, schema: Schema, check_sizes: Callable[[list[Tensor]], None]) -> None:
        self.graph, self.schema, self._check_sizes = graph, schema, check_sizes
        self._paths = list(_paths(schema.result))
        self._run, drawn = graph.bound(), _drawn(graph.module)
        self._drawn = {path for path, node in zip(self._paths, graph.results) if node in drawn}

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self._check_sizes(list(inputs))
        return self._run(*inputs)

    def leaves(self, results: Sequence[Tensor]) -> list[Leaf]:
        return [Leaf(path, torch.as_tensor(result).cpu()) for path, result in zip(self._paths, results, strict=True)]

    @functools.cached_property
    def precision(self) -> str:
        return _narrowest(self.graph)

    def difference(
        self, inputs: Sequence[Tensor], got: list[Leaf], want: list[Leaf], precision: str = "fp32"
    ) -> str | None:
        """How two results for `inputs` differ, unless rounding explains it. Results that are drawn at random agree.

        A threshold, a near tie or a steep function turns rounding into a large difference. So where one is found, the
        graph runs again with disturbed values, and what moves about as much there is let pass.
        """
        if self._drawn:
            got, want = ([leaf for leaf in own if leaf.path not in self._drawn] for own in (got, want))
        outputs = [output for output in paired(got, want) if output.difference(output.tolerance(precision))]
        if outputs:
            precision = coarsest(precision, self.precision)
        excess = {each.name: (each, each.excess(each.tolerance(precision), _LEAST_SCALE)) for each in outputs}
        disturbances = self._disturbances(inputs, precision)
        while excess := {name: (each, over) for name, (each, over) in excess.items() if (over > 0).any()}:
            if (moved := next(disturbances, None)) is None:
                output, over = next(iter(excess.values()))
                return output.worst(over)
            if moved.name in excess:
                output, over = excess[moved.name]
                over.masked_fill_(_is_explained(output, moved), 0)
        return None

    def _disturbances(self, inputs: Sequence[Tensor], precision: str) -> Iterator[Output]:
        """Each output of each disturbed run, beside that of a plain one."""
        plain, disturbed = self.leaves(self(inputs)), _Disturbed(self.graph.module)
        for share in _DISTURBANCES:
            disturbed.share = share * TOLERANCES[precision]
            try:
                yield from paired(self.leaves(disturbed.run(*self.graph.held(), *inputs)), plain)
            except (RuntimeError, IndexError, InputError, Mismatch):  # a check of the model's, or a size from the data
                continue


def _is_explained(differing: Output, moved: Output) -> Tensor:
    """The elements whose error could come from rounding that moves the output like this."""
    errors, moves = differing.errors(), moved.errors().reshape(differing.want.shape)
    if not differing.want.is_floating_point():  # one index is as near as another
        return moves > 0
    return errors <= _LEEWAY * (moves.amax(tuple(range(1, moves.dim())), keepdim=True) if moves.dim() > 1 else moves)
