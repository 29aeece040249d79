"""The fused operators: what the fusing passes write into a graph for the native kernels.

Each has one record here. It is the operator's reference in torch code, under a decorator that states every other fact
about it. A new one also needs a rewrite that writes it, a lowering, and its kernel.

They are functions, not torch operators, since such a graph is never traced again.

Several work on tokens, which are the used positions of a [samples, width] grid. `places` holds
`sample * width + position` for each token, in rising order. None stands for all positions.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from recexport.ops.errors import InputError
from recexport.ops.formulas import PairFormulas, applied

Reference = TypeVar("Reference", bound=Callable[..., Any])


class FusedOperator(NamedTuple):
    reference: Callable[..., Any]  # defines it, runs it in torch, and stands in for its kernel where that does not fit
    axes: str | None  # its row of the table in ir/axes/. None: it may mix every dimension
    gathers_rows: bool  # it reads its operands at indices, and each sample's rows of the result come from its own
    is_slow_in_torch: bool  # so it gets a native call of its own even in a program that needs torch
    may_be_saved: bool  # a saved plan may call the reference, so its name and its parameters must never change


RECORDS: dict[object, FusedOperator] = {}


def fused_operator(
    axes: str | None = None, *, gathers_rows: bool = False, is_slow_in_torch: bool = False, may_be_saved: bool = True
) -> Callable[[Reference], Reference]:
    """Register a reference, which must be a pure function. It is itself the target of the nodes that call it."""

    def register(reference: Reference) -> Reference:
        RECORDS[reference] = FusedOperator(reference, axes, gathers_rows, is_slow_in_torch, may_be_saved)
        return reference

    return register


@fused_operator("x[..., g, k], weight[g, n, k] -> [..., g, n]")
def grouped_linear(x: Tensor, weight: Tensor) -> Tensor:
    """A linear layer for each group, such as a token or an expert."""
    return torch.einsum("...gk,gnk->...gn", x, weight).contiguous()


@fused_operator("x[..., k], weight[..., n, k], bias[..., n], addend[..., n], live[...] -> [..., n]")
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor | None, activation: str | None, live: Tensor | None
) -> Tensor:
    """`activation(x @ weight.T + bias + addend)`. A stack of weights is that of a `grouped_linear`.

    A row of the result is undefined where `live` is zero.
    """
    if weight.dim() == 2:
        result = torch.nn.functional.linear(x, weight, bias)
    else:
        result = grouped_linear(x, weight) if bias is None else grouped_linear(x, weight) + bias
    result = result if addend is None else result + addend
    return applied(activation, result) if activation else result


@fused_operator("x[b, mix, k] -> [b, mix]")
def dot_pairs(x: Tensor, firsts: Tensor, seconds: Tensor) -> Tensor:
    """[batch, pairs]: the dot products of these pairs of each sample's vectors."""
    return (x @ x.transpose(1, 2))[:, firsts, seconds]


@fused_operator("a[..., dims=k], b[..., dims=k] -> [...]")
def sum_product(a: Tensor, b: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """The sum of a product, which is never stored."""
    return (a * b).sum(dims, keepdim)


@fused_operator("x[..., dim=mix] -> [..., dim=mix]")
def largest(x: Tensor, k: int, dim: int) -> Tensor:
    """The values of a top-k whose indices nothing reads."""
    return x.topk(k, dim).values


@fused_operator()
def first_sorted(x: Tensor, k: int, dim: int, descending: bool, stable: bool) -> tuple[Tensor, Tensor]:
    """The first k of a sort, and their indices. `topk` would put ties in another order."""
    values, indices = x.sort(dim=dim, descending=descending, stable=stable)
    return values.narrow(dim, 0, k), indices.narrow(dim, 0, k)


@fused_operator(is_slow_in_torch=True, may_be_saved=False)
def retrieval(x: Tensor, weight: Tensor, bias: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    """The k largest results of a linear layer for each row, and their indices. Ties go to the earlier index."""
    values, indices = torch.nn.functional.linear(x, weight, bias).sort(dim=1, descending=True, stable=True)
    return values[:, :k], indices[:, :k]


@fused_operator()
def regrouped(x: Tensor) -> Tensor:
    """The identity. It ends a region, so that the next one may take each row of `x` as a sample of its own."""
    return x


@fused_operator(gathers_rows=True)
def take_rows(rows: Tensor, index: Tensor, fill: float | None = None) -> Tensor:
    """`rows[index]`. With a `fill`, a negative index stands for a row of that number."""
    flat = index.flatten()
    if fill is not None:
        rows, flat = torch.cat([rows.new_full((1, *rows.shape[1:]), fill), rows]), flat.clamp(min=-1) + 1
    return rows.index_select(0, flat).view(*index.shape, *rows.shape[1:])


@fused_operator()
def run_mask(offsets: Tensor, width: int) -> Tensor:
    """[sequences, width]: true where the sequences between these offsets, once padded, have an element."""
    return torch.arange(width, device=offsets.device) < offsets.diff()[:, None]


@fused_operator()
def mark(index: Tensor, size: int) -> Tensor:
    """A mask that is true at each index that is not negative."""
    return index.new_zeros(size + 1, dtype=torch.bool).index_fill(0, index.flatten().long().clamp(min=-1) + 1, True)[1:]


@fused_operator()
def compact(mask: Tensor, count: str = "") -> tuple[Tensor, Tensor]:
    """The flat positions where a mask is true, and for every position, its index among those or -1.

    `count` is the symbol for their number. It only keeps two calls with different symbols from being merged.
    """
    flat = mask.flatten()
    return flat.nonzero()[:, 0], torch.where(flat, flat.cumsum(0) - 1, -1)


@fused_operator(gathers_rows=True)
def column_lookup(storage: list[Tensor], layout: str, ids: Tensor, first: int, count: int) -> Tensor:
    """[samples, count, dim]: a lookup of some columns of a matrix, whose ids may be floats."""
    return torch.ops.recexport.row_lookup(storage, layout, ids[:, first : first + count].long())


@fused_operator(gathers_rows=True)
def row_lookup_at(storage: list[Tensor], layout: str, ids: Tensor, places: Tensor) -> Tensor:
    """[tokens, dim]: a `row_lookup` of the tokens alone."""
    return torch.ops.recexport.row_lookup(storage, layout, ids).flatten(0, -2)[places]


@fused_operator(gathers_rows=True)
def padded_lookup_at(
    storage: list[Tensor],
    layout: str,
    ids: Tensor,
    lengths: Tensor,
    strides: Tensor | None,
    inverse: Tensor | None,
    feature: int,
    width: int,
    padding: float,
    places: Tensor,
) -> Tensor:
    """[tokens, dim]: a `padded_lookup` of the tokens alone."""
    padded = torch.ops.recexport.padded_lookup(storage, layout, ids, lengths, strides, inverse, feature, width, padding)
    return padded.flatten(0, 1)[places]


def _on_grid(rows: Tensor, index: Tensor | None, places: Tensor | None, samples: int, width: int) -> Tensor:
    """[samples, width, ...]: each token's row, by its index if there is one, and zeros elsewhere."""
    rows = rows if index is None else take_rows(rows, index, 0.0)
    if places is not None:
        rows = rows.new_zeros(samples * width, *rows.shape[1:]).index_copy(0, places, rows)
    if rows.shape[0] != samples * width:
        raise InputError(f"the batch does not fit the model's shapes: {rows.shape[0]} rows for {samples} x {width}")
    return rows.view(samples, width, *rows.shape[1:])


def _is_token(places: Tensor | None, samples: int, width: int) -> Tensor:
    every = torch.ones(samples * width, dtype=torch.bool)
    return (every if places is None else mark(places, samples * width)).view(samples, width)


def _tokens_of(grid: Tensor, places: Tensor | None) -> Tensor:
    return grid.flatten(0, 1) if places is None else grid.flatten(0, 1)[places]


@fused_operator(is_slow_in_torch=True, may_be_saved=False)
def recurrent(
    gates: Tensor,
    index: Tensor | None,
    places: Tensor | None,
    width: int,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cell: str,
    is_reversed: bool,
) -> Tensor:
    """The state of a "gru", "lstm", "tanh" or "relu" cell after each token, from each sample's initial `state`.

    `gates` has the input's linear layer, already applied. An LSTM's state is its hidden and its cell state, joined.
    """
    size, samples = weight.shape[1], state.shape[0]
    steps, is_token = _on_grid(gates, index, places, samples, width), _is_token(places, samples, width)
    states = state.new_empty(samples, width, state.shape[1])
    for position in reversed(range(width)) if is_reversed else range(width):
        given, own = steps[:, position], torch.nn.functional.linear(state[:, :size], weight, bias)
        if cell == "gru":
            reset, update = (given + own)[:, : 2 * size].sigmoid().chunk(2, 1)
            new = (given[:, 2 * size :] + reset * own[:, 2 * size :]).tanh()
            new = new + update * (state - new)
        elif cell == "lstm":
            admit, forget, new, emit = (given + own).chunk(4, 1)
            kept = forget.sigmoid() * state[:, size:] + admit.sigmoid() * new.tanh()
            new = torch.cat([emit.sigmoid() * kept.tanh(), kept], 1)
        else:
            new = (given + own).tanh() if cell == "tanh" else (given + own).relu()
        states[:, position] = state = torch.where(is_token[:, position, None], new, state)
    return _tokens_of(states, places)


@fused_operator(is_slow_in_torch=True, may_be_saved=False)
def attention(
    query: Tensor,
    query_index: Tensor | None,
    key: Tensor,
    key_index: Tensor | None,
    values: Tensor,
    values_index: Tensor | None,
    query_places: Tensor | None,
    key_places: Tensor | None,
    grid: list[Any],
    tensors: list[Tensor],
    formulas: str,
) -> Tensor:
    """[query tokens, heads, depth]: weighted sums of the values of each sample's key tokens.

    `grid` has the number of samples, and the widths of the queries and of the keys. `ops.formulas` has the rest.
    """
    (samples, queries, keys), how = grid, PairFormulas.parse(formulas)
    query = _on_grid(query, query_index, query_places, samples, queries).permute(0, 2, 3, 1)
    key = _on_grid(key, key_index, key_places, samples, keys).transpose(1, 2)
    values = _on_grid(values, values_index, key_places, samples, keys).permute(0, 2, 3, 1)
    scores, is_key = key @ query, _is_token(key_places, samples, keys)[:, None, :, None]
    keeps = is_key & how.evaluate("keeps", tensors, torch.ones(())).bool()
    nothing = 0.0 if how.softmax == "none" else -math.inf
    weights = torch.where(keeps, how.evaluate("logits", tensors, scores), nothing)
    if "unmasked" in how.programs:
        unmasked = torch.where(is_key, how.evaluate("unmasked", tensors, scores), nothing)
        counts = keeps if how.floor is None else ~(weights <= how.floor)
        weights = torch.where(counts.any(2, keepdim=True), weights, unmasked)
    if how.softmax != "none":
        weights = torch.ops.aten._safe_softmax(weights, 2) if how.softmax == "safe" else weights.softmax(2)
    return _tokens_of((values @ how.evaluate("after", tensors, weights)).permute(0, 3, 1, 2), query_places)


@fused_operator(is_slow_in_torch=True, may_be_saved=False)
def reach(query_places: Tensor | None, grid: list[Any], tensors: list[Tensor], formulas: str) -> Tensor:
    """[samples, width]: the keys that an `attention` with these arguments reads."""
    (samples, queries, keys), how = grid, PairFormulas.parse(formulas)
    keeps = how.evaluate("keeps", tensors, torch.ones(())).bool().expand(samples, 1, keys, queries)[:, 0]
    if "unmasked" in how.programs:
        keeps = keeps | ~keeps.any(1, keepdim=True)
    return (keeps if query_places is None else keeps & _is_token(query_places, samples, queries)[:, None]).any(2)
