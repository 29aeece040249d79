"""Races recexport on a GPU against the baselines that this machine has, and writes the table for docs/gpu.md.

Each model has a process, so that one which loses its CUDA context takes no other along. They build side by side, and
then time one after another. A route is timed only if it agrees with eager on the CPU.
"""

import argparse
import copy
import faulthandler
import fcntl
import functools
import importlib.util
import json
import multiprocessing
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import fbgemm_gpu
import torch
import torch_only
from bench import DISTINCT_REQUESTS, measure, moved, quiet_and_seeded
from encoders import MODELS
from rankers import FIELDS, Ranker, bags
from routes import Serve, fresh, packaged, stock_export
from torch import Tensor, nn
from torchrec import EmbeddingCollection, KeyedJaggedTensor
from torchrec.inference.modules import quantize_inference_model
from utilization import bytes_read, copy_rate, kernels_of

import recexport

SHARE_FOR_BUILDING, SECONDS_OF_GRACE = 0.7, 20
LARGEST_ON_A_CPU, ROWS, DIM = 64, 100_000, 128
GRAPHS = "torch.compile, CUDA graphs"
# As shares of the largest score. The second is for fp16, and for torch's int8, which rounds otherwise than FBGEMM's.
TOLERANCE, ROUNDED_TOLERANCE = 1e-3, 3e-2
Figures = dict[str, dict[str, float]]  # by batch size
Results = dict[str, Figures | str]  # by route: its figures, or why it has none


class Lookups(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bags = bags(dict.fromkeys(FIELDS, DIM), ROWS)

    def forward(self, dense: Tensor, kjt: KeyedJaggedTensor) -> Tensor:
        return self.bags(kjt).values()


@dataclass(frozen=True)
class Workload:
    ranker: Ranker
    batches: tuple[int, int] = (32, 2048)
    dtype: torch.dtype = torch.float32  # of the tables
    row_bytes: int = 0  # of a model that only looks up


LOOKUPS = Ranker(Lookups, ROWS, dict.fromkeys(FIELDS, (0, 16)))
RACED = {
    "lookups_fp32": Workload(LOOKUPS, (32, 8192), row_bytes=4 * DIM),
    "lookups_int8": Workload(LOOKUPS, (32, 8192), torch.int8, row_bytes=4 + DIM),
    **{name: Workload(MODELS[name]) for name in ("dlrm", "candidates_vbe", "transformer")},
}


class Routes:
    """How to build and check each route of one model."""

    def __init__(self, workload: Workload, device: str) -> None:
        self.workload, self.device, ranker = workload, device, workload.ranker
        self.floats, self.example = ranker.make().eval(), ranker.request(256)
        self.model = self.floats if workload.dtype == torch.float32 else self.on_fbgemm("cpu")
        batches = [batch if device == "cuda" else min(batch, LARGEST_ON_A_CPU) for batch in workload.batches]
        drawn = {batch: [ranker.request(batch) for _ in range(DISTINCT_REQUESTS)] for batch in batches}
        self.answers = {batch: self.model(*fresh(*own[0])) for batch, own in drawn.items()}
        self.requests = {batch: [moved(request, device) for request in own] for batch, own in drawn.items()}

    @functools.cached_property
    def program(self) -> recexport.Program:
        return recexport.export(self.model, fresh(*self.example), share_weights=True)

    @functools.cached_property
    def plain(self) -> nn.Module:
        return torch_only.without_torchrec(self.floats, self.workload.dtype, self.device)

    def compiled(self, dense: str = "inductor", **options: object) -> Serve:
        return self.program.compile(device=self.device, dense=dense, max_batch=max(self.requests), **options)

    def eager(self) -> nn.Module:
        return copy.deepcopy(self.floats).to(self.device)

    def on_fbgemm(self, device: str) -> nn.Module:
        return quantize_inference_model(copy.deepcopy(self.floats).to(device), quantization_dtype=self.workload.dtype)

    def all(self) -> dict[str, Callable[[], Serve]]:
        """The most telling come first, in case time runs out."""
        routes = {
            "recexport": self.compiled,
            "torch, eager": lambda: torch_only.eager(self.plain),
            GRAPHS: lambda: torch_only.with_cuda_graphs(self.plain, self.device),
            "recexport unchecked": functools.partial(self.compiled, validate=False),
        }
        if not self.workload.row_bytes:
            routes["recexport fp16"] = functools.partial(self.compiled, precision="fp16")
            if self.device == "cuda" and importlib.util.find_spec("torch_tensorrt"):
                routes["recexport TensorRT"] = functools.partial(self.compiled, "tensorrt")
        if self.device not in ("cpu", fbgemm_gpu.__variant__):
            return routes
        is_float, is_variable = self.workload.dtype == torch.float32, bool(self.workload.ranker.per_user)
        if is_float:
            routes["TorchRec, eager"] = self.eager
        if not is_variable:  # which the quantized modules misread, and stock export does not take
            routes["FBGEMM"] = functools.partial(self.on_fbgemm, self.device)
            # It tries its kernels on made-up sizes, which costs a model with sequences its CUDA context.
            if is_float and not any(isinstance(module, EmbeddingCollection) for module in self.floats.modules()):
                example = fresh(*moved(self.example, self.device))
                routes["AOTInductor"] = lambda: packaged(stock_export(self.eager(), example))
        return routes

    def check(self, label: str, serve: Serve) -> None:
        """It also warms the route up: a CUDA graph is recorded on the second call with its sizes."""
        is_rounded = label.endswith("fp16") or (label.startswith("torch") and self.workload.dtype == torch.int8)
        for batch, requests in self.requests.items():
            for request in 2 * requests:
                serve(*fresh(*request))
            want = self.answers[batch]
            error = (serve(*fresh(*requests[0])).cpu() - want).abs().max() / want.abs().max()
            if not error < (ROUNDED_TOLERANCE if is_rounded else TOLERANCE):
                raise AssertionError(f"its scores at batch {batch} are off by {error:.1e}")


class OutOfTime(BaseException):
    """No `Exception`, which a compiler would catch."""


def _raise_out_of_time(*_: object) -> None:
    raise OutOfTime


def built(routes: Routes, only: list[str] | None, until: float, note: Callable[[str, str], None]) -> dict[str, Serve]:
    """The routes that build before the time `until`, and are right."""
    ready = {}
    signal.signal(signal.SIGALRM, _raise_out_of_time)
    for label, build in routes.all().items():
        if only and label not in only:
            continue
        start = time.time()
        try:
            if start >= until:
                raise OutOfTime
            signal.setitimer(signal.ITIMER_REAL, until - start)
            routes.check(label, serve := build())
            ready[label] = serve
            note(label, f"right, built in {time.time() - start:.0f} s, and not timed")
        except OutOfTime:
            note(label, "ran out of time")
        except Exception as error:
            traceback.print_exc()
            note(label, f"FAILED: {' '.join(str(error).split())[:200] or type(error).__name__}")
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    return ready


def timed(routes: Routes, ready: dict[str, Serve], note: Callable[[str, Figures], None]) -> None:
    figures: dict[str, Figures] = {label: {} for label in ready}
    for batch, requests in routes.requests.items():
        for label, found in measure(ready, requests, callers=0).items():
            figures[label][str(batch)] = {"median_us": found["median_us"]}
            note(label, figures[label])
    row_bytes, rate = routes.workload.row_bytes, copy_rate(routes.device)
    print(f"A copy moves {rate / 1e9:,.0f} GB/s, read and written")
    for batch, requests in routes.requests.items():
        for label, serve in ready.items():
            kernels, own = kernels_of(serve, requests), figures[label][str(batch)]
            for kernel in kernels[:6]:
                print(f"  {label}, batch {batch}: {kernel.microseconds:.1f} us in {kernel.name[:100]}")
            if kernels:
                own |= {"gpu_us": sum(each.microseconds for each in kernels)}
                own |= {"launches": sum(each.launches for each in kernels)}
            if row_bytes and batch == max(routes.requests):  # a small batch's rows stay in the cache
                own["share"] = bytes_read(requests, row_bytes) / (own.get("gpu_us", own["median_us"]) / 1e6) / rate
            note(label, figures[label])


@torch.no_grad()
def race(name: str, device: str, only: list[str] | None, folder: Path, builds_until: float) -> None:
    """Adds a line to the model's file for each thing that it learns of a route."""
    quiet_and_seeded()

    def note(label: str, result: Figures | str) -> None:
        print(json.dumps({label: result}), file=notes, flush=True)
        if isinstance(result, str):
            print(f"{name}, {label}: {result}", flush=True)

    with (folder / "turns").open("a") as turns, (folder / name).open("a") as notes:
        fcntl.flock(turns, fcntl.LOCK_SH)
        # A kernel that hangs cannot be interrupted, and the other models would wait for it.
        faulthandler.dump_traceback_later(max(builds_until - time.time(), 0) + SECONDS_OF_GRACE, exit=True)
        routes = Routes(RACED[name], device)
        ready = built(routes, only, builds_until, note)
        faulthandler.cancel_dump_traceback_later()
        fcntl.flock(turns, fcntl.LOCK_EX)
        print(f"Timing {name}")
        timed(routes, ready, note)


def noted(file: Path) -> Results:
    lines = file.read_text().split("\n")[:-1]  # the last may be half written
    return {label: result for line in lines for label, result in json.loads(line).items()}


def is_ours(label: str) -> bool:
    return label.startswith("recexport")


COLUMNS = {
    "median_us": ("Median µs", ",.0f"),
    "gain": ("Times the best baseline's speed", ".2f"),
    "gpu_us": ("µs in kernels", ",.0f"),
    "launches": ("Launches", ".0f"),
    "share": ("Reads, as a share of the copy rate", ".0%"),
}


def table(results: dict[str, Results], machine: str) -> str:
    rows = [["Model", "Batch", "Route", *(title for title, _ in COLUMNS.values())], ["---"] * (3 + len(COLUMNS))]
    for name, routes in results.items():
        figures = {label: found for label, found in routes.items() if not isinstance(found, str)}
        for batch in next(iter(figures.values()), ()):
            cells = {label: found[batch] for label, found in figures.items() if batch in found}
            baselines = [cell["median_us"] for label, cell in cells.items() if not is_ours(label)]
            # A gain over weak baselines would flatter us, and torch's int8 lookup on a GPU is not tuned.
            needed = "FBGEMM" if RACED[name].dtype == torch.int8 else GRAPHS
            best = min(baselines) if needed in cells else None
            for label, cell in cells.items():
                cell = cell | ({"gain": best / cell["median_us"]} if best and is_ours(label) else {})
                texts = (format(cell[key], form) if key in cell else "" for key, (_, form) in COLUMNS.items())
                rows.append([name, batch, label, *texts])
    lines = [f"On {machine}, with torch {torch.__version__}. Each timed route agreed with eager.", ""]
    lines += [f"| {' | '.join(row)} |" for row in rows]
    untimed = ((name, *route) for name, routes in results.items() for route in routes.items())
    return "\n".join(
        [*lines, "", *(f"- {name}, {label}: {why}" for name, label, why in untimed if isinstance(why, str)), ""]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(RACED), help=f"of: {', '.join(RACED)}")
    parser.add_argument("--route", action="append", help="only this one, as the table names it; may be repeated")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries this script itself")
    parser.add_argument("--minutes", type=float, default=7, help="what has not finished by then is stopped")
    parser.add_argument("--out", type=Path, default=Path("build/bench/gpu.md"))
    options = parser.parse_args()
    if unknown := set(options.models) - RACED.keys():
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU, and there is none")
    machine = "the CPU, as a rehearsal" if options.device == "cpu" else torch.cuda.get_device_name()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    start, seconds = time.time(), 60 * options.minutes
    with tempfile.TemporaryDirectory() as folder:
        given = options.device, options.route, Path(folder), start + SHARE_FOR_BUILDING * seconds
        spawn = multiprocessing.get_context("spawn")
        racers = {name: spawn.Process(target=race, args=(name, *given)) for name in options.models}
        for name, racer in racers.items():
            Path(folder, name).touch()
            racer.start()
        while any(racer.is_alive() for racer in racers.values()) and time.time() < start + seconds:
            options.out.write_text(table({name: noted(Path(folder, name)) for name in racers}, machine), "utf-8")
            time.sleep(1)
        results = {name: noted(Path(folder, name)) for name in racers}
        for name, racer in racers.items():
            if racer.exitcode != 0:
                ending = "ran out of time" if racer.exitcode is None else f"FAILED: its exit code was {racer.exitcode}"
                results[name]["recexport's process"] = ending
            racer.kill()
    options.out.write_text(text := table(results, machine), "utf-8")
    print(f"\n{text}")
    # The stock routes may refuse a model, but the two on torch alone are ours to keep working.
    due = [
        found for own in results.values() for label, found in own.items() if label.startswith(("recexport", "torch"))
    ]
    return int(not due or any(isinstance(found, str) for found in due))


if __name__ == "__main__":
    sys.exit(main())
