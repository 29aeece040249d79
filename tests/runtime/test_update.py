"""Replacing a served program's weights, tables and rows."""

import copy
import threading

import pytest
import torch
from batches import ROWS, Requests, assert_same
from models import DIM, MIXED, MODELS, Apply, bag_collection, dlrm, pooled, quantized, randomized
from torchrec import PoolingType
from torchrec.inference.modules import quantize_inference_model

import recexport

BATCH = Requests().draw(40, seed=1)


def each_kind(model, path):
    program = recexport.export(model, Requests().example())
    program.compile().save(path)
    return [program, program.compile(), recexport.load(path)]


def test_new_weights_take_effect_and_reach_nobody_else(tmp_path):
    old, new = randomized(dlrm()), randomized(dlrm())
    before = old(*BATCH)
    for served in each_kind(old, tmp_path / "model.pt2"):
        assert_same(served(*BATCH), before)
        served.update(weights=new.state_dict())
        assert_same(served(*BATCH), new(*BATCH))
        served.save(tmp_path / "new.pt2")
        assert_same(recexport.load(tmp_path / "new.pt2")(*BATCH), new(*BATCH))
    assert_same(old(*BATCH), before)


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
    for served in each_kind(model, tmp_path / "model.pt2"):
        for value in (1.0, 0.0):
            served.update(rows={"item_table": (torch.tensor([2]), torch.full((1, DIM), value))})
            assert_same(served(*BATCH)[:, 2], value * model.sparse(BATCH[1])["user"].sum(1))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"weights": {"over_arch.model.1.weight": torch.zeros(2, 20)}}, r"is torch.float32\[1, 20\], not"),
        ({"weights": {"over_arch.model.1.wieght": torch.zeros(1, 20)}}, "nearest are .'over_arch.model.1.weight'"),
        ({"rows": {"item_table": (torch.tensor([ROWS]), torch.zeros(1, DIM))}}, f"row {ROWS} at position 0"),
        ({"rows": {"item_table": (torch.tensor([1, 1]), torch.zeros(2, DIM))}}, "given twice"),
        ({"rows": {"item_table": (torch.tensor([1]), torch.zeros(1, DIM + 1))}}, "takes floats of shape"),
        ({"rows": {"items": (torch.tensor([1]), torch.zeros(1, DIM))}}, "no table 'items'"),
    ],
)
def test_a_wrong_update_changes_nothing(wrong, message, tmp_path):
    model = MODELS["dlrm"].build()
    served = each_kind(model, tmp_path / "model.pt2")[-1]
    with pytest.raises(recexport.InputError, match=message):
        served.update(tables={"user_table": torch.zeros(ROWS, DIM)}, **wrong)
    assert_same(served(*BATCH), model(*BATCH))


def test_a_call_in_flight_sees_old_or_new_weights_and_never_a_mix(tmp_path):
    model = Apply(
        lambda self, dense, kjt: self.sparse(kjt).values() * self.scale, sparse=bag_collection(pooling=PoolingType.MEAN)
    )
    model.scale = torch.nn.Parameter(torch.ones(1))
    served, batch = each_kind(model, tmp_path / "model.pt2")[-1], Requests().draw(3000)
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
