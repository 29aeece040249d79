"""Masked reads: operands that matter only where a mask over samples and positions is set, as in `x * mask`."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import fx

from recexport.ir.axes.table import is_pointwise, rule_of
from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.loops import Loops, carried, is_broadcast, loops_over, pieces_of, product, rest_of, through
from recexport.ir.nodes import argument, dtype_of, is_call, is_tensor, operand, rank_of, shape_of
from recexport.ir.views import squeezed, symbolic_dims
from recexport.passes.canonicalize.arithmetic import fill_of
from recexport.passes.canonicalize.masks import two_valued
from recexport.passes.sequences.masks.bounds import LARGEST_SCORE
from recexport.passes.sequences.masks.leaks import is_masked_by_infinity, strongest_mask
from recexport.passes.sequences.masks.logits import Logits
from recexport.passes.sequences.masks.pairs import VIEWS, PairReader, is_computable
from recexport.passes.sequences.masks.terms import KEY, SAMPLE

aten = torch.ops.aten


class Mask(NamedTuple):
    node: fx.Node
    loops: Loops  # these cover the whole mask
    truth: bool  # its value at the places that it keeps


class MaskedRead(NamedTuple):
    operand: fx.Node
    loops: Loops  # in the operand
    mask: Mask
    multiplies: bool = True  # by zero, which lets NaN through. Otherwise it is a `where`.


def _whole(mask: fx.Node, loops: Loops, truth: bool) -> Mask | None:
    pieces = pieces_of(shape_of(mask), loops)
    is_whole = (
        pieces and all(piece.dim is not None for piece in pieces) and not squeezed(rest_of(shape_of(mask), pieces))
    )
    return Mask(mask, loops, truth) if is_whole else None


def _nonzero_mask(x: object, loops: Loops | None) -> Mask | None:
    """A mask outside which `x` is zero."""
    if not is_tensor(x) or loops is None or x.op != "call_function":
        return None

    def of(part: object) -> Mask | None:
        return _nonzero_mask(part, through(x, part, loops)) if is_tensor(part) else None

    if is_call(x, aten.reshape.default, aten.permute.default, aten.expand.default):
        return of(operand(x))
    if found := two_valued(x):
        otherwise, chosen = found.values.tolist()
        return _whole(found.mask, loops, bool(chosen)) if bool(otherwise) != bool(chosen) else None
    if is_call(x, aten.where.self) and 0 in (fillers := [fill_of(each) for each in x.args[1:]]):
        inner = through(x, operand(x), loops)
        return (inner and _whole(operand(x), inner, fillers[1] == 0)) or None
    if is_call(x, aten.mul.Tensor):
        return of(x.args[0]) or of(x.args[1])
    return of(x.args[0]) if is_call(x, aten.div.Tensor) else None


def _grids(node: fx.Node) -> Iterator[Loops]:
    """The pairs of dimensions that could be samples and positions."""
    shape = shape_of(node)
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    samples = next((dim for dim in dims if not isinstance(shape[dim], int)), None)
    yield from (loops_over(node, [samples, dim]) for dim in dims if samples is not None and dim != samples)


def masked_read(node: fx.Node, x: object, loops: Loops | None) -> MaskedRead | None:
    """The mask over these loops of `x` by which a node chooses or multiplies that operand."""
    if not is_tensor(x) or node.args.count(x) != 1 or not loops or is_broadcast(loops):
        return None
    chooses = is_call(node, aten.where.self)
    other = node.args[0 if chooses else 1 - node.args.index(x)]
    if not is_tensor(other) or other is x or (rule := rule_of(node)) is None:
        return None
    inner = carried(rule.uses_of(x)[0], rule.uses_of(other)[0], loops)
    mask = inner and (_whole(other, inner, x is node.args[1]) if chooses else _nonzero_mask(other, inner))
    return MaskedRead(x, loops, mask, not chooses) if mask and (chooses or not is_masked_by_infinity(x)) else None


def masked_reads(node: fx.Node, loops: Loops | None = None) -> Iterator[MaskedRead]:
    """The node's masked reads. With `loops`, only those whose masks lie along these loops of the node."""
    if not is_tensor(node) or not dtype_of(node).is_floating_point:
        return
    if is_call(node, aten.matmul.default) and loops is None:
        yield from _of_a_weighted_sum(node)
    if not is_call(node, aten.where.self, aten.mul.Tensor):
        return
    for own in _grids(node) if loops is None else [loops]:
        reads = filter(None, (masked_read(node, x, through(node, x, own)) for x in node.args if is_tensor(x)))
        # One factor of a product must keep its zeros.
        yield from reads if node.target is aten.where.self else itertools.islice(reads, 1)


def _of_a_weighted_sum(node: fx.Node) -> Iterator[MaskedRead]:
    """In `weights @ x`, a row of `x` is not needed where its weights are masked to zero."""
    a, b = (argument(node, name) for name in ("self", "other"))
    if a is b or {rank_of(a), rank_of(b)} != {3} or not symbolic_dims(shape_of(node)[:1]):
        return
    if any(through(node, x, loops_over(node, [0])) != loops_over(x, [0]) for x in (a, b)):
        return
    if is_masked_by_infinity(a) or is_masked_by_infinity(b):
        return
    of_a, of_b = loops_over(a, [0, 2]), loops_over(b, [0, 1])
    if mask := _nonzero_mask(a, of_a):
        yield MaskedRead(b, of_b, mask)
    elif mask := _nonzero_mask(b, of_b):
        yield MaskedRead(a, of_a, mask)


class MaskedScores(NamedTuple):
    """`reader` begins a chain of pointwise calls that masks the `scores` for a softmax over positions."""

    scores: fx.Node
    reader: fx.Node
    chain: set[fx.Node]
    logits: Logits


def masked_scores(build: Builder, softmax: fx.Node, is_scored: Callable[[fx.Node], bool]) -> MaskedScores | None:
    """The scores behind a softmax whose first dimension is the samples. `is_scored` tells them from masks."""
    scores, chain = operand(softmax), [softmax]
    while len(scores.users) == 1 and (is_call(scores, *VIEWS) or (is_pointwise(scores) and is_computable(scores))):
        earlier = list(filter(is_scored, scores.all_input_nodes))
        if len(earlier) != 1 or product(shape_of(earlier[0])) != product(shape_of(scores)):
            break
        chain.append(scores)
        scores = earlier[0]
    dim = argument(softmax, "dim") % rank_of(softmax)
    if not dim or dtype_of(scores) != torch.float32 or strongest_mask(build, scores) >= LARGEST_SCORE:
        return None
    heads = [each for each in range(1, rank_of(softmax)) if each != dim]
    roles = tuple(loops_over(softmax, dims) for dims in ([0], heads, [dim], []))
    reader = PairReader(build, set(chain), scores)
    try:
        term = reader.term(operand(softmax), roles)
    except CannotBuild:
        return None
    # The samples must still lead, with the positions next.
    size, positions = shape_of(softmax)[0], shape_of(softmax)[dim]
    rest = product(shape_of(softmax)[each] for each in heads)
    found = reader.start_roles
    if not found or (found[SAMPLE], found[KEY]) != (((size, positions * rest),), ((positions, rest),)):
        return None
    return MaskedScores(scores, chain[-1], set(chain), Logits(build, term))
