"""A job that compares its export with itself, over sharding, pooling, weights and variable batches."""

import itertools
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from batches import KEYS, ROWS, Requests
from models import DIM, Apply, bag_collection, pooled, randomized, sequence_collection
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import recexport
import recexport.training

# Each table's features, pooling and sharding. Beside a row-wise mean, TorchRec divides the other tables' results too.
MIXED_PLANS = [
    [(["user"], "SUM", "table_wise"), (["item"], "SUM", "data_parallel"), (["tags"], "MEAN", "table_wise")],
    [(["user"], "SUM", "column_wise"), (["item"], "MEAN", "row_wise"), (["tags"], "MEAN", "table_wise")],
    [(["user"], "SUM", "table_wise"), (["item"], "MEAN", "row_wise"), (["tags"], "SUM", "row_wise")],
    [(["user", "item"], "MEAN", "row_wise"), (["item"], "SUM", "row_wise"), (["tags"], "SUM", "row_wise")],
]


def mixed(tables):
    return EmbeddingBagCollection(
        [
            EmbeddingBagConfig(ROWS, DIM, f"{name}_table", feature_names=keys, pooling=PoolingType[pooling])
            for name, (keys, pooling, _) in zip(KEYS, tables)
        ]
    )


def live(collection, ways, ranks, read=lambda result: result["item"]):
    torch.manual_seed(0)
    model, tables = randomized(Apply(lambda self, dense, kjt: read(self.sparse(kjt)), sparse=collection)), {}
    for key, weight, way in zip(KEYS, model.parameters(), [ways] * len(KEYS) if isinstance(ways, str) else ways):
        if way != "data_parallel":
            apply_optimizer_in_backward(torch.optim.SGD, [weight], {"lr": 0.1})  # which gets the fused kernel
        given = {"table_wise": [ranks - 1], "column_wise": [list(range(ranks))]}.get(way, [])
        tables[f"{key}_table"] = getattr(plans, way)(*given)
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
    for at, (tables, has_weights) in enumerate(itertools.product(MIXED_PLANS, (False, True))):
        model = live(mixed(tables), [way for _, _, way in tables], ranks, lambda result: result.values())
        requests, checkpoint = Requests(weighted=has_weights), folder / f"checkpoint{at}"
        with torch.no_grad():
            want = model(*requests.draw(5, rank)).clone()
        dcp.save(model.state_dict(), checkpoint_id=checkpoint)
        if (program := recexport.export(model, requests.example())) is not None:
            sharding = json.loads(json.dumps(recexport.training.sharding_of(model)))
            given = {"checkpoint": checkpoint, "sharding": sharding}
            later = recexport.training.export(pooled(mixed(tables)).eval(), requests.example(), **given)
            for name, run in {"live": program, "checkpoint": later}.items():
                errors[f"{name} {tables} {has_weights}"] = float((run(*requests.draw(5, rank)) - want).abs().max())
    program = recexport.export(live(sequence_collection(), "table_wise", ranks), Requests(vbe=True).example())
    if rank == 0:
        dense, kjt = Requests(vbe=True).draw(7, 1)
        expands = torch.equal(program(dense, kjt).lengths(), recexport.expand_vbe(kjt)["item"].lengths())
        report = {"errors": errors, "expands_sequences": expands}
        (folder / "report.json").write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    ranks = int(sys.argv[1])
    torch.multiprocessing.start_processes(job, (ranks, Path(sys.argv[2])), nprocs=ranks, start_method="fork")
