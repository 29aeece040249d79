"""A `squeeze` of a size that varies. The graph drops only what is always 1, so that no rank depends on a size.

For a size of the inputs, the search then traces the case of 1 too. It cannot for a count from the data, as in
`x[mask].squeeze()`. Where that is 1, eager drops the dimension and the graph keeps it. That changes no value in most
uses: broadcasting ignores a leading 1, and a negative `dim` counts from the other end. This follows the kept dimension
through the graph. If it reaches any other use, such as `sum(0)`, the program refuses a request whose count is 1.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from recexport.capture.tracing.writes import traced_node
from recexport.internals import expression_of, hint_of, outside_the_trace
from recexport.ir.graph import Graph
from recexport.ir.nodes import argument, aten_name, dtype_of, is_tensor, operand, rank_of, retarget, tensor_of
from recexport.ops.checks import BAD_BATCH, require

aten = torch.ops.aten
_REFUSAL = (
    "a count from the data may not be 1, since squeeze() would then drop its dimension, which later steps may depend "
    "on; name the dimension to drop, as in squeeze(-1)"
)
_SHAPE_READS = ("size", "dim", "ndimension", "stride", "__len__", "shape", "ndim")
_IGNORING_SHAPES = {"view", "reshape", "item", "sym_size", "sym_numel", "sym_stride", "assert_tensor_metadata"}
_ELEMENTWISE = {"to", "clone", "contiguous", "detach", "alias", "copy", "dropout", "where", "zeros_like", "ones_like"}
_ELEMENTWISE |= {"and", "or", "xor", "rsub", "floor_divide", "masked_fill", "full_like", "gelu", "leaky_relu"}
_REDUCTIONS = {"sum", "mean", "prod", "max", "min", "amax", "amin", "any", "all", "logsumexp", "linalg_vector_norm"}
_ALONG_DIMS = _REDUCTIONS | {"argmax", "argmin", "softmax", "log_softmax", "cumsum", "cat", "stack", "unsqueeze"}


class _Kept(NamedTuple):
    """The dimensions that a tensor has in the graph, and lacks in eager where their size is 1."""

    squeezes: frozenset[int]  # by number
    is_leading: bool  # whether there is one, in front


def _passes_it_on(node: fx.Node, kept: dict[fx.Node, _Kept]) -> bool | None:
    """Whether the result of a call has the kept dimension too. None if the call may give other values than in eager."""
    name, tensors = aten_name(node).strip("_"), list(filter(is_tensor, node.all_input_nodes))
    own = [each for each in tensors if each in kept]
    dim = argument(node, "dim") if name in _ALONG_DIMS else None
    is_flat = name == "flatten" and node.args[1:] in ((), (0,), (0, -1))
    if node.target is aten.view.dtype:
        return None
    if is_flat or name in _IGNORING_SHAPES or name.startswith("new_"):
        return False
    if node.target is torch.ops.recexport.row_lookup.default:  # nn.Embedding
        return True if own == [node.args[2]] and kept[own[0]].is_leading else None
    if not is_tensor(node) or not name:
        return None
    if name in _REDUCTIONS and len(tensors) == 1 and not rank_of(node):
        return False if dim is None or rank_of(own[0]) == 1 else None
    is_elementwise = name in _ELEMENTWISE or torch.Tag.pointwise in getattr(node.target, "tags", ())
    if not all(kept[each].is_leading for each in own):
        return True if is_elementwise and len(tensors) == 1 else None
    if is_elementwise:
        return all(each in kept for each in tensors if rank_of(each) == rank_of(node))
    if dim is not None and own == tensors:
        rank = rank_of(own[0]) + (name in ("stack", "unsqueeze"))
        dims = dim if isinstance(dim, Sequence) else [dim]
        return True if dims and all(-rank < each < 0 for each in dims) else None
    if name in ("linear", "layer_norm", "matmul") and own == [node.args[0]]:
        return True if rank_of(own[0]) > 1 and all(rank_of(each) <= 2 for each in tensors[1:]) else None
    return None if node.args[0] in kept else _as_index(node, name, kept)


def _as_index(node: fx.Node, name: str, kept: dict[fx.Node, _Kept]) -> bool | None:
    """As `_passes_it_on`, where the kept dimension is in an index or in the values that are written."""
    if name == "embedding":
        return True
    if name in ("index_select", "index_add", "index_copy", "index_fill"):  # these take a scalar as one index
        return False if {*node.all_input_nodes} & kept.keys() == {argument(node, "index")} else None
    if name not in ("index", "index_put"):
        return None
    indices = argument(node, "indices")
    are_rows = all(each in kept and dtype_of(each) in (torch.int32, torch.int64) for each in indices)
    return name == "index" if are_rows or kept.keys().isdisjoint(indices) else None


def _refusal(where: str | None) -> str:
    return f"{_REFUSAL}: {where}" if where else _REFUSAL


class Squeezes:
    """The squeezes of one trace."""

    def __init__(self, on_squeeze: Callable[[sympy.Basic], None], where: Callable[[], str | None]) -> None:
        self._on_squeeze, self._where = on_squeeze, where
        self._sizes: list[tuple[list[Any], str | None]] = []  # with the model's line
        self._kept: dict[fx.Node, _Kept] = {}
        self._read: set[fx.Node | None] = set()  # the tensors whose shapes the model's Python has read

    def _dims(self, input: Tensor, *dims: Any, **keywords: Any) -> tuple[list[int], list[int]]:
        """Of the dimensions that a squeeze names, those that are always 1, and those that are counts that may be."""
        ones, counts = list[int](), list[int]()
        asked = tree_leaves((dims, keywords)) if dims or keywords else range(input.dim())
        for dim in asked if input.dim() else ():
            size = input.shape[dim]
            if expression_of(size) == 1 or (hint_of(size) is None and statically_known_true(size == 1)):
                ones.append(dim % input.dim())
            elif hint_of(size) is None:
                counts += [] if statically_known_true(size != 1) else [dim % input.dim()]
            elif not isinstance(expression_of(size), int):
                self._on_squeeze(sympy.Ne(expression_of(size), 1))
        return ones, counts

    def call(self, func: Any, input: Tensor, *dims: Any, **keywords: Any) -> Tensor:
        """Stands in for the model's call of `squeeze` or `squeeze_`."""
        if all(isinstance(expression_of(size), int) for size in input.shape):
            return func(input, *dims, **keywords)
        ones, counts = self._dims(input, *dims, **keywords)
        sizes, result = [input.shape[dim] for dim in counts], func(input, ones)
        if counts and (node := traced_node(result)) is not None:
            self._kept[node] = _Kept(frozenset([len(self._sizes)]), len(counts) == 1 and {*range(counts[0])} <= {*ones})
            self._sizes.append((sizes, self._where()))
        return result

    def rewrite_bodies(self, operator: Any) -> None:
        """After a call such as `torch.cond`, whose functions Dynamo traces out of `call`'s sight.

        A count is not followed in there: it may not be 1.
        """
        tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
        calls = tracer.graph.find_nodes(op="call_function", target=operator)[-1:]
        held = [getattr(tracer.root, x.target) for call in calls for x in call.all_input_nodes if x.op == "get_attr"]
        with torch._C.DisableTorchFunction(), outside_the_trace():
            for body in (inner for each in held if isinstance(each, fx.GraphModule) for inner in each.modules()):
                self._rewrite(Graph(cast(fx.GraphModule, body), {}))

    def _rewrite(self, body: Graph) -> None:
        for node in body.calls(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims):
            ones, counts = self._dims(tensor_of(operand(node)), *node.args[1:], **node.kwargs)
            retarget(node, aten.squeeze.dims, operand(node), ones)
            for dim in counts:
                size = body.call(node, aten.sym_size.int, operand(node), dim)
                count = body.call(node, aten.scalar_tensor.default, size, dtype=torch.int64)
                holds = body.call(node, aten.ne.Scalar, count, 1)
                body.call(node, aten._assert_async.msg, holds, BAD_BATCH + _refusal(self._where()))
            body.module.recompile()

    def notice(self, func: Any, args: Sequence[Any]) -> None:
        """Call this from a mode's `__torch_function__`, with each call."""
        if not self._kept:
            return
        name = getattr(func.__self__ if getattr(func, "__name__", "") == "__get__" else func, "__name__", "")
        if name not in _SHAPE_READS or (name == "size" and args[1:] == (-1,) and args[0].dim() > 1):
            return
        caller = sys._getframe(1)
        while caller.f_code.co_name == "__torch_function__" and caller.f_back:
            caller = caller.f_back
        module = caller.f_globals.get("__name__", "")
        acts_for_the_model = module.startswith("recexport.capture.modules") or caller.f_code.co_name == "_len"
        if acts_for_the_model or not module.startswith("recexport."):
            self._read.add(traced_node(args[0]))

    def require_harmless(self) -> None:
        """At the end of the trace, assert that a size is not 1 wherever that might change a value."""
        kept, harmful = dict(self._kept), set[int]()
        for node in next(iter(kept)).graph.nodes if kept else ():
            if sources := [kept[each] for each in node.all_input_nodes if each in kept]:
                squeezes = frozenset[int]().union(*(source.squeezes for source in sources))
                if (is_kept := _passes_it_on(node, kept)) is None:
                    harmful |= squeezes
                elif is_kept:
                    kept[node] = _Kept(squeezes, sources[0].is_leading)
            if node in self._read and node in kept:
                harmful |= kept[node].squeezes
        for sizes, where in map(self._sizes.__getitem__, sorted(harmful)):
            for size in sizes:
                require(torch.scalar_tensor(size, dtype=torch.int64) != 1, _refusal(where))


def squeeze_notes(graph: Graph) -> list[str]:
    """A line for each squeeze at which the graph refuses a count of 1."""
    messages = (str(node.args[1]) for node in graph.calls(aten._assert_async.msg))
    return list(dict.fromkeys(each.removeprefix(BAD_BATCH) for each in messages if _REFUSAL in each))
