"""Prepares a program's update: reads its arguments as tensors, has the C library check them, and encodes new rows.

Nothing changes here. The rules are in ops/native/runtime/update.cpp, and so are the same for a `Predictor`.
"""

import ctypes
import dataclasses
import json
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recexport.batch.conform import host_tensor
from recexport.files.mapped import copying
from recexport.ir.constants import constants
from recexport.ir.graph import Graph
from recexport.ir.lookups import Lookup
from recexport.ir.nodes import is_call, operand, weight_name
from recexport.ops.errors import InputError
from recexport.ops.lookup import LOOKUPS
from recexport.ops.native.library import Change, error_of, library
from recexport.ops.native.tensors import is_describable, packed_weight
from recexport.ops.quantized_bags import ROW_FORMATS
from recexport.ops.tables.layout import Shard, Table
from recexport.ops.tables.rows import shard_matrix
from recexport.runtime.changes import array_of, by_weight, rows_and_values, unknown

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


class _StoredTable(NamedTuple):
    table: Table
    storage: list[str]  # the weight that each number in its shards stands for


class _NewRows(NamedTuple):
    table: str
    numbers: np.ndarray | None  # None for the whole table
    values: Tensor


def _tensor_of(value: Any, what: str) -> Tensor:
    if not (isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta):
        value = torch.from_numpy(np.require(array_of(value, what), requirements=("C", "W")))
    if not is_describable(value):
        raise InputError(f"{what} cannot take values of {value.dtype}{list(value.shape)}")
    return value.detach()


def _host_copy(value: object, name: str, old: Tensor) -> Tensor:
    """A copy of a weight's new value. Floats are rounded to its type, so that the check sees an overflow."""
    new = _tensor_of(value, f"weight {name!r}")
    are_floats = new.is_floating_point() and old.is_floating_point() and new.shape == old.shape
    return torch.empty(new.shape, dtype=old.dtype if are_floats else new.dtype, device="cpu").copy_(new)


def _tables(graph: Graph) -> list[_StoredTable]:
    """The distinct tables that lie in weights, and are not computed from them."""
    found: dict[Hashable, _StoredTable] = {}
    for lookup in map(Lookup.of, graph.lookups()):
        storage = [weight_name(node) or "" for node in lookup.storage]
        for table in lookup.layout.tables:
            shards = tuple(shard for shard in table.shards if shard.rows and shard.dim)
            places = tuple((storage[shard.storage], shard.offset) for shard in shards)
            if places and all(weight for weight, _ in places) and all(shard.scales is None for shard in shards):
                found[table.name, places] = _StoredTable(
                    dataclasses.replace(table, shards=shards, pruning=None), storage
                )
    return list(found.values())


def _packed_by_torch(graph: Graph) -> Iterator[_StoredTable]:
    """The weights that torch's own quantized bags read, as in a portable program, each as a table."""
    for target, format in ROW_FORMATS.items():
        for name in filter(None, (weight_name(operand(node)) for node in graph.calls(target))):
            rows, pitch = graph.weights[name].shape
            shard = Shard(0, rows, format.dim_of(pitch), pitch)
            yield _StoredTable(Table(name, rows, shard.dim, format.name, (shard,), scales_last=True), [name])


def _plan(weights: dict[str, Tensor], tables: Sequence[_StoredTable]) -> dict[str, Any]:
    """A plan of these weights and the tables in them, with no function."""
    numbers, records = {name: number for number, name in enumerate(weights)}, []
    for table, storage in tables:
        shards = []
        for shard in table.shards:
            size = weights[name := storage[shard.storage]].itemsize
            in_bytes = {"constant": numbers[name], "offset": shard.offset * size, "pitch": shard.pitch * size}
            shards.append(vars(shard) | in_bytes)
        # The library has no fp64 rows. It only checks them, which it can do as if they were fp32.
        format = table.format.replace("fp64", "fp32")
        records.append(vars(table) | {"format": format, "shards": shards, "codebook": table.row_format.codebook()})
    whole = [
        {"weight": numbers[name], "offset": 0, "dtype": "uint8", "shape": [weights[name].nbytes]} for name in weights
    ]
    return {"weights": list(weights), "constants": whole, "tables": records, "functions": []}


def _writes(graph: Graph, stored: _StoredTable, new: _NewRows) -> Iterator[Write]:
    table, storage = stored
    rows = torch.arange(table.rows) if new.numbers is None else torch.from_numpy(new.numbers)
    for shard in table.shards:
        weight = graph.weights[storage[shard.storage]]
        for some, floats in zip(rows.split(_ROWS_AT_ONCE), new.values.split(_ROWS_AT_ONCE)):
            local = some.to(floats.device) - shard.first_row
            inside = (local >= 0) & (local < shard.rows)
            columns = floats[inside, shard.first_column : shard.first_column + shard.dim]
            content = table.row_format.encode(columns).view(weight.dtype)
            yield Write(storage[shard.storage], shard, local[inside].to(weight.device), content.to(weight.device))


class Updater:
    """Prepares the updates of one program. `aliases` is its schema's `state_dict`."""

    def __init__(self, aliases: Mapping[str, Any]) -> None:
        self._aliases = aliases
        self._tables: list[_StoredTable] = []  # found at the first update
        # Replaced weights that held a NaN or an infinity, as a mask does, so that a rollback may bring those back.
        self._first: dict[str, Tensor] = {}

    def prepare(
        self, graph: Graph, weights: Mapping[str, Any], tables: Mapping[str, Any] | None, rows: Mapping[str, Any] | None
    ) -> tuple[dict[str, Tensor], list[Write]]:
        """Copies of the new weights, each on the device of the one that it replaces, and the rows to write."""

        def current(name: str) -> Tensor:
            with copying([graph.weights[name]]):
                return graph.weights[name]

        given = by_weight(weights, graph.weights, self._aliases, current, bool(tables or rows))
        fresh = {name: _host_copy(value, name, graph.weights[name]) for name, value in given.items()}
        self._tables = self._tables or _tables(graph)
        named, changes = {each.table.name: each for each in self._tables}, list[_NewRows]()
        for name, numbers, values in rows_and_values(tables, rows):
            if not named:
                cure = "replace its weights instead"
                raise InputError(f"the program has no tables by name, as a portable one has not: {cure}")
            if name not in named:
                raise unknown("table", name, named)
            changes.append(_NewRows(name, numbers, _tensor_of(values, f"table {name!r}")))
        written = {new.table for new in changes}
        touched = [each for each in self._tables if each.table.name in written or fresh.keys() & each.storage]
        self._check(graph, [*touched, *_packed_by_torch(graph)], fresh, changes)
        writes = [write for new in changes for write in _writes(graph, named[new.table], new)]
        return {name: weight.to(graph.weights[name].device) for name, weight in fresh.items()}, writes

    def _check(self, graph: Graph, tables: list[_StoredTable], fresh: dict[str, Tensor], rows: list[_NewRows]) -> None:
        # The library reads only the weights that are replaced, so the others may stay on a GPU.
        old = graph.weights | {name: host_tensor(graph.weights[name].detach()) for name in fresh}
        first = old | {name: self._first[name] for name in fresh.keys() & self._first.keys()}
        given = [(Change(weight=name.encode()), weight) for name, weight in fresh.items()]
        for table, numbers, values in rows:
            change = Change(table=table.encode(), rows=None if numbers is None else numbers.ctypes.data)
            given.append((change, host_tensor(values)))
        for change, values in given:
            ctypes.memmove(change.values, packed_weight(values), ctypes.sizeof(change.values))
        changes, keeps = (Change * len(given))(*(change for change, _ in given)), (ctypes.c_bool * len(old))()
        plan = json.dumps(_plan(old, tables) | {"state_dict": dict(self._aliases)}).encode()
        packed = [b"".join(map(packed_weight, each.values())) for each in (old, first)]
        if status := library().recexport_hosted_check_update(plan, *packed, changes, len(changes), keeps):
            raise error_of(status)
        self._first |= {name: weight for (name, weight), keep in zip(first.items(), keeps) if keep}


def only_looked_up(graph: Graph, name: str) -> bool:
    """Whether nothing but lookups reads this weight, so that no back end holds anything computed from it."""
    (node,) = (node for node in graph.placeholders if weight_name(node) == name)
    folded = constants(graph)  # such as a lookup of positions
    return all(is_call(user, *LOOKUPS) and user not in folded for user in node.users)
