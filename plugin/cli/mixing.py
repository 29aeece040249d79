"""Catching a model at mixing samples: a row's answer changes with the rows that share its call.

This is for a model that has no proof of independence. Each row is scored alone whatever is found here, so a miss
cannot put one row into another's answer. A find shows that the rows were not meant to be alone.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from recexport.batch.cells import is_null
from recexport.batch.samples import Arrays
from recexport.cli.model import Model
from recexport.cli.rows import Chunk, joined, listed
from recexport.ops.errors import InputError

_TOLERANCE, _NARROW_TOLERANCE = 1e-4, 0.05  # for kernels that round differently in another batch
_ROUNDED_APART = 1 / 16  # the share of rows in which rounding may tip a choice, such as an argmax


def _differs(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    if first.shape != second.shape or first.tobytes() == second.tobytes():  # padded to another length, or the same
        return False
    if first.dtype.kind not in "fc":
        return not np.array_equal(first, second)
    sizes = np.abs(first[np.isfinite(first)]).astype(np.float64)
    typical = sizes.mean() if sizes.size else 0.0
    return not np.allclose(second, first, tolerance, tolerance * typical, equal_nan=True)


class MixingCheck:
    def __init__(self, model: Model) -> None:
        self._model, self._tolerance = model, _NARROW_TOLERANCE if model.has_narrow_floats() else _TOLERANCE
        self._first: Chunk | None = None  # the file's first row, which joins each chunk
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

    def _changed(self, before: Sequence[Arrays], after: Sequence[Arrays]) -> list[int]:
        """The rows whose results differ."""
        return [
            at
            for at, (first, second) in enumerate(zip(before, after))
            if any(_differs(first[name], second[name], self._tolerance) for name in first)
        ]

    def _share_an_empty_bag(self, chunk: Chunk, rows: Sequence[int]) -> bool:
        """Whether these rows lack a feature that others have. Such a row may read padding, and alone it has none."""
        for name, cells in chunk.columns.items():
            if self._model.columns.get(name):
                is_empty = [cell == [] or is_null(cell) for cell in listed(cells)]
                if all(is_empty[at] for at in rows) and not all(is_empty):
                    return True
        return False

    def _first_row_changes(self, row: Chunk, alone: Arrays) -> bool:
        """Companions of the row's own shape tell even where the file's rows are all alike, or cannot share a call."""
        twice = self._trial(row, row)
        others = [self._trial(row, row.filled(self._model.columns, number)) for number in (0, 1)]
        return any(self._changed(twice, other) for other in others + [[alone]] * (not self._draws))

    def changed_row(self, chunk: Chunk, alone: Sequence[Arrays]) -> int | None:
        """A row of the chunk whose results beside other rows are not those that it has `alone`."""
        if self._first is None:
            self._first = chunk.take([0])
            if self._first_row_changes(self._first, alone[0]):
                return 0
        room = len(chunk) if self._model.most is None else min(len(chunk), self._model.most - 1)
        rows = [] if self._draws else self._changed(alone, self._trial(chunk.take(range(room)), self._first))
        return rows[0] if len(rows) > _ROUNDED_APART * room and not self._share_an_empty_bag(chunk, rows) else None
