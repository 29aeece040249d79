"""A stage's lookups as launches: one for each batch's lengths, and one for all that read a batch in the same way."""

import itertools
import operator
import struct
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import fx

import recexport.ops.gpu.lookups  # noqa: F401
from recexport.ir.builder import Builder
from recexport.ir.constants import constants
from recexport.ir.graph import Graph
from recexport.ir.lookups import Batch, Lookup
from recexport.ir.nodes import (
    Target,
    argument,
    cat_dim,
    dtype_of,
    is_call,
    operand,
    outputs_of,
    parts_of,
    rank_of,
    shape_of,
    tensor_of,
    value,
    weight_name,
)
from recexport.ops.checks import BAD_LOOKUP
from recexport.ops.gpu.descriptor import Descriptor, Read
from recexport.passes.canonicalize.drop_repeated_checks import drop_repeated_checks

aten, ops, kernels = torch.ops.aten, torch.ops.recexport, torch.ops.recexport_gpu
_BY_SAMPLE = (ops.pooled_lookup.default, ops.padded_lookup.default, ops.single_lookup.default)


def _reads(node: fx.Node) -> list[Read]:
    """One for each feature of the lookup's layout."""
    storage, layout = Lookup.of(node)[:2]
    names = tuple(weight_name(each) or "" for each in storage)
    return [Read(names, layout.tables[f.table], f.key, f.pooling, layout.skip_bad_ids) for f in layout.features]


def _written(node: fx.Node) -> list[Read]:
    return _reads(node) if (feature := argument(node, "feature")) is None else [_reads(node)[feature]]


def _read_unchecked_lengths(node: fx.Node) -> None:
    """Make `node` read the lengths as they came. The scan checks those, and one scan then serves it and their check."""
    batch = Batch.of(node)
    if batch.lengths and is_call(batch.lengths, ops.checked_lengths.default):
        checked = Batch.of(batch.lengths)
        if shape_of(checked.ids) == shape_of(batch.ids) and checked.strides is batch.strides:
            node.replace_input_with(batch.lengths, operand(batch.lengths, "lengths"))


def _has_kernel(graph: Graph, node: fx.Node) -> bool:
    lookup = Lookup.of(node)
    if not all(map(weight_name, lookup.storage)) or isinstance(argument(node, "width"), fx.Node):
        return False
    if is_call(node, *_BY_SAMPLE) and (lookup.batch.strides is None) != (lookup.batch.inverse is None):
        return False
    return all(read.is_addressable(graph.weights) for read in _reads(node))


def _kind(node: fx.Node) -> Hashable:
    """A key that is equal for lookups that can share a launch."""
    if not is_call(node, *_BY_SAMPLE):
        return node
    form = (repr(argument(node, name)) for name in ("width", "padding"))
    return node.target, Batch.of(node), argument(node, "weights"), dtype_of(node), *form


def _side_by_side(members: Sequence[fx.Node]) -> Iterator[tuple[fx.Node | None, list[fx.Node]]]:
    """Group lookups into a launch's results. Those that the model only concatenates become one result."""
    alone = dict.fromkeys(members)
    for cat in dict.fromkeys(user for node in members for user in node.users if is_call(user, aten.cat.default)):
        parts = parts_of(cat) if cat_dim(cat) == rank_of(cat) - 1 else []
        only_there = {part for part in parts if part in alone and len(part.users) == parts.count(part) == 1}
        for joins, neighbours in itertools.groupby(parts, only_there.__contains__):
            if joins and len(run := list(neighbours)) > 1:
                alone = {node: None for node in alone if node not in run}
                yield cat, run
    yield from ((None, [node]) for node in alone)


class _Launches:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._build = graph, Builder(graph)
        self._indexes: dict[Hashable, fx.Node] = {}
        self._word: fx.Node | None = None
        self.descriptors: dict[str, Descriptor] = {}

    def _call(self, target: Target, *args: fx.node.Argument) -> fx.Node:
        return self._build.call(target, *args)

    def _size(self, x: fx.Node, dim: int) -> fx.Node | int:
        size = shape_of(x)[dim]
        return size if isinstance(size, int) else self._call(aten.sym_size.int, x, dim % rank_of(x))

    def _index(self, batch: Batch) -> fx.Node:
        if (key := (shape_of(batch.ids), *batch[1:])) not in self._indexes:
            scanned = self._call(kernels.scan.default, *batch[1:], self._size(batch.ids, 0))
            self._indexes[key] = self._call(operator.getitem, scanned, 0)
            self._word = self._word or self._call(operator.getitem, scanned, 1)
        return self._indexes[key]

    def _launch(self, kernel: Target, *args: fx.node.Argument) -> fx.Node:
        if self._word is None:
            device = tensor_of(self._build.before).device
            self._word = self._build.call(aten.full.default, [1], 0, dtype=torch.int32, device=device)
        launch = self._call(kernel, self._word, *args)
        self._word = self._call(operator.getitem, launch, 1)
        return self._call(operator.getitem, launch, 0)

    def _described(self, results: Sequence[Sequence[Read]], members: Sequence[fx.Node]) -> tuple[fx.Node, Descriptor]:
        written = {read for result in results for read in result}
        checked = dict.fromkeys(read for node in members for read in _reads(node) if read not in written)
        descriptor = Descriptor(results, list(checked), self._graph.weights)
        numbers = descriptor.numbers().to(tensor_of(Batch.of(members[0]).ids).device)
        pieces = self._graph.add_weight(f"pieces_{len(self.descriptors)}", numbers)
        self.descriptors[pieces.meta["weight"]] = descriptor
        return pieces, descriptor

    def _by_sample(self, members: Sequence[fx.Node]) -> None:
        first, results = members[0], list(_side_by_side(members))
        batch, length = Batch.of(first), argument(first, "width")
        pieces, described = self._described([[r for n in run for r in _written(n)] for _, run in results], members)
        assert batch.lengths is not None
        samples = self._size(batch.inverse or batch.lengths, -1)
        leading = [samples] if length is None else [samples, length]
        ends = [self._build.times(*leading, end) for end in itertools.accumulate(described.widths, initial=0)]
        given = pieces, list(described.variant), ends[-1], dtype_of(first), batch.ids, self._index(batch), batch.inverse
        if is_call(first, ops.pooled_lookup.default):
            out = self._launch(kernels.pool.default, *given, samples, argument(first, "weights"))
        else:
            (bits,) = struct.unpack("q", struct.pack("d", argument(first, "padding") or 0.0))
            out = self._launch(kernels.pad.default, *given, samples, length, bits)
        for (cat, run), start, width in zip(results, ends, described.widths):
            part = out
            if len(results) > 1:
                part = self._call(aten.narrow.default, out, 0, start, self._build.times(*leading, width))
            part = self._call(aten.view.default, part, [*leading, width])
            if cat is None:
                run[0].replace_all_uses_with(part)
            elif len(run) == len(parts_of(cat)):
                cat.replace_all_uses_with(part)
            else:
                cat.update_arg(0, [part if x is run[0] else x for x in parts_of(cat) if x not in run[1:]])

    def _rows(self, node: fx.Node) -> None:
        (pieces, described), ids = self._described([_reads(node)], [node]), operand(node, "ids")
        shape = [*(self._size(ids, dim) for dim in range(rank_of(ids))), *described.widths]
        given = pieces, list(described.variant), self._build.times(*shape), dtype_of(node), ids
        node.replace_all_uses_with(self._call(aten.view.default, self._launch(kernels.gather.default, *given), shape))

    def _sequences(self, node: fx.Node) -> None:
        """Launch a sequence lookup. Its node stays, since it binds the symbols for the counts of ids."""
        batch, reads, used = Batch.of(node), _reads(node), outputs_of(node)
        pieces, described = self._described([[read] * (at in used) for at, read in enumerate(reads)], [node])
        index, keys, dtype = self._index(batch), [read.key for read in reads], Lookup.of(node).layout.dtype
        given = self._word, pieces, list(described.variant), dtype, batch.ids, index, keys, described.widths
        node.target, node.args, node.kwargs = kernels.sequences.default, given, {}
        node.meta["val"] = [*value(node), value(self._word)]
        self._word = self._graph.call(node.next, operator.getitem, node, len(reads))

    def _lengths(self, node: fx.Node) -> None:
        batch, key = Batch.of(node), argument(node, "key")
        assert batch.lengths is not None
        source = batch.lengths if key is None else batch.inverse or batch.lengths
        shape = [self._size(source, dim) for dim in (range(rank_of(source)) if key is None else [-1])]
        given = self._index(batch), None if key is None else batch.inverse, key or 0, self._build.times(*shape)
        found = self._launch(kernels.lengths.default, *given, dtype_of(node))
        node.replace_all_uses_with(self._call(aten.view.default, found, shape))
        self._graph.module.graph.erase_node(node)

    def add(self, members: Sequence[fx.Node]) -> None:
        self._build.before = first = members[0]
        if is_call(first, *_BY_SAMPLE):
            self._by_sample(members)
        elif is_call(first, ops.row_lookup.default):
            self._rows(first)
        elif is_call(first, ops.sequence_lookup.default):
            self._sequences(first)
        else:
            self._lengths(first)

    def finish(self) -> None:
        if self._word is not None:
            self._build.before = self._graph.output
            self._call(aten._assert_async.msg, self._call(aten.eq.Scalar, self._word, 0), BAD_LOOKUP)
        self._graph.prune()


def read_counts_at_once(graph: Graph) -> None:
    """The host reads the keys' counts of ids from one copy, and so waits once. Call it when all else is on the GPU."""
    for counts in graph.calls(kernels.count_ids.default):
        picks = [user for user in counts.users if is_call(user, aten.select.int)]
        copy = graph.call(counts.next, aten._to_copy.default, counts, device=torch.device("cpu"))
        for pick in picks:
            pick.replace_all_uses_with(graph.call(pick, aten.select.int, copy, *pick.args[1:]))
    graph.prune()


def launch_lookups(graph: Graph) -> dict[str, Descriptor]:
    """Replace lookups by launches, and their tables by weights that hold addresses. Returns those weights' descriptors.

    A lookup stays if its ids are constant, or its table is computed.
    """
    drop_repeated_checks(graph)
    known, groups = constants(graph), dict[Hashable, list[fx.Node]]()
    lookups = [node for node in graph.lookups() if node not in known and _has_kernel(graph, node)]
    for node in graph.nodes:
        if node in lookups or is_call(node, ops.key_lengths.default, ops.checked_lengths.default):
            _read_unchecked_lengths(node)
            groups.setdefault(_kind(node), []).append(node)
    launches = _Launches(graph)
    for members in groups.values():
        launches.add(members)
    launches.finish()
    return launches.descriptors
