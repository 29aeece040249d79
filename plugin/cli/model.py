"""A file's model, called on rows."""

import json
import re
import zipfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

import recexport
from recexport.batch.cells import Cells
from recexport.batch.columns import ColumnReader
from recexport.batch.fixed import Fields
from recexport.batch.samples import Arrays, each_sample
from recexport.cli.console import CommandError
from recexport.cli.rows import ABSENT, Chunk
from recexport.ops.errors import ExportError, InputError

_PLACED = re.compile(r"column '(.*?)', (?:sample|position) (\d+): (.*)", re.DOTALL)
_MISSING = re.compile(r"column '(.*?)' is missing from the request(.*)", re.DOTALL)


def _open(path: str) -> Any:
    try:
        return recexport.Predictor(path)
    except ExportError:  # it needs torch, or `load` says what else is wrong
        return recexport.load(path)


def _sample_sizes(schema: Fields) -> list[Fields]:
    """The inputs' dimensions that count samples."""
    ports = [port for port in schema["inputs"] if port["shape"]]
    sizes = [port["shape"][0] for port in ports if port["role"] == "tensor"]
    sizes += [port["shape"][-1] for port in ports if port["role"] in ("lengths", "inverse")]
    return [size for size in sizes if isinstance(size, dict)]


def _as_bags(cells: Cells) -> Cells:
    """Make each null an empty bag. `predict` refuses one among single ids, which would depend on the chunk."""
    if not isinstance(cells, list):
        if pa.types.is_nested(cells.type) or not cells.is_null(nan_is_null=True).true_count:
            return cells
        cells = cells.to_pylist()
    return [[] if cell is None or cell != cell else cell for cell in cells]


class RowReader:
    """Reads rows as a program's flat inputs."""

    def __init__(self, schema: Fields) -> None:
        self.reader = ColumnReader(schema)
        self.columns, self._flat = self.reader.column_names(), dict.fromkeys(port["name"] for port in schema["inputs"])

    def _request(self, chunk: Chunk) -> dict[str, Cells]:
        """The names of the file's other columns are there to be suggested for a missing one."""
        others = (name for name in chunk.others if name not in self.columns and name not in self.reader.fixed)
        request = {name: None for name in others if name not in self._flat}
        for name, cells in chunk.columns.items():
            if name in self.columns and not (isinstance(cells, list) and ABSENT in cells):
                request[name] = _as_bags(cells) if self.columns[name] else cells
        return request

    def read(self, chunk: Chunk) -> list[np.ndarray]:
        return self.reader(self._request(chunk))

    def refuse_bad_ids(self, chunk: Chunk) -> None:
        if (error := self.reader.located(self._request(chunk), nothing := InputError())) is not nothing:
            raise error

    def placed(self, chunk: Chunk, error: InputError) -> CommandError | None:
        """The error with its place in the file, if it names a column."""
        if placed := _PLACED.fullmatch(str(error)):
            return chunk.refusal(int(placed[2]) % len(chunk), placed[1], placed[3])
        if missing := _MISSING.fullmatch(str(error)):
            cells = chunk.columns.get(missing[1], [ABSENT])
            hint = "; a bag with no ids is [] or null" * self.columns.get(missing[1], False)
            at = cells.index(ABSENT) if isinstance(cells, list) and ABSENT in cells else 0
            return chunk.refusal(at, missing[1], f"it is missing from the {chunk.unit}{missing[2]}{hint}")
        return None


class Model(RowReader):
    """Its methods raise `InputError` for rows that the program refuses."""

    def __init__(self, path: str) -> None:
        self.path, self.program = path, _open(path)
        schema, self.is_native = self.program.schema, isinstance(self.program, recexport.Predictor)
        self.inputs: list[Fields] = schema["inputs"]
        self.outputs: list[Fields] = schema["outputs"]
        super().__init__(schema)
        samples = _sample_sizes(schema)
        for port in self.outputs:
            first, *rest = port["shape"] or [None]
            if first not in samples or any(size in samples for size in rest):
                raise CommandError(
                    f"{path}: output {port['name']!r} does not have one row of its own for each sample, in a batch "
                    "of any size, so it cannot be a column. `recexport inspect` shows its shape"
                )
        bounds = [schema["sizes"][size["name"]] for size in samples if (size["scale"], size["offset"]) == (1, 0)]
        self.fewest = max((least or 1 for least, _ in bounds), default=1)
        self.most = min((most for _, most in bounds if most is not None), default=None)
        self.multiple = max((size["scale"] for size in samples), default=1)

    def has_narrow_floats(self) -> bool:
        with zipfile.ZipFile(self.path) as file:
            manifest = next(name for name in file.namelist() if name.endswith("/recexport_manifest.json"))
            settings = json.loads(file.read(manifest)).get("compiled", {})
        ports = (*self.inputs, *self.outputs)
        return settings.get("precision", "fp32") != "fp32" or any(port["dtype"].endswith("float16") for port in ports)

    def __call__(self, chunk: Chunk, flat: Sequence[np.ndarray] | None = None) -> Arrays:
        """One call, of just these rows. `flat` is what `read` gave for them."""
        request = dict(zip(self._flat, flat or self.read(chunk)))
        try:
            return self.program.predict(request)
        except InputError as error:
            raise self.reader.located(self._request(chunk), error) from None

    def repeating(self, chunk: Chunk) -> Arrays:
        """One call, in which the rows repeat if the program needs more."""
        count = len(chunk)
        rows = chunk.take([at % count for at in range(self.fewest)]) if count < self.fewest else chunk
        return {name: array[:count] for name, array in self(rows).items()}

    def one_by_one(self, chunk: Chunk, rescue: Callable[[Chunk], Arrays | None] = lambda row: None) -> list[Arrays]:
        """A call for each row. `rescue` may answer for one that the program refuses."""
        samples = each_sample(self.inputs, dict(zip(self._flat, self.read(chunk))), len(chunk))

        def alone(at: int) -> Arrays:
            try:
                return self.program.predict(samples[at]) if self.fewest == 1 else self.repeating(chunk.take([at]))
            except InputError as error:
                if (results := rescue(row := chunk.take([at]))) is None:
                    raise self.reader.located(self._request(row), error) from None
                return results

        return list(map(alone, range(len(chunk))))
