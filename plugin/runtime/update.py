"""What an update of weights or rows has to write. Everything is checked here, before anything changes."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recexport.files.mapped import copying
from recexport.ir.constants import constants
from recexport.ir.graph import Graph
from recexport.ir.lookups import Lookup
from recexport.ir.nodes import is_call, weight_name
from recexport.ops.checks import first_true
from recexport.ops.errors import InputError
from recexport.ops.lookup import LOOKUPS
from recexport.ops.tables.layout import Shard, Table
from recexport.ops.tables.rows import shard_matrix
from recexport.runtime.changes import array_of, by_weight, caches_fed_by, stale_cache, unknown

_ROWS_AT_ONCE = 1 << 16  # bounds the memory that quantizing a whole table takes


class Write(NamedTuple):
    """Stored rows for one shard in the weight `name`."""

    name: str
    shard: Shard
    rows: Tensor
    content: Tensor

    def apply(self, weight: Tensor) -> None:
        matrix = shard_matrix([weight], Shard(0, self.shard.rows, self.shard.dim, self.shard.pitch, self.shard.offset))
        matrix[self.rows.to(weight.device), : self.content.shape[1]] = self.content.to(weight.device)


def _tensor_of(value: object, what: str) -> Tensor:
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta:
        return value.detach()
    return torch.from_numpy(np.require(array_of(value, what), requirements=("C", "W")))


def replacements(
    graph: Graph, aliases: Mapping[str, Any], given: Mapping[str, Any], has_rows: bool
) -> dict[str, Tensor]:
    """Copies of the weights that are `given`, in the types and on the devices of those that they replace."""

    def current(name: str) -> Tensor:
        with copying([graph.weights[name]]):
            return graph.weights[name]

    found = by_weight(given, graph.weights, aliases, current, has_rows)
    weights = {name: _tensor_of(value, f"weight {name!r}") for name, value in found.items()}
    for name, new in weights.items():
        old = graph.weights[name]
        same_kind = new.dtype == old.dtype or (new.is_floating_point() and old.is_floating_point())
        if new.shape != old.shape or not same_kind:
            raise InputError(f"weight {name!r} is {old.dtype}{list(old.shape)}, not {new.dtype}{list(new.shape)}")
    return {
        name: new.to(graph.weights[name], copy=True, memory_format=torch.contiguous_format)
        for name, new in weights.items()
    }


def refuse_stale_caches(
    graph: Graph, aliases: Mapping[str, Any], fresh: dict[str, Tensor], with_new_rows: Collection[str]
) -> None:
    """Refuse to change a weight that a cache was computed from, unless that is replaced too."""
    given = {*fresh, *with_new_rows}
    for name in sorted(given):
        kept = sorted(caches_fed_by(name, aliases).keys() - given)
        if kept and (name in with_new_rows or not torch.equal(fresh[name], graph.weights[name])):
            raise stale_cache(kept[0], name)


def _table(graph: Graph, name: str) -> tuple[Table, list[str]]:
    """The table of this name, and the names of its lookup's storage."""
    found: dict[str, dict[Hashable, tuple[Table, list[str]]]] = {}
    for lookup in map(Lookup.of, graph.lookups()):
        storage = [weight_name(node) or "" for node in lookup.storage]  # "" for one that is computed
        for table in lookup.layout.tables:
            places = tuple((storage[shard.storage], shard.offset) for shard in table.shards)
            if all(weight for weight, _ in places):
                found.setdefault(table.name, {})[places] = table, storage
    if not found:
        raise InputError("the program has no tables by name, as a portable one has not: replace its weights instead")
    if name not in found:
        raise unknown("table", name, found)
    if len(found[name]) > 1:
        raise InputError(f"{len(found[name])} tables are named {name!r}: replace their weights instead")
    return next(iter(found[name].values()))


def _check_rows(table: Table, rows: Tensor, values: Tensor) -> None:
    what = f"table {table.name!r}"
    if values.shape != (rows.shape[0], table.dim) or not values.is_floating_point():
        raise InputError(
            f"{what} takes floats of shape {[rows.shape[0], table.dim]}, not {values.dtype}{list(values.shape)}"
        )
    if (at := first_true((rows < 0) | (rows >= table.rows))) is not None:
        raise InputError(f"{what}: row {int(rows[at])} at position {at} is outside its {table.rows} rows")
    if rows.unique().shape != rows.shape:
        raise InputError(f"{what}: a row is given twice")
    for some, floats in zip(rows.split(_ROWS_AT_ONCE), values.split(_ROWS_AT_ONCE)):
        exact = floats.to(table.row_format.decoded_dtype)
        if (at := first_true(~(exact.abs() < table.row_format.bound).all(1))) is not None:
            why = f"are not finite, or are too large for {table.format} rows"
            raise InputError(f"{what}: the values of row {int(some[at])} {why}")


def row_writes(graph: Graph, name: str, numbers: np.ndarray | None, given: object) -> Iterator[Write]:
    """Check and encode new values for the rows of a table that have these `numbers`, or for all of it."""
    table, storage = _table(graph, name)
    rows = torch.arange(table.rows) if numbers is None else torch.from_numpy(numbers)
    values = _tensor_of(given, f"table {name!r}")
    _check_rows(table, rows, values)
    for shard in table.shards:
        weight = graph.weights[storage[shard.storage]]
        for some, floats in zip(rows.split(_ROWS_AT_ONCE), values.split(_ROWS_AT_ONCE)):
            local = some.to(floats.device).long() - shard.first_row
            inside = (local >= 0) & (local < shard.rows)
            columns = floats[inside, shard.first_column : shard.first_column + shard.dim]
            content = table.row_format.encode(columns).view(weight.dtype)
            yield Write(storage[shard.storage], shard, local[inside].to(weight.device), content.to(weight.device))


def only_looked_up(graph: Graph, name: str) -> bool:
    """Whether nothing but lookups reads this weight, so that no back end holds anything computed from it."""
    (node,) = (node for node in graph.placeholders if weight_name(node) == name)
    folded = constants(graph)  # such as a lookup of positions
    return all(is_call(user, *LOOKUPS) and user not in folded for user in node.users)
