"""`Predictor`: a compiled file, served by the C library. It imports NumPy, and not torch."""

import ctypes
import json
import os
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from recexport.batch.columns import ColumnReader
from recexport.ops.errors import InputError
from recexport.ops.forks import give_locks
from recexport.ops.native.arrays import change_of, copy_of_weight, packed_input, result_of
from recexport.ops.native.library import NO_TENSOR, TENSOR, Change, Handle, error_of, library
from recexport.runtime.changes import array_of, by_weight, rows_and_values


def _version_of(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Predictor:
    """Answers requests from a file that `compile().save()` wrote. Threads may share it, and a process may fork.

    threads: the most that one call uses. By default, one for each CPU that the process may use.
    verify_tables: False leaves the tables unread, and their checksums unchecked.

    A file whose program has steps in torch is an `ExportError` that names them. A predictor is pickled as its path,
    so not once it has been updated or its file replaced.
    """

    def __init__(self, path: str | os.PathLike[str], threads: int | None = None, verify_tables: bool = True) -> None:
        if threads is not None and not (isinstance(threads, int) and 0 < threads < 2**31):
            raise ValueError(f"threads must be a whole number of at least 1, not {threads!r}")
        self._path, self._threads, self._verify_tables = os.path.abspath(path), threads, verify_tables
        self._version = _version_of(self._path)  # None once the weights are not the file's
        self._handle = Handle.of_file(os.fsdecode(path), verify_tables)
        schema = self.schema
        self._read, self._aliases = ColumnReader(schema), schema.get("state_dict", {})
        self._dtypes = [port["dtype"] for port in schema["inputs"]]
        self._outputs = {port["name"]: number * TENSOR.size for number, port in enumerate(schema["outputs"])}
        give_locks(self)

    def _new_locks(self) -> None:
        self._writer = threading.Lock()

    @property
    def schema(self) -> dict[str, Any]:
        """What the model takes and returns, as docs/reference.md lays it out."""
        return json.loads(library().recexport_schema(self._handle.address))

    def predict(self, request: object) -> dict[str, np.ndarray]:
        """The outputs by name, for a mapping or an Arrow or pandas table, which is flat or by column."""
        inputs, held = zip(*map(packed_input, self._read(request), self._dtypes))
        count = len(self._outputs)
        outputs = ctypes.create_string_buffer(NO_TENSOR * count)
        if status := library().recexport_run(
            self._handle.address, b"".join(inputs), len(held), outputs, count, self._threads or 0
        ):
            error = error_of(status)
            raise self._read.located(request, error) if isinstance(error, InputError) else error
        return {name: result_of(outputs, offset) for name, offset in self._outputs.items()}

    def update(
        self,
        *,
        weights: Mapping[str, Any] | None = None,
        tables: Mapping[str, Any] | None = None,
        rows: Mapping[str, tuple[Any, Any]] | None = None,
    ) -> None:
        """Replace weights, as a program's `update` does, with arrays or tensors. The file stays as it is."""
        native, address = library(), self._handle.address
        known = [
            native.recexport_weight_name(address, at).decode() for at in range(native.recexport_weight_count(address))
        ]
        with self._writer:
            fresh = by_weight(
                weights or {},
                dict.fromkeys(known),
                self._aliases,
                lambda name: copy_of_weight(self._handle, name),
                bool(tables or rows),
            )
            changes = [
                change_of(name, None, array_of(value, f"weight {name!r}"), None) for name, value in fresh.items()
            ]
            for name, numbers, values in rows_and_values(tables, rows):
                changes.append(change_of(None, name, array_of(values, f"table {name!r}"), numbers))
            if status := native.recexport_update(
                address, (Change * len(changes))(*(change for change, _ in changes)), len(changes)
            ):
                raise error_of(status)
            self._version = None if changes else self._version

    def __reduce__(self) -> tuple[Any, ...]:
        if self._version is None or self._version != _version_of(self._path):
            raise TypeError(
                f"a Predictor is pickled as its path, and this one is no longer what {self._path} holds: "
                "fork the worker, or open a file there and repeat the updates"
            )
        return Predictor, (self._path, self._threads, self._verify_tables)
