"""A column that names what export fixed is refused, unless it holds the fixed value."""

import dataclasses
import enum
import math

import numpy as np
import pyarrow as pa
import pytest
import torch
from batches import kjt_of
from models import bag_collection
from torch import nn

import recexport
from recexport.batch.columns import ColumnReader


class Mode(enum.Enum):
    SUM, MAX = 1, 2


@dataclasses.dataclass
class Options:
    gain: torch.Tensor
    flip: bool = False
    note: str = "never read"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = bag_collection(keys=["item"])

    def forward(self, kjt, options, extra, mask, scale, sizes, other=None, *, mode=Mode.SUM, floor=-math.inf):
        rows = self.bags(kjt).values()[:, : sizes[0]].clamp(min=floor) * options.gain[:, None] * scale
        rows = (-rows if options.flip else rows) + (extra["act"] == "relu")
        return rows if mask is None else rows * mask


GOOD = {"item": [[1, 2], [3]], "gain": [1.0, 2.0]}
KJT, GAIN = kjt_of({"item": GOOD["item"], "unread": [[], []]}), torch.tensor(GOOD["gain"])
EXAMPLE = KJT, Options(GAIN), {"act": "relu"}, None, 0.5, (2, 3)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model, path = Model(), tmp_path_factory.mktemp("fixed") / "model.pt2"
    program = recexport.export(model, EXAMPLE)
    program.compile().save(path)
    return (program, recexport.Predictor(path)), model(*EXAMPLE).detach().numpy()


def spellings(columns):
    yield columns
    if all(isinstance(column, list) for column in columns.values()):
        yield pa.table(columns)
        yield pa.table(columns).to_pandas()


@pytest.mark.parametrize(
    ("name", "column", "why"),
    [
        ("mask", [[1.0, 0.0], [1.0, 1.0]], "sample 0: mask was None at export"),
        ("mask", [None, 0.0], "sample 1: mask was None"),
        ("mask", torch.ones(2, 2), "mask was None"),
        ("mask.item", [[1], [2]], "mask was None"),
        ("mask_values", np.arange(3), "mask was None"),
        ("scale", 2.0, "scale was 0.5 at export, which fixed it, and is now 2.0"),
        ("scale", [0.5, None], "sample 1: scale was 0.5"),
        ("flip", [False, True], "options.flip was False"),
        ("options.flip", True, "options.flip was False"),
        ("options_flip", np.True_, "options.flip was False"),
        ("act", ["relu", "gelu"], "extra.act was 'relu'"),
        ("extra", {"act": "gelu"}, "extra was {'act': 'relu'}"),
        ("sizes", [[2, 3], [1, 3]], r"sample 1: sizes was \[2, 3\]"),
        ("other", [1, 2], "other was"),
        ("item.weights", [[0.5, 2.0], [1.0]], "kjt had no weights at export"),
        ("kjt.item.weights", [None, 2.0], "sample 1: kjt had no weights"),
        ("kjt_weights", np.ones(3), "kjt had no weights"),
        ("kjt_inverse", np.zeros((2, 2)), "kjt had no inverse"),
    ],
)
def test_another_value_is_refused(served, name, column, why):
    for model in served[0]:
        flat = {"kjt_values": KJT.values(), "kjt_lengths": KJT.lengths(), "options_gain": GAIN, name: column}
        for request in (flat, *spellings(GOOD | {name: column})):
            with pytest.raises(recexport.InputError, match=f"column '{name}'.*{why}"):
                model.predict(request)


@pytest.mark.parametrize(
    "columns",
    [
        {"mask": None, "scale": 0.5, "flip": np.False_, "sizes": (2, 3), "extra": {"act": "relu"}},
        {"mask": [None] * 2, "scale": [0.5] * 2, "act": ["relu"] * 2, "sizes": [[2, 3]] * 2, "flip": [False] * 2},
        {"item.weights": [None, []], "unread.weights": [[1.0], []], "note": ["a", "b"], "masks": [1, 2]},
    ],
)
def test_the_fixed_value_and_other_columns_are_taken(served, columns):
    for model in served[0]:
        for request in spellings(GOOD | columns):
            np.testing.assert_allclose(model.predict(request)["output"], served[1], rtol=1e-5)


def test_a_file_that_records_no_defaults_knows_their_names(served):
    schema = served[0][1].schema
    schema["arguments"]["detail"] = None
    with pytest.raises(recexport.InputError, match="other was left at its default"):
        ColumnReader(schema)(GOOD | {"other": [1, 2]})


def test_a_feature_may_have_the_name_of_a_fixed_argument():
    class Named(nn.Module):
        def forward(self, features, mask=None):
            return features["mask"] * 2

    program = recexport.export(Named(), ({"mask": torch.ones(2)}, None))
    assert program.predict({"mask": [1, 2]})["output"].tolist() == [2, 4]


def test_an_infinite_constant(tmp_path):
    class Floored(nn.Module):
        def forward(self, x, floor):
            return x.clamp(min=floor)

    recexport.export(Floored(), (GAIN, -math.inf)).compile().save(path := tmp_path / "model.pt2")
    assert recexport.load(path)(GAIN, -math.inf).tolist() == [1, 2]
    assert recexport.Predictor(path).predict({"x": [3], "floor": -math.inf})["output"].tolist() == [3]
    with pytest.raises(recexport.InputError, match="floor was -inf at export"):
        recexport.Predictor(path).predict({"x": [3], "floor": [4]})


def test_an_argument_left_at_its_default(served):
    for model in served[0]:
        got = model.predict(GOOD | {"other": [None, None], "mode": Mode.SUM})["output"]
        np.testing.assert_allclose(got, served[1], rtol=1e-5)
        for name, column in (("mode", Mode.MAX), ("floor", [0.0, 0.0])):
            with pytest.raises(recexport.InputError, match=f"{name} was .* at export"):
                model.predict(GOOD | {name: column})


@pytest.mark.parametrize("find", [lambda x: x.get("mask", 1), lambda x: x["mask"] if "mask" in x else 1])  # noqa: SIM401
def test_a_key_that_the_model_looked_for_in_vain(find):
    class Optional(nn.Module):
        def forward(self, x):
            return (x["a"] + type(x)(x.items())["b"]) * find(x)

    given = {"a": GAIN, "b": GAIN}
    program = recexport.export(Optional(), (given,))
    for model in (program, program.compile()):
        assert model(given | {"mask": None, "label": GAIN}).tolist() == [2, 4]
        for call in (model, model.predict):
            with pytest.raises(recexport.InputError, match=r"x\.mask was .* at export"):
                call(given | {"mask": GAIN})


class Keywords(nn.Module):
    def forward(self, x, temperature=0.1, **rest):
        return x / temperature * rest.get("boost", 1.0) + ("shift" in rest)


def test_defaults_in_float32_and_in_kwargs():
    program, x = recexport.export(Keywords(), (torch.ones(4, 2),)), np.ones((2, 2), np.float32)
    tenths = np.full(2, 0.1, np.float32)
    for more in ({"temperature": tenths}, {"temperature": pa.array(tenths)}, {"boost": [1.0, 1.0]}, {"id": [1, 2]}):
        np.testing.assert_allclose(program.predict({"x": x, **more})["output"], x * 10, rtol=1e-6)
    for name, column in (("temperature", np.nextafter(tenths, 1)), ("boost", [1.0, 2.0]), ("shift", [1, 1])):
        with pytest.raises(recexport.InputError, match=f"{name} was .* at export"):
            program.predict({"x": x, name: column})
