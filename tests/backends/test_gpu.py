"""Engines and Inductor's CUDA code, executed. `pytest -m gpu` runs these."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from batches import Requests, assert_same
from cut_models import CASES, exported

import recexport
from recexport.backends.staged import placement

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
BOUNDS = {"max_batch": 150, "max_length": 19}
needs_tensorrt = pytest.mark.skipif(not importlib.util.find_spec("torch_tensorrt"), reason="needs Torch-TensorRT")
each_backend = pytest.mark.parametrize("dense", ["inductor", pytest.param("tensorrt", marks=needs_tensorrt)])


def on_gpu(batch):
    return [part.to(torch.device("cuda")) for part in batch]


def fetched(compiled):
    return lambda *batch: compiled(*on_gpu(batch)).cpu()


@each_backend
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_eager(name, dense):
    case, model, program = exported(name)
    case.check(fetched(program.compile(device="cuda", dense=dense, **BOUNDS)), model, rtol=1e-4, atol=1e-4)


@each_backend
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 2e-2), ("bf16", 0.15)])
def test_narrow_precisions(precision, tolerance, dense):
    case, model, program = exported("transformer")
    compiled = program.compile(device="cuda", dense=dense, precision=precision, **BOUNDS)
    case.check(fetched(compiled), model, rtol=tolerance, atol=tolerance)


@each_backend
def test_a_loaded_file_survives_bad_batches(dense, tmp_path):
    case, model, program = exported("dlrm")
    program.compile(device="cuda", dense=dense, **BOUNDS).save(tmp_path / "model.pt2")
    loaded = recexport.load(tmp_path / "model.pt2")
    with pytest.raises(recexport.InputError, match="is outside"):
        loaded(*on_gpu(Requests(rows=10**6).draw(8)))
    case.check(fetched(loaded), model, atol=1e-4)


@each_backend
def test_a_model_that_was_exported_on_the_gpu(dense):
    case, model, _ = exported("dlrm")
    program = recexport.export(case.build().cuda(), tuple(on_gpu(case.requests.example())))
    case.check(fetched(program.compile(dense=dense, **BOUNDS)), model, atol=1e-4)


@each_backend
def test_tables_on_the_cpu(dense, monkeypatch):
    monkeypatch.setattr(placement, "_SHARE_FOR_TABLES", 0)
    case, model, program = exported("routed")
    compiled = program.compile(device="cuda", dense=dense, **BOUNDS)
    assert "sparse, native on cpu" in compiled.explain()
    case.check(lambda *batch: compiled(*batch).cpu(), model, atol=1e-4)


@each_backend
def test_threads_on_streams_of_their_own(dense):
    case, model, program = exported("dlrm")
    run = fetched(program.compile(device="cuda", dense=dense, **BOUNDS))
    batches = [case.requests.draw(1 + seed % 100, seed) for seed in range(400)]

    def serve(batch):
        with torch.cuda.stream(torch.cuda.Stream()):
            return run(*batch)

    with ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(serve, batches)), [model(*batch) for batch in batches], atol=1e-4)


@pytest.mark.parametrize(("validate", "waits"), [(True, 1), (False, 0)])
def test_a_pooled_model_waits_for_the_gpu_only_to_validate(validate, waits):
    case, _, program = exported("quantized_dlrm")
    compiled = program.compile(device="cuda", dense="inductor", validate=validate)
    batch = on_gpu(case.requests.draw(9))
    compiled(*batch)
    with torch.profiler.profile() as profile:
        compiled(*batch)
    assert sum(event.name == "cudaStreamSynchronize" for event in profile.events()) == waits
