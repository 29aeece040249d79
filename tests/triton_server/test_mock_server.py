"""Both back ends under stand-ins for Triton, which can have any version, and cancel at any moment."""

import json
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from natively import Function

import recexport
from recexport.triton_server.config import interface_of
from recexport.triton_server.repository import BACKEND, add_version

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Triton runs on Linux")]
UNSUPPORTED, CANCELLED, NEVER = 5, 7, 99


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("mock"), Path(__file__).with_name("mock_server.cpp")
    for kind in ("WHOLE", "BARE"):
        subprocess.run(["c++", "-std=c++17", "-rdynamic", f"-D{kind}", source, "-ldl", "-o", folder / kind], check=True)
    return lambda kind, *arguments: subprocess.check_output([folder / kind, BACKEND, *map(str, arguments)], text=True)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each model's folder and config. Both double their input, but only one is proven to."""
    folder, found = tmp_path_factory.mktemp("models"), {}
    for name, function in {"merged": lambda self, x: x * 2, "alone": lambda self, x: x + x.mean(0)}.items():
        recexport.export(Function(function), (torch.ones(3, 1),)).save(folder / "model.pt2")
        version = add_version(folder / "model.pt2", folder, name)
        assert version.backend == "recexport" and (version.why_alone is None) == (name == "merged")
        parameters = {"interface": {"string_value": json.dumps(interface_of(version.schema))}}
        found[name] = folder / name, json.dumps({"max_batch_size": 64, "parameters": parameters})
    return found


@pytest.mark.parametrize("minor", [16, 19, 100])
def test_a_server_with_all_that_we_call_is_accepted(server, minor):
    assert server("WHOLE", 1, minor) == ""


@pytest.mark.parametrize(
    ("kind", "major", "minor", "cure"),
    [
        ("WHOLE", 1, 15, "use Triton 23.10 or later"),
        ("WHOLE", 0, 20, "use Triton 23.10 or later"),
        ("WHOLE", 2, 19, "upgrade recexport"),
        ("BARE", 1, 4, "use Triton 23.10 or later"),
        ("BARE", 1, 16, "use Triton 23.10 or later"),  # as 23.09
        ("BARE", 2, 0, "upgrade recexport"),
    ],
)
def test_any_other_is_told_what_we_need(server, kind, major, minor, cure):
    said = server(kind, major, minor)
    assert said.startswith(f"error {UNSUPPORTED} recexport's back end needs the backend API 1.16")
    assert f"this server has {major}.{minor}: {cure}" in said


@pytest.mark.parametrize(
    ("model", "requests", "cancelled", "calls"),
    [
        ("merged", [(1, NEVER), (2, NEVER), (3, NEVER)], [], [3]),
        ("merged", [(1, 0)], [0], []),
        ("merged", [(1, 0), (2, 0)], [0, 1], []),
        ("merged", [(1, NEVER), (2, 0), (3, NEVER)], [1], [2]),
        # A call takes up to 256 samples, so these are cancelled while they wait for a second one.
        ("merged", [(256, NEVER), (2, 1), (3, NEVER), (4, 1), (5, NEVER)], [1, 3], [1, 2]),
        ("merged", [(256, NEVER), (2, 1), (3, NEVER)], [1], [1, 1]),
        ("merged", [(256, NEVER), (256, 1), (256, NEVER)], [1], [1, 1]),
        ("alone", [(1, 0), (2, NEVER), (3, 2), (4, NEVER)], [0, 2], [1, 1]),
    ],
)
def test_a_cancelled_request_is_in_no_call_and_spares_the_others(server, models, model, requests, cancelled, calls):
    said = server("WHOLE", 1, 19, *models[model], *(f"{rows}:{after}" for rows, after in requests))
    found = {"response": [], "release": [], "call": []}
    for event, *numbers in map(str.split, said.splitlines()):
        found[event].append(list(map(int, numbers)))
    assert sorted(found["response"]) == [
        [number, CANCELLED] if number in cancelled else [number, 0, *[2 * number] * rows]
        for number, (rows, _) in enumerate(requests)
    ]
    assert sorted(found["release"]) == [[number] for number in range(len(requests))]
    assert found["call"] == [[size] for size in calls]


@pytest.fixture
def python_backend(monkeypatch, models):
    """The stand-in for Triton's module, and a function that loads a model on it."""
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", triton := mock.Mock())

    def load(**parameters):
        folder, config = models["merged"][0], json.loads(models["merged"][1])
        config["parameters"] |= {name: {"string_value": value} for name, value in parameters.items()}
        model = runpy.run_module("recexport.triton_server.python_model")["TritonPythonModel"]()
        model.initialize({"model_repository": str(folder), "model_version": "1", "model_config": json.dumps(config)})
        return model

    return triton, load


def test_a_python_backend_without_cancellation_is_refused(python_backend):
    triton, load = python_backend
    del triton.InferenceRequest.is_cancelled
    with pytest.raises(RuntimeError, match=r"use Triton 23\.10 or later"):
        load()


def test_the_python_backend_reads_no_input_of_a_cancelled_request(python_backend):
    triton, load = python_backend
    load().execute([mock.Mock(is_cancelled=lambda: True)])
    triton.TritonError.assert_called_once_with("the request was cancelled", triton.TritonError.CANCELLED)
    triton.get_input_tensor_by_name.assert_not_called()


@pytest.mark.parametrize(("cpus", "parameters", "wanted"), [(2, {}, [2]), (64, {}, []), (2, {"threads": "5"}, [5])])
def test_the_python_backend_fits_torch_to_a_quota(python_backend, monkeypatch, cpus, parameters, wanted):
    monkeypatch.setattr("recexport.ops.native.library.usable_cpus", lambda: cpus)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    monkeypatch.setattr(torch, "set_num_threads", (given := []).append)
    python_backend[1](**parameters)
    assert given == wanted
