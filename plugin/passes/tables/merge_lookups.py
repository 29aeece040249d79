"""Merges the lookups of a model that has an `nn.Embedding` or an `nn.EmbeddingBag` for each field into one."""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import fx

from recexport.decomps.lookup import gathered_storage
from recexport.ir.builder import Builder, CannotBuild, binds_a_size
from recexport.ir.constants import constants
from recexport.ir.graph import Graph
from recexport.ir.lookups import Lookup
from recexport.ir.matmuls import is_matmul
from recexport.ir.nodes import argument, dtype_of, is_call, operand, rank_of, shape_of, tensor_of, weight_name
from recexport.ir.views import Size, spans_of, symbolic_dims
from recexport.ops.checks import BAD_BATCH
from recexport.ops.lookup import LOOKUPS
from recexport.ops.tables.layout import Feature, Layout, Table
from recexport.ops.tables.rows import first_row_of

aten = torch.ops.aten
_ROWS, _BAGS = torch.ops.recexport.row_lookup.default, torch.ops.recexport.pooled_lookup.default
_FEWEST = 3  # two lookups cost no more than concatenating their ids and splitting their results


def _early(graph: Graph) -> set[fx.Node]:
    """The nodes that can run ahead of every lookup and layer."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        is_late = is_call(node, *LOOKUPS) or is_matmul(node) or binds_a_size(node)
        if not is_late and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def _matrix(lookup: Lookup) -> fx.Node | None:
    """The matrix of floats that holds the table, if its rows can be gathered as they are."""
    table = lookup.layout.tables[0]
    matrix = lookup.storage[table.shards[0].storage]
    is_plain = gathered_storage(list(map(tensor_of, lookup.storage)), table) and dtype_of(matrix).is_floating_point
    return matrix if is_plain else None


def _kind(node: fx.Node, stacked: bool) -> Hashable:
    """A key that is equal for lookups that can be merged, or None for a lookup that cannot be."""
    storage, layout, batch, weights = lookup = Lookup.of(node)
    if len(layout.keys) > 1 or len(layout.features) > 1 or len(layout.tables) > 1 or batch.strides is not None:
        return None
    if not all(map(weight_name, storage)) or (matrix := _matrix(lookup)) is None or not layout.tables[0].rows:
        return None
    common = (node.target, layout.skip_bad_ids, layout.dtype, tensor_of(matrix).device, tensor_of(batch.ids).device)
    if batch.lengths is not None:
        return *common, shape_of(batch.lengths), weights and dtype_of(weights)
    if stacked:
        return *common, shape_of(batch.ids), matrix
    is_one_each = symbolic_dims(shape_of(batch.ids)) == 1 == sum(size != 1 for size in shape_of(batch.ids))
    return (*common, shape_of(batch.ids)) if is_one_each else None


def _hoist(nodes: Iterable[fx.Node], before: fx.Node) -> None:
    """Move these nodes, and what they need, ahead of `before`."""
    needed, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in needed and before < node:
            needed.add(node)
            pending += node.all_input_nodes
    for node in sorted(needed):
        before.prepend(node)


def _require(build: Builder, holds: fx.Node, otherwise: str) -> None:
    build.graph.call(build.before, aten._assert_async.msg, build.call(aten.all.default, holds), BAD_BATCH + otherwise)


def _side_by_side(build: Builder, ids: Sequence[fx.Node]) -> fx.Node:
    """The ids stacked along a new last dimension, as int64. Adjacent columns of one matrix are just a slice of it."""
    columns = [operand(each) if is_call(each, aten.reshape.default) else each for each in ids]
    shape = (*shape_of(ids[0]), len(ids))
    if all(is_call(each, aten.slice.Tensor, aten.select.int) for each in columns):
        starts = [argument(each, "start" if is_call(each, aten.slice.Tensor) else "index") for each in columns]
        source = operand(columns[0])
        *leading, width = shape_of(source)
        same = all(operand(each) is source and argument(each, "dim") in (-1, len(leading)) for each in columns)
        single = all(is_call(each, aten.select.int) or shape_of(each)[-1] == 1 for each in columns)
        known = isinstance(width, int) and isinstance(starts[0], int) and starts[0] >= 0
        if same and single and known and starts == list(range(starts[0], starts[0] + len(starts))):
            whole = build.slice(source, len(leading), starts[0], starts[0] + len(starts))
            return build.cast(build.reshape(whole, shape), torch.int64)
    return build.cat([build.cast(build.reshape(each, (*shape[:-1], 1)), torch.int64) for each in ids], -1)


def _gathered(build: Builder, lookups: Sequence[Lookup]) -> fx.Node:
    """One gather from the matrix that holds all the tables. Each id is first checked against its own table."""
    tables, matrix = [lookup.layout.tables[0] for lookup in lookups], _matrix(lookups[0])
    assert matrix is not None
    ids, layout = _side_by_side(build, [lookup.batch.ids for lookup in lookups]), lookups[0].layout
    limits, firsts = (
        build.graph.add_weight(f"{weight_name(matrix)}_{name}", torch.tensor(numbers).to(tensor_of(ids).device))
        for name, numbers in (
            ("limits", [table.rows for table in tables]),
            ("firsts", [first_row_of(table.shards[0]) for table in tables]),
        )
    )
    good = build.call(
        aten.logical_and.default, build.call(aten.ge.Scalar, ids, 0), build.call(aten.lt.Tensor, ids, limits)
    )
    if not layout.skip_bad_ids:
        _require(build, good, f"an id of one of {len(tables)} tables is outside its table")
    rows = build.reshape(build.call(aten.add.Tensor, build.call(aten.mul.Tensor, ids, good), firsts), [_count(ids)])
    found = build.cast(build.call(aten.index_select.default, matrix, 0, rows), layout.dtype)
    if layout.skip_bad_ids:
        found = build.call(aten.where.self, build.reshape(good, [_count(ids), 1]), found, build.scalar(0, found))
    return build.reshape(found, (*shape_of(ids)[:-1], len(tables) * tables[0].dim))


def _count(x: fx.Node) -> Size:
    return math.prod(shape_of(x))


def _joined_layout(lookups: Sequence[Lookup]) -> tuple[list[fx.Node], Layout]:
    storage = list(dict.fromkeys(node for lookup in lookups for node in lookup.storage))
    tables: dict[Table, int] = {}
    features = []
    for key, lookup in enumerate(lookups):
        (table,), (feature,) = lookup.layout.tables, lookup.layout.features
        shard = dataclasses.replace(table.shards[0], storage=storage.index(lookup.storage[table.shards[0].storage]))
        table = dataclasses.replace(table, shards=(shard,))
        if lookup.batch.lengths is None:  # a bag would leave out the padding id's row
            table, feature = dataclasses.replace(table, padding_id=None), dataclasses.replace(feature, pooling="sum")
        features.append(Feature(key, tables.setdefault(table, len(tables)), feature.pooling))
    keys = tuple(lookup.layout.keys[0] for lookup in lookups)
    return storage, Layout(keys, tuple(tables), tuple(features), lookups[0].layout.skip_bad_ids)


def _pooled(build: Builder, lookups: Sequence[Lookup]) -> fx.Node:
    """One lookup with a key for each of `lookups`. Plain ids become bags of one."""
    (storage, layout), given = _joined_layout(lookups), [lookup.batch.ids for lookup in lookups]
    options: dict[str, fx.node.Argument] = {"dtype": torch.int64, "device": tensor_of(given[0]).device}
    parts = [build.cast(build.reshape(each, [_count(each)]), torch.int64) for each in given]
    own = [build.cast(lookup.batch.lengths, torch.int64) for lookup in lookups if lookup.batch.lengths is not None]
    weights = [lookup.weights for lookup in lookups if lookup.weights is not None]

    def counts(vectors: Sequence[fx.Node]) -> fx.Node:
        return build.cat([build.call(aten.full.default, [1], build.size(_count(x)), **options) for x in vectors], 0)

    # Without these checks, one table's bags could reach into the ids or the weights of the next.
    if own:
        lengths = build.cat(own, 0)
        adds_up = build.call(aten.eq.Tensor, build.call(aten.sum.dim_IntList, lengths, [1]), counts(parts))
        _require(build, adds_up, "the lengths of a table's bags do not add up to its ids")
    else:
        lengths = build.call(aten.full.default, [len(parts), build.size(_count(given[0]))], 1, **options)
    if weights and list(map(shape_of, weights)) != list(map(shape_of, parts)):
        _require(build, build.call(aten.eq.Tensor, counts(weights), counts(parts)), "each id needs one weight")
    joined = build.cat(weights, 0) if weights else None
    return build.call(_BAGS, storage, layout.dumps(), build.cat(parts, 0), lengths, joined, None, None)


def merge_lookups(graph: Graph) -> int:
    """Made one lookup of the lookups that have a table each."""
    early, known = _early(graph), constants(graph)
    candidates = [node for node in graph.calls(_ROWS, _BAGS) if node not in known]
    candidates = [node for node in candidates if early.issuperset(node.all_input_nodes)]
    stacked = any(
        table.rows < shape_of(lookup.storage[table.shards[0].storage])[0]
        for lookup in map(Lookup.of, candidates)
        for table in lookup.layout.tables
    )
    groups: dict[Hashable, list[fx.Node]] = {}
    for node in candidates:
        groups.setdefault(_kind(node, stacked), []).append(node)
    count, build = 0, Builder(graph)
    for kind, nodes in groups.items():
        if kind is None or len(nodes) < _FEWEST:
            continue
        lookups, build.before = list(map(Lookup.of, nodes)), nodes[0]
        _hoist((source for node in nodes for source in node.all_input_nodes), nodes[0])
        spans = spans_of(lookup.layout.dims[0] for lookup in lookups)
        try:
            merged = (_gathered if stacked and is_call(nodes[0], _ROWS) else _pooled)(build, lookups)
            last = rank_of(merged) - 1
            parts = [
                build.reshape(build.slice(merged, last, *span), shape_of(node)) for node, span in zip(nodes, spans)
            ]
        except CannotBuild:
            continue
        for node, part in zip(nodes, parts):
            node.replace_all_uses_with(part)
        count += 1
    return count
