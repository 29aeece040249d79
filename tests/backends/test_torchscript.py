"""Files that torch.jit.load runs."""

import pytest
import torch
from artifacts import (
    LOOKUPS,
    MANY_OPERATORS,
    assert_agrees,
    assert_operators_agree,
    assert_refuses_bad_requests,
    open_torchscript,
)
from models import MODELS, Apply, Case


def saved(case, folder):
    model = case.build()
    program = case.export(model)
    program.save_torchscript(folder / "model.pt")
    return model, program, *open_torchscript(folder / "model.pt")


@pytest.mark.parametrize("name", ["quantized_dlrm", "transformer", "vbe_attention"])
def test_no_size_is_baked_in(name, tmp_path):
    model, program, run, _ = saved(MODELS[name], tmp_path)
    assert_agrees(run, program, model, MODELS[name])


@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups_are_right_and_refuse_bad_requests(name, tmp_path):
    case = LOOKUPS[name]
    model, program, run, schema = saved(case, tmp_path)
    assert_agrees(run, program, model, case)
    assert schema["inputs"][1]["keys"] == list(case.requests.keys)
    assert [port["name"] for port in schema["inputs"]] == [given.name for given in run.forward.schema.arguments[1:]]
    assert_refuses_bad_requests(run, program.flatten(*case.requests.example()), schema)


def test_operators_beyond_lookups(tmp_path):
    model, program, run, _ = saved(MANY_OPERATORS, tmp_path)
    assert_operators_agree(run, program, model)


def test_branches_and_reinterpreted_bits(tmp_path):
    def forward(self, dense, kjt):
        return torch.cond(dense.sum() > 0, torch.sin, torch.cos, (dense,)), dense.view(torch.int32) & -(2**31)

    case = Case(lambda: Apply(forward))
    _, program, run, _ = saved(case, tmp_path)
    dense, kjt = case.requests.example()
    for given in (dense.abs(), -dense.abs()):
        want = (given.sin() if given.sum() > 0 else given.cos()), given.view(torch.int32) & -(2**31)
        torch.testing.assert_close(run(*program.flatten(given, kjt)), want)
