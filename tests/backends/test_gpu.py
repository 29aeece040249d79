"""Each route on a GPU, against eager on the CPU. None needs FBGEMM's CUDA build or TensorRT, unless it says so."""

import copy
import importlib.util
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import fbgemm_gpu
import pytest
import torch
import torch.nn.functional as F
from artifacts import open_onnx, open_package, open_torchscript
from batches import KEYS, ROWS, WIDTH, Requests, assert_same, columns_of
from cut_models import CASES, LARGE, exported, through
from devices import DEVICE, fetched, needs_real_gpu, on_device
from models import DIM, dlrm, randomized
from torch import nn

import recexport
from recexport.backends.staged import placement

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
BOUNDS = {"max_batch": 150, "max_length": 19}
has_tensorrt = DEVICE.type == "cuda" and importlib.util.find_spec("torch_tensorrt")
needs_tensorrt = pytest.mark.skipif(not has_tensorrt, reason="needs Torch-TensorRT and a GPU")
each_backend = pytest.mark.parametrize("dense", ["inductor", pytest.param("tensorrt", marks=needs_tensorrt)])


def compiled(name, dense="inductor", **options):
    case, model, program = exported(name)
    return case, model, program.compile(device=DEVICE, dense=dense, **BOUNDS | options)


def on_flat_inputs(program, run):
    return through(program, lambda *flat: [result.cpu() for result in run(*on_device(flat))])


class Plain(nn.Module):
    """Without TorchRec, so that eager runs on any GPU."""

    def __init__(self):
        super().__init__()
        self.bags, self.rows = nn.EmbeddingBag(ROWS, DIM), nn.Embedding(ROWS, DIM)
        self.top = nn.Sequential(nn.Linear(WIDTH + 2 * DIM, 10), nn.ReLU(), nn.Linear(10, 1))

    def forward(self, dense, history, item):
        return self.top(torch.cat([dense, self.bags(history), self.rows(item)], 1))

    @staticmethod
    def draw(batch):
        return torch.randn(batch, WIDTH), torch.randint(ROWS, (batch, 3)), torch.randint(ROWS, (batch,))

    @torch.no_grad()
    def check(self, run):
        for batch in map(self.draw, (1, 7, 150)):
            assert_same(fetched(run)(*batch), self(*batch), atol=1e-4)


@each_backend
@pytest.mark.parametrize("name", CASES | LARGE)
def test_each_model(name, dense):
    case, model, fast = compiled(name, dense)
    case.check(fetched(fast), model, atol=1e-4)


@each_backend
def test_a_saved_file_serves_refuses_and_takes_new_weights(dense, tmp_path):
    case, model, fast = compiled("dlrm", dense)
    fast.save(tmp_path / "model.pt2")
    loaded, batch = recexport.load(tmp_path / "model.pt2"), case.requests.draw(9)
    with pytest.raises(recexport.InputError, match="is outside"):
        loaded(*on_device(Requests(rows=10**6).draw(8)))
    case.check(fetched(loaded), model, atol=1e-4)
    case.check(lambda *given: loaded(*given).cpu(), model, atol=1e-4)  # with inputs on the CPU
    columns = columns_of(*batch)
    (predicted,) = loaded.predict({"dense_features": columns.pop("dense"), **columns}).values()
    assert_same(torch.as_tensor(predicted).cpu(), model(*batch), atol=1e-4)

    retrained, rows, values = randomized(dlrm()), torch.tensor([0, 7]), torch.randn(2, DIM)
    loaded.update(weights=retrained.state_dict())
    loaded.update(rows={f"{KEYS[0]}_table": (rows, values)})
    retrained.sparse_arch.embedding_bag_collection.embedding_bags[f"{KEYS[0]}_table"].weight.data[rows] = values
    case.check(fetched(loaded), retrained, atol=1e-4)


@each_backend
@pytest.mark.parametrize(("precision", "tolerance"), [("tf32", 1e-2), ("fp16", 2e-2), ("bf16", 0.15)])
def test_narrow_precisions(precision, tolerance, dense):
    case, model, fast = compiled("transformer", dense, precision=precision)
    case.check(fetched(fast), model, rtol=tolerance, atol=tolerance)


@each_backend
def test_fp16_products_sum_in_fp32(dense):
    """Each half of the sum is past fp16's largest number, and the whole is 0."""
    model = nn.Linear(1 << 15, 8, bias=False)
    model.weight.data = torch.tensor([4.0, -4.0]).repeat_interleave(1 << 14).expand(8, -1).contiguous()
    program = recexport.export(model, (torch.randn(3, 1 << 15),))
    fast = program.compile(device=DEVICE, dense=dense, precision="fp16", max_batch=8)
    assert fetched(fast)(torch.full((4, 1 << 15), 4.0)).abs().max() == 0


@pytest.mark.parametrize("name", ["quantized_dlrm", "transformer"])
def test_a_batch_with_more_samples_than_a_grid_has_rows(name):
    case, model, fast = compiled(name)
    batch = case.requests.draw(70_000)
    with torch.no_grad():
        assert_same(fetched(fast)(*batch), model(*batch), atol=1e-4)


@needs_real_gpu
def test_a_result_with_more_elements_than_int32_counts():
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of GPU memory")
    model, batch = nn.Sequential(nn.Linear(4, 1_000_000), nn.Sigmoid()), torch.randn(2200, 4)
    fast = recexport.export(model, (batch[:3],)).compile(device=DEVICE, dense="inductor")
    assert_same(fast(batch)[-2:].cpu(), model(batch[-2:]))


@each_backend
def test_threads_share_a_program(dense):
    case, model, fast = compiled("dlrm", dense)
    batches = [case.requests.draw(1 + seed % 100, seed) for seed in range(400)]

    def on_its_own_stream(*batch):
        with torch.cuda.stream(torch.cuda.Stream() if DEVICE.type == "cuda" else None):
            return fetched(fast)(*batch)

    for serve in (fetched(fast), on_its_own_stream):
        with ThreadPoolExecutor(8) as pool:
            assert_same(list(pool.map(serve, *zip(*batches))), [model(*batch) for batch in batches], atol=1e-4)


@needs_real_gpu
@pytest.mark.parametrize(("validate", "waits"), [(True, 1), (False, 0)])
def test_a_pooled_model_waits_for_the_gpu_only_to_validate(validate, waits):
    case, _, fast = compiled("quantized_dlrm", validate=validate)
    fast(*(batch := on_device(case.requests.draw(9))))
    with torch.profiler.profile() as profile:
        fast(*batch)
    assert sum(event.name == "cudaStreamSynchronize" for event in profile.events()) == waits


@needs_real_gpu
@each_backend
def test_tables_on_the_cpu(dense, monkeypatch):
    monkeypatch.setattr(placement, "_SHARE_FOR_TABLES", 0)
    case, model, fast = compiled("routed", dense)
    assert "sparse, native on cpu" in fast.explain()
    case.check(fetched(fast), model, atol=1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_backend
def test_another_gpu_than_the_current_one(dense):
    case, model, program = exported("dlrm")
    fast = program.compile(device="cuda:1", dense=dense, **BOUNDS)
    case.check(fetched(fast), model, atol=1e-4)
    assert (fast(*case.requests.draw(3)).device.index, torch.cuda.current_device()) == (1, 0)


@each_backend
def test_a_plain_model_that_was_exported_on_the_gpu(dense):
    model = randomized(Plain())
    program = recexport.export(copy.deepcopy(model).to(DEVICE), on_device(model.draw(5)))
    fast, on_the_cpu = program.compile(dense=dense, **BOUNDS), program.compile(device="cpu")
    features, history, item = on_device(model.draw(4))
    for run in (program, fast):
        with pytest.raises(recexport.InputError, match="is outside"):
            run(features, history + ROWS, item)
        model.check(run)
    model.check(lambda *batch: on_the_cpu(*(part.cpu() for part in batch)))


@pytest.mark.skipif(DEVICE.type != fbgemm_gpu.__variant__, reason="needs FBGEMM's CUDA build")
@each_backend
def test_a_torchrec_model_that_was_exported_on_the_gpu(dense):
    case, model, _ = exported("dlrm")
    program = recexport.export(case.build().to(DEVICE), on_device(case.requests.example()))
    case.check(fetched(program), model, atol=1e-4)
    case.check(fetched(program.compile(dense=dense, **BOUNDS)), model, atol=1e-4)


@pytest.mark.parametrize("name", ["quantized_dlrm", "target_attention"])
def test_a_package(name, tmp_path):
    case, model, program = exported(name)
    (fast := program.portable().compile(device=DEVICE)).save(tmp_path / "package.pt2")
    with pytest.raises(recexport.InputError):
        fast(*on_device(Requests(rows=10**6).draw(8)))
    case.check(fetched(fast), model, atol=1e-4)
    case.check(on_flat_inputs(program, open_package(tmp_path / "package.pt2")[0]), model, atol=1e-4)


def test_torchscript(tmp_path):
    model = randomized(Plain())
    recexport.export(copy.deepcopy(model).to(DEVICE), on_device(model.draw(5))).save_torchscript(tmp_path / "model.pt")
    script, _ = open_torchscript(tmp_path / "model.pt")
    model.check(lambda *batch: script(*batch)[0])


def test_onnx_from_a_model_on_the_gpu(tmp_path):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnx_ir")
    model = randomized(Plain())
    recexport.export(copy.deepcopy(model).to(DEVICE), on_device(model.draw(5))).save_onnx(tmp_path / "model.onnx")
    session, _ = open_onnx(tmp_path / "model.onnx")
    model.check(lambda *batch: session(*(part.cpu() for part in batch))[0])


def test_the_dense_half_on_the_gpu():
    case, model, program = exported("transformer")
    sparse, dense = program.split()
    sparse, dense = sparse.module(), torch.export.passes.move_to_device_pass(dense, DEVICE).module()
    case.check(through(program, lambda *flat: [dense(*on_device(sparse(*flat)))[0].cpu()]), model, atol=1e-4)


@each_backend
def test_torch_compile_follows_the_weights(dense):
    case, model, _ = exported("dlrm")
    there, options = case.build().to(DEVICE), {"dense": dense, **BOUNDS}
    fast = fetched(torch.compile(there, backend="recexport", fullgraph=True, dynamic=True, options=options))
    case.check(fast, model, atol=1e-4)
    there.load_state_dict((retrained := randomized(dlrm())).state_dict())
    case.check(fast, retrained, atol=1e-4)


def test_torch_compile_trains():
    model, batch = randomized(Plain()), Plain.draw(9)
    there = copy.deepcopy(model).to(DEVICE)
    for run, given in ((model, batch), (torch.compile(there, backend="recexport", fullgraph=True), on_device(batch))):
        F.softplus(run(*given)).sum().backward()
    assert_same([each.grad.cpu() for each in there.parameters()], [each.grad for each in model.parameters()])


def test_the_doctor_finds_nothing_to_mend():
    done = subprocess.run([sys.executable, "-m", "recexport", "doctor"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
