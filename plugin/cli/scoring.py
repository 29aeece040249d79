"""A model's outputs for a file's rows, or the row and the column that it refuses.

No answer depends on `--batch`. Rows share a call only if they are one group, or if it is proven that none can reach
another's result. Any other row is scored alone.
"""

import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np

from recexport.batch.samples import Arrays
from recexport.cli.console import CommandError
from recexport.cli.independence import Independence
from recexport.cli.mixing import MixingCheck
from recexport.cli.model import Model
from recexport.cli.results import Scored
from recexport.cli.rows import ABSENT, Chunk
from recexport.ops.errors import InputError

# Stands for --batch wherever the size of a call could show in an answer, as it does in the last bits from torch.
FIXED_BATCH = 256
_CURE = "Give --group-by COLUMN to say which rows belong together"


def finite_rows(array: np.ndarray) -> np.ndarray:
    return np.isfinite(array).all(tuple(range(1, array.ndim)))


def _stacked(chunk: Chunk, calls: Iterable[Arrays]) -> Scored:
    """The chunk's results, joined as far as their rows have one shape."""
    start = 0
    for _, alike in itertools.groupby(calls, lambda results: [array.shape[1:] for array in results.values()]):
        run = list(alike)
        results = run[0] if len(run) == 1 else {name: np.concatenate([each[name] for each in run]) for name in run[0]}
        yield chunk.take(range(start, start := start + len(next(iter(results.values()))))), results


class Scorer:
    """With `finite`, a row whose output is NaN or infinite is refused. With `by_group`, each chunk is one group.

    The `ignored` columns may have the names of arguments that export fixed.
    """

    def __init__(self, path: str, finite: bool, by_group: bool, ignored: Collection[str]) -> None:
        self.model, self._finite, self._ignored = Model(path), finite, ignored
        self._proof = None if by_group else Independence(path, self.model.program)
        if self._proof and self.model.multiple > 1:
            raise CommandError(f"{path} takes its samples {self.model.multiple} at a time. {_CURE}")
        self._mixing = MixingCheck(self.model) if self._proof and self._proof.doubt else None
        self._has_explained = False

    def rows_in_a_chunk(self, batch: int) -> int:
        is_free = self._proof is None or (self.model.is_native and self._mixing is None)
        return min(batch if is_free else FIXED_BATCH, self.model.most or sys.maxsize)

    def __call__(self, chunk: Chunk) -> Scored:
        self._refuse_fixed(chunk)
        if self._proof is None:
            parts: Iterable[tuple[Chunk, list[Arrays]]] = [(chunk, self._of_group(chunk))]
        elif self._mixing is None:
            parts = self._in_parts(chunk, self._together)
        else:
            alone = [results for _, calls in self._in_parts(chunk, self._mixing.one_by_one) for results in calls]
            self._refuse_mixing(chunk, self._mixing.changed_row(chunk, alone), self._proof.doubt)
            parts = [(chunk, alone)]
        for rows, results in itertools.chain.from_iterable(itertools.starmap(_stacked, parts)):
            for name, array in results.items() if self._finite else ():
                if not (is_finite := finite_rows(array)).all():
                    why = f"output {name!r} is NaN or infinite, which JSON cannot hold; a .parquet output can"
                    raise self._refusal(rows.take([int(is_finite.argmin())]), InputError(why))
            yield rows, results

    def _refuse_mixing(self, chunk: Chunk, changed: int | None, doubt: str | None) -> None:
        if changed is not None:
            raise CommandError(
                f"{self.model.path} mixes samples: the answer for {chunk.unit} {chunk.numbers[changed]} of "
                f"{chunk.path} depends on the other rows in its call.\n  Why: {doubt}\n  {_CURE}. "
                "With a column of distinct ids, each is scored alone"
            )
        if not self._has_explained:
            self._has_explained = True
            print(f"Each row is scored alone, which is slower, since {doubt}", file=sys.stderr)

    def is_fixed(self, name: str) -> bool:
        """Whether this column must hold what export fixed."""
        return name in self.model.reader.fixed and name not in self._ignored

    def _refuse_fixed(self, chunk: Chunk) -> None:
        for name, cells in chunk.columns.items():
            if self.is_fixed(name):
                rows = chunk
                if isinstance(cells, list) and ABSENT in cells:
                    rows = chunk.take([at for at, cell in enumerate(cells) if cell is not ABSENT])
                try:
                    self.model.reader.fixed.check([name], rows.columns.__getitem__)
                except InputError as error:
                    raise CommandError(f"{self._refusal(rows, error)}, as --ignore does") from error

    def _together(self, chunk: Chunk) -> list[Arrays]:
        assert self._proof is not None
        if not self._proof.admits(flat := self.model.read(chunk)):
            return self.model.one_by_one(chunk)
        return [self.model.repeating(chunk) if len(chunk) < self.model.fewest else self.model(chunk, flat)]

    def _of_group(self, group: Chunk) -> list[Arrays]:
        try:
            return [self.model(group)]
        except InputError as error:
            raise self._refusal(group, error) from error

    def _in_parts(self, chunk: Chunk, score: Callable[[Chunk], list[Arrays]]) -> Iterator[tuple[Chunk, list[Arrays]]]:
        """Halve the rows until they can be scored together, or until the first bad one is alone."""
        try:
            calls = score(chunk)
        except InputError as error:
            if len(chunk) == 1:
                may_need_others = self._mixing and not self.model.placed(chunk, error)
                hint = f"\n  The {chunk.unit} was scored alone. {_CURE}, if any do" * bool(may_need_others)
                raise CommandError(f"{self._refusal(chunk, error)}{hint}") from error
        else:
            yield chunk, calls
            return
        for rows in (range(len(chunk) // 2), range(len(chunk) // 2, len(chunk))):
            yield from self._in_parts(chunk.take(rows), score)

    def _refusal(self, chunk: Chunk, error: InputError) -> CommandError:
        if placed := self.model.placed(chunk, error):
            return placed
        if len(chunk) == 1:
            return chunk.refusal(0, self._column_at_fault(chunk) if self._proof else None, str(error))
        return CommandError(f"{chunk.span()}, which are one group: {error}")

    def _is_good(self, row: Chunk) -> bool:
        try:
            results = self.model.repeating(row)
        except InputError:
            return False
        return not self._finite or all(np.isfinite(array).all() for array in results.values())

    def _column_at_fault(self, row: Chunk) -> str | None:
        """The one column whose values, set to 0, make the row good."""
        names = row.columns.keys() & self.model.columns.keys()
        found = [name for name in names if self._is_good(row.filled([name], 0))]
        return found[0] if len(found) == 1 else None
