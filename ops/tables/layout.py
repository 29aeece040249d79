"""The static description of a lookup: its tables, where their rows lie, and which key reads which.

A lookup operator takes it as one JSON string beside a list of storage tensors, so the graph holds one
node however many tables there are. Saved files hold that string: add fields with defaults, and rename none.
"""

import dataclasses
import functools
import json
from dataclasses import dataclass
from typing import Any

import torch

from recexport.ops.tables.formats import BY_DTYPE, FORMATS, Format

UNNAMED = "(unnamed)"  # a plain embedding's table and key, until a pass names them


@dataclass(frozen=True)
class Shard:
    """A rectangle of a table. `offset` and `pitch` count elements of the flattened storage tensor."""

    storage: int
    rows: int
    dim: int
    pitch: int
    offset: int = 0
    first_row: int = 0
    first_column: int = 0
    scales: int | None = None  # a storage of [rows, 2] fp16 that holds scale and bias apart from the codes
    placement: str = ""  # the device and compute kernel that a sharding plan gave it


@dataclass(frozen=True)
class Pruning:
    """A map from `ids` ids to rows, at `offset` in a storage of integers. An id that maps to -1 reads zeros."""

    storage: int
    offset: int
    ids: int


@dataclass(frozen=True)
class Table:
    name: str
    rows: int
    dim: int
    format: str  # a key of FORMATS
    shards: tuple[Shard, ...]
    pruning: Pruning | None = None
    padding_id: int | None = None  # left out of its bag, and gets no gradient
    exponent_bits: int = 4  # of fp8
    exponent_bias: int = 7
    scales_last: bool = False  # whether integer rows are laid out as torch's are. Only the native engine makes these.

    @property
    def row_format(self) -> Format:
        found = FORMATS[self.format].with_exponent(self.exponent_bits, self.exponent_bias)
        return found.with_scales_last() if self.scales_last else found

    @property
    def id_limit(self) -> int:
        return self.pruning.ids if self.pruning else self.rows


@dataclass(frozen=True)
class Feature:
    """One key of the batch read through one table."""

    key: int
    table: int
    pooling: str = "none"  # or "sum", "mean", "max"


@dataclass(frozen=True)
class Layout:
    keys: tuple[str, ...]
    tables: tuple[Table, ...]
    features: tuple[Feature, ...]
    skip_bad_ids: bool = False

    @property
    def dims(self) -> list[int]:
        return [self.tables[feature.table].dim for feature in self.features]

    @property
    def dtype(self) -> torch.dtype:
        """The type of the result. Narrower tables are widened as they are read."""
        is_wide = any(FORMATS[table.format].decoded_dtype == torch.float64 for table in self.tables)
        return torch.float64 if is_wide else torch.float32

    def only(self, features: list[int]) -> "Layout":
        """The same lookup for some of its features."""
        kept = [self.features[index] for index in features]
        number = {table: new for new, table in enumerate(dict.fromkeys(feature.table for feature in kept))}
        return dataclasses.replace(
            self,
            tables=tuple(self.tables[table] for table in number),
            features=tuple(dataclasses.replace(feature, table=number[feature.table]) for feature in kept),
        )

    def dumps(self) -> str:
        return json.dumps(self, default=_fields_that_differ, separators=(",", ":"))


def _fields_that_differ(part: Any) -> dict[str, object]:
    fields = dataclasses.fields(part)
    return {field.name: getattr(part, field.name) for field in fields if getattr(part, field.name) != field.default}


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Layout:
    def table(shards: list[dict[str, Any]], pruning: dict[str, int] | None = None, **fields: Any) -> Table:
        pruned = Pruning(**pruning) if pruning else None
        return Table(shards=tuple(Shard(**shard) for shard in shards), pruning=pruned, **fields)

    found = json.loads(text)
    return Layout(
        keys=tuple(found["keys"]),
        tables=tuple(table(**fields) for fields in found["tables"]),
        features=tuple(Feature(**fields) for fields in found["features"]),
        skip_bad_ids=found.get("skip_bad_ids", False),
    )


def float_table(name: str, storage: int, rows: int, dim: int, dtype: torch.dtype, padding_id: int | None) -> Table:
    """A table that is a whole [rows, dim] tensor."""
    return Table(name, rows, dim, BY_DTYPE[dtype].name, (Shard(storage, rows, dim, pitch=dim),), padding_id=padding_id)
