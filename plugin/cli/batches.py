"""A file's rows as calls of a model, for `verify --requests` and `export --calibration`."""

import argparse
import contextlib
import json
from collections.abc import Iterator

import torch

from recexport.batch.schema import Schema
from recexport.cli.console import CommandError, needing_predict_extra
from recexport.ops.errors import InputError
from recexport.verification.synthetic import call_of

with needing_predict_extra("a file of rows"):
    from recexport.cli.groups import groups_of
    from recexport.cli.model import RowReader
    from recexport.cli.rows import Chunk, JsonRows, ParquetRows, is_parquet


def _batch(chunk: Chunk, reader: RowReader, schema: Schema, device: torch.device) -> object:
    try:
        arrays = reader.read(chunk)
        reader.refuse_bad_ids(chunk)
    except InputError as error:
        raise reader.placed(chunk, error) or CommandError(f"{chunk.span()}: {error}") from error
    tensors = [
        torch.tensor(array, dtype=port.torch_dtype, device="cpu" if port.role == "strides" else device)
        for array, port in zip(arrays, schema.inputs)
    ]
    args, kwargs = call_of(schema, tensors)
    return (args, kwargs) if kwargs else args


def read_batches(options: argparse.Namespace, schema: Schema, device: torch.device) -> Iterator[object]:
    reader, kind = RowReader(json.loads(schema.dumps())), ParquetRows if is_parquet(options.requests) else JsonRows
    with open(options.requests, "rb") as file:
        rows = kind(options.requests, file, {*reader.columns, *options.group_by}.__contains__)
        with contextlib.closing(rows.chunks(options.batch or 256, "Reading")) as chunks:
            for chunk in groups_of(chunks, options.group_by) if options.group_by else chunks:
                yield _batch(chunk, reader, schema, device)
