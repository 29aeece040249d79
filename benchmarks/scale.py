"""How memory and time grow: with gigabytes of tables, and with ten times the features, ids or table bytes."""

import argparse
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from bench import latencies
from rankers import Ranker, many_features

import recexport


def private_megabytes() -> float:
    """Memory that is this process's alone. A mapped file's pages are not."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) / 1024


def watched(step: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, the seconds, and the most memory that the step added."""
    before, done = private_megabytes(), threading.Event()
    seen = [before]

    def watch() -> None:
        while not done.wait(0.005):
            seen.append(private_megabytes())

    watcher, start = threading.Thread(target=watch), time.perf_counter()
    watcher.start()
    result = step()
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    return result, seconds, max(*seen, private_megabytes()) - before


def report(title: str, ranker: Ranker) -> None:
    model, requests = ranker.make().eval(), [ranker.request(256) for _ in range(8)]
    size = sum(weight.nbytes for weight in model.parameters()) / 2**20
    print(f"{title}: {size:,.0f} MiB of weights, in a process of {private_megabytes():,.0f} MiB")

    def step(name: str, work: Callable[[], Any]) -> Any:
        result, seconds, added = watched(work)
        print(f"  {name:<8}{seconds:>7.2f} s {added:>+7.0f} MiB", flush=True)
        return result

    program = step("export", lambda: recexport.export(model, requests[0]))
    fast = step("compile", program.compile)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        step("save", lambda: fast.save(f"{folder}/model.pt2"))
        served = step("load", lambda: recexport.load(f"{folder}/model.pt2"))
        step("open", lambda: recexport.Predictor(f"{folder}/model.pt2"))
        calls = [statistics.median(latencies(each, requests, 1)) * 1e6 for each in (fast, served)]
    nodes = len(program.exported_program.graph.nodes)
    print(f"  {nodes} nodes; batch 256 takes {calls[0]:,.0f} us, and {calls[1]:,.0f} us when loaded")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4)
    rows = int(parser.parse_args().gigabytes * 2**30 / (100 * 56 / 3 * 4))
    torch.manual_seed(0)
    report("The largest tables", many_features(100, rows))
    report("A tenth of the table bytes", many_features(100, rows // 10))
    report("100 features", many_features(100))
    report("Ten times the features", many_features(1000))
    report("Ten times the ids", many_features(100, longest=60))


if __name__ == "__main__":
    main()
