"""The one graph that capture makes, passes rewrite, and back ends read."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as signatures
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings
from torch.utils import _pytree as pytree

import recexport.ir.recurrent
import recexport.ops.missing_fakes  # noqa: F401
from recexport.batch.schema import identifiers
from recexport.internals import (
    FakeCopier,
    computing_fakes,
    fake_mode_of,
    is_fake,
    new_size,
    redecomposed,
    symbolic_size,
    without_guards,
)
from recexport.ir.nodes import Target, argument, is_call, origin_of, value, weight_name
from recexport.ops.lookup import LOOKUPS

aten = torch.ops.aten
ASSERTIONS = (aten._assert_async.msg, aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)
# These run for the batches that they refuse, even when nothing uses their result.
CHECKS = (*ASSERTIONS, torch.ops.recexport.checked_lengths.default)


@dataclass
class Graph:
    """A functional FX graph that takes its weights and then its inputs, and returns a tuple of tensors."""

    module: fx.GraphModule
    weights: dict[str, Tensor]  # a weight's placeholder has its name in meta["weight"]
    ranges: dict[Any, Any] = field(default_factory=dict)  # of the symbolic sizes

    @property
    def nodes(self) -> list[fx.Node]:
        return list(self.module.graph.nodes)

    @property
    def placeholders(self) -> list[fx.Node]:
        return [node for node in self.module.graph.nodes if node.op == "placeholder"]

    @property
    def inputs(self) -> list[fx.Node]:
        return [node for node in self.placeholders if weight_name(node) is None]

    @property
    def output(self) -> fx.Node:
        return self.module.graph.output_node()

    @property
    def results(self) -> list[fx.Node]:
        return list(cast(Sequence[fx.Node], self.output.args[0]))

    def calls(self, *targets: Target) -> Iterator[fx.Node]:
        """The calls of these operators, but for those that are erased while the caller iterates."""
        return (node for node in self.nodes if is_call(node, *targets) and not node._erased)

    def lookups(self) -> Iterator[fx.Node]:
        return self.calls(*LOOKUPS)

    def tables(self) -> set[str]:
        """The names of the weights that lookups read."""
        storage = (argument(lookup, "storage") for lookup in self.lookups())
        return {name for nodes in storage for name in map(weight_name, nodes) if name is not None}

    def copy(self) -> "Graph":
        """A copy that shares the weights, but not the nodes or the fake mode: tracing it leaves this graph as it is.

        Symbols keep their names, so the two graphs' sizes compare as expressions. Their fake values do not mix.
        """
        fake = next(filter(is_fake, map(value, self.nodes)), None)
        module = copied(self.module, None if fake is None else FakeCopier(fake.fake_mode))
        return Graph(module, dict(self.weights), dict(self.ranges))

    def insert(self, before: fx.Node, target: Any, args: Any, kwargs: Any, result: Any) -> fx.Node:
        """Insert a call whose fake result is known."""
        with self.module.graph.inserting_before(before):
            node = self.module.graph.call_function(target, tuple(args), dict(kwargs))
        node.meta.update(origin_of(before), val=result)
        return node

    def call(self, before: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Insert a call, and compute its fake result."""
        fake_args, fake_kwargs = fx.node.map_arg((args, kwargs), value)
        shapes = self.fake_mode.shape_env
        with computing_fakes(self.fake_mode):
            node = self.insert(before, target, args, kwargs, target(*fake_args, **fake_kwargs))
            if fresh := compute_unbacked_bindings(shapes, value(node)):
                node.meta["unbacked_bindings"] = fresh
                self.ranges |= {symbol: shapes.var_to_range[symbol] for symbol in fresh}
        return node

    def fake(self, like: Tensor, shape: Iterable[Any], dtype: torch.dtype | None = None) -> Tensor:
        with self.fake_mode, self.fake_mode.shape_env.suppress_guards():
            return like.new_empty([symbolic_size(self.fake_mode, size) for size in shape], dtype=dtype)

    def new_size(self) -> Any:
        return new_size(self.fake_mode)

    @functools.cached_property
    def fake_mode(self) -> Any:
        return fake_mode_of([value(node) for node in self.placeholders])

    def add_weight(self, name: str, tensor: Tensor) -> fx.Node:
        while name in self.weights:
            name += "_"
        self.weights[name] = tensor
        with self.module.graph.inserting_before(next(iter(self.module.graph.nodes))):
            node = self.module.graph.placeholder(*identifiers([("w", name)]))
        node.target = node.name
        node.meta.update(weight=name, val=self.fake_mode.from_tensor(tensor, static_shapes=True))
        return node

    def make_weights(self, inputs: dict[fx.Node, tuple[str, Tensor]]) -> None:
        """Turn these inputs into weights, each with a name and a value."""
        for node, (name, tensor) in inputs.items():
            node.meta["weight"], self.weights[name] = name, tensor
            if node is not (first := self.placeholders[0]):
                first.prepend(node)
        self.prune()

    def prune(self) -> None:
        """Drop what no result needs. Checks stay, and so do inputs."""
        for node in reversed(self.nodes):
            if node.users or node.op == "output" or is_call(node, *CHECKS):
                continue
            if node.op != "placeholder" or weight_name(node) is not None:
                self.module.graph.erase_node(node)
        used = {weight_name(node) for node in self.placeholders}
        self.weights = {name: tensor for name, tensor in self.weights.items() if name in used}

    def sort(self) -> None:
        """Move up each node that comes after one of its users."""
        output, placed = self.output, set(self.placeholders)
        waiting = self.nodes[-2::-1]
        while waiting:
            if missing := [each for each in waiting[-1].all_input_nodes if each not in placed]:
                waiting += missing[::-1]
            elif (node := waiting.pop()) not in placed:
                placed.add(node)
                output.prepend(node)

    def held(self, weights: dict[str, Tensor] | None = None) -> list[Tensor]:
        """The weights, in the order in which the module takes them before its inputs."""
        weights = self.weights if weights is None else weights
        return [weights[name] for name in map(weight_name, self.placeholders) if name is not None]

    def bound(self, weights: dict[str, Tensor] | None = None) -> Callable[..., tuple[Tensor, ...]]:
        """A function of the inputs, which runs each operator in torch."""
        held = self.held(weights)
        self.module.recompile()
        forward = self.module.forward
        return lambda *inputs: forward(*held, *inputs)

    def decomposed(self, table: dict[Any, Callable[..., Any]]) -> "Graph":
        """Traced again, with the operators in `table` replaced."""
        graph = Graph.from_exported(redecomposed(self.to_exported(), table))
        # torch asserts each fact about a size again, without the line that checks it.
        lines = {str(value(n.args[0])): n.meta.get("stack_trace") for n in self.calls(aten._assert_scalar.default)}
        for node in graph.calls(aten._assert_scalar.default):
            if line := lines.get(str(value(node.args[0]))):
                node.meta["stack_trace"] = line
        return graph

    @staticmethod
    def from_exported(program: ExportedProgram) -> "Graph":
        """`program` must be functional. What it would write into its inputs is dropped."""
        graph = Graph(copied(program.graph_module), {}, dict(program.range_constraints))
        held = {**program.state_dict, **program.constants}
        spare_names = (f"constant_{number}" for number in itertools.count())
        for node, spec in zip(graph.placeholders, program.graph_signature.input_specs):
            node.meta.pop("weight", None)
            if spec.kind != signatures.InputKind.USER_INPUT:
                assert spec.target is not None
                name = spec.target
                # The next trace names its own constants as this one did.
                if spec.kind == signatures.InputKind.CONSTANT_TENSOR and "lifted_tensor" in name:
                    name = next(name for name in spare_names if name not in held)
                node.meta["weight"] = name
                if node.users:
                    graph.weights[name] = held[spec.target].detach()
        results = zip(graph.output.args[0], program.graph_signature.output_specs)  # type: ignore[arg-type]
        graph.output.args = (tuple(node for node, spec in results if spec.kind == signatures.OutputKind.USER_OUTPUT),)
        graph.prune()
        return graph

    def to_exported(self) -> ExportedProgram:
        graph = self.copy()
        inputs, results = [], list(graph.output.args[0])  # type: ignore[arg-type]
        for node in graph.placeholders:
            node.target = node.name
            if (name := node.meta.pop("weight", None)) is None:
                inputs.append(signatures.InputSpec(signatures.InputKind.USER_INPUT, _argument(node), None))
            else:
                inputs.append(signatures.InputSpec(signatures.InputKind.BUFFER, _argument(node), name, persistent=True))
        outputs = [signatures.OutputSpec(signatures.OutputKind.USER_OUTPUT, _argument(node), None) for node in results]
        names = [node.name for node in self.inputs]
        shape = pytree.tree_structure((tuple(names), {})), pytree.tree_structure((0,) * len(results))
        calls = [ModuleCallEntry("", ModuleCallSignature([], [], *shape, forward_arg_names=names))]
        for node in graph.nodes:
            if node.op == "call_function":
                node.meta.setdefault("nn_module_stack", {})
        signature = signatures.ExportGraphSignature(inputs, outputs)
        ranges = copy.copy(self.ranges)
        return without_guards(
            ExportedProgram(graph.module, graph.module.graph, signature, graph.weights, ranges, calls)
        )

    def rename(self, nodes: Iterable[fx.Node], names: Iterable[str]) -> None:
        """Give these placeholders these names, and move any other node that has one out of the way."""
        wanted = dict(zip(nodes, names))
        others = [node for node in self.nodes if node not in wanted]
        clashing = [node for node in others if node.name in wanted.values()]
        moved = identifiers([[node.name] for node in clashing], [*wanted.values(), *(node.name for node in others)])
        for node, name in (wanted | dict(zip(clashing, moved))).items():
            node.name = name
            if node.op == "placeholder":
                node.target = name
        self.module = copied(self.module)  # a new graph knows the names as taken


def copied(module: fx.GraphModule, copy_fake: FakeCopier | None = None) -> fx.GraphModule:
    """A copy of `module` with new nodes, also in the branches of torch.cond."""
    nodes = fx.Graph()
    nodes.output(nodes.graph_copy(module.graph, {}))
    for node in nodes.nodes:
        if copy_fake and "val" in node.meta:
            node.meta["val"] = copy_fake(node.meta["val"])
            node.meta.pop("tensor_meta", None)  # it repeats the old sizes
    new = fx.GraphModule(module, nodes)
    for name, branch in list(new.named_children()):
        if isinstance(branch, fx.GraphModule):
            setattr(new, name, copied(branch, copy_fake))
    return new


def _argument(node: Any) -> Any:
    kind = signatures.SymIntArgument if isinstance(value(node), torch.SymInt) else signatures.TensorArgument
    return kind(node.name)
