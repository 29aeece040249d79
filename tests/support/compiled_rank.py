"""One of two gloo ranks that run a compiled DistributedModelParallel beside the unsharded model."""

import copy
import datetime
import sys

import torch
import torch.distributed as dist
from batches import KEYS, WIDTH, Requests, assert_same
from models import DIM, bag_collection, randomized
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM

from recexport.dynamo import aot

SPARSE, RATE, CPU = "sparse_arch.embedding_bag_collection", 0.05, torch.device("cpu")
PLANS = {"table_wise": lambda at: sharding_plan.table_wise(at % 2), "row_wise": lambda at: sharding_plan.row_wise()}


def sharded(whole, placement):
    model, sharder = copy.deepcopy(whole), EmbeddingBagCollectionSharder()
    _apply_optimizer_in_backward(torch.optim.SGD, model.get_submodule(SPARSE).parameters(), {"lr": RATE})
    tables = {f"{key}_table": placement(at) for at, key in enumerate(KEYS)}
    plan = sharding_plan.construct_module_sharding_plan(model.get_submodule(SPARSE), tables, sharder, 2, 2, "cpu")
    model = DistributedModelParallel(model, device=CPU, plan=ShardingPlan({SPARSE: plan}), sharders=[sharder])
    for name, held in model.state_dict().items():
        for shard in held.local_shards() if name.startswith(SPARSE) else ():
            first, rows = shard.metadata.shard_offsets[0], shard.metadata.shard_sizes[0]
            shard.tensor.detach().copy_(whole.state_dict()[name][first : first + rows])
    return model


def record(name, codes):
    compile_graph = getattr(aot, name)
    setattr(aot, name, lambda module, *rest: codes.append(module.code) or compile_graph(module, *rest))


def check(rank, placement):
    torch.manual_seed(0)
    # Over a megabyte of dense weights, so that DistributedDataParallel splits the graph between its buckets.
    whole = DLRM(randomized(bag_collection()), WIDTH, [12, DIM], [600, 600, 1]).train()
    model = sharded(whole, placement)
    run = torch.compile(model, backend="recexport", dynamic=True)
    dense = [weight for name, weight in model.named_parameters() if SPARSE not in name]
    optimizer = torch.optim.SGD([*dense, *whole.parameters()], lr=RATE)
    for step, size in enumerate((4, 7, 3)):
        batches = [Requests().draw(size, seed=2 * step + other) for other in range(2)]
        found, wanted = run(*batches[rank]), [whole(*batch) for batch in batches]
        assert_same(found, wanted[rank], rtol=1e-3, atol=1e-4)
        optimizer.zero_grad()
        found.square().mean().backward()
        torch.cat(wanted).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        batch = Requests().draw(6, seed=rank)
        assert_same(run.eval()(*batch), whole(*batch), rtol=1e-3, atol=1e-4)


def main(rendezvous, rank):
    patience = datetime.timedelta(minutes=10)
    dist.init_process_group("gloo", f"file://{rendezvous}", patience, world_size=2, rank=rank)
    training, inference = [], []
    record("for_training", training)
    record("for_inference", inference)
    for name, placement in PLANS.items():
        check(rank, placement)
        print(name)
    for codes in (training, inference):
        assert "".join(codes).count("nn.linear(") >= 5
        assert not any(word in "".join(codes) for word in ("fbgemm", "c10d", "lookup"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
