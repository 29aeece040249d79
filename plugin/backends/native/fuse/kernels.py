"""The primitives in the forms that the kernels take."""

import torch
from torch import fx
from torch._ops import OpOverload

from recexport.backends.native.support import LOWERINGS
from recexport.internals import composite_of, registered_decomposition
from recexport.ir.builder import Builder
from recexport.ir.constants import constants
from recexport.ir.graph import Graph
from recexport.ir.inlining import Vocabulary, inlined
from recexport.ir.nodes import arguments, dtype_of, is_tensor, rank_of, retarget, shape_of
from recexport.ir.patterns import Replacement, Rules, match
from recexport.ops import fused
from recexport.passes.optimize.share_lookups import EXPANSION

aten = torch.ops.aten
decompose_for_kernels = Rules(
    "decompose_for_kernels", "Wrote operators that have no kernel in terms of those that have."
)
# These are constants, or become views.
_FREE = (aten.full.default, aten.scalar_tensor.default, aten.split.Tensor, aten.split_with_sizes.default)
_VOCABULARY = Vocabulary(
    lambda target: target in LOWERINGS or target in _FREE,
    lambda target: composite_of(target) or registered_decomposition(target),
)


def _lacks_a_kernel(node: fx.Node) -> bool:
    if not isinstance(node.target, OpOverload) or node.target in LOWERINGS or node.target is aten.linear.default:
        return False
    is_float = all(is_tensor(each) and dtype_of(each) == torch.float32 for each in (node, *node.all_input_nodes))
    return is_float and node.target.namespace == "aten"


@decompose_for_kernels.rule(_lacks_a_kernel)
def _by_torchs_decomposition(build: Builder, node: fx.Node) -> Replacement:
    assert isinstance(node.target, OpOverload)
    if node in build.constants or (definition := _VOCABULARY.definition_of(node.target)) is None:
        return None
    return inlined(build, definition, node, _VOCABULARY)


def choose_kernels(graph: Graph) -> int:
    """Gave linear layers and repeated rows their own kernels."""
    fixed, count = constants(graph), 0
    for node in graph.calls(aten.linear.default):
        x, weight, bias = arguments(node).values()
        if weight in fixed and x not in fixed and rank_of(weight) == 2 and rank_of(x) >= 2:
            is_vector = bias in fixed and shape_of(bias) == shape_of(weight)[:1]
            retarget(node, fused.linear, x, weight, *((bias, None) if is_vector else (None, bias)), False, None)
            count += 1
    for node in graph.calls(aten.index_select.default):
        if found := match(EXPANSION, node):
            retarget(node, fused.take_rows, found["rows"], found["index"])
            count += 1
    return count
