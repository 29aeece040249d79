"""Unmodified models of torch-rechub and deepctr-torch, beside eager and ONNX Runtime: `make bench-libraries`."""

import argparse
import sys
import types
from collections.abc import Callable
from typing import NamedTuple

import torch
from bench import DISTINCT_REQUESTS, machine, measure, quiet_and_seeded, summary
from routes import plain_onnx_runtime
from torch import Tensor, nn

import recexport

# deepctr-torch would ask PyPI for its newest version as it is imported.
sys.modules["deepctr_torch.utils"] = types.SimpleNamespace(check_version=lambda version: None)

from deepctr_torch import models as deepctr  # noqa: E402
from deepctr_torch.inputs import DenseFeat, SparseFeat  # noqa: E402
from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature  # noqa: E402
from torch_rechub.models import matching, multi_task, ranking  # noqa: E402

ROWS, DIM, LONGEST, BATCHES = 10_000, 16, 50, (1, 256)
IDS, NUMBERS = [f"id{at}" for at in range(26)], [f"number{at}" for at in range(13)]


class Case(NamedTuple):
    make: Callable[[], nn.Module]
    request: Callable[[int], Tensor | dict[str, Tensor]]


def by_name(samples: int, ids: list[str] = IDS, numbers: list[str] = NUMBERS) -> dict[str, Tensor]:
    found = {name: torch.randint(1, ROWS, [samples]) for name in ids}
    return found | {name: torch.rand(samples) for name in numbers}


def with_history(samples: int) -> dict[str, Tensor]:
    is_real = torch.arange(LONGEST) < torch.randint(1, LONGEST + 1, [samples, 1])
    return by_name(samples, IDS[:8], []) | {"history": torch.randint(1, ROWS, is_real.shape) * is_real}


def as_matrix(samples: int) -> Tensor:
    return torch.stack(list(by_name(samples).values()), 1)


def fields(names: list[str] = IDS) -> list[SparseFeature]:
    return [SparseFeature(name, ROWS, DIM) for name in names]


def numbers() -> list[DenseFeature]:
    return list(map(DenseFeature, NUMBERS))


def history(pooling: str = "concat") -> list[SequenceFeature]:
    return [SequenceFeature("history", ROWS, DIM, pooling, shared_with=IDS[0], padding_idx=0)]


def hidden(*dims: int) -> dict[str, list[int]]:
    return {"dims": list(dims) or [256, 128]}


def behaviour() -> tuple[list, list, list]:
    """The context, the history and the candidate."""
    return fields(IDS[1:8]), history(), fields(IDS[:1])


def columns() -> list:
    return [SparseFeat(name, ROWS, DIM) for name in IDS] + [DenseFeat(name) for name in NUMBERS]


CASES = {
    "rechub DeepFM": Case(lambda: ranking.DeepFM(fields() + numbers(), fields(), hidden()), by_name),
    "rechub DCNv2": Case(lambda: ranking.DCNv2(fields() + numbers(), 3, hidden(), use_low_rank_mixture=False), by_name),
    "rechub FiBiNet": Case(lambda: ranking.FiBiNet(fields(), hidden()), lambda samples: by_name(samples, IDS, [])),
    "rechub MMOE": Case(
        lambda: multi_task.MMOE(fields() + numbers(), ["classification"] * 2, 4, hidden(), [hidden(64), hidden(64)]),
        by_name,
    ),
    "rechub DIN": Case(lambda: ranking.DIN(*behaviour(), hidden(), hidden(64, 16)), with_history),
    "rechub DSSM": Case(
        lambda: matching.DSSM(fields(IDS[1:8]) + history("mean"), fields(IDS[:1]), hidden(), hidden()), with_history
    ),
    "deepctr xDeepFM": Case(lambda: deepctr.xDeepFM(columns(), columns(), cin_layer_size=(64, 64)), as_matrix),
    "deepctr AutoInt": Case(lambda: deepctr.AutoInt(columns(), columns()), as_matrix),
    "deepctr PNN": Case(lambda: deepctr.PNN(columns()), as_matrix),
    "deepctr NFM": Case(lambda: deepctr.NFM(columns(), columns()), as_matrix),
}


def built(case: Case) -> nn.Module:
    """With torch's own first weights. The libraries' are so small that every score is 0.5, and any route agrees."""
    model = case.make()
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.reset_parameters()
        elif isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight, std=0.1)
    return model.eval()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(CASES), help=f"of: {', '.join(CASES)}")
    names = parser.parse_args().models
    if unknown := set(names) - CASES.keys():
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    quiet_and_seeded()
    print(machine())
    gains = {batch: {} for batch in BATCHES}
    for name in names:
        model, example = built(case := CASES[name]), case.request(8)
        ready = {"eager": model, "onnxruntime": plain_onnx_runtime(model, example)}
        ready["recexport"] = recexport.export(model, (example,)).compile()
        for batch in BATCHES:
            requests = [(case.request(batch),) for _ in range(DISTINCT_REQUESTS)]
            for serve in ready.values():
                torch.testing.assert_close(serve(*requests[0]), model(*requests[0]), rtol=1e-3, atol=1e-5)
            times = {label: found["median_us"] for label, found in measure(ready, requests, callers=0).items()}
            gain = min(times["eager"], times["onnxruntime"]) / times["recexport"]
            gains[batch][f"{name}, batch {batch}"] = gain
            cells = "  ".join(f"{label} {time:,.0f} us" for label, time in times.items())
            print(f"{name:18}batch {batch:<5}{gain:5.1f}x   {cells}", flush=True)
    for batch, own in gains.items():
        print(f"Batch {batch}: {summary(own)}")
    print(f"Both: {summary({cell: gain for own in gains.values() for cell, gain in own.items()})}")


if __name__ == "__main__":
    main()
