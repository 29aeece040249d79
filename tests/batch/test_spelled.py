"""The C library reads each spelling of a KeyedJaggedTensor as the reader in torch does, and needs no help from it."""

import random

import pytest
import torch
from batches import KEYS, Requests, assert_same
from models import Apply, bag_collection, randomized
from natively import natively
from torchrec import KeyedJaggedTensor

import recexport
from recexport.batch.conform import conformed_kjt
from recexport.runtime import requests as readers


def respelled(kjt, rng):
    keys = [key for key in kjt.keys() if key != "unread" or rng.random() < 0.5]
    rng.shuffle(keys)
    parts, dtype = [kjt[key] for key in keys], rng.choice([torch.int32, torch.int64, torch.int16])
    lengths = torch.cat([part.lengths() for part in parts]).to(dtype)
    bounds = {"lengths": lengths, "offsets": torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])}
    fields = {name: bounds[name] for name in rng.choice([["lengths"], ["offsets"], bounds])}
    if kjt.weights_or_none() is not None:
        fields["weights"] = torch.cat([part.weights() for part in parts]).to(rng.choice([torch.float32, torch.float64]))
    if kjt.variable_stride_per_key():
        fields["stride_per_key_per_rank"] = [[len(part.lengths())] for part in parts]
        fields["inverse_indices"] = kjt.inverse_indices()[0][::-1], kjt.inverse_indices()[1].flip(0).int()
    return KeyedJaggedTensor(keys, torch.cat([part.values() for part in parts]).to(dtype), **fields)


@pytest.mark.parametrize("mixes_samples", [False, True])
@pytest.mark.parametrize("kind", [{}, {"weighted": True, "dtype": torch.int32}, {"vbe": True}], ids=str)
def test_spellings(kind, mixes_samples, monkeypatch):
    def forward(self, dense, kjt):
        pooled = self.sparse(kjt).values()
        return torch.special.airy_ai(pooled).cumsum(0) if mixes_samples else pooled

    model = randomized(Apply(forward, sparse=bag_collection(weighted="weighted" in kind)))
    fast = natively(recexport.export(model, Requests((*KEYS, "unread"), **kind).example()))
    ports = {port.role: port for port in fast._schema.inputs[1:]}
    monkeypatch.delattr(readers, "conformed_kjt")
    for seed in range(40):
        dense, kjt = Requests(("extra", *KEYS, "unread"), **kind).draw(1 + seed % 5, seed, expand=seed % 3 == 0)
        other = respelled(kjt, random.Random(seed))
        assert_same(fast(dense, other), model(dense, kjt))
        assert_same(fast.flatten(dense, other)[1:], conformed_kjt(other, ports["values"].keys, ports, "kjt", False))
