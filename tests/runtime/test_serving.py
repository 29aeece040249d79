"""The compiled program in a server: threads, forks, memory, and other machines."""

import concurrent.futures
import os
import pickle
import platform
import subprocess
import sys

import pytest
import torch
from batches import ROWS, assert_same
from models import MODELS, each_way
from natively import natively
from paths import SUPPORT

import recexport
from recexport.ops.native.library import instruction_set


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


CALLS = """
import ctypes, pathlib
ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)  # PR_SET_THP_DISABLE: the kernel fills huge pages in when it likes
import torch
from models import MODELS
torch.set_num_threads(1)
case = MODELS["vbe_dlrm"]
fast, batches = case.export(case.build()).compile(), [case.requests.draw(size, size) for size in range(1, 9)]

def pages_after(calls):
    for call in range(calls):
        fast(*batches[call % len(batches)])
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1])

before, after = pages_after(2000), pages_after(100_000)
assert after - before < 256, (before, after)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_over_100_000_calls():
    """In a process of its own, whose resident pages are not those that other tests left."""
    run_python(CALLS)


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
threads_after_a_call(2)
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
def test_a_forked_worker_needs_neither_fbgemm_nor_a_compiler(saved):
    said = run_python(SERVER, *saved, CXX="absent")
    assert "new threads: 2" in said and "recexport runs without" not in said


BUSY_SERVER = """
import os, signal, sys, threading
import numpy, recexport
opener, path = getattr(recexport, sys.argv[1]), sys.argv[2]
served, samples = opener(path), 3000
request = dict.fromkeys(["user", "item", "tags"], numpy.arange(samples) % 30)
request["dense_features"] = numpy.ones((samples, 6))
fill = lambda number: served.update(tables=dict.fromkeys(["user_table", "tags_table"], numpy.full((30, 8), number)))
score = lambda: served.predict(request)["output"].tobytes()
answers = [fill(number) or score() for number in (0.0, 1.0)]

def repeat(work):
    while not done.is_set():
        work()

done, works = threading.Event(), [score, score, lambda: fill(0.0) or fill(1.0), lambda: opener(path)]
threads = [threading.Thread(target=repeat, args=[work]) for work in works]
for thread in threads:
    thread.start()
try:
    for _ in range(8):
        if os.fork() == 0:
            signal.alarm(120)
            opener(path).predict(request)
            os._exit(score() not in answers or (fill(0.0) or score()) != answers[0])
        assert os.wait()[1] == 0
finally:
    done.set()
"""


@pytest.mark.slow
@pytest.mark.parametrize("opener", ["load", "Predictor"])
def test_a_fork_amid_calls_updates_and_loads(saved, opener):
    assert "Error" not in run_python(BUSY_SERVER, opener, saved[0])


def test_threads_load_and_save_at_once(saved, tmp_path):
    def copied(number):
        recexport.load(saved[0]).save(tmp_path / str(number))
        return recexport.load(tmp_path / str(number))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for served in list(pool.map(copied, range(4))):
            MODELS["quantized_dlrm"].check(served, MODELS["quantized_dlrm"].build())


def test_tables_may_move_to_shared_memory():
    case = MODELS["dlrm"]
    fast = natively(recexport.export(model := case.build(), case.requests.example(), share_weights=True))
    model.share_memory()
    litter = [torch.full((ROWS, 8), torch.nan) for _ in range(50)]  # over the memory that they left
    case.check(fast, model)
    del litter


def test_programs_are_pickled():
    case = MODELS["vbe_dlrm"]
    for program in each_way(case.export(model := case.build())):
        case.check(copy := pickle.loads(pickle.dumps(program)), model)
        assert type(copy) is type(program)


def test_without_the_library_there_is_a_slower_path_and_a_warning(without_library):
    case = MODELS["target_attention"]
    with pytest.warns(UserWarning, match="the native library does not load"):
        slow = case.export(model := case.build()).compile()
    case.check(slow, model)
    dense, kjt = case.requests.example()
    for only_the_library_can in (lambda: slow(dense, kjt.permute([2, 1, 0])), lambda: slow.update(weights={})):
        with pytest.raises(recexport.ExportError, match="the native library does not load"):
            only_the_library_can()
    assert "runs in torch, since the native library" in slow.explain()


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 targets")
@pytest.mark.parametrize("kernels", ["avx2", "plain"])
def test_narrower_vectors(kernels):
    """The plain kernels are the portable form, which Arm gets too."""
    if instruction_set() in (kernels, "plain"):
        pytest.skip("the other tests run these kernels, or this CPU cannot")
    code = (
        "import sys, pytest; from recexport.ops.native.library import instruction_set;"
        f"assert instruction_set() == {kernels!r}; sys.exit(pytest.main(sys.argv[1:]))"
    )
    chosen = (
        "special or awkward or random_tables or 75-products or 75-triangle or 75-reductions or (whole and attention)"
    )
    files = SUPPORT.parent / "backends/native/test_kernels.py", SUPPORT.parent / "passes/test_properties.py"
    run_python(code, "-q", *files, "-k", chosen, RECEXPORT_ISA=kernels)


def test_huge_pages_are_never_asked_for_under_a_mapped_file(saved):
    """That would read the whole file. `use_huge_pages` tells mapped weights by their storage."""
    assert not any(weight.untyped_storage().resizable() for weight in recexport.load(saved[0])._graph.weights.values())
    assert torch.empty(1).untyped_storage().resizable()
