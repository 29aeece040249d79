"""The lookup kernels, as a stage launches them, against a reference that goes bag by bag."""

import dataclasses
import itertools
import random

import pytest
import torch
from batches import KEYS, ROWS, Requests, assert_same
from cut_models import CASES, exported
from kernels import DEVICE, compiled, launches, on_kernels  # noqa: F401
from models import DIM, Apply, bag_collection, dlrm, randomized, sequence_collection
from operators import references
from torch import nn

import recexport
from recexport.backends.aoti.stage import InductorStage
from recexport.backends.base import Settings
from recexport.backends.staged import executable as staged
from recexport.ir.graph import Graph
from recexport.ops.tables.formats import FORMATS, Float
from recexport.ops.tables.layout import Feature, Layout, Pruning, Shard, Table, parse

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("on_kernels")]
ops, IDS = torch.ops.recexport, 11


class Tables(nn.Module):
    """A table for each (format, dim), stored as `options` say, and beside it the plain matrix that it stands for."""

    def __init__(self, kinds, pooling="none", skips=False, **options):
        super().__init__()
        self.stored, self.plain, tables = [], [], []
        for format, dim in kinds:
            tables.append(self.table(FORMATS[format], dim, **options))
        poolings = itertools.cycle(pooling.split())
        # Keys and features are in different orders, one key is read twice, and the last is not read.
        pairs = [*reversed(list(enumerate(range(len(kinds))))), (0, len(kinds) - 1)]
        features = tuple(Feature(key, table, next(poolings)) for key, table in pairs)
        self.layout = Layout(tuple(map(str, range(len(kinds) + 1))), tuple(tables), features, skips)
        for at, tensor in enumerate(self.stored):
            self.register_buffer(f"storage_{at}", tensor)

    def table(self, format, dim, spare=0, row_cuts=(), column_cuts=(), pruning=None, padding_id=None, exponent=(4, 7)):
        format, shards, blocks = format.with_exponent(*exponent), [], []
        for left, right in itertools.pairwise([0, *column_cuts, dim]):
            rows = format.encode(torch.randn(IDS, right - left))
            blocks.append(format.decode(rows, right - left))
            for top, bottom in itertools.pairwise([0, *row_cuts, IDS]):
                unit = format.bits // 8 if isinstance(format, Float) else 1
                own = nn.functional.pad(rows[top:bottom], (0, spare * unit, 1, 0), value=255)
                own = own.view(format.dtype) if isinstance(format, Float) and not spare else own
                shards.append(
                    Shard(len(self.stored), bottom - top, right - left, own.shape[1], own.shape[1], top, left)
                )
                self.stored.append(own)
        matrix = torch.cat(blocks, 1)
        if pruning:
            self.stored.append(mapping := torch.tensor([99, -1, *torch.randint(-1, IDS, [IDS - 1])], dtype=pruning))
            matrix = nn.functional.pad(matrix, (0, 0, 0, 1))[mapping[1:].long()]
        self.plain.append(matrix)
        pruned = pruning and Pruning(len(self.stored) - 1, 1, IDS)
        return Table("t", IDS, dim, format.name, tuple(shards), pruned, padding_id, *exponent)

    def given(self):
        return [getattr(self, f"storage_{at}") for at in range(len(self.stored))], self.layout.dumps()

    def reference(self, monkeypatch):
        """The arguments for a function of `references`."""
        tables = [dataclasses.replace(table, name=str(at)) for at, table in enumerate(self.layout.tables)]
        monkeypatch.setattr(references, "_matrix", lambda _, table: self.plain[int(table.name)].to(self.layout.dtype))
        return [], dataclasses.replace(self.layout, tables=tuple(tables)).dumps()


def batch(keys, samples, longest=6, variable=False, dtype=torch.int64):
    """ids, lengths, weights, strides and inverse."""
    strides = torch.randint(1, samples + 1, [keys]) if variable else None
    lengths = torch.randint(longest + 1, [int(strides.sum())] if variable else [keys, samples], dtype=dtype)
    inverse = torch.stack([torch.randint(rows, [samples]) for rows in strides]) if variable else None
    ids = torch.randint(IDS, [int(lengths.sum())], dtype=dtype)
    return ids, lengths, torch.randn(len(ids)), strides, inverse


def staged_call(tables, function, example):
    """`function(ops, storage, layout, *batch)` as a stage, for batches like the example."""
    present = lambda given: [tensor for tensor in given if tensor is not None]  # noqa: E731

    def forward(*tensors):
        rest = iter(tensors)
        return tuple(function(ops, *tables.given(), *(None if like is None else next(rest) for like in example)))

    tables.forward, dynamic = forward, torch.export.Dim.DYNAMIC
    shapes = [None if tensor is example[3] else {tensor.dim() - 1: dynamic} for tensor in present(example)]
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        graph = Graph.from_exported(torch.export.export(tables, (*present(example),), dynamic_shapes=(tuple(shapes),)))
    stage = InductorStage(graph, DEVICE, Settings())
    assert stage.reads_tables_in_place
    run = stage.bind(graph.weights)
    return lambda *given: [result.cpu() for result in run(*(tensor.to(DEVICE) for tensor in present(given)))]


def check(monkeypatch, tables, function, weighted=False, shapes=((5, 6), (1, 3), (3, 0), (37, 9)), **options):
    def draw(*shape):
        given = batch(len(tables.layout.keys), *shape, **options)
        return (*given[:2], given[2] if weighted else None, *given[3:])

    run = staged_call(tables, function, draw(4, 6))
    for given in itertools.starmap(draw, shapes):
        assert_same(run(*given), function(references, *tables.reference(monkeypatch), *given))
    return run, draw


def pooled(ops, *given):
    return [ops.pooled_lookup(*given)]


def padded(ops, storage, layout, ids, lengths, weights, *variable):
    def of(feature, width, padding):
        return ops.padded_lookup(storage, layout, ids, lengths, *variable, feature, width, padding)

    together = torch.cat([of(1, 3, 0.0), of(0, 3, 0.0)], 2)
    return [of(2, 3, 0.0), together, of(1, 20, -torch.inf), ops.key_lengths(ids, lengths, *variable, 1)]


def sequences(ops, storage, layout, ids, lengths, weights, strides, inverse):
    return ops.sequence_lookup(storage, layout, ids, lengths, strides)


def rows(ops, storage, layout, ids, *_):
    layout = parse(layout)
    return [ops.row_lookup(storage, layout.only([0]).dumps(), ids[:, None].expand(-1, 2))]


EVERY_FORMAT = [(name, 16) for name in FORMATS if name != "fp64"]
THREE = [("fp32", 8), ("int4", 16), ("fp16", 24)]
each_lookup = pytest.mark.parametrize("function", [pooled, padded, sequences])


def tables_for(function, kinds, **options):
    return Tables(kinds, "sum mean max" if function is pooled else "none", **options)


@pytest.mark.parametrize("function", [pooled, padded, sequences, rows])
@pytest.mark.parametrize("spare", [0, 1], ids=["aligned", "not aligned"])
def test_every_format_in_one_launch(function, spare, monkeypatch):
    check(monkeypatch, tables_for(function, EVERY_FORMAT, spare=spare), function, shapes=[(5, 6), (1, 0)])


@each_lookup
@pytest.mark.parametrize("variable", [False, True], ids=["ordinary", "variable"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_batches(function, variable, dtype, monkeypatch):
    check(monkeypatch, tables_for(function, THREE), function, variable=variable, dtype=dtype)


@pytest.mark.parametrize("variable", [False, True], ids=["ordinary", "variable"])
def test_weights(variable, monkeypatch):
    check(monkeypatch, Tables(THREE, "sum mean", padding_id=2), pooled, weighted=True, variable=variable)


@each_lookup
@pytest.mark.parametrize(
    ("kinds", "options"),
    [
        ([("fp32", 1), ("int8", 3), ("bf16", 5), ("int2", 4), ("int4", 6), ("torch_int8", 7), ("fp8", 2)], {}),
        ([("fp32", 4), ("int2", 8), ("fp16", 300), ("int4", 136), ("int8", 8)], {}),
        ([("fp64", 6), ("int8", 4)], {}),
        ([("fp8", 8), ("fp8", 12)], {"exponent": (5, 15)}),
        ([("int8", 40), ("fp32", 48)], {"row_cuts": (3, 3, 7), "column_cuts": (8, 36)}),
        (THREE, {"pruning": torch.int32, "padding_id": 3}),
        (THREE, {"pruning": torch.int64, "row_cuts": (4,)}),
    ],
    ids=["narrow", "wide", "fp64", "exponent", "shards", "pruned", "pruned shards"],
)
def test_tables(function, kinds, options, monkeypatch):
    check(monkeypatch, tables_for(function, kinds, **options), function, shapes=[(5, 6)])


def test_more_bags_than_one_step_of_the_scan_takes(monkeypatch):
    def last_lengths(ops, storage, layout, ids, lengths, *_):
        return [*sequences(ops, storage, layout, ids, lengths, *_), ops.key_lengths(ids, lengths, None, None, 2)]

    tables = Tables(THREE[:2])
    run, lengths = staged_call(tables, last_lengths, (*batch(3, 4)[:2], None, None, None)), torch.rand(3, 11_000) < 0.01
    given = torch.randint(IDS, [int(lengths.sum())]), lengths.long(), None, None, None
    assert_same(run(*given), last_lengths(references, *tables.reference(monkeypatch), *given))


def spoilt(given, rng):
    """Copies of a batch with one number that is wrong, in each of its tensors of integers."""
    for at, tensor in enumerate(given):
        for wrong in (-1, 2**62, -(2**63)) if tensor is not None and not tensor.is_floating_point() else ():
            # The last key's ids are not read, and the first id is of a key that is.
            own = tensor.flatten().index_fill(0, torch.tensor(rng.randrange(tensor.numel()) if at else 0), wrong)
            yield (*given[:at], own.view_as(tensor), *given[at + 1 :])
    yield given[0][:-1], given[1], given[2] if given[2] is None else given[2][:-1], *given[3:]


@each_lookup
@pytest.mark.parametrize("variable", [False, True], ids=["ordinary", "variable"])
def test_a_bad_batch_sets_the_error_word_and_reads_nothing_outside(function, variable, monkeypatch):
    run, draw = check(monkeypatch, tables_for(function, THREE), function, shapes=[], variable=variable)
    given = draw(9, 6)
    for bad in spoilt((*given[:4], None if function is sequences else given[4]), random.Random(0)):
        with pytest.raises(RuntimeError, match="bad batch"):
            run(*bad[:4], given[4] if function is sequences else bad[4])
    run(*given)


@pytest.mark.parametrize("function", [pooled, padded])
def test_a_bad_id_that_reaches_no_result_is_refused_too(function, monkeypatch):
    """It is in a bag that no sample has."""
    run, _ = check(monkeypatch, tables_for(function, THREE[:2]), function, shapes=[], variable=True)
    given = (
        torch.tensor([1, 1, 1, 1]),
        torch.tensor([1, 1, 1, 1]),
        None,
        torch.tensor([2, 1, 1]),
        torch.zeros(3, 2).long(),
    )
    run(*given)
    with pytest.raises(RuntimeError, match="bad batch"):
        run(torch.tensor([1, IDS, 1, 1]), *given[1:])


@each_lookup
def test_skipped_ids(function):
    tables, (ids, lengths, *_) = tables_for(function, THREE, skips=True, pruning=torch.int32), batch(4, 7)
    given = torch.where(torch.rand(len(ids)) < 0.3, ids * 5 - 20, ids), lengths, None, None, None
    assert_same(staged_call(tables, function, given)(*given), function(ops, *tables.given(), *given))


def test_weights_that_are_too_few_are_not_read():
    given = batch(4, 5)
    with pytest.raises(RuntimeError, match="bad batch"):
        staged_call(Tables(THREE, "sum"), pooled, given)(*given[:2], given[2][:3], None, None)


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"dcn", "unconvertible"}))
def test_whole_models(name):
    case, model, program = exported(name)
    fast = compiled(program)
    case.check(lambda *given: fast(*given).cpu(), model, atol=1e-4)
    assert launches(fast)[0].count("scan") == 1 + (name == "vbe_dlrm")
    with pytest.raises(recexport.InputError, match="is outside"):
        fast(*dataclasses.replace(case.requests, rows=10**6).draw(8))


def test_one_id_for_each_sample_is_checked():
    with pytest.raises(recexport.InputError, match="does not fit the model's shapes"):
        compiled(exported("interest")[2])(*Requests().draw(5, longest=9))


def test_collections_that_are_concatenated_are_one_launch():
    def forward(self, dense, kjt):
        return self.head(torch.cat([self.first(kjt).values(), self.second(kjt).values(), dense], 1))

    model = Apply(forward, first=bag_collection(), second=bag_collection(dim=4), head=nn.Linear(3 * DIM + 18, 1))
    fast = compiled(recexport.export(randomized(model), Requests().example()))
    assert launches(fast) == [["scan", "pool"], []]
    assert_same(fast(*Requests().draw(7)).cpu(), model(*Requests().draw(7)))


def test_new_rows_are_all_that_an_update_sends(monkeypatch):
    sent, table_on = [], staged._table_on
    monkeypatch.setattr(
        staged, "_table_on", lambda device, table: sent.append(table) or table_on(device, table).clone()
    )
    model, given = randomized(dlrm()), Requests().draw(40)
    fast = compiled(recexport.export(model, Requests().example()))
    own = randomized(dlrm())
    own.load_state_dict(model.state_dict())
    # The first update of a table copies it, since the model has it too.
    for key, tables_sent in ((KEYS[0], 1), (KEYS[0], 0), (KEYS[1], 1), (KEYS[0], 0)):
        sent.clear()
        rows, values = torch.randperm(ROWS)[:9], torch.randn(9, DIM)
        fast.update(rows={f"{key}_table": (rows, values)})
        own.sparse_arch.embedding_bag_collection.embedding_bags[f"{key}_table"].weight.data[rows] = values
        assert len(sent) == tables_sent
        assert_same(fast(*given).cpu(), own(*given))


@pytest.mark.parametrize("after_a_product", [False, True])
def test_no_index_reaches_rows_of_which_there_are_none(after_a_product):
    """A batch whose lengths are bad has none either, and its error word is read only later."""

    def forward(self, dense, kjt):
        history = self.sparse(kjt)["item"]
        rows = self.mix(history.values()) if after_a_product else history.values()
        return self.mix(rows[history.offsets()[1:] - 1])

    model, good = Apply(forward, sparse=sequence_collection(), mix=nn.Linear(DIM, DIM)), Requests().draw(9)
    fast = compiled(recexport.export(model, good))
    assert_same(fast(*good).cpu(), model(*good))
    good[1].lengths()[0] += 1
    for bad in (good, Requests().draw(3, empty=["item"])):
        with pytest.raises(RuntimeError, match=r"Runtime assertion failed|into an empty tensor"):
            fast._run(*fast.flatten(*bad))
        with pytest.raises(recexport.InputError):
            fast(*bad)
