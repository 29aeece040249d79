"""A tiny model, which `recexport doctor` exports, compiles and runs."""

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM


def smallest_model() -> tuple[nn.Module, tuple[object, ...]]:
    keys = ["user", "item"]
    tables = [EmbeddingBagConfig(10, 8, name=f"{key}_table", feature_names=[key]) for key in keys]
    kjt = KeyedJaggedTensor(keys, torch.tensor([1, 2, 3, 4, 5]), lengths=torch.tensor([1, 2, 2, 0]))
    return DLRM(EmbeddingBagCollection(tables), 4, [8], [8, 1]).eval(), (torch.randn(2, 4), kjt)
