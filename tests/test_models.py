"""Whole models, from export to each kind of program and its file."""

import pytest
from models import MODELS

import recexport


@pytest.mark.parametrize("name", MODELS)
def test_one_export_serves_every_batch(name, tmp_path):
    case = MODELS[name]
    model = case.build()
    program = case.export(model)
    for made in (program, program.portable(), program.compile()):
        case.check(made, model)
        made.save(tmp_path / "model.pt2")
        case.check(recexport.load(tmp_path / "model.pt2"), model)
