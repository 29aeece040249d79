"""Prints, as JSON, which of torch's functions a described GPU's stage calls in each precision. It builds no library."""

import json
import re
import tempfile
from unittest import mock

import described_gpu
import torch
from gpu_sources import records_of, stage_of
from routes import Forward
from torch import nn

from recexport.backends.base import Settings


def forward(self, x):
    return self.head(self.recurrent(self.convolution(x))[0])


if __name__ == "__main__":
    layers = {"convolution": nn.Conv1d(4, 2, 3), "recurrent": nn.RNN(6, 8, batch_first=True), "head": nn.Linear(8, 2)}
    stage, calls = stage_of(Forward(forward, **layers).eval(), torch.randn(3, 4, 8)), {}
    with tempfile.TemporaryDirectory() as folder:
        described_gpu.describe_gpu(folder)
        for precision in ("fp32", "fp16"):
            with mock.patch.object(described_gpu, "Settings", lambda own=precision: Settings(precision=own)):
                source = records_of(stage, folder)["source"].partition("::run_impl(")[2]
            calls[precision] = re.findall(r"\baoti_torch_(?:cuda_|(?=proxy_executor_call))(\w+)\(", source)
    print(json.dumps(calls))
