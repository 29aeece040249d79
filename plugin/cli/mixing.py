"""Catching a model at mixing samples: a row's answer changes with the rows that share its call.

This is for a model that has no proof of independence. Each row is scored alone whatever is found here, so a miss
cannot put one row into another's answer. A hit shows that the model expects rows to be scored together.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from recexport.batch.cells import is_null
from recexport.batch.samples import Arrays
from recexport.cli.model import Model
from recexport.cli.rows import Chunk, joined, listed
from recexport.ops.errors import InputError

_TOLERANCE, _NARROW_TOLERANCE = 1e-4, 0.05  # for kernels that round differently in another batch
_LEAST_SIZE = 0.01  # a result near 0 has the rounding errors of the larger terms that cancel in it
_SAMPLED = 1024  # elements of each row
_ROUNDED_APART = 1 / 16  # the share of rows in which rounding may tip a choice, such as an argmax


def _is_empty(bag: object) -> bool:
    return bag == [] or is_null(bag)


def _typical_size(arrays: Iterable[np.ndarray]) -> float:
    """A median, which a mask's -1e9 does not sway."""
    sizes = np.abs(np.concatenate([array.reshape(-1)[:_SAMPLED] for array in arrays])).astype(np.float64)
    return float(np.median(finite)) if (finite := sizes[np.isfinite(sizes)]).size else 0.0


class MixingCheck:
    def __init__(self, model: Model) -> None:
        self._model, self._tolerance = model, _NARROW_TOLERANCE if model.has_narrow_floats() else _TOLERANCE
        self._first: Chunk | None = None  # the file's first row, which joins each chunk
        self._sizes: dict[str, float] = {}  # of each output's elements, in the first chunk
        self._draws = False

    @contextlib.contextmanager
    def _same_draws(self) -> Iterator[None]:
        """Let each trial draw the same random numbers, and note whether the model draws any."""
        if self._model.is_native:
            yield
            return
        import torch

        before = torch.get_rng_state()
        with torch.random.fork_rng(devices=[]):
            yield
            self._draws |= not torch.equal(before, torch.get_rng_state())

    def _trial(self, rows: Chunk, companion: Chunk) -> list[Arrays]:
        """Each row's results in a call after the companion row. There are none if the model refuses that call."""
        try:
            with self._same_draws():
                results = self._model.repeating(joined([companion, rows]))
        except InputError:
            return []
        return [{name: array[at + 1 : at + 2] for name, array in results.items()} for at in range(len(rows))]

    def _differs(self, name: str, first: np.ndarray, second: np.ndarray) -> bool:
        if first.shape != second.shape:  # padded to another length
            return False
        if first.tobytes() == second.tobytes():
            return False
        slack = self._tolerance * max(self._sizes.get(name) or _typical_size([first]), _LEAST_SIZE)
        return first.dtype.kind not in "fc" or not np.allclose(second, first, self._tolerance, slack, equal_nan=True)

    def _changed(self, before: Sequence[Arrays], after: Sequence[Arrays]) -> list[int]:
        """The rows whose results differ."""
        return [
            at
            for at, (first, second) in enumerate(zip(before, after))
            if any(self._differs(name, first[name], second[name]) for name in first)
        ]

    def _share_an_empty_bag(self, chunk: Chunk, rows: Sequence[int]) -> bool:
        """Whether these rows lack a feature that others have. Such a row may read padding, and alone it has none."""
        for name, cells in chunk.columns.items():
            if self._model.columns.get(name):
                is_empty = list(map(_is_empty, listed(cells)))
                if all(is_empty[at] for at in rows) and not all(is_empty):
                    return True
        return False

    def _with_padding(self, row: Chunk) -> Arrays | None:
        """The results of a row whose empty bags cannot be padded to the longest, since that would be 0.

        Another row must give the length. Two are made up, of other ids and lengths, and both must give one answer.
        """
        bags = [name for name in row.columns if self._model.columns.get(name)]
        empty, found = [name for name in bags if _is_empty(listed(row.columns[name])[0])], []
        for number in (0, 1) if empty else ():
            companion = row.filled(self._model.columns, number)
            companion.columns |= {name: [[number] * (number + 1)] for name in empty}
            found += self._trial(row, companion)
        if len(found) < 2 or any(found[0][name].shape != found[1][name].shape for name in found[0]):
            return None
        return None if self._changed(found[:1], found[1:]) else found[0]

    def one_by_one(self, chunk: Chunk) -> list[Arrays]:
        """Each row's results, from a call that holds no other row of the file."""
        return self._model.one_by_one(chunk, self._with_padding)

    def _first_row_changes(self, row: Chunk, alone: Arrays) -> bool:
        """Whether made-up companions of its own shape change the row. This works even if the file's rows are alike."""
        twice = self._trial(row, row)
        others = [self._trial(row, row.filled(self._model.columns, number)) for number in (0, 1)]
        return any(self._changed(twice, other) for other in others + [[alone]] * (not self._draws))

    def changed_row(self, chunk: Chunk, alone: Sequence[Arrays]) -> int | None:
        """A row of the chunk whose results beside other rows are not those that it has `alone`."""
        if self._first is None:
            self._first = chunk.take([0])
            self._sizes = {name: _typical_size(results[name] for results in alone) for name in alone[0]}
            if self._first_row_changes(self._first, alone[0]):
                return 0
        room = len(chunk) if self._model.most is None else min(len(chunk), self._model.most - 1)
        rows = [] if self._draws else self._changed(alone, self._trial(chunk.take(range(room)), self._first))
        if len(rows) <= _ROUNDED_APART * room or self._share_an_empty_bag(joined([chunk, self._first]), rows):
            return None
        return rows[0]
