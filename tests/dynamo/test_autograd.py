"""torch.compile(backend="recexport") under autograd, also with DistributedModelParallel."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from batches import KEYS, ROWS, Requests, assert_same
from models import DIM, Apply, TargetAttention, bag_collection, dlrm, pooled, randomized, table_configs
from paths import SUPPORT
from torch import nn
from torchrec.modules import mc_modules
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

from recexport import InputError

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()


def gradients(run, model, batch):
    model.zero_grad()
    result = run(*batch)
    result.square().mean().backward()
    return result, {name: weight.grad for name, weight in model.named_parameters()}


def position_weighted():
    processor = PositionWeightedModuleCollection(dict.fromkeys(KEYS, 20))
    return pooled(FeatureProcessedEmbeddingBagCollection(bag_collection(weighted=True), processor))


@pytest.mark.parametrize(
    ("make", "requests"),
    [(dlrm, Requests(vbe=True)), (TargetAttention, Requests()), (position_weighted, Requests())],
)
def test_training_follows_eager(make, requests):
    model = randomized(make()).train()
    eager = copy.deepcopy(model)
    run = torch.compile(model, backend="recexport", fullgraph=True, dynamic=True)
    optimizer = torch.optim.SGD([*model.parameters(), *eager.parameters()], lr=0.01)
    for given, plain in zip(requests.edges(), requests.edges(expand=True)):
        assert_same(gradients(run, model, given), gradients(eager, eager, plain), rtol=1e-3, atol=1e-4)
        optimizer.step()
    assert (
        torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 2
    )  # some of torch's gradients treat a batch of 1 apart
    dense, kjt = requests.example()
    kjt.values()[-1] = -1
    with pytest.raises(InputError, match="'tags': id -1"):
        run(dense, kjt)


def fused():
    return pooled(
        FusedEmbeddingBagCollection(table_configs(), torch.optim.SGD, {"lr": 0.5}, device=torch.device("cpu"))
    )


def managed_collision():
    policy = mc_modules.DistanceLFU_EvictionPolicy()
    maps = {
        table.name: mc_modules.MCHManagedCollisionModule(ROWS, torch.device("cpu"), policy, 1)
        for table in table_configs()
    }
    remap = mc_modules.ManagedCollisionCollection(maps, table_configs())
    return Apply(lambda self, dense, kjt: self.sparse(self.remap(kjt)).values(), remap=remap, sparse=bag_collection())


def renormalised():
    return Apply(lambda self, dense, kjt: self.table(kjt.values()), table=nn.Embedding(ROWS, DIM, max_norm=0.5))


@pytest.mark.parametrize("make", [fused, managed_collision, renormalised])
def test_modules_that_change_themselves_still_do(make):
    def trained(wrap):
        torch.manual_seed(0)
        model = randomized(make()).train()
        before, run = copy.deepcopy(model.state_dict()), wrap(model)
        for seed in range(2):
            run(*Requests().draw(5, seed)).sum().backward()
        assert any(not torch.equal(before[name], now) for name, now in model.state_dict().items())
        return model.state_dict()

    assert_same(trained(lambda model: torch.compile(model, backend="recexport")), trained(lambda model: model))


def test_two_ranks_match_the_unsharded_model(tmp_path):
    command = [sys.executable, SUPPORT / "compiled_rank.py", tmp_path / "rendezvous"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen([*command, str(rank)], env=os.environ | loopback, stdout=subprocess.PIPE, text=True)
        for rank in range(2)
    ]
    try:
        said = [rank.communicate(timeout=900)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert all(lines.split()[-2:] == ["table_wise", "row_wise"] for lines in said)
