"""Each product in one form: `linear` if one factor is a weight, a sum if it is a dot product, and else `matmul`."""

import itertools
import math
import re

import torch
from torch import fx

from recexport.ir.builder import Builder
from recexport.ir.nodes import dtype_of, is_call, is_tensor, operand, rank_of, shape_of
from recexport.ir.patterns import Call, Replacement, Rules
from recexport.ir.rows import is_transpose
from recexport.ir.views import squeezed, symbolic_dims, with_rank

aten = torch.ops.aten
products = Rules("products", "Wrote einsums, contractions and matrix products as linear layers and plain products.")
MATMUL = Call(aten.matmul.default, "a", "b", when=lambda node: min(map(rank_of, node.all_input_nodes)) > 1)
_EXACT_AS_SUMS = (torch.float32, torch.float64)  # narrower products accumulate in a wider type


def _matmul(build: Builder, a: fx.Node, b: fx.Node) -> fx.Node:
    return build.call(aten.matmul.default, a, b)


@products.rule(Call(aten.linear.default, "x", "weight", "bias"))
def _layer_without_a_weight(
    build: Builder, node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None
) -> Replacement:
    if weight in build.constants and rank_of(weight) == 2:
        return None
    product = _matmul(build, x, build.transpose(weight) if rank_of(weight) == 2 else weight)
    return product if bias is None else build.call(aten.add.Tensor, product, bias)


@products.rule(Call(aten.matmul.default, "a", "b"))
def _vectors(build: Builder, node: fx.Node, a: fx.Node, b: fx.Node) -> Replacement:
    if min(rank_of(a), rank_of(b)) > 1:
        return None
    a, b = build.reshape(a, with_rank(shape_of(a), 2)), build.reshape(b, (*shape_of(b), 1)) if rank_of(b) == 1 else b
    return build.reshape(_matmul(build, a, b), shape_of(node))


def _matrices(build: Builder, x: fx.Node) -> fx.Node:
    """`x` before its matrices were repeated."""
    is_repeated = is_call(x, aten.expand.default) and shape_of(operand(x))[-2:] == shape_of(x)[-2:]
    return operand(x) if is_repeated and operand(x) not in build.unranked else x


@products.rule(MATMUL)
def _repeated_matrices(build: Builder, node: fx.Node, a: fx.Node, b: fx.Node) -> Replacement:
    return build.expand(_matmul(build, _matrices(build, a), _matrices(build, b)), shape_of(node))


def _weight_matrix(build: Builder, x: fx.Node, other: fx.Node) -> fx.Node | None:
    fits = x in build.constants and other not in build.constants and dtype_of(x).is_floating_point
    return build.reshape(x, shape_of(x)[-2:]) if fits and not squeezed(shape_of(x)[:-2]) else None


@products.rule(MATMUL)
def _linear_layer(build: Builder, node: fx.Node, a: fx.Node, b: fx.Node) -> Replacement:
    if weight := _weight_matrix(build, b, a):
        return build.reshape(build.call(aten.linear.default, a, build.transpose(weight), None), shape_of(node))
    if weight := _weight_matrix(build, a, b):
        layer = build.call(aten.linear.default, build.transpose(b), weight, None)
        return build.reshape(build.transpose(layer), shape_of(node))
    return None


@products.rule(MATMUL)
def _stacks_of_one(build: Builder, node: fx.Node, a: fx.Node, b: fx.Node) -> Replacement:
    shape = shape_of(node)
    if 1 not in shape[:-2]:
        return None
    kept = [size != 1 for size in shape[:-2]] + [True, True]
    a, b = (build.reshape(x, list(itertools.compress(with_rank(shape_of(x), len(shape)), kept))) for x in (a, b))
    return build.reshape(_matmul(build, a, b), shape)


@products.rule(
    Call(aten.matmul.default, Call(aten.reshape.default, "source", name="a"), Call(aten.reshape.default, name="b"))
)
def _merged_stacks(build: Builder, node: fx.Node, source: fx.Node, a: fx.Node, b: fx.Node) -> Replacement:
    """`bmm` has one dimension for the stack, so heads are folded into the batch for it."""
    if (rank_of(a), rank_of(b)) != (3, 3) or shape_of(a)[:-2] != shape_of(b)[:-2]:
        return None
    sizes = squeezed(shape_of(source))
    stack = next((sizes[:end] for end in range(2, len(sizes) + 1) if math.prod(sizes[:end]) == shape_of(a)[0]), None)
    if stack is None or symbolic_dims(stack) > 1:
        return None
    a, b = (build.reshape(x, (*stack, *shape_of(x)[1:])) for x in (a, b))
    return build.reshape(_matmul(build, a, b), shape_of(node))


@products.rule(MATMUL)
def _dot_or_outer(build: Builder, node: fx.Node, a: fx.Node, b: fx.Node) -> Replacement:
    if dtype_of(node) not in _EXACT_AS_SUMS:
        return None
    if shape_of(a)[-1] == 1:
        return build.call(aten.mul.Tensor, a, b)
    if shape_of(node)[-2:] != (1, 1) or rank_of(node) < 3:
        return None
    a, b = (build.reshape(x, (*shape_of(x)[:-2], shape_of(a)[-1])) for x in (a, b))
    total = build.call(aten.sum.dim_IntList, build.call(aten.mul.Tensor, a, b), [rank_of(node) - 2], False)
    return build.reshape(total, shape_of(node))


@products.rule(MATMUL)
def _transposed_factors(build: Builder, node: fx.Node, a: fx.Node, b: fx.Node) -> Replacement:
    """`x.T @ y.T` is `(y @ x).T`. A vector counts as transposed, since transposing it is free."""
    rows, columns = shape_of(node)[-2:]
    fits = (is_transpose(a) or rows == 1) and (is_transpose(b) or columns == 1) and (is_transpose(a) or is_transpose(b))
    return build.transpose(_matmul(build, build.transpose(b), build.transpose(a))) if fits else None


@products.rule(Call(aten.permute.default, Call(aten.matmul.default, "a", "b", alone=True)))
def _transposed_product(build: Builder, node: fx.Node, a: fx.Node, b: fx.Node) -> Replacement:
    fits = is_transpose(node) and is_transpose(a) != is_transpose(b) and min(rank_of(a), rank_of(b)) > 1
    return _matmul(build, build.transpose(b), build.transpose(a)) if fits else None


@products.rule(Call(aten.sum.dim_IntList, Call(aten.mul.Tensor, "a", "b", name="terms", alone=True), ["dim"]))
def _contraction(build: Builder, node: fx.Node, a: object, b: object, terms: fx.Node, dim: int) -> Replacement:
    """A sum over a broadcast product is a matrix product, and is written as one where no value has to move."""
    if not is_tensor(a) or not is_tensor(b) or not dtype_of(a) == dtype_of(b) == dtype_of(node) in _EXACT_AS_SUMS:
        return None
    if not (shape := shape_of(terms)) or not build.unranked.isdisjoint((a, b)):
        return None
    # Each dimension is of the stack, summed, of the rows (a has it alone), of the columns (b has), or of size 1.
    letters = {(True, True): "s", (True, False): "r", (False, True): "c", (False, False): "1"}
    roles = [letters[x != 1, y != 1] for x, y in zip(*(with_rank(shape_of(x), len(shape)) for x in (a, b)))]
    if roles[dim] != "s":
        return None
    roles[dim] = "k"
    of_a, of_b, of_result = (re.sub(f"[1{absent}]", "", "".join(roles)) for absent in "crk")
    if not re.fullmatch("s*(r+c*|c+)", of_result) or not re.fullmatch("s*(r*k|kr+) s*(c*k|kc+)", f"{of_a} {of_b}"):
        return None
    # A layer wants each row of its input in one piece.
    if any(x in build.constants and not re.fullmatch("[rc]*k", other) for x, other in ((a, of_b), (b, of_a))):
        return None
    stack, rows, columns = ([size for size, role in zip(shape, roles) if role == wanted] for wanted in "src")

    def matrices(x: fx.Node, order: str, free: int) -> fx.Node:
        if order.endswith("k"):
            return build.reshape(x, (*stack, free, shape[dim]))
        return build.transpose(build.reshape(x, (*stack, shape[dim], free)))

    right = build.transpose(matrices(b, of_b, math.prod(columns)))
    return build.reshape(_matmul(build, matrices(a, of_a, math.prod(rows)), right), shape_of(node))


@products.rule(Call(aten.add.Tensor, Call(aten.linear.default, "x", "weight", "bias", alone=True), "vector", 1))
def _bias(
    build: Builder, node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None, vector: object
) -> Replacement:
    if not is_tensor(vector) or not is_weight_vector(build, vector, weight):
        return None
    vector = build.reshape(vector, shape_of(weight)[:1])
    return build.call(
        aten.linear.default, x, weight, vector if bias is None else build.call(aten.add.Tensor, bias, vector)
    )


def is_weight_vector(build: Builder, vector: fx.Node, weight: fx.Node) -> bool:
    """Whether `vector` is a constant with an entry for each output of a linear layer with this weight."""
    shape = shape_of(vector)
    fits = rank_of(weight) == 2 and shape[-1:] == shape_of(weight)[:1] and not squeezed(shape[:-1])
    return fits and vector in build.constants and dtype_of(vector) == dtype_of(weight)
