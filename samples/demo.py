"""Export TorchRec's DLRM as it is, check it, save it, load it, and race it against the model."""

import logging
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

import recexport

KEYS, ROWS = [f"feature_{index}" for index in range(26)], 50_000
# torch 2.14 warns of a call that TorchRec makes for each KeyedJaggedTensor.
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)


def request(batch: int) -> tuple[torch.Tensor, KeyedJaggedTensor]:
    lengths = torch.randint(0, 4, (len(KEYS) * batch,))
    return torch.randn(batch, 13), KeyedJaggedTensor(KEYS, torch.randint(ROWS, (int(lengths.sum()),)), lengths=lengths)


def microseconds(run, batch: int) -> float:
    times = []
    for arguments in [request(batch) for _ in range(100)]:
        start = time.perf_counter()
        run(*arguments)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    tables = [EmbeddingBagConfig(ROWS, 16, name=f"{key}_table", feature_names=[key]) for key in KEYS]
    model = DLRM(EmbeddingBagCollection(tables), 13, [256, 64, 16], [256, 64, 1]).eval()

    print("Exporting and compiling.", flush=True)
    example = request(8)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "dlrm.pt2")
        recexport.export(model, example).compile().save(path)
        served = recexport.load(path)
        print(f"Saved and loaded {path.name}, {path.stat().st_size / 1e6:.0f} MB.\n")

        report = recexport.verify(served, model, example)
        print(report)
        if not report:
            raise SystemExit(1)

        print(f"\n{'batch':>6}{'TorchRec':>14}{'recexport':>14}")
        for batch in (1, 32, 512):
            before, after = microseconds(model, batch), microseconds(served, batch)
            print(f"{batch:>6}{before:>11.0f} us{after:>11.0f} us   {before / after:.1f}x")


if __name__ == "__main__":
    main()
