"""Writing the kept columns and a model's outputs, as Parquet or JSON Lines.

A kept column goes from JSON Lines to Parquet only if one type holds all its values, and finding it reads the file
twice. The other way, dates, times and decimals become strings, and bytes become base64.
"""

import base64
import contextlib
import json
import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from recexport.batch.cells import numpy_type
from recexport.batch.columns import Fields
from recexport.cli.console import CommandError
from recexport.cli.rows import Chunk, JsonRows, ParquetRows, listed

Scored = Iterable[tuple[Chunk, dict[str, np.ndarray]]]

_GROUP_ROWS, _GROUP_BYTES = 1 << 17, 1 << 25  # a row group is held in memory until it has either
_UNFIT = (pa.ArrowException, OverflowError, UnicodeError)


def _row_shape(port: Fields) -> list[Any]:
    """A row of one is written as a number."""
    return [] if port["shape"][1:] == [1] else port["shape"][1:]


def _shaped(port: Fields, results: Mapping[str, np.ndarray]) -> np.ndarray:
    array = results[port["name"]]
    return array if _row_shape(port) else array.reshape(-1)


def _as_text(value: Any) -> str:
    """For the types that Parquet has and JSON lacks."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def write_json(file: BinaryIO, scored: Scored, keep: Sequence[str], outputs: Sequence[Fields]) -> None:
    encode = json.JSONEncoder(allow_nan=False, separators=(",", ":"), default=_as_text).encode
    for chunk, results in scored:
        columns = {name: listed(chunk.kept(name)) for name in keep}
        columns |= {port["name"]: _shaped(port, results).tolist() for port in outputs}
        for at, row in enumerate(zip(*columns.values())):
            try:
                line = encode(dict(zip(columns, row)))
            except ValueError:
                name = next(name for name, cell in zip(columns, row) if not _is_json(cell))
                raise chunk.refusal(at, name, "JSON cannot hold NaN or infinity; a .parquet output can") from None
            file.write(f"{line}\n".encode())


def _is_json(cell: Any) -> bool:
    with contextlib.suppress(ValueError):
        return bool(json.dumps(cell, allow_nan=False, default=_as_text))
    return False


def _widened(known: pa.DataType, cells: list[Any]) -> pa.DataType:
    """A type for these cells, and for those that `known` is for."""
    if {bool, float} <= set(map(type, cells)):
        raise pa.ArrowTypeError("Arrow would turn these truth values into floats")
    try:
        found = pa.array(cells).type
    except OverflowError:  # as with 64-bit hashes
        found = pa.array(cells, pa.uint64()).type
    if {known, found} == {pa.int64(), pa.uint64()}:
        return pa.uint64()
    schemas = [pa.schema({"": known}), pa.schema({"": found})]
    return pa.unify_schemas(schemas, promote_options="permissive").types[0]


def _unlike(chunk: Chunk, at: int, name: str, kind: pa.DataType) -> CommandError:
    why = f"{reprlib.repr(chunk.columns[name][at])} does not fit a Parquet column" + f" of {kind}" * (kind != pa.null())
    return chunk.refusal(at, name, f"{why}; a .jsonl output takes any value")


def kept_types(rows: ParquetRows | JsonRows, keep: Sequence[str]) -> dict[str, pa.DataType]:
    """Parquet needs its types before its first row, and any line of JSON may widen them: this reads them all."""
    if isinstance(rows, ParquetRows):
        return {name: rows.schema.field(name).type for name in keep}
    types = dict.fromkeys(keep, pa.null())
    with contextlib.closing(rows.chunks(1024, "Finding types")) as chunks:
        for chunk in chunks if keep else ():
            for name in keep:
                try:
                    types[name] = _widened(types[name], chunk.kept(name))
                except _UNFIT:
                    for at, cell in enumerate(chunk.kept(name)):
                        try:
                            types[name] = _widened(types[name], [cell])
                        except _UNFIT:
                            raise _unlike(chunk, at, name, types[name]) from None
    return types


def _kept_array(chunk: Chunk, name: str, kind: pa.DataType) -> pa.Array:
    if not isinstance(cells := chunk.kept(name), list):
        return cells
    try:
        return pa.array(cells, kind)
    except _UNFIT:  # such as an integer above 2^53 among floats
        for at, cell in enumerate(cells):
            try:
                pa.array([cell], kind)
            except _UNFIT:
                raise _unlike(chunk, at, name, kind) from None
        raise


def _output_type(port: Fields) -> pa.DataType:
    # Few readers of Parquet know float16.
    kind = pa.float32() if port["dtype"] == "float16" else pa.from_numpy_dtype(numpy_type(port["dtype"]))
    for _ in _row_shape(port):
        kind = pa.list_(kind)
    return kind


def _nested(array: np.ndarray) -> pa.Array:
    cells = pa.array(array.reshape(-1))
    for dim in reversed(range(1, array.ndim)):
        cells = pa.LargeListArray.from_arrays(np.arange(math.prod(array.shape[:dim]) + 1) * array.shape[dim], cells)
    return cells


def write_parquet(file: BinaryIO, scored: Scored, kept: Mapping[str, pa.DataType], outputs: Sequence[Fields]) -> None:
    schema = pa.schema({**kept, **{port["name"]: _output_type(port) for port in outputs}})
    with pq.ParquetWriter(file, schema) as writer:
        group, rows, size = [], 0, 0
        for chunk, results in scored:
            columns = [_kept_array(chunk, name, kind) for name, kind in kept.items()]
            columns += [_nested(_shaped(port, results)) for port in outputs]
            group.append(batch := pa.record_batch(columns, schema=schema))
            # An array has a cost of its own, which is most of it at a small --batch.
            rows, size = rows + len(batch), size + batch.nbytes + 1024 * len(columns)
            if rows >= _GROUP_ROWS or size >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, rows, size = [], 0, 0
        if group:
            writer.write_table(pa.Table.from_batches(group))
