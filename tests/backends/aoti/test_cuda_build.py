"""The stages of a pooled and of a sequence model, built for a CUDA device that is only described."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from cut_models import exported
from paths import SUPPORT

from recexport.backends.aoti import executable
from recexport.backends.base import Settings

CUDA_HOME = os.environ.get("CUDA_HOME", "/usr/local/cuda")


@pytest.mark.slow
@pytest.mark.skipif(
    not torch.backends.cuda.is_built() or not Path(CUDA_HOME, "include/crt").is_dir() or torch.cuda.is_available(),
    reason="needs a CUDA build of torch and the CUDA toolkit; with a GPU, test_gpu.py runs the real thing",
)
def test_what_each_stage_launches_and_waits_for():
    """The script fails on any launch. One on made-up sizes would trip an assertion on a sequence's indices."""
    command = [sys.executable, "described_gpu.py", "mixed_dlrm:0", "long_transformer", "longest:0"]
    done = subprocess.run(
        command, cwd=SUPPORT, env=os.environ | {"CUDA_HOME": CUDA_HOME}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    (pooled,), (padded, encoder), (jagged,) = json.loads(done.stdout.splitlines()[-1]).values()
    # A stage's checks cost no wait of their own: the call reads them all at its end.
    assert pooled == {"cubins": 2, "launches": ["_scan_kernel", "_pool_kernel"], "waits": 0, "checks": 1}
    assert padded == pooled | {"cubins": 3, "launches": ["_scan_kernel", "_lengths_kernel", "_pad_kernel"]}
    assert (encoder["launches"].count("attention_kernel"), encoder["waits"], encoder["checks"]) == (1, 0, 0)
    assert (jagged["launches"].count("_gather_kernel"), jagged["waits"]) == (1, 2)  # the counts of ids, and the longest


def test_a_file_from_one_gpu_puts_its_code_and_its_weights_on_another(monkeypatch):
    graph, here, seen = exported("dlrm")[2]._graph, torch.device("cuda", 1), []
    monkeypatch.setattr(executable, "value", lambda node: mock.Mock(device=here))  # as the stage is placed on loading
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    entry = {"name": "w", "weight": "w", "size": 4, "dtype": "float32", "shape": [1], "device": "cuda:0"}
    saved = {"aoti/build.json": json.dumps(executable._machine(here) | {"constants": [entry]}).encode()}
    monkeypatch.setattr(executable, "open_package", lambda path, device, constants: seen.append(device))
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: seen.append(device) or tensor)
    executable.AotiExecutable(graph, Settings(str(here)), saved).bind({"w": torch.zeros(1)})
    assert seen == [here, here]
