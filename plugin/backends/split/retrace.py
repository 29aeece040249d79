"""Tracing a subgraph again, so that a size that an earlier stage read from the data is a size of its inputs."""

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import Dim

from recexport.backends.split.hints import Hints
from recexport.backends.split.internals import new_fake_mode, without_guards
from recexport.backends.split.sizes import Sizes, evaluated, span_of, symbols_in
from recexport.internals import general_sizes
from recexport.ir.graph import Graph
from recexport.ir.nodes import is_whole_slice, shape_of, value, weight_name
from recexport.ir.size_rules import Bounds
from recexport.ir.source import failures_explained

aten = torch.ops.aten


def retraced(graph: Graph, sizes: Sizes, hints: Hints, *, nonempty: bool = False) -> Graph:
    """Trace a stage on its own. `nonempty` declares the batch and padded lengths at least 1, as TensorRT wants."""
    graph = graph.copy()
    # What is a view of one back end's result needs a copy of another's, whose strides differ.
    for node in graph.calls(aten.view.default, aten._unsafe_view.default):
        node.target = aten.reshape.default
    for node in graph.calls(aten.slice.Tensor):
        # A slice of everything would still be a layer of an engine.
        if is_whole_slice(node):
            node.replace_all_uses_with(node.all_input_nodes[0])
    graph.prune()

    least, most = {}, {}
    shapes = [tuple(map(sizes.unified, shape_of(node))) for node in graph.placeholders]
    symbols = {symbol for shape in shapes for size in shape for symbol in symbols_in(size)}
    bounded = {symbol for symbol in symbols if sizes.range_of(symbol)[1] is not None}
    for symbol in symbols:
        low, high = sizes.range_of(symbol)
        most[symbol] = hints[symbol] if high is None else high
        least[symbol] = max(low, 1) if nonempty and symbol in sizes.kinds else low
    # A size with one possible value may meet that number in the graph, so it is traced as the number.
    fixed = {symbol for symbol in symbols if len(set(sizes.range_of(symbol))) == 1}

    def bounds_of(size: sympy.Expr) -> Bounds:
        low, high = span_of(size, least, most)
        return Bounds(low, high if size.free_symbols <= bounded and size.is_polynomial() and high > low else None)

    varying = [{dim: bounds_of(size) for dim, size in enumerate(shape) if symbols_in(size) - fixed} for shape in shapes]

    class Stage(nn.Module):
        def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
            first: dict[sympy.Expr, int] = {}
            for tensor, shape, dims in zip(tensors, shapes, varying):
                for dim, (low, _) in dims.items():
                    torch._check(tensor.shape[dim] >= low)
                    torch._check(tensor.shape[dim] == first.setdefault(shape[dim], tensor.shape[dim]))
            for size, found in first.items():  # a flattened batch stays a multiple of the batch
                factor, symbol = size.as_coeff_Mul()
                if factor.is_Integer and factor > 1 and symbol in first:
                    torch._check(found == int(factor) * first[symbol])
            # Operators are recorded as they are, whatever they ask about sizes, and the program checks what they need.
            # Any guard but an equation would only narrow the stage's ranges to the hints' side of it.
            with without_guards(tensors, lambda guard: not isinstance(guard, sympy.Eq)):
                return tuple(fx.Interpreter(graph.module).run(*tensors))

    def example_of(node: fx.Node) -> Tensor:
        if (name := weight_name(node)) is not None:
            return graph.weights[name].detach()
        shape = [evaluated(size, hints) for size in map(sizes.unified, shape_of(node))]
        with without_memory:
            return torch.empty(shape, dtype=value(node).dtype, device=value(node).device)

    without_memory = new_fake_mode()
    dynamic = tuple({dim: Dim.DYNAMIC(min=low, max=high) for dim, (low, high) in dims.items()} for dims in varying)
    explained = failures_explained("tracing the dense side alone", "compile() for a CPU and portable() make no cut")
    with explained, general_sizes(), torch.no_grad():
        tensors = tuple(map(example_of, graph.placeholders))
        program = torch.export.export(Stage(), tensors, dynamic_shapes=(dynamic,) if tensors else None, strict=False)
    result = Graph.from_exported(program)
    copies = result.inputs
    for copy, node in zip(copies, graph.placeholders, strict=True):
        if (name := weight_name(node)) is not None:
            copy.meta["weight"], result.weights[name] = name, graph.weights[name]
    result.rename(copies, [node.name for node in graph.placeholders])
    return result
