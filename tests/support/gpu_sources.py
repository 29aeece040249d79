"""Prints, as JSON, the C++ and Triton that Inductor writes for a described GPU. It builds no library.

The models are those whose code could hold only for some sizes, or only on one GPU.
"""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import described_gpu
import torch
from routes import Forward
from torch import nn
from torch._inductor.codecache import AotCodeCompiler
from torch.export import Dim

import recexport
from recexport.backends.split.cut import Cut
from recexport.ir.graph import Graph


def stage_of(model, example, number=-1, shapes=None, max_batch=1024):
    program = recexport.export(model, (example,), dynamic_shapes=shapes and (shapes,))
    return Cut(program._graph, program._schema, max_batch=max_batch).stages()[number]


def transposed(self, x):
    return (self.head(x).transpose(1, 2) + x).permute(2, 0, 1).contiguous() + x.permute(1, 0, 2)


def with_devices():
    """Inductor calls one operator through torch's C interface, and one by its name. Our export would leave neither."""

    def windowed(self, x):
        return x * torch.randperm(4, device=x.device) + torch.hamming_window(4, device=x.device)

    program = torch.export.export(Forward(windowed), (torch.randn(3, 4),))
    return SimpleNamespace(graph=Graph.from_exported(program))


def stages():
    items = nn.Sequential(nn.Linear(4, 1_000_000), nn.Sigmoid())
    scan = Forward(lambda self, x: self.head(x).cumsum(1), head=nn.Linear(4, 20_000))
    return {
        "items": stage_of(items, torch.randn(3, 4)),
        "items, up to 2147": stage_of(items, torch.randn(3, 4), shapes={0: Dim("batch", max=2147)}),
        "items, up to 2148": stage_of(items, torch.randn(3, 4), shapes={0: Dim("batch", max=2148)}),
        "lookup": stage_of(nn.Embedding(9, 4), torch.arange(3), 0),
        "transposed": stage_of(Forward(transposed, head=nn.Linear(64, 64)), torch.randn(3, 64, 64)),
        "scan": stage_of(scan, torch.randn(3, 4), max_batch=8),
        "scan, up to 100": stage_of(scan, torch.randn(3, 4), shapes={0: Dim("batch", max=100)}, max_batch=8),
        "devices": with_devices(),
    }


def records_of(stage, folder):
    def unbuilt(graph, wrapper, kernels, calls, **_):
        files = {"source": wrapper + kernels, "calls.json": calls or "{}"}
        for name, text in files.items():
            Path(folder, name).write_text(text)
        return [str(Path(folder, name)) for name in files]

    with mock.patch.object(AotCodeCompiler, "compile", unbuilt):
        records = described_gpu.built(stage).records({})
    return {Path(name).name: record.decode() for name, record in records.items() if name.endswith(("source", ".json"))}


if __name__ == "__main__":
    cut = stages()
    with tempfile.TemporaryDirectory() as folder:
        described_gpu.describe_gpu(folder)
        print(json.dumps({name: records_of(stage, folder) for name, stage in cut.items()}))
