"""Managed collision, whose maps eager pairs with its tables by position."""

import pytest
import torch
from batches import Requests
from models import DIM, VBE, Apply, Case
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig
from torchrec.inference.modules import quantize_inference_model
from torchrec.modules import mc_embedding_modules, mc_modules
from torchrec.quant import embedding_modules as quant

import recexport

CPU = torch.device("cpu")
TABLES = {"one": ["user"], "two": ["item", "tags"]}


def collided(pooled=True, order=("two", "one")):
    config, collection = (
        (EmbeddingBagConfig, EmbeddingBagCollection) if pooled else (EmbeddingConfig, EmbeddingCollection)
    )
    tables = [config(12, DIM, name=name, feature_names=keys) for name, keys in TABLES.items()]
    maps = {name: mc_modules.MCHManagedCollisionModule(12, CPU, mc_modules.LFU_EvictionPolicy(), 1) for name in order}
    kind = getattr(mc_embedding_modules, f"ManagedCollision{collection.__name__}")
    sparse = kind(collection(tables), mc_modules.ManagedCollisionCollection(maps, tables))
    model = Apply(lambda self, dense, kjt: self.sparse(kjt)[0], sparse=sparse)
    for seed in range(3):
        model(*Requests().draw(8, seed))
    return model


def quantized(pooled):
    model = collided(pooled).eval()
    kind = type(model.sparse)
    mapping = {f"{kind.__module__}.{kind.__name__}": getattr(quant, f"Quant{kind.__name__}")}
    return quantize_inference_model(model, quantization_mapping=mapping)


@pytest.mark.parametrize(
    "case",
    [
        Case(collided),
        *(
            pytest.param(case, marks=pytest.mark.exhaustive)
            for case in (
                Case(lambda: collided(False)),
                Case(lambda: collided(False), VBE, {"expand_sequences": True}, expand=True),
                Case(collided, VBE, expand=True),
                Case(lambda: quantized(True)),
                Case(lambda: quantized(False)),
            )
        ),
    ],
)
def test_maps_in_another_order_than_the_tables(case):
    program = case.export(model := case.build())
    for run in (program, program.compile()):
        case.check(run, model)
    assert recexport.verify(program, model, case.requests.example())
