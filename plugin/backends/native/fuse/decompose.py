"""The pass that writes each operator with no kernel in terms of those that have one.

It takes the first of these that needs only kernels, and treats each operator inside it in the same way:
our own definition (in `definitions/`), what eager runs for a composite operator, and torch's decomposition.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from recexport.backends.native.fuse.definitions import LAST_RESORTS, own_definitions
from recexport.backends.native.fuse.definitions.membership import one_hot
from recexport.backends.native.lower import tiles  # noqa: F401
from recexport.backends.native.lower.tensors.writer import OPERATORS
from recexport.backends.native.lower.tiles.registry import LOWERINGS
from recexport.internals import composite_of, registered_decomposition
from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.inlining import Definition, Vocabulary, inlined
from recexport.ir.nodes import dtype_of, is_tensor, outputs_of, rank_of, shape_of, value
from recexport.ir.patterns import Call, Replacement, Rules
from recexport.ir.recurrent import RECURRENT
from recexport.ir.views import inverse_of, symbolic_dims

aten = torch.ops.aten
decompose_for_kernels = Rules(
    "decompose_for_kernels",
    "Wrote operators that have no kernel in terms of those that have.",
    rebinds_sizes=True,
)
# Later passes give these their kernels, or remove them.
_LATER = (aten.linear.default, aten.tril.default, aten.triu.default, aten.eye.default, aten.eye.m, *RECURRENT)
_MOST_CALLS = 8000  # enough to unroll a recurrent layer over a few hundred steps
_WITHOUT_INDICES: dict[Any, OpOverload] = {
    aten.max_pool2d_with_indices.default: aten.max_pool2d.default,
    aten.max_pool3d_with_indices.default: aten.max_pool3d.default,
}


def _vocabulary(has_a_kernel: Callable[[OpOverload], bool]) -> Vocabulary:
    def definitions_of(target: OpOverload, args: Any, kwargs: Any) -> list[Definition]:
        if target.overloadpacket is aten.upsample_bicubic2d and args[0].dtype == torch.uint8:
            return []  # torch's decomposition is sometimes off by one
        prim = getattr(target, "impl_aten", None)
        others = LAST_RESORTS.get(target), composite_of(target), registered_decomposition(target), prim
        return [*own_definitions(target, args, kwargs), *filter(None, () if has_a_kernel(target) else others)]

    return Vocabulary(has_a_kernel, definitions_of, most_calls=_MOST_CALLS, is_for_the_engine=True)


VOCABULARY = _vocabulary(lambda target: target in LOWERINGS or target in OPERATORS or target in _LATER)
ON_WHOLE_TENSORS = _vocabulary(lambda target: target in OPERATORS)  # for a node that no region takes


@decompose_for_kernels.rule(lambda node: isinstance(node.target, OpOverload))
def by_definition(build: Builder, node: fx.Node, vocabulary: Vocabulary = VOCABULARY) -> Replacement:
    assert isinstance(node.target, OpOverload)
    if node in build.constants:
        return None
    for definition in vocabulary.definitions_of(node.target, *fx.node.map_arg((node.args, node.kwargs), value)):
        with contextlib.suppress(CannotBuild):
            return inlined(build, definition, node, vocabulary)
    return None


@decompose_for_kernels.rule(Call(tuple(_WITHOUT_INDICES), when=lambda node: list(outputs_of(node)) == [0]))
def _pool_without_indices(build: Builder, node: fx.Node) -> Replacement:
    return [build.call(_WITHOUT_INDICES[node.target], *node.args, **node.kwargs)]


def _is_only_cast(node: fx.Node) -> bool:
    return all(is_tensor(user) and dtype_of(user).is_floating_point for user in node.users)


@decompose_for_kernels.rule(Call(aten.one_hot.default, "ids", "count", when=_is_only_cast))
def _one_hot_by_a_mask(build: Builder, node: fx.Node, ids: fx.Node, count: object) -> Replacement:
    """A mask is an eighth of the bytes, and a region can read it."""
    if not isinstance(count, int) or count <= 0 or node in build.constants:
        return None
    return inlined(build, one_hot, node, VOCABULARY, (ids, count, torch.bool))


@decompose_for_kernels.rule(Call(torch.ops.recexport.row_lookup.default, "storage", "layout", "ids"))
def _samples_first(build: Builder, node: fx.Node, storage: list[fx.Node], layout: str, ids: fx.Node) -> Replacement:
    """The kernel reads each sample's ids together, and a model may hold them time first."""
    order = sorted(range(rank_of(ids)), key=lambda dim: isinstance(shape_of(ids)[dim], int))
    if symbolic_dims(shape_of(ids)) != 1 or order[0] == 0:
        return None
    return build.permute(build.call_like(node, {ids: build.permute(ids, order)}), [*inverse_of(order), len(order)])
