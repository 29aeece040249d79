"""The values that an update refuses, on a program and in the C library alike."""

import numpy as np
import pytest
import torch
from batches import Requests
from models import MIXED, bag_collection, pooled, quantized
from natively import Function
from torch import nn
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingCollection
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule

import recexport
from recexport.runtime.changes import array_of


def both(model, args, tmp_path):
    (fast := recexport.export(model, args).compile()).save(tmp_path / "model.pt2")
    return fast, recexport.Predictor(tmp_path / "model.pt2")


@pytest.mark.parametrize(
    ("dtype", "too_large"), [(torch.float32, 1e300), (torch.float16, 7e4), (torch.bfloat16, 3.4e38)]
)
def test_a_weight_must_stay_finite(tmp_path, dtype, too_large):
    model = nn.Sequential(nn.Embedding(50, 4, dtype=dtype))
    for served in both(Function(lambda self, ids: self.net(ids).float(), net=model), (torch.arange(3),), tmp_path):
        for bad in (np.nan, np.inf, -np.inf, too_large):
            values = np.ones((50, 4))
            values[49, 3] = bad
            with pytest.raises(recexport.InputError, match=r"'net\.0\.weight' has a new value that is not finite"):
                served.update(weights={"net.0.weight": values})
        served.update(weights={"net.0.weight": np.full((50, 4), 2.0**15)})  # though their sum is not


def test_a_mask_keeps_its_infinities_and_gets_them_back(tmp_path):
    mask, request = torch.tensor([0, -torch.inf, 0]), {"args_0": np.zeros((1, 3), np.float32)}
    for served in both(Function(lambda self, x: (x + self.mask).softmax(1), mask=mask), (torch.ones(2, 3),), tmp_path):
        for bad in ([-np.inf, 0, 0], [0, np.inf, 0], [0, np.nan, 0]):
            with pytest.raises(recexport.InputError, match="not finite"):
                served.update(weights={"mask": np.array(bad)})
        for good in (mask + 1, torch.zeros(3), torch.ones(3), mask):
            served.update(weights={"mask": good})
            np.testing.assert_allclose(served.predict(request)["output"][0], good.softmax(0), rtol=1e-6)


@pytest.mark.parametrize("formats", [MIXED, dict.fromkeys(MIXED, torch.float16), dict.fromkeys(MIXED, torch.float32)])
def test_a_quantized_tables_bytes_must_stay_finite(tmp_path, formats):
    model = quantized(pooled(bag_collection()), formats)
    state = {name: array_of(value, name) for name, value in model.state_dict().items()}
    for served in both(model, Requests().example(), tmp_path):
        for table in formats:
            broken = state[name := f"sparse.embedding_bags.{table}.weight"].copy()
            broken.view(np.uint8)[9, :4] = 0xFF
            with pytest.raises(recexport.InputError, match=f"{table}': the values of row 9 are not finite"):
                served.update(weights=state | {name: broken})
        served.update(weights=state)


def test_a_portable_programs_int8_rows_must_stay_finite():
    portable = recexport.export(quantized(pooled(bag_collection()), MIXED), Requests().example()).portable()
    portable.update(weights=(weights := portable.weights()))
    weights["stacked_int8x8_rows"][9, -4:] = 0xFF
    with pytest.raises(recexport.InputError, match="the values of row 9 are not finite"):
        portable.update(weights=weights)


def test_a_collision_map_must_be_sorted(tmp_path):
    def build():
        tables = [EmbeddingConfig(8, 4, "t", feature_names=["a"])]
        maps = {"t": MCHManagedCollisionModule(8, torch.device("cpu"), LFU_EvictionPolicy(), 1)}
        own = ManagedCollisionEmbeddingCollection(EmbeddingCollection(tables), ManagedCollisionCollection(maps, tables))
        return Function(lambda self, kjt: self.sparse(kjt)[0]["a"].values(), sparse=own).eval()

    kjt, trained = KeyedJaggedTensor(["a"], torch.arange(10, 16), lengths=torch.ones(6).long()), build()
    name, free = next(name for name in trained.state_dict() if "raw_ids" in name), 2**63 - 1
    two_ranks = trained.state_dict() | {name: torch.tensor([10, 12, 14, free, 11, 13, 15, free])}
    trained.load_state_dict(two_ranks)
    for served in both(build(), (kjt,), tmp_path):
        with pytest.raises(recexport.InputError, match="is not sorted"):
            served.update(weights=two_ranks)
        served.update(weights=trained.state_dict())
        (got,) = served.predict({"a": kjt.values().numpy()}).values()
        assert np.array_equal(got, trained(kjt).detach())


def test_an_update_of_only_what_is_never_read(tmp_path):
    model = Function(lambda self, x: self.used(x), used=nn.Linear(2, 1), head=nn.Linear(2, 1))
    for served in both(model, (torch.ones(2, 2),), tmp_path):
        with pytest.raises(recexport.InputError, match=r"does not read 'head\.bias'"):
            served.update(weights={"head.bias": np.ones(1)})
        served.update(weights={"head.bias": np.ones(1), "used.bias": np.ones(1)})
        assert served.predict({"args_0": [[0.0, 0.0]]})["output"].item() == 1


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2fnuz], ids=str)
def test_a_weight_of_an_unusual_type_must_stay_finite(dtype):
    model = Function(lambda self, x: x * self.scale.to(torch.complex128).real, scale=torch.ones(2).to(dtype))
    program = recexport.export(model, (torch.ones(3, 2),))
    with pytest.raises(recexport.InputError, match="'scale' has a new value that is not finite"):
        program.update(weights={"scale": torch.tensor([1, torch.nan]).to(dtype)})
    program.update(weights={"scale": torch.tensor([2.0, 4.0]).to(dtype)})
    assert program(torch.ones(1, 2)).tolist() == [[2, 4]]


def test_rows_of_a_float64_table_keep_their_precision():
    model = Function(lambda self, ids: self.table(ids), table=nn.Embedding(5, 2, dtype=torch.float64))
    program = recexport.export(model, (torch.arange(3),))
    with pytest.raises(recexport.InputError, match="row 5 at position 0 is outside its 5 rows"):
        program.update(rows={"table": ([5], np.ones((1, 2)))})
    program.update(rows={"table": ([4], [[0.1, 1 / 3]])})
    assert program(torch.tensor([4])).tolist() == [[0.1, 1 / 3]]


def test_a_quantized_table_gets_its_own_nans_back(tmp_path):
    model = quantized(pooled(bag_collection()), MIXED)
    sound = {name: array_of(value, name).copy() for name, value in model.state_dict().items()}
    array_of(model.state_dict()[name := "sparse.embedding_bags.item_table.weight"], name)[0, :4] = 0xFF
    first = {name: array_of(value, name).copy() for name, value in model.state_dict().items()}
    assert not np.array_equal(first[name], sound[name])
    kjt = KeyedJaggedTensor(Requests().keys, torch.ones(6).long(), lengths=torch.ones(6).long())
    for served in both(model, (torch.ones(2, 6), kjt), tmp_path):
        for state in (sound, sound, first):
            served.update(weights=state)


def test_new_rows_do_not_leave_a_cached_number_stale(tmp_path):
    class Normalized(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.EmbeddingBag(5, 2)

        def prepare(self):
            self.norm = self.table.weight.norm().item()
            return self

        def forward(self, ids):
            return self.table(ids) / self.norm

    for served in both(Normalized().prepare(), (torch.ones(3, 2).long(),), tmp_path):
        with pytest.raises(recexport.InputError, match=r"'norm' may have been computed from 'table\.weight'"):
            served.update(rows={"table": ([1], np.ones((1, 2)))})
