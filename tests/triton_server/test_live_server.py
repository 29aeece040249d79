"""The real Triton Inference Server, on the loopback address."""

import contextlib
import json
import mmap
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from batches import ROWS, Requests
from bucket import ENVIRONMENT, bucket_of
from merging import alone, flat_request
from models import MODELS
from natively import Function
from paths import SUPPORT
from tritonclient import grpc, http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import recexport
from recexport.triton_server.repository import add_version

ROOT = SUPPORT.parents[1]
local = runpy.run_path(str(ROOT / "samples/local_triton.py"))
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not local["PROGRAM"], reason="needs the server: make triton")]
clients = runpy.run_path(str(ROOT / "benchmarks/clients.py"))

TYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32)
TYPED = (*(torch.arange(6).view(3, 2).to(dtype) for dtype in TYPES), torch.tensor(2.5))
SOURCES = {
    "dlrm": lambda: MODELS["dlrm"].export(MODELS["dlrm"].build()),
    "vbe": lambda: MODELS["vbe_attention"].export(MODELS["vbe_attention"].build()),
    "types": lambda: recexport.export(
        Function(lambda self, *x: (*(each.flip(1) for each in x[:-1]), x[-1] * 2)), TYPED
    ),
}
DRAW = {"dlrm": Requests().draw, "vbe": Requests(vbe=True).draw}


def inputs_of(protocol, request, copies=1):
    inputs = []
    for name, array in request.items():
        array = np.stack([np.atleast_1d(array)] * copies)
        kind = np_to_triton_dtype(array.dtype)
        inputs.append(protocol.InferInput(name, array.shape, kind).set_data_from_numpy(array))
    return inputs


class Served:
    """Each model on our back end, and two of them as `NAME_torch` on the Python backend."""

    def __init__(self, folder):
        self.models, self.programs = folder / "models", {name: export() for name, export in SOURCES.items()}
        for name, program in self.programs.items():
            program.save(folder / "model.pt2")
            assert add_version(folder / "model.pt2", self.models, name, instances=2).backend == "recexport"
            if name != "vbe":
                program.portable().save(folder / "model.pt2")
                assert add_version(folder / "model.pt2", self.models, f"{name}_torch").backend == "python"
        self.server = local["LocalTriton"](self.models, "--model-control-mode=explicit", "--load-model=*")

    def client(self, protocol):
        port = self.server.http_port if protocol is http else self.server.grpc_port
        return protocol.InferenceServerClient(f"127.0.0.1:{port}")

    def ask(self, protocol, model, request, copies=1, outputs=None):
        inputs = inputs_of(protocol, request, copies)
        with self.client(protocol) as client:
            return client.infer(model, inputs, outputs=outputs and list(map(protocol.InferRequestedOutput, outputs)))

    def statistics(self, model):
        return json.loads(self.server.get(f"/v2/models/{model}/stats")[1])["model_stats"][0]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with (made := Served(tmp_path_factory.mktemp("triton"))).server:
        yield made


both_protocols = pytest.mark.parametrize("protocol", [http, grpc], ids=["http", "grpc"])


@both_protocols
@pytest.mark.parametrize("model", ["dlrm", "dlrm_torch", "vbe"])
def test_edge_batches_get_the_models_scores(served, protocol, model):
    case = MODELS["vbe_attention" if model == "vbe" else "dlrm"]
    program = served.programs[model.removesuffix("_torch")]

    def scores(*batch):
        return torch.tensor(served.ask(protocol, model, flat_request(program, *batch)).as_numpy("output")[0])

    case.check(scores, case.build())


@both_protocols
@pytest.mark.parametrize("model", ["types", "types_torch"])
def test_each_type_and_a_scalar(served, protocol, model):
    request = flat_request(program := served.programs["types"], *TYPED)
    result, wanted = served.ask(protocol, model, request), program.predict(request)
    for name, array in wanted.items():
        np.testing.assert_array_equal(result.as_numpy(name), np.atleast_1d(array)[None], strict=True)
    first, *others = wanted
    result = served.ask(protocol, model, request, outputs=others[-1:])
    assert result.as_numpy(first) is None and result.as_numpy(others[-1]).tolist() == [[5.0]]


@both_protocols
@pytest.mark.parametrize("model", ["dlrm", "dlrm_torch"])
def test_a_bad_request_is_a_400_that_names_the_feature(served, protocol, model):
    request = flat_request(served.programs["dlrm"], *Requests().draw(3, 1))
    with pytest.raises(InferenceServerException, match="must have a first dimension of 1") as doubled:
        served.ask(protocol, model, request, copies=2)
    request["sparse_features_values"][-1] = ROWS
    with pytest.raises(InferenceServerException, match=rf"feature 'tags': id {ROWS}") as bad_id:
        served.ask(protocol, model, request)
    assert {doubled.value.status(), bad_id.value.status()} <= {"400", "StatusCode.INVALID_ARGUMENT"}


@pytest.mark.parametrize("model", ["dlrm", "vbe"])
def test_requests_are_merged_and_counted(served, model):
    requests = [flat_request(served.programs[model], *DRAW[model](1 + seed % 4, seed)) for seed in range(200)]
    for request in requests[::9]:
        next(array for name, array in request.items() if name.endswith("lengths")).flat[0] += 1
    predictor, before = recexport.Predictor(served.models / model / "1/model.pt2"), served.statistics(model)
    wanted, encoded = (
        [alone(predictor, each) for each in requests],
        [clients["encoded"](model, each) for each in requests],
    )
    good = 0
    with contextlib.closing(clients["answers"](served.server.http_port, encoded, 32)) as answers:
        for _, answer in zip(range(3000), answers):
            good += answer.status == 200
            found = {"output": answer.result.as_numpy("output")[0]} if answer.status == 200 else answer.error
            np.testing.assert_equal(found, wanted[answer.request])
    after = served.statistics(model)
    answered, calls = (after[name] - before[name] for name in ("inference_count", "execution_count"))
    assert good <= answered <= good + 32 and 0 < calls < answered
    assert after["inference_stats"]["fail"]["count"] >= 3000 - good > 0
    assert after["inference_stats"]["compute_infer"]["ns"] > before["inference_stats"]["compute_infer"]["ns"]
    metrics = served.server.get("/metrics", served.server.metrics_port)[1].decode()
    assert float(re.search(rf'nv_inference_request_success{{model="{model}".*}} (\S+)', metrics)[1]) >= good


def test_instances_share_one_mapping(served):
    maps = Path(f"/proc/{served.server.process.pid}/maps").read_text().splitlines()
    starts = [line.split()[0] for line in maps if line.endswith("/dlrm/1/model.pt2") and int(line.split()[2], 16) == 0]
    sizes = [int(end, 16) - int(start, 16) for start, end in (each.split("-") for each in starts)]
    # The first page is mapped once more, to notice a write into the file.
    assert len(sizes) == 2 and min(sizes) == mmap.PAGESIZE


@pytest.mark.parametrize("model", ["dlrm", "dlrm_torch"])
def test_a_version_with_its_keys_in_another_order_does_not_go_live(served, model):
    folder, example = served.models / model, Requests(keys=("tags", "item", "user")).example()
    shutil.copytree(folder / "1", folder / "2")
    recexport.export(MODELS["dlrm"].build(), example).compile().save(folder / "2/model.pt2")
    with served.client(http) as client, pytest.raises(InferenceServerException, match="has other tensors or keys"):
        client.load_model(model)
    shutil.rmtree(folder / "2")
    result = served.ask(http, model, flat_request(served.programs["dlrm"], *Requests().example()))
    assert result.get_response()["model_version"] == "1"


GATE = """
import triton_python_backend_utils as triton

class TritonPythonModel:
    def execute(self, requests):
        open({pipe!r}).read()
        return [triton.InferenceResponse([]) for _ in requests]
"""
GATE_CONFIG = """
backend: "python"
input { name: "x" data_type: TYPE_BOOL dims: [1, 1] }
output { name: "y" data_type: TYPE_BOOL dims: [1] }
"""
ONE_AT_A_TIME = 'instance_group { kind: KIND_CPU rate_limiter { resources { name: "turn" global: true count: 1 } } }'


def test_a_request_that_is_cancelled_while_it_waits_is_not_computed(served, tmp_path):
    """The requests wait behind a model that reads a pipe. With no batcher, only the back end can see their state."""
    os.mkfifo(pipe := tmp_path / "pipe")
    (gate := tmp_path / "models/gate/1").mkdir(parents=True)
    (gate / "model.py").write_text(GATE.format(pipe=str(pipe)))
    (gate.parent / "config.pbtxt").write_text(GATE_CONFIG + ONE_AT_A_TIME)
    for model in (models := ("dlrm", "dlrm_torch")):
        config = shutil.copytree(served.models / model, tmp_path / "models" / model) / "config.pbtxt"
        config.write_text(re.sub("(dynamic_batching|instance_group).*", "", config.read_text()) + ONE_AT_A_TIME)
    request = flat_request(served.programs["dlrm"], *Requests().example())
    with (
        local["LocalTriton"](tmp_path / "models", "--rate-limit=execution_count", "--log-verbose=1") as server,
        grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as client,
    ):
        client.async_infer("gate", inputs_of(grpc, {"x": True}), lambda result, error: None)
        with pipe.open("w"):
            for number, model in enumerate(models, 1):
                waiting = client.async_infer(model, inputs_of(grpc, request), lambda result, error: None)
                server.wait_until(lambda n=number: server.log.count("from INITIALIZED to PENDING") == 1 + n)
                waiting.cancel()
                server.wait_until(lambda n=number: server.log.count("Issuing cancellation") == n)
        server.wait_until(lambda: server.log.count("from EXECUTING to RELEASED") == 1 + len(models))
        assert server.log.count("add response output") == 0
        for model in models:
            found = client.infer(model, inputs_of(grpc, request)).as_numpy("output")
            np.testing.assert_array_equal(found, served.ask(http, model, request).as_numpy("output"))
        assert server.log.count("add response output") == len(models)


def test_a_repository_in_s3(served, tmp_path, monkeypatch):
    models, backends, downloads = tmp_path / "bucket/models", tmp_path / "backends", tmp_path / "downloads"
    for model in ("dlrm", "dlrm_torch"):
        add_version(served.models / model / "1/model.pt2", models, model, backend_directory=backends)
    (backends / "python").symlink_to(Path(local["PROGRAM"]).resolve().parents[1] / "backends/python")
    downloads.mkdir()
    for name, value in (ENVIRONMENT | {"TRITON_AWS_MOUNT_DIRECTORY": str(downloads)}).items():
        monkeypatch.setenv(name, value)
    request, flags = flat_request(served.programs["dlrm"], *Requests().example()), "--model-control-mode=explicit"
    with (
        bucket_of(models.parent) as url,
        local["LocalTriton"](f"{url}/models", flags, backend_directory=backends) as server,
        http.InferenceServerClient(f"127.0.0.1:{server.http_port}") as client,
    ):

        def check(model, version):
            client.load_model(model)
            found = client.infer(model, inputs_of(http, request), model_version=version).as_numpy("output")
            np.testing.assert_array_equal(found, served.ask(http, model, request).as_numpy("output"))

        check("dlrm", "1")
        (first,) = downloads.iterdir()
        second = add_version(models / "dlrm/1/model.pt2", models, "dlrm").folder / "model.pt2"
        os.utime(second, (second.stat().st_mtime + 1,) * 2)  # S3 tells the time in whole seconds
        check("dlrm", "2")
        server.wait_until(lambda: not first.exists())
        assert str(first) not in Path(f"/proc/{server.process.pid}/maps").read_text()
        check("dlrm_torch", "1")


def output_of(script):
    done = subprocess.run([sys.executable, ROOT / script], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_the_sample():
    said = output_of("samples/triton_server.py")
    assert said.count("400 requests from 8 clients") == 2 and "[400] feature 'tags'" in said


def test_100_000_good_and_bad_requests_across_a_change_of_version():
    answers = re.match(r"([\d,]+) answers, none wrong", output_of("benchmarks/soak.py"))
    assert int(answers[1].replace(",", "")) >= 100_000
