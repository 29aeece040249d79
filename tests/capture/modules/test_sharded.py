"""Models from shard_quant_model, against the quantized model that was sharded."""

import copy

import pytest
import torch
from batches import KEYS, Requests
from expecttest import assert_expected_inline
from models import VBE, Apply, Case, bag_collection, each_way, quantized, sequence_collection, table_configs
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig
from torchrec.distributed import global_settings, quant_embedding, sharding_plan
from torchrec.distributed.mc_modules import InferManagedCollisionCollectionSharder
from torchrec.distributed.quant_embeddingbag import QuantManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.inference.modules import DEFAULT_SHARDERS, shard_quant_model
from torchrec.modules import mc_modules
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)
from torchrec.quant.embedding_modules import (
    QuantManagedCollisionEmbeddingBagCollection,
    QuantManagedCollisionEmbeddingCollection,
    quant_prep_enable_quant_state_dict_split_scale_bias,
)

import recexport
from recexport.testing import snapshot

pytestmark = pytest.mark.exhaustive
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


@pytest.mark.parametrize("plan", PLANS)
def test_a_sharded_state_dict_updates_the_program(plan):
    case, old, new = Case(None), sharded(PLANS[plan]), sharded(PLANS[plan])
    fast = case.export(old).compile()
    fast.update(weights={name: weight.zero_() for name, weight in fast.weights().items()})
    new(*case.requests.example())  # which adds buffers
    fast.update(weights=new.state_dict())
    case.check(fast, build(True, 256))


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


def test_a_plan_that_names_no_kernel():
    model = sharded(lambda index: sharding_plan.table_wise(index % 2, device="cpu"))
    case = Case(None, Requests())
    case.check(case.export(model), build(True, 256))


def with_collisions(is_pooled, kind):
    """Sharded over two ranks, with a map on each that holds some of the ids."""
    tables = table_configs(EmbeddingBagConfig if is_pooled else EmbeddingConfig, KEYS[:2], dim=16, rows=32)
    cpu, policy = torch.device("cpu"), mc_modules.LFU_EvictionPolicy
    maps = {
        table.name: mc_modules.MCHManagedCollisionModule(32, cpu, policy(), 1, input_hash_size=64)
        if kind == "sorted"
        else HashZchManagedCollisionModule(32, cpu, 4, input_hash_size=32 * (kind == "hashed"), is_inference=True)
        for table in tables
    }
    collisions = mc_modules.ManagedCollisionCollection(maps, tables)
    if is_pooled:
        floats = ManagedCollisionEmbeddingBagCollection(EmbeddingBagCollection(tables), collisions)
        quantized_kind = QuantManagedCollisionEmbeddingBagCollection
        sharders = QuantManagedCollisionEmbeddingBagCollectionSharder, DEFAULT_SHARDERS[0]
    else:
        floats = ManagedCollisionEmbeddingCollection(EmbeddingCollection(tables), collisions, True)
        quantized_kind = QuantManagedCollisionEmbeddingCollection
        sharders = quant_embedding.QuantManagedCollisionEmbeddingCollectionSharder, DEFAULT_SHARDERS[1]
    floats.qconfig = torch.ao.quantization.QConfig(
        *(torch.ao.quantization.PlaceholderObserver.with_args(dtype=dtype) for dtype in (torch.float32, torch.qint8))
    )
    model = Apply(lambda self, dense, kjt: self.sparse(kjt)[0], sparse=quantized_kind.from_float(floats))
    sharder = sharders[0](sharders[1], InferManagedCollisionCollectionSharder())
    by_rows = {table.name: PLANS["row_wise"](0) for table in tables}
    plan = sharding_plan.construct_module_sharding_plan(model.sparse, by_rows, sharder, 2, 2, "cpu")
    model, _ = shard_quant_model(
        model, 2, "cpu", "cpu", sharders=[sharder], sharding_plan=ShardingPlan({"sparse": plan})
    )
    for tbe in model.sparse.tbes_configs():
        for codes, scales in tbe.split_embedding_weights():
            codes.random_(256), scales.view(torch.float16).uniform_(0, 0.01)
    for modules in model.sparse._managed_collision_collection._managed_collision_modules_per_rank:
        for module in modules.values():
            if kind == "sorted":
                module._mch_sorted_raw_ids[:-1] = torch.randperm(64)[:15].sort().values
            else:
                module._hash_zch_identities.random_(64)
    return model.eval()


@pytest.mark.parametrize("kind", ["sorted", "hashed", "hashed from any id"])
@pytest.mark.parametrize("is_pooled", [True, False], ids=["pooled", "sequence"])
def test_managed_collision(is_pooled, kind):
    model, case = with_collisions(is_pooled, kind), Case(None, Requests(KEYS[:2], rows=32 if kind == "hashed" else 90))
    for made in each_way(case.export(model)):
        case.check(made, model)
