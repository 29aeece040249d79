"""Complex numbers that end as real ones, as in rotary embeddings, are computed as pairs: few back ends have the type.

Each rule moves `view_as_real` one call towards the inputs.
"""

import torch
from torch import fx

from recexport.ir.builder import Builder
from recexport.ir.nodes import argument, dtype_of, has_uniform_parts, is_tensor, operand, rank_of, shape_of
from recexport.ir.patterns import Call, Replacement, Rules

aten = torch.ops.aten
complex_pairs = Rules("complex_pairs", "Computed complex numbers as pairs of real ones.")
_AS_REAL = aten.view_as_real.default


def _parts(build: Builder, z: fx.Node) -> list[fx.Node]:
    return [build.call(aten.select.int, build.call(_AS_REAL, z), rank_of(z), part) for part in (0, 1)]


def _paired(build: Builder, *parts: fx.Node) -> fx.Node:
    return build.cat([build.reshape(part, (*shape_of(part), 1)) for part in parts], -1)


@complex_pairs.rule(Call(_AS_REAL, Call(aten.view_as_complex.default, "pairs")))
def _round_trip(build: Builder, node: fx.Node, pairs: fx.Node) -> Replacement:
    return pairs


@complex_pairs.rule(Call(_AS_REAL, Call(aten.complex.default, "real", "imaginary")))
def _cartesian(build: Builder, node: fx.Node, real: fx.Node, imaginary: fx.Node) -> Replacement:
    return _paired(build, *(build.expand(part, shape_of(node)[:-1]) for part in (real, imaginary)))


@complex_pairs.rule(Call(_AS_REAL, Call(aten.polar.default, "length", "angle")))
def _polar(build: Builder, node: fx.Node, length: fx.Node, angle: fx.Node) -> Replacement:
    turns = (build.call(wave, angle) for wave in (aten.cos.default, aten.sin.default))
    return _paired(build, *(build.call(aten.mul.Tensor, length, turn) for turn in turns))


@complex_pairs.rule(Call(_AS_REAL, Call(aten.cat.default, "parts", "dim", when=has_uniform_parts)))
def _cat(build: Builder, node: fx.Node, parts: list[fx.Node], dim: int) -> Replacement:
    return build.cat([build.call(_AS_REAL, part) for part in parts], dim % rank_of(parts[0]))


@complex_pairs.rule(Call(_AS_REAL, Call(aten.mul.Tensor, "x", "y")))
def _product(build: Builder, node: fx.Node, x: fx.Node, y: fx.Node) -> Replacement:
    if not all(is_tensor(z) and dtype_of(z).is_complex for z in (x, y)):
        return None
    ac, ad, bc, bd = (build.call(aten.mul.Tensor, p, q) for p in _parts(build, x) for q in _parts(build, y))
    return _paired(build, build.call(aten.sub.Tensor, ac, bd), build.call(aten.add.Tensor, ad, bc))


@complex_pairs.rule(Call(_AS_REAL, Call(aten.reshape.default, "z")))
def _reshape(build: Builder, node: fx.Node, z: fx.Node) -> Replacement:
    return build.reshape(build.call(_AS_REAL, z), shape_of(node))


@complex_pairs.rule(Call(_AS_REAL, Call(aten.expand.default, "z")))
def _expand(build: Builder, node: fx.Node, z: fx.Node) -> Replacement:
    return build.expand(build.call(_AS_REAL, z), shape_of(node))


@complex_pairs.rule(Call(_AS_REAL, Call(aten.permute.default, "z", "order")))
def _permute(build: Builder, node: fx.Node, z: fx.Node, order: list[int]) -> Replacement:
    return build.permute(build.call(_AS_REAL, z), [*(dim % len(order) for dim in order), len(order)])


@complex_pairs.rule(Call(_AS_REAL, Call((aten.slice.Tensor, aten.select.int, aten.index_select.default), "z")))
def _along_a_dimension(build: Builder, node: fx.Node, z: fx.Node) -> Replacement:
    taken = operand(node)
    assert callable(taken.target)
    dim = argument(taken, "dim") % max(rank_of(z), 1)
    return build.call(taken.target, build.call(_AS_REAL, z), dim, *taken.args[2:], **taken.kwargs)


@complex_pairs.rule(Call(_AS_REAL, Call(aten.index.Tensor, "z", "indices")))
def _index(build: Builder, node: fx.Node, z: fx.Node, indices: list[fx.Node | None]) -> Replacement:
    has_a_mask = any(dtype_of(index) == torch.bool for index in filter(None, indices))
    return None if has_a_mask else build.call(aten.index.Tensor, build.call(_AS_REAL, z), indices)
