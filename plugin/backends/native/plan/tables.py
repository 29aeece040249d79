"""A plan's tables, as ops/native/runtime/table.h reads them: each shard is a place in a constant."""

import json
import math
from collections.abc import Iterable

import torch
from torch import fx

from recexport.backends.native.plan import steps
from recexport.backends.native.plan.constants import Constants
from recexport.backends.native.plan.views import Fields, real
from recexport.ir.lookups import Lookup
from recexport.ir.nodes import INDEX_TYPES, dtype_of, shape_of
from recexport.ops.errors import ExportError
from recexport.ops.tables.layout import Layout, Shard, Table


def why_not_native(layout: Layout) -> str | None:
    if layout.dtype != torch.float32:
        return "the tables are float64"
    if unknown := [table.format for table in layout.tables if not table.row_format.has_native_decoder]:
        return f"the kernels do not decode {unknown[0]} rows"
    if any(not table.rows or not table.dim for table in layout.tables):
        return "a table is empty"
    return None


class Tables:
    """Numbers each table as it is first asked for."""

    def __init__(self, constants: Constants) -> None:
        self.records: list[Fields] = []
        self.constants_read: set[int] = set()
        self._constants = constants
        self._numbers: dict[str, int] = {}

    def _place(self, storage: fx.Node, offset: int) -> Fields:
        self.constants_read.add(constant := self._constants.of_node(storage))
        return {"constant": constant, "offset": offset * dtype_of(storage).itemsize}

    def _shard(self, storage: fx.Node, table: Table, shard: Shard) -> Fields:
        pitch = shard.pitch * dtype_of(storage).itemsize
        is_inside = shard.offset + shard.rows * shard.pitch <= math.prod(shape_of(storage))
        if pitch < table.row_format.row_bytes(shard.dim) or shard.scales is not None or not is_inside:
            raise ExportError(f"the storage of table {table.name!r} does not fit its layout")
        extent = {name: getattr(shard, name) for name in ("first_row", "rows", "first_column", "dim")}
        return {**self._place(storage, shard.offset), "pitch": pitch, **extent}

    def number(self, lookup: Lookup, index: int) -> int:
        table, storage = lookup.layout.tables[index], lookup.storage
        record: Fields = {"name": table.name, "format": table.format, "rows": table.rows, "dim": table.dim}
        record["shards"] = [self._shard(storage[shard.storage], table, shard) for shard in table.shards if shard.rows]
        if table.padding_id is not None:
            record["padding_id"] = table.padding_id
        if table.scales_last:
            record["scales_last"] = True
        if codebook := table.row_format.codebook():
            record["codebook"] = list(map(real, codebook))
        if pruning := table.pruning:
            mapping = storage[pruning.storage]
            if dtype_of(mapping) in INDEX_TYPES:
                place = self._place(mapping, pruning.offset)
            else:
                widened = self._constants.of_literal(self._constants.fixed_value(mapping).long())
                place = {"constant": widened, "offset": pruning.offset * torch.int64.itemsize}
            record["pruning"] = {**place, "ids": pruning.ids}
        if (key := json.dumps(record)) not in self._numbers:
            self._numbers[key] = len(self.records)
            self.records.append(record)
        return self._numbers[key]

    def unwritable(self, lookups: Iterable[Lookup]) -> dict[str, str]:
        """Why the library cannot write new rows, for each table of these lookups that the kernels do not read."""
        numbered = {record["name"] for record in self.records}
        return {
            table.name: why
            for lookup in lookups
            if (why := why_not_native(lookup.layout))
            for table in lookup.layout.tables
            if table.name not in numbered
        }

    def feature(self, lookup: Lookup, index: int, column: int = 0) -> steps.TableRead:
        """A feature of the lookup, whose rows go to the result from `column` on."""
        feature = lookup.layout.features[index]
        return steps.TableRead(feature.key, self.number(lookup, feature.table), column, feature.pooling)

    def checked(self, lookup: Lookup) -> list[tuple[int, int]]:
        """Each key that is read, with a table that its ids must be in, unless bad ones are skipped."""
        features = () if lookup.layout.skip_bad_ids else lookup.layout.features
        return [(feature.key, self.number(lookup, feature.table)) for feature in features]
