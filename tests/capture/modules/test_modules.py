"""TorchRec's modules, and torch's own lookups, against eager."""

import pytest
import torch
from batches import KEYS, ROWS, Requests, assert_same
from models import (
    DIM,
    MIXED,
    VBE,
    Apply,
    Case,
    bag_collection,
    check_each_way,
    pooled,
    quantized,
    sequence_collection,
    table_configs,
)
from torch import nn
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    PoolingType,
)
from torchrec.modules import feature_processor, mc_modules
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

import recexport

pytestmark = pytest.mark.exhaustive
EXPAND = {"expand_sequences": True}
SHUFFLED = Requests(keys=("tags", "unused", "user", "item"))


def whole(collection):
    return Apply(lambda self, dense, kjt: self.sparse(kjt), sparse=collection)


def shared_bags():
    return EmbeddingBagCollection(
        [
            EmbeddingBagConfig(ROWS, DIM, name="one", feature_names=["user", "item"]),
            EmbeddingBagConfig(ROWS + 5, 20, name="two", feature_names=["item", "tags"], pooling=PoolingType.MEAN),
            EmbeddingBagConfig(ROWS, DIM, name="three", feature_names=["item"]),
        ]
    )


def shared_sequences():
    tables = [EmbeddingConfig(ROWS, DIM, name=name, feature_names=["item", key]) for name, key in zip("xy", KEYS[::2])]
    return EmbeddingCollection(tables, need_indices=True)


def position_weighted(by_module=False):
    each = {key: PositionWeightedModule(20) for key in KEYS}
    processors = each if by_module else PositionWeightedModuleCollection(dict.fromkeys(KEYS[:2], 20))
    return whole(FeatureProcessedEmbeddingBagCollection(bag_collection(weighted=True), processors))


def quantized_position_weighted():
    return quantized(whole(nn.Sequential(position_weighted().sparse)))  # TorchRec wants it two levels deep


def grouped_position_weights():
    processor = feature_processor.PositionWeightedProcessor(dict.fromkeys(KEYS, 20))
    return whole(nn.Sequential(processor, bag_collection(weighted=True)))


def managed_collision():
    tables, policy = table_configs(rows=12), mc_modules.LFU_EvictionPolicy
    maps = {table.name: mc_modules.MCHManagedCollisionModule(12, torch.device("cpu"), policy(), 1) for table in tables}
    collisions = mc_modules.ManagedCollisionCollection(maps, tables)
    model = whole(ManagedCollisionEmbeddingBagCollection(EmbeddingBagCollection(tables), collisions, True))
    for seed in range(3):
        model(*Requests().draw(8, seed))
    return model


class Head(nn.Linear):
    def forward(self, pooled):
        return super().forward(pooled.values())


def towers():
    each = [EmbeddingTower(bag_collection(keys=keys), Head(DIM * len(keys), 3)) for keys in (KEYS[:1], KEYS[1:])]
    return whole(EmbeddingTowerCollection(each))


class Doubled(EmbeddingBagCollection):
    def forward(self, features):
        return super().forward(features).values() * 2


def hooked():
    collection = bag_collection()
    collection.embedding_bags["item_table"].register_forward_hook(lambda module, args, rows: rows + 1)
    collection.register_forward_hook(lambda module, args, result: result.values().tanh())
    return whole(collection)


def plain_lookups():
    def look_up(self, dense, kjt):
        item = kjt["item"]
        ids, offsets, padded = item.values(), item.offsets(), item.to_padded_dense(4)
        return [
            self.rows(ids),
            self.rows(padded),
            self.mean(ids, offsets[:-1]),
            self.mean(padded),
            self.most(ids, offsets),
            self.total(ids, offsets, item.weights()),
        ]

    return Apply(
        look_up,
        rows=nn.Embedding(ROWS, DIM, padding_idx=0),
        mean=nn.EmbeddingBag(ROWS, DIM, padding_idx=0),
        most=nn.EmbeddingBag(ROWS, DIM, mode="max", include_last_offset=True),
        total=nn.EmbeddingBag(ROWS, DIM, mode="sum", include_last_offset=True),
    )


CASES = {
    "shared_tables_and_features": Case(lambda: whole(shared_bags()), SHUFFLED),
    "weighted_int32": Case(lambda: whole(bag_collection(weighted=True)), Requests(weighted=True, dtype=torch.int32)),
    "sequences": Case(lambda: whole(shared_sequences()), SHUFFLED),
    "quantized_shared": Case(lambda: quantized(whole(shared_bags()), {"two": torch.quint4x2}), SHUFFLED),
    "quantized_sequences": Case(lambda: quantized(whole(sequence_collection()), MIXED), SHUFFLED),
    "vbe_shared": Case(lambda: whole(shared_bags()), VBE),
    "vbe_quantized": Case(
        lambda: quantized(whole(bag_collection(weighted=True)), MIXED), Requests(weighted=True, vbe=True), expand=True
    ),
    "vbe_sequences": Case(lambda: whole(sequence_collection()), VBE),
    "vbe_sequences_expanded": Case(lambda: whole(shared_sequences()), VBE, EXPAND, expand=True),
    "position_weighted": Case(position_weighted),
    "position_weighted_by_module": Case(lambda: position_weighted(by_module=True), VBE, expand=True),
    "position_weighted_quantized": Case(quantized_position_weighted, VBE, expand=True),
    "position_weighted_grouped": Case(grouped_position_weights),
    "managed_collision": Case(managed_collision, Requests(rows=50)),
    "fused": Case(lambda: whole(FusedEmbeddingBagCollection(table_configs(), torch.optim.SGD, {"lr": 0.1}))),
    "towers": Case(towers),
    "subclass": Case(lambda: whole(Doubled(table_configs()))),
    "hooks": Case(hooked, VBE),
    "plain_lookups": Case(plain_lookups, Requests(weighted=True)),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_eager(name):
    check_each_way(CASES[name])


def test_half_precision_tables_are_summed_in_single_precision():
    check_each_way(Case(lambda: whole(bag_collection(data_type=DataType.FP16))), rtol=1e-3, atol=1e-3)


def test_a_model_without_torchrec():
    model = nn.Sequential(nn.Embedding(ROWS, DIM), nn.Flatten(), nn.Linear(3 * DIM, 2)).eval()
    program = recexport.export(model, (torch.randint(ROWS, (1, 3)),))
    ids = torch.randint(ROWS, (70, 3))
    for made in (program, program.compile()):
        assert_same(made(ids), model(ids))
        with pytest.raises(recexport.InputError, match=f"id {ROWS} at position 4 is outside table '0'"):
            made(torch.tensor([[0, 1, 2], [3, ROWS, 4]]))


def test_padding_does_not_hide_a_nan_from_the_maximum_of_a_bag():
    model = nn.EmbeddingBag(5, 2, mode="max", padding_idx=0).eval().requires_grad_(False)
    model.weight[1, 0] = torch.nan
    ids = torch.tensor([[0, 1, 2], [1, 2, 0], [2, 1, 0], [0, 0, 1], [3, 0, 4], [0, 0, 0]])
    program = recexport.export(model, (torch.randint(2, 5, (4, 3)),))
    for made in (program, program.portable(), program.compile()):
        torch.testing.assert_close(made(ids), model(ids), equal_nan=True)


def test_a_collection_is_one_node_and_copies_no_table():
    keys = tuple(f"f{index}" for index in range(200))
    model = pooled(bag_collection(keys=keys))
    program = recexport.export(model, Requests(keys=keys).example(), share_weights=True)
    assert [node.op for node in program.exported_program.graph.nodes].count("call_function") == 1
    held = program._graph.weights
    assert all(held[name].data_ptr() == table.data_ptr() for name, table in model.named_parameters())
