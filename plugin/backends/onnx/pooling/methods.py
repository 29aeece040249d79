"""The ways to pool bags, and the choice among them for each request, by `If` nodes.

Bags of at most one id are one Gather. Others are padded to the longest, gathered, and summed by a MatMul: all at once
if they are few, then key by key, which keeps a thread to a few tables, and in chunks once their rows outgrow the cache.
Where padding would more than triple the work, each class of lengths is padded alone.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch

from recexport.backends.onnx.builder import OnnxOps, Value
from recexport.backends.onnx.pooling.prefetch import gather_rows

CLASSES, CHUNKS = 6, 8
FEW_SLOTS = 2048  # up to this many padded ids, grouping the bags costs more than it saves
CACHED_ELEMENTS = 2**20  # of the rows that are gathered at once
_MOST_WASTE = 3


class Spans(NamedTuple):
    """Where the bags are among the ids. Both have the shape [groups, 1, bags]."""

    starts: Value
    lengths: Value


class Pooling:
    """Pools `table[ids[start : start + length]]` for each bag. The ids and the bags must have been checked.

    `table` ends with a row of zeros. If it holds int8 codes, `scales` has each row's scale and bias in turn.
    """

    def __init__(
        self, op: OnnxOps, table: Value, scales: Value | None, ids: Value, weights: Value | None, maximum: bool
    ) -> None:
        self._op, self._table, self._scales, self._maximum = op, table, scales, maximum
        self._dim, rows = int(table.shape[1]), op.size(table, 0)
        # ONNX Runtime's arithmetic is faster in 32 bits.
        narrow = torch.int32 if isinstance(rows, int) and rows < 2**30 else torch.int64
        # Positions count from 1. A slot of padding has position 0, and reads the row of zeros.
        self._ids = op.Concat(op.vector([rows - 1]).to(narrow), ids.to(narrow), axis=0)
        self._weights = None if weights is None else op.Pad(weights, [1, 0])
        self._is_scaled = scales is not None or weights is not None

    def _choose(self, condition: Value, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
        return self._op.branch(condition, lambda: [then()], lambda: [otherwise()])[0]

    def __call__(self, starts: Value, lengths: Value) -> Value:
        """[samples, keys, dim], for bags that are given as [keys, samples]."""
        op = self._op
        width = op.ReduceMax(lengths, keepdims=0)

        def few() -> Value:
            """For a small batch: pool all bags as one group, in the order of the result, which saves a transpose."""
            bags = Spans(*(op.Reshape(op.Transpose(each), [1, 1, -1]) for each in (starts, lengths)))
            return op.reshape(self._padded(bags, width), [op.size(starts, 1), starts.shape[0], self._dim])

        def several() -> Value:
            slots = op.Size(lengths) * width
            return self._choose(slots <= FEW_SLOTS, few, lambda: self._many(starts, lengths, width, slots))

        return self._choose(width < 2, lambda: self._single(starts, lengths), several)

    def _many(self, starts: Value, lengths: Value, width: Value, slots: Value) -> Value:
        op = self._op

        def evenly() -> Value:
            shape, narrow = [starts.shape[0], 1, None], width.to(torch.int32)
            bags = Spans(*(op.Unsqueeze(each.to(torch.int32), [1]).shaped(shape) for each in (starts, lengths)))
            fits = slots <= CACHED_ELEMENTS // self._dim
            return self._choose(fits, lambda: self._by_sample(bags, narrow), lambda: self._by_chunks(bags, narrow))

        needed = op.Max(op.ReduceSum(lengths.to(torch.int32), keepdims=0).to(torch.int64), op.Size(lengths))
        is_even = (slots <= needed * _MOST_WASTE) & (op.Size(self._ids) < 2**30)
        return self._choose(is_even, evenly, lambda: self._by_classes(starts, lengths, width))

    def _single(self, starts: Value, lengths: Value) -> Value:
        """No bag has more than one id, so nothing is added up."""
        op = self._op
        grid = op.Transpose((starts + 1) * lengths)
        shape, positions = op.Shape(grid), op.Reshape(grid, [-1])
        ids = op.GatherElements(self._ids, positions)
        rows = gather_rows(op, self._table, ids, shape)
        if not self._is_scaled:
            return rows
        factors, terms = self._factors_and_terms(ids, positions)
        column = op.Concat(shape, [1], axis=0)
        rows = rows.to(factors.dtype) * op.reshape(factors, column)
        return rows if terms is None else rows + op.reshape(terms, column)

    def _padded(self, bags: Spans, width: Value, prefetches: bool = False) -> Value:
        """[groups, bags, dim]: each bag is padded to `width`, and a matrix product adds its rows."""
        op, (starts, lengths) = self._op, bags
        # The bags are the last axis, since broadcasting is slow along a short one.
        slots = op.Unsqueeze(op.Range(1, width + 1, 1), [1])
        if self._maximum:  # padding reads the bag's last row again
            grid = (op.Min(slots, lengths) + starts) * (lengths > 0).to(starts.dtype)
        else:
            grid = (slots + starts) * (slots <= lengths).to(starts.dtype)
        grid = op.Transpose(grid, perm=[0, 2, 1]) if self._is_scaled else grid
        shape, positions = op.Shape(grid), op.Reshape(grid, [-1])
        ids = op.GatherElements(self._ids, positions)
        rows = (
            gather_rows(op, self._table, ids, shape) if prefetches else op.Gather(self._table, op.reshape(ids, shape))
        )
        if self._maximum:
            return op.ReduceMax(rows, [1], keepdims=0)
        if not self._is_scaled:  # one long product for each group, where ReduceSum would go element by element
            ones = op.full(op.Shape(slots, end=1), 1, rows.dtype)
            return op.Reshape(op.MatMul(op.Unsqueeze(ones, [0]), op.Reshape(rows, [0, 0, -1])), [0, -1, self._dim])
        factors, terms = self._factors_and_terms(ids, positions)
        sums = op.Squeeze(op.MatMul(op.Unsqueeze(op.reshape(factors, shape), [2]), rows.to(factors.dtype)), [2])
        return sums if terms is None else sums + op.ReduceSum(op.reshape(terms, shape), [2])

    def _factors_and_terms(self, ids: Value, positions: Value) -> tuple[Value, Value | None]:
        """What each stored row is multiplied by, and what is then added to it."""
        op = self._op
        weights = None if self._weights is None else op.GatherElements(self._weights, positions)
        if self._scales is None:
            assert weights is not None
            return weights, None
        # GatherElements on a flat tensor is several times as fast as Gather on pairs.
        scale, bias = (op.GatherElements(self._scales, at).to(torch.float32) for at in (ids + ids, ids + ids + 1))
        return (scale, bias) if weights is None else (scale * weights, bias * weights)

    def _by_sample(self, bags: Spans, width: Value, prefetches: bool = False) -> Value:
        return self._op.Transpose(self._padded(bags, width, prefetches), perm=[1, 0, 2])

    def _by_chunks(self, bags: Spans, width: Value) -> Value:
        """Some keys at a time, or some samples, so that their rows are still in the cache when they are added."""
        op, keys = self._op, int(bags.starts.shape[0])
        if keys >= CHUNKS // 2:
            axis, count = 0, min(keys, CHUNKS)
            cuts = [op.vector([keys * chunk // count]) for chunk in range(count + 1)]
        else:
            axis, cuts = 2, [op.Shape(bags.starts, start=2) * chunk / CHUNKS for chunk in range(CHUNKS + 1)]
        parts = []
        for first, end in itertools.pairwise(cuts):
            chunk = Spans(*(op.Slice(each, [first], [end], [axis]) for each in bags))
            part = self._by_sample(chunk, width, prefetches=True)
            parts.append(op.reshape(part, op.Shape(part)))  # or the runtime would transpose after joining
        return op.Concat(*parts, axis=1 if axis == 0 else 0)

    def _by_classes(self, starts: Value, lengths: Value, width: Value) -> Value:
        """Bags are sorted into classes of similar length, and each class is padded alone."""
        op, shape = self._op, self._op.Shape(starts)
        starts, lengths = op.Reshape(starts, [-1]), op.Reshape(lengths, [-1])
        members, parts, shorter = [], [], None
        for number in range(1, CLASSES + 1):
            limit = width if number == CLASSES else op.Pow(width.to(torch.float32), number / CLASSES).to(width.dtype)
            within = lengths <= limit
            members.append(op.Squeeze(op.NonZero(within if shorter is None else within ^ shorter), [0]))
            bags = Spans(*(op.Unsqueeze(op.GatherElements(each, members[-1]), [0, 1]) for each in (starts, lengths)))
            parts.append(self._padded(bags, limit))
            shorter = within
        places = op.Range(0, op.Size(starts), 1)
        found_at = op.ScatterElements(places, op.Concat(*members, axis=0), places)
        return op.Gather(op.Squeeze(op.Concat(*parts, axis=1), [0]), op.Transpose(op.reshape(found_at, shape)))
