"""Checks each of recexport's routes on a GPU against eager, races the stock ones, and writes the table for docs/gpu.md.

Each model has a process, so that one which loses its CUDA context takes no other along. They build side by side, and
then time one after another.
"""

import argparse
import copy
import fcntl
import functools
import importlib.util
import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from bench import DISTINCT_REQUESTS, measure, moved, quiet_and_seeded
from encoders import MODELS
from rankers import FIELDS, Ranker, Request, bags
from routes import Serve, fresh, packaged, stock_export
from torch import Tensor, nn
from torchrec import EmbeddingCollection, KeyedJaggedTensor
from torchrec.inference.modules import quantize_inference_model

import recexport

BATCHES, SHARE_FOR_BUILDING = (32, 2048), 0.65


class Lookups(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bags = bags(dict.fromkeys(FIELDS, 64), 100_000)

    def forward(self, dense: Tensor, kjt: KeyedJaggedTensor) -> Tensor:
        return self.bags(kjt).values()


LOOKUPS = Ranker(Lookups, 100_000, dict.fromkeys(FIELDS, (0, 16)))
# Each with the type of its tables.
RACED = {
    "lookups_int8": (LOOKUPS, torch.int8),
    "dlrm": (MODELS["dlrm"], torch.float32),
    "candidates_vbe": (MODELS["candidates_vbe"], torch.float32),
    "transformer": (MODELS["transformer"], torch.float32),
}
TOLERANCES = {"recexport fp16": 3e-2}  # of the largest score. The others have 1e-3
REFUSE_BAD_BATCHES = ("recexport", "recexport fp16", "recexport TensorRT", "recexport, loaded", "recexport package")


class Routes:
    """How to build each route of one model. Ours come first, in case time runs out."""

    def __init__(self, name: str, device: str, folder: Path) -> None:
        (self.ranker, self.dtype), self.device, self.file = RACED[name], device, folder / f"{name}.pt2"
        self.floats, self.example = self.ranker.make().eval(), self.ranker.request(256)
        self.model = self.floats if self.dtype == torch.float32 else self.on_fbgemm("cpu")
        self.program = recexport.export(self.model, fresh(*self.example))

    def compiled(self, dense: str = "inductor", **options: object) -> Serve:
        return self.program.compile(device=self.device, dense=dense, max_batch=max(BATCHES), **options)

    def saved(self) -> Serve:
        (fast := self.compiled()).save(self.file)
        return fast

    def eager(self) -> nn.Module:
        return copy.deepcopy(self.floats).to(self.device)

    def on_fbgemm(self, device: str) -> nn.Module:
        return quantize_inference_model(copy.deepcopy(self.floats).to(device), quantization_dtype=self.dtype)

    def all(self) -> dict[str, Callable[[], Serve]]:
        ours = {"recexport": self.saved, "recexport, loaded": lambda: recexport.load(self.file)}
        stock = {"FBGEMM": functools.partial(self.on_fbgemm, self.device)}
        if importlib.util.find_spec("torch_tensorrt") and self.device != "cpu":
            ours["recexport TensorRT"] = functools.partial(self.compiled, "tensorrt")
        ours["recexport unchecked"] = functools.partial(self.compiled, validate=False)
        if self.dtype == torch.float32:
            example = moved(self.example, self.device)
            ours |= {
                "recexport fp16": functools.partial(self.compiled, precision="fp16"),
                "recexport, not compiled": lambda: recexport.export(self.eager(), fresh(*example)),
                "recexport package": lambda: recexport.export(self.eager(), fresh(*example)).portable().compile(),
                "recexport torch.compile": lambda: torch.compile(self.eager(), backend="recexport", dynamic=True),
            }
            stock |= {"eager": self.eager}
            # It tries its kernels on made-up sizes, which costs a model with sequences its CUDA context.
            if not any(isinstance(module, EmbeddingCollection) for module in self.floats.modules()):
                stock["AOTInductor"] = lambda: packaged(stock_export(self.eager(), fresh(*example)))
        return ours | stock

    def check(self, label: str, serve: Serve) -> None:
        if label in REFUSE_BAD_BATCHES:
            dense, kjt = self.ranker.request(256)
            kjt.values()[-1] = 2**40
            try:
                serve(*fresh(*moved((dense, kjt), self.device)))
                raise AssertionError("it took a bad id")
            except recexport.InputError:
                pass
        for request in map(self.ranker.request, (3, *BATCHES)):
            want = self.model(*fresh(*request))
            error = (serve(*fresh(*moved(request, self.device))).cpu() - want).abs().max() / want.abs().max()
            if not error < TOLERANCES.get(label, 1e-3):
                raise AssertionError(f"its scores are off by {error:.1e}")


@torch.no_grad()
def race(name: str, device: str, only: list[str] | None, folder: Path, builds_until: float) -> None:
    """Keeps a file up to date with each route's microseconds at each batch, or with why it has none."""
    quiet_and_seeded()
    found: dict[str, str | list[float]] = {}

    def note(label: str, result: str | list[float]) -> None:
        found[label] = result
        (folder / f"{name}.json").write_text(json.dumps(found))

    with (folder / "turns").open("a") as turns:
        fcntl.flock(turns, fcntl.LOCK_SH)
        routes, ready = Routes(name, device, folder), {}
        for label, build in routes.all().items():
            if only and label not in only:
                continue
            note(label, "ran out of time")
            try:
                if time.time() < builds_until:
                    routes.check(label, serve := build())
                    ready[label] = serve
                    note(label, "right, but not timed")
            except Exception as error:
                note(label, f"FAILED: {' '.join(str(error).split())[:200] or type(error).__name__}")
            print(f"{name}, {label}: {found[label] if label not in ready else 'right'}", flush=True)
        fcntl.flock(turns, fcntl.LOCK_EX)
        requests: list[list[Request]] = [
            [moved(routes.ranker.request(batch), device) for _ in range(DISTINCT_REQUESTS)] for batch in BATCHES
        ]
        times = [measure(ready, own, callers=0) for own in requests]
        for label in ready:
            note(label, [own[label]["median_us"] for own in times])


def table(results: dict[str, dict[str, str | list[float]]], device: str) -> str:
    machine = "the CPU" if device == "cpu" else torch.cuda.get_device_name()
    lines = [
        f"Median microseconds on {machine}, with torch {torch.__version__}. Each timed route agreed with eager.",
        "",
    ]
    lines += [f"| Model | Route | {' | '.join(f'Batch {batch}' for batch in BATCHES)} |", "| --- " * 4 + "|"]
    for name, routes in results.items():
        for label, found in routes.items():
            cells = [found.replace("|", "/"), ""] if isinstance(found, str) else [f"{each:,.0f}" for each in found]
            lines.append(f"| {name} | {label} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(RACED), help=f"of: {', '.join(RACED)}")
    parser.add_argument("--route", action="append", help="only this one, as the table names it; may be repeated")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries this script itself")
    parser.add_argument("--minutes", type=float, default=9.5, help="what has not finished by then is stopped")
    parser.add_argument("--out", type=Path, default=Path("build/bench/gpu.md"))
    options = parser.parse_args()
    if unknown := set(options.models) - RACED.keys():
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU, and there is none")
    start, seconds, results = time.time(), 60 * options.minutes, {}
    with tempfile.TemporaryDirectory() as folder:
        given = options.device, options.route, Path(folder), start + SHARE_FOR_BUILDING * seconds
        spawn = multiprocessing.get_context("spawn")
        racers = {name: spawn.Process(target=race, args=(name, *given)) for name in options.models}
        for racer in racers.values():
            racer.start()
        for name, racer in racers.items():
            racer.join(max(0, start + seconds - time.time()))
            ending = "ran out of time" if racer.exitcode is None else f"FAILED: its exit code was {racer.exitcode}"
            racer.kill()
            file = Path(folder, f"{name}.json")
            results[name] = json.loads(file.read_text()) if file.exists() else {}
            results[name] |= {} if racer.exitcode == 0 else {"recexport's process": ending}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(text := table(results, options.device))
    print(f"\n{text}\nThe table is in {options.out}")
    ours = [found for routes in results.values() for label, found in routes.items() if label.startswith("recexport")]
    return int(not ours or any(isinstance(found, str) for found in ours))


if __name__ == "__main__":
    sys.exit(main())
