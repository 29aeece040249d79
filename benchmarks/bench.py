"""Latency and throughput of recexport beside the stock routes, which take turns in one run."""

import argparse
import collections
import concurrent.futures
import copy
import json
import logging
import statistics
import time
import warnings
from pathlib import Path

import torch
from encoders import MODELS
from rankers import Ranker, Request
from routes import EXPORTING, OURS, STOCK, Serve, fresh
from torch_only import Unwrapping

ROUNDS, DISTINCT_REQUESTS, SECONDS_PER_TURN = 5, 16, 0.12


def quiet_and_seeded() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.manual_seed(0)


def machine(device: str = "cpu") -> str:
    unit = torch.backends.cpu.get_cpu_capability() if device == "cpu" else device
    return f"torch {torch.__version__}, {unit}, {torch.get_num_threads()} threads"


def summary(gains: dict[str, float]) -> str:
    """The headline figures of a race, from each cell's speed as a multiple of the fastest peer's."""
    mean, worst = statistics.geometric_mean(gains.values()), min(gains, key=gains.get)
    return f"geometric mean {mean:.2f}x the fastest peer, and {gains[worst]:.2f}x in the worst cell ({worst})"


def latencies(serve: Serve, requests: list[Request], seconds: float) -> list[float]:
    found: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(found) < 4 or time.perf_counter() < deadline:
        request = fresh(*requests[len(found) % len(requests)])
        start = time.perf_counter()
        if serve(*request).is_cuda:
            torch.cuda.current_stream().synchronize()
        found.append(time.perf_counter() - start)
    return found


def samples_per_second(serve: Serve, requests: list[Request], callers: int) -> float:
    """With each caller on one thread of its own."""

    @torch.no_grad()
    def call(_: int) -> int:
        torch.set_num_threads(1)
        return len(latencies(serve, requests, 4 * SECONDS_PER_TURN))

    threads, start = torch.get_num_threads(), time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(callers) as pool:
        calls = sum(pool.map(call, range(callers)))
    torch.set_num_threads(threads)
    return calls * requests[0][0].shape[0] / (time.perf_counter() - start)


def moved(request: Request, device: str) -> Request:
    return request[0].to(device), request[1].to(torch.device(device))


def check(got: torch.Tensor, want: torch.Tensor, is_narrowed: bool, is_gated: bool = False) -> None:
    if got.shape != want.shape:
        raise ValueError(f"its scores have shape {list(got.shape)}, not {list(want.shape)}")
    order = 2 if is_narrowed and is_gated else torch.inf
    if not (error := (got - want).norm(order) / want.norm(order)) < (0.1 if is_narrowed else 1e-3):
        raise ValueError(f"its scores are off by {error:.1e}")


def contenders(name: str, ranker: Ranker, labels: list[str], device: str) -> dict[str, Serve]:
    """The routes that build, and that agree with eager at each batch size."""
    model, probes = ranker.make().eval(), [ranker.request(batch) for batch in ranker.batches]
    examples = [ranker.request(min(256, ranker.batches[-1])) for _ in range(8)]
    wanted, ready = [model(*fresh(*probe)) for probe in probes], {}
    for label in labels:
        try:
            if label in OURS:
                serve = OURS[label](model, [fresh(*example) for example in examples], device=device)
            else:
                if ranker.plain_export and label in EXPORTING:
                    own = Unwrapping(model, device)
                else:
                    own = model if device == "cpu" else copy.deepcopy(model).to(device)
                serve = STOCK[label](own, fresh(*moved(examples[0], device)))
            for probe, want in zip(probes, wanted):
                got = serve(*fresh(*moved(probe, device))).cpu()
                check(got, want, label.endswith(("bf16", "int8", "auto")), ranker.is_gated)
            ready[label] = serve
        except Exception as problem:
            if label in OURS:
                raise
            print(f"{name}: without {label}: {' '.join(str(problem).split())[:100]}", flush=True)
    return ready


def measure(ready: dict[str, Serve], requests: list[Request], callers: int) -> dict[str, dict[str, float]]:
    times: dict[str, list[float]] = {label: [] for label in ready}
    for _ in range(ROUNDS):
        for label, serve in ready.items():
            time.sleep(0.03)  # the last route's threads are still spinning
            latencies(serve, requests, 0)
            times[label] += latencies(serve, requests, SECONDS_PER_TURN)
    return {
        label: {
            "median_us": statistics.median(own) * 1e6,
            "p99_us": statistics.quantiles(own, n=100, method="inclusive")[-1] * 1e6,
            "samples_per_s": samples_per_second(ready[label], requests, callers) if callers else 0,
        }
        for label, own in times.items()
    }


def draw(results: dict[str, dict[str, dict[str, float]]], labels: list[str], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1 + 0.42 * len(results)), layout="constrained")
    axes = figure.subplots()
    for label in labels:
        points = [(routes[label]["median_us"], row) for row, routes in enumerate(results.values()) if label in routes]
        if points:
            axes.scatter(*zip(*points), label=label, marker="D" if label in OURS else "o", zorder=2)
    axes.set(xscale="log", xlabel="median latency, microseconds", yticks=range(len(results)), yticklabels=list(results))
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=110)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"of: {', '.join(MODELS)}")
    parser.add_argument("--routes", default=",".join([*STOCK, "recexport"]), help=f"of: {', '.join(STOCK | OURS)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--callers", type=int, default=torch.get_num_threads(), help="for the throughput")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="the folder for the chart and the JSON")
    options = parser.parse_args()
    labels = options.routes.split(",")
    if unknown := (set(labels) - (STOCK | OURS).keys()) | (set(options.models) - MODELS.keys()):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error(f"--device {options.device} needs a GPU, and there is none")
    quiet_and_seeded()

    print(f"{machine(options.device)}, {options.callers} callers")
    results, gains = {}, collections.defaultdict(dict)
    for name in options.models:
        ready = contenders(name, MODELS[name], labels, options.device)
        for batch in MODELS[name].batches:
            requests = [moved(MODELS[name].request(batch), options.device) for _ in range(DISTINCT_REQUESTS)]
            routes = results[cell := f"{name}, batch {batch}"] = measure(ready, requests, options.callers)
            best = min((found["median_us"] for label, found in routes.items() if label in STOCK), default=None)
            print(f"\n{cell:<28}{'median us':>10}{'p99 us':>10}{'samples/s':>12}")
            for label, found in routes.items():
                figures = "{median_us:>10.0f}{p99_us:>10.0f}{samples_per_s:>12,.0f}".format(**found)
                if best and label in OURS:
                    gains[label][cell] = best / found["median_us"]
                    figures += f"   {gains[label][cell]:.1f}x the fastest stock route"
                print(f"  {label:<26}{figures}", flush=True)
    print()
    for label, own in gains.items():
        print(f"{label}: {summary(own)}")
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "results.json").write_text(json.dumps(results, indent=1))
    draw(results, labels, options.out / "latency.png")
    print(f"\nThe chart and the figures are in {options.out}")


if __name__ == "__main__":
    main()
