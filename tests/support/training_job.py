"""A job of two gloo ranks. It exports and checkpoints, and test_ranks.py judges what it wrote."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from batches import KEYS, WIDTH, Requests
from models import DIM, Apply, TargetAttention, bag_collection, dlrm, pooled, randomized
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchrec.distributed import DistributedModelParallel, ShardingEnv
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import recexport
import recexport.training
from recexport.capture.distributed import chunks
from recexport.capture.distributed.modules import local_shards

PLANS = {
    "table_wise": [plans.table_wise(1), plans.table_wise(0), plans.table_wise(1)],
    "row_wise": [plans.row_wise()] * 3,
    "mixed": [plans.column_wise([1, 0]), plans.data_parallel(), plans.row_wise()],
}
REQUESTS = Requests()


class Ranker(nn.Module):
    """A pooled and a sequence collection."""

    def __init__(self):
        super().__init__()
        self.dlrm, self.attention = dlrm(), TargetAttention()

    def forward(self, dense, kjt):
        return self.dlrm(dense, kjt), self.attention(dense, kjt)


def position_weighted():
    weights = PositionWeightedModuleCollection(dict.fromkeys(KEYS, 20))
    sparse = FeatureProcessedEmbeddingBagCollection(bag_collection(weighted=True), weights)
    return Apply(lambda self, dense, kjt: self.sparse(kjt)["item"], sparse=sparse)


def by_position():
    return Apply(
        lambda self, dense, kjt: self.head(self.bags(dense, kjt)),
        bags=pooled(bag_collection()),
        head=nn.Linear(len(KEYS) * DIM, 1),
    )


def trained(make):
    """The same model in every process."""
    torch.manual_seed(0)
    return randomized(make())


def sharded(make, plan, paths, env=None):
    model = trained(make)
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    embeddings = [weight for name, weight in model.named_parameters() if name.endswith("_table.weight")]
    apply_optimizer_in_backward(torch.optim.SGD, embeddings, {"lr": 0.1})  # which gets them the fused kernel
    tables = {f"{key}_table": way for key, way in zip(KEYS, PLANS[plan])}
    sizes = {"local_size": 2, "world_size": 2, "device_type": "cpu"}
    parts = {path: plans.construct_module_sharding_plan(model.get_submodule(path), tables, **sizes) for path in paths}
    dmp = DistributedModelParallel(model, env, torch.device("cpu"), ShardingPlan(parts))
    for name, weight in dmp.state_dict().items():
        for (row, column), shard in local_shards(weight).items() if name.endswith("_table.weight") else ():
            shard.detach().copy_(weights[name][row : row + shard.shape[0], column : column + shard.shape[1]])
    return dmp.eval()


def error_of(call):
    try:
        call()
    except (recexport.ExportError, ValueError) as error:
        return str(error)


def job(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    chunks.BLOCK = 7 * DIM  # so that a shard is several blocks, and the last is short
    example, seen = REQUESTS.example(), {"got_program": []}

    def keep(name, program):
        seen["got_program"].append(program is not None)
        if program is not None:
            program.save(folder / f"{name}.pt2")

    # TorchRec's sharded sequence lookup crashes on a CPU, so these models are never called.
    paths = ["dlrm.sparse_arch.embedding_bag_collection", "attention.sparse"]
    for plan in PLANS:
        dmp = sharded(Ranker, plan, paths)
        dcp.save({"model": dmp.state_dict(), "step": 3}, checkpoint_id=folder / plan)
        keep(plan, recexport.export(dmp, example))
    keep("quantized", recexport.training.export(dmp, example, quantize=torch.quint4x2))
    keep("part", recexport.export(dmp.module.attention, example))

    mesh = init_device_mesh("cpu", (2,))
    env = ShardingEnv(2, rank, dist.group.WORLD, output_dtensor=True)
    env.device_mesh = mesh
    dmp = sharded(position_weighted, "row_wise", ["sparse"], env)
    keep("position_weighted", recexport.export(dmp, example))

    for plan in ("table_wise", "mixed"):
        dmp = sharded(by_position, plan, ["bags.sparse"])
        optimizer = torch.optim.SGD(dmp.module.head.parameters(), 0.1)

        def step(seed, dmp=dmp, optimizer=optimizer):
            optimizer.zero_grad()
            dmp.train()(*REQUESTS.draw(4, seed + rank)).sum().backward()
            optimizer.step()
            with torch.no_grad():
                return dmp.eval()(*example)

        seen[f"{plan} before"] = step(10)
        seen[f"{plan} order"] = dmp.module.bags.sparse(example[1]).wait().keys()
        program = recexport.export(dmp, example)
        seen[f"{plan} after"] = step(20)
        keep(f"{plan}_by_position", program)

    seen["bad precision"] = error_of(lambda: recexport.training.export(dmp, example, quantize={"nope": torch.int8}))
    seen["bad example"] = error_of(lambda: recexport.export(dmp, (torch.zeros(2, WIDTH), object())))
    seen["after errors"] = step(30)

    dmp.module.bags.sparse.module_sharding_plan["user_table"].compute_kernel = "key_value"
    seen["key-value kernel"] = error_of(lambda: recexport.export(dmp, example))
    dmp = sharded(by_position, "row_wise", ["bags.sparse"])
    fully_shard(dmp.module.head, mesh=mesh)
    seen["FSDP"] = error_of(lambda: recexport.export(dmp, example))
    torch.save(seen, folder / f"rank{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(job, (Path(sys.argv[1]),), nprocs=2, start_method="fork")
