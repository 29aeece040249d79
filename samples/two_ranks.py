"""From two training ranks to one file, both ways: from the live job, and later from its checkpoint."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise, table_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import recexport
import recexport.training

KEYS, ROWS, WIDTH, RANKS = ["user", "item"], 1000, 4, 2


def build():
    """The tables are on the meta device, and take no memory."""
    tables = [EmbeddingBagConfig(ROWS, 16, f"{key}_table", feature_names=[key]) for key in KEYS]
    return DLRM(EmbeddingBagCollection(tables, device=torch.device("meta")), WIDTH, [16], [32, 1])


def batch(size):
    lengths = torch.randint(4, (len(KEYS) * size,))
    return torch.randn(size, WIDTH), KeyedJaggedTensor(
        KEYS, torch.randint(ROWS, (int(lengths.sum()),)), lengths=lengths
    )


def train(rank, scratch, output):
    dist.init_process_group("gloo", (scratch / "rendezvous").as_uri(), rank=rank, world_size=RANKS)
    torch.manual_seed(rank)
    model, path = build(), "sparse_arch.embedding_bag_collection"
    collection, ways = model.get_submodule(path), {"user_table": row_wise(), "item_table": table_wise(rank=1)}
    apply_optimizer_in_backward(torch.optim.SGD, collection.parameters(), {"lr": 0.1})
    plan = construct_module_sharding_plan(collection, ways, local_size=RANKS, world_size=RANKS, device_type="cpu")
    dmp = DistributedModelParallel(model, device=torch.device("cpu"), plan=ShardingPlan({path: plan}))
    optimizer = torch.optim.SGD([*model.dense_arch.parameters(), *model.over_arch.parameters()], 0.1)
    for _ in range(20):
        dense, features = batch(64)
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(
            dmp(dense, features), (dense[:, :1] > 0).float()
        ).backward()
        optimizer.step()
    dcp.save({"model": dmp.state_dict()}, checkpoint_id=scratch / "checkpoint")
    if rank == 0:  # a checkpoint does not record the order of a sharded result, on which some models depend
        (scratch / "sharding.json").write_text(json.dumps(recexport.training.sharding_of(dmp)))

    request = batch(100)
    expected = dmp.eval()(*request)
    program = recexport.export(dmp, batch(2))  # every rank calls it, and rank 0 gets the program
    if program is not None:
        program.compile().save(output)  # compiled, so that a Predictor opens it
        error = (recexport.load(output)(*request) - expected).abs().max()
        print(f"Live job to {output}: it differs from the sharded model by at most {error:.1e}", flush=True)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default="two_ranks.pt2")
    output = parser.parse_args().output
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(train, (Path(scratch), output), nprocs=RANKS)
        # The job is over. This needs one process, and memory for the result and one float table.
        checkpoint, sharding = Path(scratch, "checkpoint"), json.loads(Path(scratch, "sharding.json").read_text())
        program = recexport.training.export(
            build().eval(), batch(2), checkpoint=checkpoint, sharding=sharding, quantize=torch.int8
        )
    request = batch(100)
    error = (program(*request) - recexport.load(output)(*request)).abs().max()
    print(f"Checkpoint to int8: it differs from that file by at most {error:.1e}")


if __name__ == "__main__":
    main()
