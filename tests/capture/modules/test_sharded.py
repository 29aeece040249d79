"""Models from shard_quant_model, against the quantized model that was sharded."""

import copy

import pytest
import torch
from batches import KEYS, Requests
from expecttest import assert_expected_inline
from models import VBE, Apply, Case, bag_collection, each_way, quantized, sequence_collection
from torchrec.distributed import global_settings, quant_embedding, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.inference.modules import DEFAULT_SHARDERS, shard_quant_model
from torchrec.quant.embedding_modules import quant_prep_enable_quant_state_dict_split_scale_bias

import recexport
from recexport.testing import snapshot

PLANS = {
    "table_wise": lambda index: sharding_plan.table_wise(index % 2, device="cpu", compute_kernel="quant"),
    "row_wise": lambda index: sharding_plan.row_wise(compute_kernel="quant"),
    "column_wise": lambda index: sharding_plan.column_wise([0, 1], compute_kernel="quant"),
}
PLANS["mixed"] = lambda index: list(PLANS.values())[index](index)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(global_settings, "PROPOGATE_DEVICE", True)
    # TorchRec offers column-wise sequences on accelerators alone, though nothing in their shards needs one.
    stock = quant_embedding.create_infer_embedding_sharding

    def any_sharding(kind, *args):
        return quant_embedding.InferCwSequenceEmbeddingSharding(*args) if kind == "column_wise" else stock(kind, *args)

    monkeypatch.setattr(quant_embedding, "create_infer_embedding_sharding", any_sharding)


def build(is_pooled, dim):
    torch.manual_seed(0)
    collection = bag_collection(dim=dim) if is_pooled else sequence_collection(dim=dim)
    quant_prep_enable_quant_state_dict_split_scale_bias(collection)
    return quantized(Apply(lambda self, dense, kjt: self.sparse(kjt), sparse=collection))


def sharded(plan, is_pooled=True, dim=256):
    model = build(is_pooled, dim)
    state = {name: value.clone() for name, value in model.state_dict().items() if ".tbes." not in name}
    tables = {f"{key}_table": plan(index) for index, key in enumerate(KEYS)}
    sharder = DEFAULT_SHARDERS[not is_pooled]
    own = sharding_plan.construct_module_sharding_plan(model.sparse, tables, sharder, 2, 2, "cpu")
    model, _ = shard_quant_model(model, 2, "cpu", "cpu", sharding_plan=ShardingPlan({"sparse": own}))
    model.load_state_dict(state, strict=False)  # sharding copies no weights
    return model


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("is_pooled", [True, False], ids=["pooled", "sequence"])
def test_each_plan_on_a_variable_batch(plan, is_pooled):
    case = Case(None, VBE, {"expand_sequences": True}, expand=True)
    for made in each_way(case.export(sharded(PLANS[plan], is_pooled))):
        case.check(made, build(is_pooled, 256))


def test_a_table_wise_plan_keeps_its_devices_kernels_and_order():
    model, case = sharded(PLANS["table_wise"], dim=8), Case(None)
    program = case.export(model)
    case.check(program, model)
    assert program(*Requests().example()).keys() == model(*Requests().example()).keys() == ["user", "tags", "item"]
    assert "item (sum)\n      rows 0:30, columns 0:8 on rank 1, cpu, kernel quant" in program.explain()
    assert_expected_inline(
        snapshot(program),
        """\
input dense: f32[s0, 6]
input kjt_values: i64[s1]
input kjt_lengths: i64[3, s2]
pooled_lookup: f32[s2, 24] = recexport.pooled_lookup([sparse.tbes.0.weights_host, sparse.tbes.1.weights_host], <user tags item: sum of int8[30, 8]>, kjt_values, kjt_lengths)
return pooled_lookup""",
    )


def test_new_rows_reach_the_right_shards():
    case, values = Case(None), torch.randn(30, 256)
    for plan in ("row_wise", "column_wise"):
        fast = case.export(sharded(PLANS[plan], is_pooled=False)).compile()
        fast.update(tables={"item_table": values})
        dense, kjt = Requests().draw(50)
        torch.testing.assert_close(fast(dense, kjt)["item"].values(), values[kjt["item"].values()], atol=0.03, rtol=0)


def test_a_kernel_that_cannot_be_served_names_its_table():
    model = sharded(PLANS["table_wise"], dim=8)
    (infos,) = model.sparse.sharding_type_device_group_to_sharding_infos().values()
    infos[1].param_sharding = copy.copy(infos[1].param_sharding)
    infos[1].param_sharding.compute_kernel = "key_value"
    with pytest.raises(recexport.ExportError, match="table 'item_table' has the compute kernel 'key_value'"):
        recexport.export(model, Requests().example())
