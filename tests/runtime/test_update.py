"""Replacing a served program's weights, tables and rows."""

import copy
import threading

import numpy as np
import pytest
import torch
from batches import ROWS, Requests, assert_same, columns_of
from models import DIM, MIXED, MODELS, Apply, bag_collection, dlrm, pooled, quantized, randomized
from torch import nn
from torchrec import PoolingType
from torchrec.inference.modules import quantize_inference_model

import recexport
from recexport.runtime.changes import array_of

BATCH = Requests().draw(40, seed=1)


class Called(recexport.Predictor):
    """Called like the model."""

    def __call__(self, dense, kjt):
        (scores,) = self.predict(columns_of(dense, kjt) | {"dense_features": dense}).values()
        return torch.from_numpy(scores)


def each_kind(model, path):
    program = recexport.export(model, Requests().example())
    program.compile().save(path)
    return [program, program.compile(), Called(path), recexport.load(path)]


def test_new_weights_take_effect_and_reach_nobody_else(tmp_path):
    old, new = randomized(dlrm()), randomized(dlrm())
    before = old(*BATCH)
    for served in each_kind(old, tmp_path / "model.pt2"):
        assert_same(served(*BATCH), before)
        served.update(weights=new.state_dict())
        assert_same(served(*BATCH), new(*BATCH))
        if not isinstance(served, Called):
            served.save(tmp_path / "new.pt2")
            assert_same(recexport.load(tmp_path / "new.pt2")(*BATCH), new(*BATCH))
        if type(served) not in (Called, recexport.Program):
            assert_same(Called(tmp_path / "new.pt2")(*BATCH), new(*BATCH))
    assert_same(old(*BATCH), before)


class Tied(nn.Module):
    """Its `state_dict` has counters, a layer under two names, a head that only training reads, and quantized tables."""

    def __init__(self):
        super().__init__()
        self.sparse, self.norm, self.unread = bag_collection(), nn.BatchNorm1d(6), nn.Linear(2, 2)
        self.first = self.second = nn.Linear(6, 6)
        self.norm(torch.randn(9, 6))

    def forward(self, dense, kjt):
        return torch.cat([self.second(self.norm(self.first(dense)).relu()), self.sparse(kjt).values()], 1)


@pytest.mark.parametrize("as_arrays", [False, True])
def test_a_whole_state_dict(tmp_path, as_arrays):
    old, new = quantized(Tied(), MIXED), quantized(Tied(), MIXED)
    state = {name: array_of(value, name) if as_arrays else value for name, value in new.state_dict().items()}
    for served in each_kind(old, tmp_path / "model.pt2"):
        with pytest.raises(recexport.InputError, match=r"'first\.bias' and 'second\.bias' are one tensor"):
            served.update(weights=state | {"second.bias": state["first.bias"] + 1})
        with pytest.raises(recexport.InputError, match=r"item_table\.weight' is uint8\[30, 16\], not"):
            served.update(weights=state | {"sparse.embedding_bags.item_table.weight": torch.zeros(ROWS, DIM)})
        assert_same(served(*BATCH), old(*BATCH))
        served.update(weights=state)
        assert_same(served(*BATCH), new(*BATCH))
        for name in ("first.bias", "second.bias"):
            served.update(weights={name: new.first.bias.data.normal_()})
            assert_same(served(*BATCH), new(*BATCH))


def test_a_portable_program_refuses_the_tables_of_a_state_dict():
    portable = recexport.export(model := randomized(dlrm()), Requests().example()).portable()
    with pytest.raises(recexport.InputError, match="no weight"):
        portable.update(weights=model.state_dict())


def test_asking_for_the_weights_costs_no_copy_of_a_table(tmp_path):
    served = each_kind(randomized(dlrm()), tmp_path / "model.pt2")[-1]
    before = dict(served._graph.weights)
    served.weights()
    served.update(rows={"item_table": (np.array([1], np.uint8), np.ones((1, DIM)))})
    assert all(weight.data_ptr() == before[name].data_ptr() for name, weight in served._graph.weights.items())


@pytest.mark.parametrize("bad", [np.nan, -np.inf, 1e5, 1e300])
def test_rows_that_a_table_cannot_hold(tmp_path, bad):
    model, values = quantized(pooled(bag_collection()), MIXED), np.zeros((2, DIM))
    values[1, 3] = bad
    for served in each_kind(model, tmp_path / "model.pt2"):
        for table in MIXED:
            with pytest.raises(recexport.InputError, match=f"{table}': the values of row 9 are not finite"):
                served.update(rows={table: ([4, 9], values)})
        assert_same(served(*BATCH), model(*BATCH))


def test_rows_are_written_without_changing_the_model_or_the_file(tmp_path):
    model = randomized(pooled(bag_collection()))
    before, changed = model(*BATCH), copy.deepcopy(model)
    for served in each_kind(model, tmp_path / "model.pt2"):
        changed.load_state_dict(model.state_dict())
        for rows in (torch.tensor([3, 0]), torch.tensor([ROWS - 1])):
            values = torch.randn(len(rows), DIM)
            served.update(rows={"item_table": (rows, values)})
            changed.sparse.embedding_bags["item_table"].weight.data[rows] = values
            assert_same(served(*BATCH), changed(*BATCH))
    assert_same(model(*BATCH), before)
    assert_same(recexport.load(tmp_path / "model.pt2")(*BATCH), before)


def test_a_program_made_from_an_updated_one_keeps_its_own_rows():
    program = recexport.export(randomized(pooled(bag_collection())), Requests().example())
    program.update(tables={"item_table": torch.ones(ROWS, DIM)})
    fast = program.compile()
    before = fast(*BATCH)
    program.update(tables={"item_table": torch.zeros(ROWS, DIM)})
    assert_same(fast(*BATCH), before)
    assert not program(*BATCH)[:, DIM : 2 * DIM].any()


def test_float_tables_are_quantized_as_torchrec_does(tmp_path):
    new = randomized(pooled(bag_collection()))
    tables = {name: bag.weight.clone() for name, bag in new.sparse.embedding_bags.items()}
    want = quantize_inference_model(new, per_table_weight_dtype=MIXED)(*BATCH)
    for served in each_kind(quantized(pooled(bag_collection()), MIXED), tmp_path / "model.pt2"):
        served.update(tables=tables)
        assert_same(served(*BATCH), want)


def test_a_table_that_the_dense_part_also_reads_is_updated_there(tmp_path):
    def tied(self, dense, kjt):
        return self.sparse(kjt)["user"] @ self.sparse.embedding_bags["item_table"].weight.t()

    model = randomized(Apply(tied, sparse=bag_collection()))
    with pytest.raises(recexport.InputError, match="among its stacked tables"):
        name = "sparse.embedding_bags.item_table.weight"
        recexport.export(model, Requests().example()).portable().update(weights={name: torch.ones(ROWS, DIM)})
    for served in each_kind(model, tmp_path / "model.pt2"):
        for value in (1.0, 0.0):
            served.update(rows={"item_table": (torch.tensor([2]), torch.full((1, DIM), value))})
            assert_same(served(*BATCH)[:, 2], value * model.sparse(BATCH[1])["user"].sum(1))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"weights": {"over_arch.model.1.weight": torch.zeros(2, 20)}}, r"float32\[1, 20\], not"),
        ({"weights": {"over_arch.model.1.wieght": torch.zeros(1, 20)}}, "nearest are .'over_arch.model.1.weight'"),
        ({"rows": {"item_table": (torch.tensor([ROWS]), torch.zeros(1, DIM))}}, f"row {ROWS} at position 0"),
        ({"rows": {"item_table": (torch.tensor([1, 1]), torch.zeros(2, DIM))}}, "given twice"),
        ({"rows": {"item_table": (torch.tensor([1]), torch.zeros(1, DIM + 1))}}, "takes floats of shape"),
        ({"rows": {"item_table": ([1], torch.full((1, DIM), torch.nan))}}, "row 1 are not finite"),
        ({"rows": {"item_table": ([1.0], torch.zeros(1, DIM))}}, "vector of integers"),
        ({"rows": {"item_table": ([1], torch.zeros(2, DIM))}}, "takes floats of shape"),
        ({"rows": {"item_table": torch.zeros(2, DIM)}}, "a pair of row numbers and values"),
        ({"weights": {"over_arch.model.1.bias": torch.ones(1).to_sparse()}}, "not an array of numbers"),
        ({"weights": {"over_arch._extra_state": {}}}, "export has fixed"),
        ({"weights": {"over_arch.model.1.bias": None}}, "not an array of numbers"),
        ({"rows": {"items": (torch.tensor([1]), torch.zeros(1, DIM))}}, "no table 'items'"),
    ],
)
def test_a_wrong_update_changes_nothing(wrong, message, tmp_path):
    model = MODELS["dlrm"].build()
    for served in each_kind(model, tmp_path / "model.pt2")[-2:]:
        with pytest.raises(recexport.InputError, match=message):
            served.update(tables={"user_table": torch.zeros(ROWS, DIM)}, **wrong)
        assert_same(served(*BATCH), model(*BATCH))


@pytest.mark.parametrize("kind", [-2, -1], ids=["Predictor", "load"])
def test_a_call_in_flight_sees_old_or_new_weights_and_never_a_mix(tmp_path, kind):
    model = Apply(
        lambda self, dense, kjt: self.sparse(kjt).values() * self.scale, sparse=bag_collection(pooling=PoolingType.MEAN)
    )
    model.scale = torch.nn.Parameter(torch.ones(1))
    served, batch = each_kind(model, tmp_path / "model.pt2")[kind], Requests().draw(3000)
    seen, done = set(), threading.Event()

    def fill(number):
        tables = {f"{key}_table": torch.full((ROWS, DIM), number) for key in Requests().keys}
        served.update(weights={"scale": torch.tensor([number])}, tables=tables)

    def call():
        while not done.is_set():
            seen.add(tuple(served(*batch).round().unique().tolist()))

    fill(2.0)
    callers = [threading.Thread(target=call) for _ in range(3)]
    for caller in callers:
        caller.start()
    for turn in range(60):
        fill(2.0 + turn % 2)
    done.set()
    for caller in callers:
        caller.join()
    assert seen and seen <= {(0.0, 4.0), (0.0, 9.0)}
