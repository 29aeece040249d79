"""A tensor's name follows from its own path, and two paths never share one."""

import itertools
import re
import unicodedata

import artifacts
import pytest
import torch
from artifacts import open_onnx, open_torchscript
from torch import nn

import recexport
from recexport.batch.columns import ColumnReader
from recexport.batch.schema import identifiers
from recexport.triton_server.repository import add_version

FOREIGN = ["点击", "转化", "é", unicodedata.normalize("NFD", "é"), "É", "\uff41", "😀"]
ALIKE = ["a-b", "a.b", "a b", "a_b", "A_b", "u00e9", "a", "'\"\\\n"]
KEYS = FOREIGN + ALIKE


def names_of(keys, taken=()):
    return dict(zip(keys, identifiers([("output", key) for key in keys], taken)))


@pytest.mark.parametrize(
    ("keys", "taken"), [(KEYS[2:6], ()), (ALIKE[:5], ()), ([1, "1", "", "-"], ()), (["a", "a_2"], ["output_a"])]
)
def test_order_changes_no_name(keys, taken):
    names = names_of(keys, taken)
    assert len({*names.values(), *taken}) == len(keys) + len(taken)
    assert all(re.fullmatch("[a-z][a-z0-9_]*", name) for name in names.values())
    assert all(names_of(order, taken) == names for order in itertools.permutations(keys))


def test_the_names_that_clients_have_written_down():
    assert list(names_of(["Click-Rate", "点击", "a_b", "a-b"]).values()) == [
        "output_click_rate",
        "output_u70b9_u51fb",
        "output_a_b",
        "output_a_b_0543900a",
    ]
    assert identifiers([["input"], ["output"], ["output"]]) == ["x_input", "output", "output_2"]


class Scaled(nn.Module):
    def __init__(self, keys):
        super().__init__()
        self.keys = keys

    def forward(self, x):
        return {key: x[key] * (KEYS.index(key) + 1) for key in self.keys}


def exported(keys):
    return recexport.export(Scaled(keys), ({key: torch.ones(2) for key in keys},))


def test_each_route_keeps_the_keys_apart(tmp_path):
    program, given = exported(KEYS[::-1]), {key: torch.tensor([100.0 + at]) for at, key in enumerate(KEYS)}
    want = {names_of(KEYS)[key]: result.item() for key, result in Scaled(KEYS)(given).items()}
    program.compile().save(tmp_path / "model.pt2")
    for model in (program, recexport.Predictor(tmp_path / "model.pt2")):
        assert {name: array.item() for name, array in model.predict(given).items()} == want
    program.save_torchscript(tmp_path / "model.pt")
    program.save_onnx(tmp_path / "model.onnx")
    flat = dict(zip(identifiers(("x", key) for key in KEYS), given.values()))
    for run, schema in (open_torchscript(tmp_path / "model.pt"), open_onnx(tmp_path / "model.onnx")):
        results = run(*(flat[port["name"]] for port in schema["inputs"]))
        assert {port["name"]: result.item() for port, result in zip(schema["outputs"], results)} == want


@pytest.mark.parametrize("keys", [FOREIGN[:2], ALIKE[:2]])
def test_triton_refuses_a_version_with_swapped_keys(tmp_path, keys):
    exported(keys).compile().save(path := tmp_path / "model.pt2")
    assert [add_version(path, tmp_path / "models", "m").folder.name for _ in range(2)] == ["1", "2"]
    exported(keys[::-1]).compile().save(path)
    with pytest.raises(ValueError, match="other tensors or keys"):
        add_version(path, tmp_path / "models", "m")


def test_no_column_feeds_two_inputs():
    class Cased(nn.Module):
        def forward(self, A, a, x):
            return A - a + x["b.c"] - x["b"]["c"]

    ones = [torch.ones(2) for _ in range(4)]
    program = recexport.export(Cased(), (*ones[:2], {"b.c": ones[2], "b": {"c": ones[3]}}))
    request = {"A": [8], "a": [4], "b.c": [2], "c": [1]}
    assert program.predict(request)["output"].tolist() == [5]
    with pytest.raises(recexport.InputError, match="is missing"):
        program.predict({"A": [8], "a": [4], "x.b.c": [2]})
    older = program.schema
    older["inputs"][0]["name"], older["inputs"][1]["name"] = "a", "a_2"
    for columns in (request, {"a": [8], "a_2": [4], "b.c": [2], "c": [1]}):
        assert [array.item() for array in ColumnReader(older)(columns)] == [8, 4, 2, 1]


def test_weights_whose_names_python_would_take_for_one():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleDict({key: nn.Linear(2, 1) for key in ("\uff21", "A", "a:b", "a_b")})

        def forward(self, x):
            return tuple(head(x) for head in self.heads.values())

    model, x = Heads(), torch.ones(2, 2)
    program = recexport.export(model, (x,))
    torch.testing.assert_close(program.exported_program.module()(x), model(x))
    program.update(weights=(model := Heads()).state_dict())
    torch.testing.assert_close(program(x), model(x))


@pytest.mark.parametrize("route", ["torchscript", "onnx", pytest.param("package", marks=pytest.mark.slow)])
def test_a_message_stays_text(route, tmp_path):
    class Checked(nn.Module):
        def forward(self, x):
            torch._assert_async((x > 0).all(), 'not positive: "点击" \\ \n\x01 {0}')
            return x * 2

    program, path = recexport.export(Checked(), (torch.ones(2),)), tmp_path / "model.pt2"
    (program.portable().compile().save if route == "package" else getattr(program, f"save_{route}"))(path)
    run, _ = getattr(artifacts, f"open_{route}")(path)
    assert run(torch.ones(1))[0].item() == 2
    with pytest.raises(Exception, match=r"not positive: .点击|API call failed"):
        run(-torch.ones(1))
