"""The compiled program in a server: threads, forks, memory, and other machines."""

import concurrent.futures
import os
import platform
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from batches import assert_same
from models import MODELS
from natively import natively
from paths import SUPPORT

import recexport
from recexport.backends.native import executable


def run_python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(
        command, env=os.environ | environment, cwd=SUPPORT, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout + done.stderr


@pytest.mark.parametrize("name", ["quantized_dlrm", "vbe_attention"])
def test_eight_threads_get_the_serial_results(name):
    torch.set_num_threads(2)
    case = MODELS[name]
    fast = natively(case.export(case.build()))
    batches = [case.requests.draw(1 + seed * 37 % 400, seed) for seed in range(16)]
    serial = [fast(*batch) for batch in batches]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(lambda batch: fast(*batch), batches * 20)), serial * 20, rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_over_100_000_calls():
    case = MODELS["vbe_dlrm"]
    fast, batches = case.export(case.build()).compile(), [case.requests.draw(size, size) for size in range(1, 9)]

    def pages_after(calls):
        for call in range(calls):
            fast(*batches[call % len(batches)])
        return int(Path("/proc/self/statm").read_text().split()[1])

    assert -pages_after(2000) + pages_after(100_000) < 256


SERVER = """
import os, sys
sys.modules.update(fbgemm_gpu=None, torchrec=None)
import torch, types, recexport
served = recexport.load(sys.argv[1])
dense, values, lengths, want = torch.load(sys.argv[2])
fields = dict(_weights=None, _offsets=None, _stride_per_key_per_rank=None, _inverse_indices=None)
kjt = types.SimpleNamespace(_keys=["user", "item", "tags"], _values=values, _lengths=lengths, **fields)

def threads_after_a_call(threads):
    torch.set_num_threads(threads)
    before = len(os.listdir("/proc/self/task"))
    assert abs(served(dense, kjt).numpy() - want.numpy()).max() < 1e-4
    return len(os.listdir("/proc/self/task")) - before

assert threads_after_a_call(1) == 0
if os.fork() == 0:
    print("new threads:", threads_after_a_call(3), flush=True)
    os._exit(0)
assert os.wait()[1] == 0
"""


@pytest.fixture
def saved(tmp_path):
    case = MODELS["quantized_dlrm"]
    model, (dense, kjt) = case.build(), case.requests.draw(2000)
    case.export(model).compile().save(tmp_path / "model.pt2")
    torch.save([dense, kjt.values(), kjt.lengths(), model(dense, kjt).detach()], tmp_path / "batch")
    return tmp_path / "model.pt2", tmp_path / "batch"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_forked_worker_without_fbgemm_or_a_compiler_runs_the_files_own_code(saved, tmp_path):
    said = run_python(SERVER, *saved, CXX="absent", RECEXPORT_CACHE=str(tmp_path / "cache"))
    assert "new threads: 2" in said and "recexport runs without" not in said


def test_a_file_from_another_cpu_is_rebuilt_and_its_code_never_loaded(saved, monkeypatch):
    asked, load_library = [], executable.load_library
    monkeypatch.setattr(executable, "load_library", lambda code: asked.append(code) or load_library(code))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        recexport.load(saved[0])
    monkeypatch.setattr(executable, "fingerprint", lambda: "another")
    with pytest.warns(UserWarning, match="another CPU"):
        served = recexport.load(saved[0])
    assert asked[0].startswith(b"\x7fELF") and asked[1] is None
    MODELS["quantized_dlrm"].check(served, MODELS["quantized_dlrm"].build())


def test_without_a_compiler_there_is_a_slower_path_and_a_warning(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "absent")
    monkeypatch.setenv("RECEXPORT_CACHE", str(tmp_path))
    case = MODELS["target_attention"]
    with pytest.warns(UserWarning, match="no C.. compiler"):
        slow = case.export(model := case.build()).compile()
    case.check(slow, model)
    assert "runs in torch, since there is no" in slow.explain()


def test_a_second_compile_is_served_from_the_cache(monkeypatch):
    program = MODELS["dlrm"].export(MODELS["dlrm"].build())
    program.compile()
    monkeypatch.setenv("CXX", "false")
    assert "One native call" in program.compile().explain()


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 targets")
@pytest.mark.parametrize(("target", "bits"), [("x86-64-v3", 256), ("x86-64", 128)])
def test_narrower_vectors(target, bits):
    """The plain x86-64 build is the portable form, which Arm gets too."""
    code = (
        "import sys, pytest; from recexport.ops.native.library import load_library;"
        f"assert load_library().lanes * 32 == {bits}; sys.exit(pytest.main(sys.argv[1:]))"
    )
    chosen = (
        "special or awkward or random_tables or 75-products or 75-triangle or 75-reductions or (whole and attention)"
    )
    files = SUPPORT.parent / "backends/native/test_kernels.py", SUPPORT.parent / "passes/test_properties.py"
    run_python(code, "-q", *files, "-k", chosen, RECEXPORT_CXXFLAGS=f"-march={target}")


def test_huge_pages_are_never_asked_for_under_a_mapped_file(saved):
    """That would read the whole file. `use_huge_pages` tells mapped weights by their storage."""
    assert not any(weight.untyped_storage().resizable() for weight in recexport.load(saved[0]).weights().values())
    assert torch.empty(1).untyped_storage().resizable()
