"""Single-sample requests to Triton Inference Server: our back end, beside eager TorchRec on its Python backend."""

import argparse
import contextlib
import json
import logging
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from clients import answers, encoded
from rankers import FIELDS, RANKERS, Ranker, dlrm

import recexport
from recexport.ops.native.library import instruction_set
from recexport.runtime.compiled import CompiledProgram
from recexport.triton_server.config import config_text
from recexport.triton_server.repository import add_version

sys.path.append(str(Path(__file__).parents[1] / "samples"))
from local_triton import LocalTriton

CPUS, ROUNDS = len(os.sched_getaffinity(0)), 5
MODELS = {
    "dlrm": RANKERS["dlrm"],
    "dlrm_wide": Ranker(
        lambda: dlrm(128, 20_000, [512, 256], [1024, 1024, 512, 256]), 20_000, RANKERS["dlrm"].bag_sizes
    ),
}
# Each one's back end, whether Triton gathers requests for it, and its instances.
ROUTES = {
    "eager": ("python", False, CPUS),
    "eager_merged": ("python", True, CPUS),
    "eager_merged_one_instance": ("python", True, 1),
    "recexport_not_merged": ("recexport", False, CPUS),
    "recexport_not_merged_one_instance": ("recexport", False, 1),
    "recexport": ("recexport", True, 1),
}


def write_repository(model: torch.nn.Module, program: CompiledProgram, folder: Path) -> Path:
    program.save(file := folder / "model.pt2")
    for name, (backend, merges, instances) in ROUTES.items():
        own = folder / "models" / name
        if backend == "python":
            (own / "1").mkdir(parents=True)
            shutil.copyfile(Path(__file__).with_name("eager_backend.py"), own / "1/model.py")
            torch.save((model, FIELDS, [port["name"] for port in program.schema["inputs"]]), own / "eager.pt")
        else:
            add_version(file, own.parent, name)
        (own / "config.pbtxt").write_text(config_text(program.schema, backend, merges, instances))
    return folder / "models"


def latencies(port: int, requests: list[bytes], clients: int, seconds: float) -> list[float]:
    found, start = [], time.perf_counter() + 0.1  # after a warm-up
    with contextlib.closing(answers(port, requests, clients)) as stream:
        while (answer := next(stream)).received < start + seconds:
            assert answer.status == 200, answer.error
            if answer.received >= start:
                found.append(answer.received - answer.sent)
    return found


def counts(server: LocalTriton, name: str) -> np.ndarray:
    (statistics,) = json.loads(server.get(f"/v2/models/{name}/stats")[1])["model_stats"]
    return np.array([statistics["inference_count"], statistics["execution_count"]])


def race(server: LocalTriton, requests: dict[str, list[bytes]], clients: int, seconds: float) -> None:
    before, found = {name: counts(server, name) for name in ROUTES}, {name: [] for name in ROUTES}
    for _ in range(ROUNDS):
        for name in ROUTES:
            found[name] += latencies(server.http_port, requests[name], clients, seconds / ROUNDS)
    for name, times in found.items():
        (asked, calls), (median, tail) = counts(server, name) - before[name], np.percentile(times, [50, 99]) * 1e3
        print(f"| {clients} | {name} | {len(times) / seconds:,.0f} | {median:.2f} | {tail:.2f} | {asked / calls:.1f} |")
    peers = {
        "eager": ["eager"],
        "eager with merging written by hand": ["eager_merged", "eager_merged_one_instance"],
        "ours not merged": ["recexport_not_merged", "recexport_not_merged_one_instance"],
    }
    for label, names in peers.items():
        print(f"  {len(found['recexport']) / max(len(found[name]) for name in names):.2f}x {label}")


@torch.no_grad()
def measure(title: str, client_counts: list[int], seconds: float) -> None:
    torch.manual_seed(0)
    ranker = MODELS[title]
    model, batches = ranker.make(), [ranker.request(1) for _ in range(512)]
    program = recexport.export(model, ranker.request(8)).compile()
    names = [port["name"] for port in program.schema["inputs"]]
    flat = [{name: tensor.numpy() for name, tensor in zip(names, program.flatten(*batch))} for batch in batches]
    requests = {name: [encoded(name, tensors) for tensors in flat] for name in ROUTES}
    with tempfile.TemporaryDirectory() as folder, LocalTriton(write_repository(model, program, Path(folder))) as server:
        for name in ROUTES:
            with contextlib.closing(answers(server.http_port, requests[name], 16)) as stream:
                for _, answer in zip(range(64), stream):
                    assert answer.status == 200, answer.error
                    wanted = model(*batches[answer.request]).numpy()
                    np.testing.assert_allclose(answer.result.as_numpy("output")[0], wanted, rtol=1e-4, atol=1e-5)
        print(f"{title} over HTTP, on {CPUS} CPUs with {instruction_set()}, which the clients share")
        print("| Clients | Route | Requests a second | p50, ms | p99, ms | Requests in a call |")
        for clients in client_counts:
            race(server, requests, clients, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", choices=MODELS, nargs="+", default=list(MODELS))
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--seconds", type=float, default=4, help="for each route and number of clients")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    for title in options.models:
        measure(title, options.clients, options.seconds)
