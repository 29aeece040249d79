"""`Predictor`, and `predict` on every program."""

import concurrent.futures
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from batches import ROWS, Requests, columns_of
from models import MODELS, Apply, each_way
from torch import nn

import recexport

pytestmark = pytest.mark.one_stack


def by_column(served, dense, kjt):
    columns = columns_of(dense, kjt)
    columns[served.schema["inputs"][0]["name"]] = columns.pop("dense")
    return columns


@pytest.mark.parametrize("name", MODELS)
def test_flat_and_by_column(name, tmp_path):
    case = MODELS[name]
    program = case.export(model := case.build())
    program.compile().save(tmp_path / "model.pt2")
    predictor = recexport.Predictor(tmp_path / "model.pt2", threads=2)
    names = [port["name"] for port in program.schema["inputs"]]
    for served in (predictor, *(each_way(program) if "dlrm" in name else ())):
        assert served.schema == program.schema
        for batch, plain in zip(case.requests.edges(), case.requests.edges(expand=True)):
            flat = {name: tensor.numpy() for name, tensor in zip(names, program.flatten(*batch))}
            for request in (flat, by_column(served, *plain)):
                (got,) = served.predict(request).values()
                np.testing.assert_allclose(got, model(*plain).detach(), rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    MODELS["dlrm"].export(MODELS["dlrm"].build()).compile().save(path := tmp_path_factory.mktemp("a") / "modèle.pt2")
    return path


def test_a_refusal_names_the_feature_and_the_next_call_works(path):
    served = recexport.Predictor(path)
    good = {
        "dense_features": np.zeros((1, 6)),
        "sparse_features_values": [1, 2, 3],
        "sparse_features_lengths": [1, 2, 0],
    }
    before = served.predict(good)
    for change, message in [
        ({"sparse_features_values": [1, 2, ROWS]}, f"feature 'item': id {ROWS} at position 1 is outside .* sample 0"),
        ({"sparse_features_lengths": [1, -1, 3]}, "feature 'item': length -1 at row 0 is negative"),
        ({"sparse_features_lengths": [1, 1, 0]}, "add up to 2, but there are 3 ids"),
        ({"dense_features": np.zeros((2, 6))}, r"sparse_features_lengths has shape \[3, 1\]"),
    ]:
        with pytest.raises(recexport.InputError, match=message):
            served.predict(good | change)
    with pytest.raises(recexport.InputError, match=f"column 'tags', sample 0: id {ROWS} is outside"):
        served.predict({"dense_features": np.zeros((1, 6)), "user": [1], "item": [2], "tags": [ROWS]})
    np.testing.assert_equal(served.predict(good), before)


def test_threads_share_one_and_results_outlive_it(path):
    served = recexport.Predictor(path, threads=2)
    requests = [by_column(served, *Requests().draw(1 + seed * 97 % 700, seed)) for seed in range(8)]
    serial = list(map(served.predict, requests))
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        shared = list(pool.map(served.predict, requests * 10))
    del served
    np.testing.assert_equal(shared, serial * 10)


def test_files_that_it_cannot_serve(path, tmp_path):
    model = Apply(lambda self, dense, kjt: torch.special.airy_ai(self.layer(dense)).cumsum(0), layer=nn.Linear(6, 2))
    program, file = recexport.export(model, Requests().example()), tmp_path / "model.pt2"
    for write, message in [
        (program.compile().save, "has steps that run in torch.*airy_ai"),
        (program.save, "is not compiled"),
        (lambda to: to.write_text("hello"), "is not a recexport file"),
        (lambda to: torch.save({}, to), "is not a recexport file"),
        (lambda to: to.write_bytes(path.read_bytes()[:-1]), "is truncated or damaged"),
        (lambda to: to.write_bytes(b""), "is truncated or damaged"),
    ]:
        write(file)
        with pytest.raises(recexport.ExportError, match=message):
            recexport.Predictor(file)
    with pytest.raises(FileNotFoundError, match="absent"):
        recexport.Predictor(tmp_path / "absent")
    with pytest.raises(IsADirectoryError):
        recexport.Predictor(tmp_path)
    with pytest.raises(ValueError, match="threads"):
        recexport.Predictor(path, threads=0)


def test_it_is_pickled_as_its_path(path):
    served = recexport.Predictor(path)
    request = by_column(served, *Requests().example())
    pickled = pickle.dumps(served)
    assert len(pickled) < 500
    np.testing.assert_equal(pickle.loads(pickled).predict(request), served.predict(request))
    served.update(rows={"item_table": ([1], np.ones((1, 8)))})
    with pytest.raises(TypeError, match="fork the worker"):
        pickle.dumps(served)


def test_bfloat16_comes_and_goes_as_float32(tmp_path):
    model = Apply(lambda self, dense, kjt: (kjt, self.layer(dense)), layer=nn.Linear(2, 2))
    program = recexport.export(model, (torch.ones(3, 2), torch.ones(3, dtype=torch.bfloat16)))
    program.compile().save(tmp_path / "model.pt2")
    numbers = [1 + 2**-8, 1 + 3 * 2**-8, -1e30, np.nan]
    for served in (program, recexport.Predictor(tmp_path / "model.pt2")):
        got = served.predict({"dense": np.ones((4, 2)), "kjt": numbers})["output_0"]
        np.testing.assert_array_equal(got, torch.tensor(numbers).bfloat16().float().numpy(), strict=True)


@pytest.mark.slow
def test_it_needs_neither_torch_nor_a_compiler(path):
    code = (
        "import json, sys; sys.modules.update(torch=None, torchrec=None); import recexport;"
        "print(recexport.Predictor(sys.argv[1]).predict(json.load(sys.stdin))['output'].tolist())"
    )
    request = by_column(served := recexport.Predictor(path), *Requests().example())
    variables = {"PATH": "/none", "CXX": "false"}
    said = subprocess.check_output(
        [sys.executable, "-c", code, path], input=json.dumps(request), env=variables, text=True
    )
    np.testing.assert_allclose(json.loads(said), served.predict(request)["output"], rtol=1e-5)


def test_a_uint64_column_takes_every_number_that_fits(tmp_path):
    program = recexport.export(Apply(lambda self, a, b: a.clone()), (torch.ones(3, dtype=torch.uint64), None))
    program.compile().save(tmp_path / "model.pt2")
    for served in (program, recexport.Predictor(tmp_path / "model.pt2")):
        assert served.predict({"dense": [2**64 - 1, 2.0]})["output"].tolist() == [2**64 - 1, 2]
        for unfit in ([2**64], [-1], [2**63, -1.0]):
            with pytest.raises(recexport.InputError, match="does not fit uint64"):
                served.predict({"dense": unfit})
