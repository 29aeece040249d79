"""The stages of a pooled and of a sequence model, built for a CUDA device that is only described."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from paths import SUPPORT

CUDA_HOME = os.environ.get("CUDA_HOME", "/usr/local/cuda")


@pytest.mark.slow
@pytest.mark.skipif(
    not torch.backends.cuda.is_built() or not Path(CUDA_HOME, "include/crt").is_dir() or torch.cuda.is_available(),
    reason="needs a CUDA build of torch and the CUDA toolkit; with a GPU, test_gpu.py runs the real thing",
)
def test_compiling_launches_no_kernel_and_a_call_waits_once():
    """The script fails on any launch. One on made-up sizes would trip an assertion on a sequence's indices."""
    command = [sys.executable, "described_gpu.py", "dlrm", "target_attention"]
    done = subprocess.run(
        command, cwd=SUPPORT, env=os.environ | {"CUDA_HOME": CUDA_HOME}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    for stages in json.loads(done.stdout.splitlines()[-1]).values():
        assert [stage["waits"] for stage in stages] == [1, 0]
        assert all(0 < stage["cubins"] <= stage["launches"] <= 20 for stage in stages)
