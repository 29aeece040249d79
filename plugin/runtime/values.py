"""Values that an update must not bring. ops/native/runtime/values.cpp has the same rules."""

from collections.abc import Iterator

import torch
from torch import Tensor

from recexport.ir.graph import Graph
from recexport.ir.lookups import Lookup
from recexport.ir.nodes import weight_name
from recexport.ops.checks import first_true
from recexport.ops.errors import InputError
from recexport.ops.tables.formats import Float, RowwiseInteger
from recexport.ops.tables.layout import Shard, Table
from recexport.ops.tables.rows import shard_matrix

_ELEMENTS_AT_ONCE = 1 << 20  # bounds the memory that a check takes
_COLLISION_MAP = "_mch_sorted_raw_ids"  # which TorchRec searches by bisection, and sorts when it loads one


def _blocks(floats: Tensor) -> tuple[Tensor, ...]:
    return floats.split(max(_ELEMENTS_AT_ONCE // floats.shape[1], 1))


def _first_new_non_finite(given: Tensor, first: Tensor | None) -> int | None:
    """The first row of a matrix with a NaN or an infinity that `first` does not have in that place."""
    start = 0
    for number, block in enumerate(_blocks(given)):
        # A sum is finite only if its terms are, and takes no memory. float8 has none of its own.
        if not (block := block if block.itemsize > 1 else block.float()).sum().isfinite():
            is_new = ~block.isfinite()
            if first is not None:
                old = _blocks(first)[number].to(block.dtype)
                is_new &= ~((block == old) | (block.isnan() & old.isnan()))
            if (at := first_true(is_new.any(1))) is not None:
                return start + at
        start += len(block)
    return None


class Values:
    """The checks on one program's new weights."""

    def __init__(self) -> None:
        # Replaced weights that held a NaN or an infinity, as a mask does, so that a rollback may bring those back.
        self._first: dict[str, Tensor] = {}

    def check(self, graph: Graph, fresh: dict[str, Tensor]) -> None:
        """Raise unless these may replace the graph's weights, whose types and shapes they have."""
        shards = _shards_held_as_bytes(graph)
        for name, given in fresh.items():
            if _COLLISION_MAP in name and (given[..., 1:] < given[..., :-1]).any():
                raise InputError(
                    f"the managed-collision map {name!r} is not sorted, as one from several ranks is not: load the "
                    "state into the unsharded model, which sorts it, and give that model's state_dict"
                )
            first = self._first.get(name, graph.weights[name])
            for (table, new), (_, old) in zip(_floats(given, shards.get(name)), _floats(first, shards.get(name))):
                if (at := _first_new_non_finite(new, old)) is not None:
                    raise InputError(
                        f"table {table[0].name!r}: the values of row {table[1].first_row + at} are not finite"
                        if table
                        else f"weight {name!r} has a new value that is not finite, or is too large for "
                        + str(given.dtype).removeprefix("torch.")
                    )
                if _first_new_non_finite(old, None) is not None:
                    self._first[name] = first


def _shards_held_as_bytes(graph: Graph) -> dict[str, dict[tuple[Table, Shard], None]]:
    shards: dict[str, dict[tuple[Table, Shard], None]] = {}
    for lookup in map(Lookup.of, graph.lookups()):
        for table in lookup.layout.tables:
            for shard in table.shards:
                if (name := weight_name(lookup.storage[shard.storage])) and graph.weights[name].dtype == torch.uint8:
                    shards.setdefault(name, {})[table, shard] = None
    return shards


def _floats(
    weight: Tensor, shards: dict[tuple[Table, Shard], None] | None
) -> Iterator[tuple[tuple[Table, Shard] | None, Tensor]]:
    """A weight's floats as matrices: its values, or for each shard in its bytes, the values or the scale and bias."""
    if weight.is_floating_point() or weight.is_complex():
        yield None, weight.reshape(-1, 1)
    for table, shard in shards or ():
        if isinstance(table.row_format, Float | RowwiseInteger) and shard.scales is None and shard.rows:
            rows = shard_matrix([weight] * (shard.storage + 1), shard)
            yield (table, shard), table.row_format.parts(rows, shard.dim)[-1]
