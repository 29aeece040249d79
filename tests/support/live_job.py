"""A job that compares its export with itself, over sharding, pooling, weights and variable batches."""

import itertools
import json
import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from batches import KEYS, Requests
from models import Apply, bag_collection, randomized, sequence_collection
from torchrec import PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import recexport


def live(collection, way, ranks):
    torch.manual_seed(0)
    model = randomized(Apply(lambda self, dense, kjt: self.sparse(kjt)["item"], sparse=collection))
    if way != "data_parallel":
        apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})  # which gets the fused kernel
    given = {"table_wise": [ranks - 1], "column_wise": [list(range(ranks))]}.get(way, [])
    tables = {f"{key}_table": getattr(plans, way)(*given) for key in KEYS}
    plan = plans.construct_module_sharding_plan(
        collection, tables, local_size=ranks, world_size=ranks, device_type="cpu"
    )
    return DistributedModelParallel(model, device=torch.device("cpu"), plan=ShardingPlan({"sparse": plan})).eval()


def job(rank, ranks, folder):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "LOCAL_WORLD_SIZE": str(ranks)}
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    ways, errors = ("table_wise", "row_wise", "column_wise", "data_parallel"), {}
    for way, pooling, is_weighted, has_weights, vbe in itertools.product(ways, ("SUM", "MEAN"), *[(False, True)] * 3):
        if is_weighted and vbe:
            continue  # the two act in different places
        requests = Requests(weighted=has_weights, vbe=vbe)
        name = f"{way} {pooling} is_weighted={is_weighted} weights={has_weights} vbe={vbe}"
        model = live(bag_collection(is_weighted, pooling=PoolingType[pooling]), way, ranks)
        # On a CPU, TorchRec fails on these variable batches. They must give what the batch that they stand for does.
        expand = way == "data_parallel" or (way, pooling) == ("row_wise", "MEAN")
        with torch.no_grad():
            want = model(*requests.draw(5, rank, expand=expand)).clone()
        if (program := recexport.export(model, requests.example())) is not None:
            errors[name] = float((program(*requests.draw(5, rank)) - want).abs().max())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        recexport.export(live(sequence_collection(), "table_wise", ranks), Requests(vbe=True).example())
    if rank == 0:
        report = {"errors": errors, "warnings": [str(warning.message) for warning in caught]}
        (folder / "report.json").write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    ranks = int(sys.argv[1])
    torch.multiprocessing.start_processes(job, (ranks, Path(sys.argv[2])), nprocs=ranks, start_method="fork")
