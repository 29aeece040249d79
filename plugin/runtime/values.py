"""Values that an update must not bring. ops/native/runtime/values.cpp has the same rules."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from recexport.batch.schema import dtype_name
from recexport.ir.graph import Graph
from recexport.ir.lookups import Lookup
from recexport.ir.nodes import operand, weight_name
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


class _Floats(NamedTuple):
    """Some of a weight's floats, as a matrix."""

    of: Callable[[Tensor], Tensor]
    table: str | None = None  # whose rows those of the matrix are
    first_row: int = 0


def _in_shard(table: Table, shard: Shard) -> _Floats:
    def of(weight: Tensor) -> Tensor:
        return table.row_format.parts(shard_matrix([weight], replace(shard, storage=0)), shard.dim)[-1]

    return _Floats(of, table.name, shard.first_row)


def _held_as_bytes(graph: Graph) -> dict[str | None, dict[Shard | None, _Floats]]:
    """For each weight, the floats in the tables that it holds: their values, or else their scales and biases."""
    found: dict[str | None, dict[Shard | None, _Floats]] = defaultdict(dict)
    for lookup in map(Lookup.of, graph.lookups()):
        for table in lookup.layout.tables:
            for shard in table.shards if isinstance(table.row_format, Float | RowwiseInteger) else ():
                if shard.rows and shard.scales is None:
                    found[weight_name(lookup.storage[shard.storage])][shard] = _in_shard(table, shard)
    for node in graph.calls(torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default):  # in a portable program
        name = weight_name(operand(node))
        found[name][None] = _Floats(lambda rows: rows[:, -8:].flatten().clone().view(torch.float32).view(-1, 2), name)
    return found


class Values:
    """The checks on one program's new weights."""

    def __init__(self) -> None:
        # Replaced weights that held a NaN or an infinity, as a mask does, so that a rollback may bring those back.
        self._first: dict[str, Tensor] = {}

    def check(self, graph: Graph, fresh: dict[str, Tensor]) -> None:
        """Raise unless these may replace the graph's weights, whose types and shapes they have."""
        in_bytes = _held_as_bytes(graph) if any(given.dtype == torch.uint8 for given in fresh.values()) else {}
        for name, given in fresh.items():
            if given.is_floating_point() or given.is_complex():
                self._check_finite(graph, name, given, _Floats(lambda weight: weight.reshape(-1, 1)))
            elif given.dtype == torch.uint8:
                for floats in in_bytes[name].values():
                    self._check_finite(graph, name, given, floats)
            elif _COLLISION_MAP in name and (given[1:] < given[:-1]).any():
                raise InputError(
                    f"the managed-collision map {name!r} is not sorted, as one from several ranks is not: load the "
                    "state into the unsharded model, which sorts it, and give that model's state_dict"
                )

    def _check_finite(self, graph: Graph, name: str, given: Tensor, floats: _Floats) -> None:
        old = floats.of(first := self._first.get(name, graph.weights[name]))
        if (at := _first_new_non_finite(floats.of(given), old)) is not None:
            if floats.table is not None:
                raise InputError(f"table {floats.table!r}: the values of row {floats.first_row + at} are not finite")
            kind = dtype_name(given.dtype)
            raise InputError(f"weight {name!r} has a new value that is not finite, or is too large for {kind}")
        if _first_new_non_finite(old, None) is not None:
            self._first[name] = first
