"""A stage's attention as launches of our kernel, found by the pass that finds it for the native engine.

Heads deeper than `MOST_DEPTH` are left to Inductor. The layers around the attention run on padding if the model's do.
"""

import torch
from torch import fx

from recexport.backends.devices import CPU, on_device
from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.graph import Graph
from recexport.ir.inlining import Vocabulary, inlined
from recexport.ir.layouts import layouts_kept
from recexport.ir.matmuls import is_matmul
from recexport.ir.nodes import argument, arguments, is_call, operand, outputs_of, retarget, shape_of, tensor_of
from recexport.ops import fused
from recexport.ops.formulas import PairFormulas
from recexport.ops.gpu.formulas import MOST_DEPTH, Form, has_kernel
from recexport.passes.for_tracing import unsqueeze_again
from recexport.passes.pipeline import canonicalize
from recexport.passes.runner import PassStage, Runner
from recexport.passes.sequences.attention.fuse import fuse_attention
from recexport.passes.sequences.attention.triangles import compare_positions

aten = torch.ops.aten
_STAGE = PassStage("fuse", (fuse_attention,))
_ATEN = Vocabulary(lambda target: True)


def _has_kernel(node: fx.Node) -> bool:
    depths = (shape_of(operand(node, name))[2] for name in ("query", "values"))
    return max(depths) <= MOST_DEPTH and has_kernel(PairFormulas.parse(argument(node, "formulas")))


def _places_without_waiting(build: Builder, mask: fx.Node) -> fx.Node:
    """The places where the mask is true, padded with its size, so that the host need not read their count."""
    size, device = build.times(*map(build.size, shape_of(mask))), tensor_of(mask).device
    flat, every = build.call(aten.reshape.default, mask, [size]), build.call(aten.arange.default, size, device=device)
    found = build.call(aten.cumsum.default, flat, 0)
    # True places fill the result from the front and the others from the back, so that no two writes collide.
    beyond = build.call(aten.full.default, [size], size, dtype=torch.int64, device=device)
    from_back = build.call(aten.sub.Tensor, beyond, build.call(aten.sub.Tensor, every, found))
    target = build.call(aten.sub.Tensor, build.call(aten.where.self, flat, found, from_back), 1)
    return build.call(aten.scatter.src, beyond, 0, target, build.call(aten.where.self, flat, every, beyond))


def _in_aten(build: Builder, node: fx.Node) -> fx.Node:
    """A mask that the native engine has a kernel for, by its definition."""
    assert callable(node.target)
    found = inlined(build, node.target, node, _ATEN)
    assert isinstance(found, fx.Node)
    return found


def as_kernel(node: fx.Node, precision: str) -> None:
    """Make a call of `fused.attention` one of the operator."""
    *given, tensors, formulas = arguments(node).values()

    def kind(x: fx.Node) -> float | list[bool]:
        is_number = is_call(x, aten.full.default) and shape_of(x) == (1,) * 4 and not x.all_input_nodes
        return argument(x, "fill_value") if is_number else [size != 1 for size in shape_of(x)[:4]]

    # Three TF32 products are as exact as one in fp32, and use the tensor cores.
    form = Form(formulas, list(map(kind, tensors)), "tf32x3" if precision == "fp32" else "tf32")
    passed = [x for x, own in zip(tensors, form.tensors) if isinstance(own, list)]
    retarget(node, torch.ops.recexport_gpu.attention.default, *given, passed, form.dumps())


def with_attention(graph: Graph, precision: str) -> tuple[Graph, list[str]]:
    """A copy whose attention is our kernel's, and lines for `explain()`.

    It is the graph itself if that has no attention, or any that the kernel cannot compute.
    """
    if not any(map(is_matmul, graph.nodes)):
        return graph, []
    runner = Runner(on_device(graph.copy(), CPU))
    with layouts_kept(runner.graph):
        canonicalize(runner)
        runner.run(compare_positions)
        count = runner.run(fuse_attention, _STAGE)
    if not count:
        return graph, []
    calls = list(runner.graph.calls(fused.attention))
    if not all(map(_has_kernel, calls)):
        return graph, [f"Attention is Inductor's: a head is deeper than {MOST_DEPTH}, or the kernel lacks a function"]
    build = Builder(runner.graph)
    for node in runner.graph.calls(fused.reach, fused.run_mask):
        build.before = node
        try:
            node.replace_all_uses_with(_in_aten(build, node))
        except CannotBuild:
            return graph, ["Attention is Inductor's: its masks take too many operators"]
    for compact in runner.graph.calls(fused.compact):
        build.before = compact
        outputs_of(compact)[0].replace_all_uses_with(_places_without_waiting(build, operand(compact)))
    for node in calls:
        as_kernel(node, precision)
    runner.graph.prune()
    unsqueeze_again(runner.graph)
    return runner.graph, [f"Attention x{count} is one launch each, which stores no scores and skips masked blocks"]
