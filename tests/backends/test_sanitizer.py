"""No bad batch makes a GPU read or write outside a tensor, by NVIDIA's compute-sanitizer."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from bad_batches import refused
from cut_models import exported
from devices import DEVICE, needs_real_gpu
from paths import SUPPORT

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
MEMCHECK = ["--tool=memcheck", "--report-api-errors=no", "--error-exitcode=1"]
OVERRUN = """
import torch, triton, triton.language as tl

@triton.jit
def overrun(numbers):
    tl.store(numbers, tl.load(numbers + 3))

overrun[(1,)](torch.zeros(3, device="cuda"))
torch.cuda.synchronize()
"""


def sanitizer():
    """Its absence is a failure, since a skip would let the kit's part pass with nothing checked."""
    folders = [os.environ["PATH"], os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders)) or pytest.fail("no compute-sanitizer")


def watched(*arguments):
    """Python's run under the sanitizer. Without torch's cache, each tensor is an allocation with bounds of its own."""
    command = [*([sanitizer(), *MEMCHECK] if DEVICE.type == "cuda" else []), sys.executable, *map(str, arguments)]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return subprocess.run(
        command, cwd=SUPPORT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


@needs_real_gpu
def test_the_sanitizer_sees_a_read_past_a_tensor(tmp_path):
    """If this fails, the others prove nothing. Under gVisor, for one, the sanitizer does not support the device."""
    (script := tmp_path / "overrun.py").write_text(OVERRUN)
    done = watched(script)
    assert done.returncode != 0 and "Invalid __global__ read" in done.stdout, done.stdout


@pytest.mark.parametrize("validate", [True, False], ids=["checked", "unchecked"])
@pytest.mark.parametrize("name", ["mixed_dlrm", "vbe_attention", "longest", "last_step", "routed"])
def test_bad_batches(name, validate, tmp_path):
    case, _, program = exported(name)
    program.compile(device=DEVICE, dense="inductor", validate=validate).save(tmp_path / "model.pt2")
    done = watched("bad_batches.py", name, tmp_path / "model.pt2")
    assert done.returncode == 0, done.stdout
    if validate:
        (names,) = (json.loads(line) for line in done.stdout.splitlines() if line.startswith('["'))
        assert names == refused(program, case.requests)
