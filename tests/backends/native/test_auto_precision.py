"""`precision="auto"`: the error stays within the budget, and the choice lasts."""

import math
import re

import pytest
import torch
from natively import Function, natively
from torch import nn

import recexport
from recexport.backends.native.plan import file
from recexport.backends.native.precision import costs
from recexport.backends.native.precision.search import cheapest_types

pytestmark = pytest.mark.one_stack
SIZES = torch.tensor([1e4] + [1.0] * 95)  # a raw count, among embeddings


@pytest.fixture(autouse=True)
def any_cpu(monkeypatch):
    """Each type is cheaper than the one before, so that the tests choose alike on every CPU."""
    ladder = {"fp32": costs._Cost(1, 0, 0), "int16": costs._Cost(0.5, 0, 0), "int8": costs._Cost(0.25, 0, 0)}
    monkeypatch.setattr(costs, "_costs", lambda has_negatives: ladder)


def batch(size=64):
    return (torch.randn(size, 96) * SIZES,)


@pytest.fixture(scope="module")
def exported():
    torch.manual_seed(0)
    layers = {name: nn.Linear(96, 32).requires_grad_(False) for name in ("main", "side")}
    for layer in layers.values():
        layer.weight /= SIZES
    model = Function(lambda self, x: self.main(x) + self.side(x).tanh() / 100, **layers)
    return model, recexport.export(model, batch(4))


def types_of(fast):
    return {name.partition(".")[0]: own["precision"] for name, own in fast._settings.layer_types["layers"].items()}


def error_of(run, model, x):
    return float((run(x) - model(x)).square().mean().sqrt() / model(x).std())


@pytest.mark.parametrize(
    ("max_error", "main", "side"),
    [(0.05, "int8", "int8"), (2e-3, "int16", "int8"), (2e-5, "fp32", "int16"), (0, "fp32", "fp32")],
)
def test_each_layer_gets_the_cheapest_type_that_fits(exported, max_error, main, side):
    model, program = exported
    fast = natively(program, precision="auto", calibration=(batch() for _ in range(3)), max_error=max_error)
    assert types_of(fast) == {"main": main, "side": side}
    assert max_error / 100 <= error_of(fast, model, *batch(300)) <= max_error + 1e-6
    assert (
        re.search(rf"In {main}: .*main.weight \[32, 96\]", fast.explain())
        and f"max_error={max_error:g}" in fast.explain()
    )


@pytest.mark.parametrize(
    ("gate", "precision"),
    [
        (lambda x: x.argmax(1, True) % 2, "fp32"),
        (lambda x: x >= x.topk(2).values[:, 1:], "fp32"),
        (lambda x: (x > 0).float(), "fp32"),
        (lambda x: x.masked_fill(x < 0.5, 0), "fp32"),
        (lambda x: x // 0.5, "fp32"),
        (lambda x: x.topk(2).values.sum(1, True), "int8"),
        (lambda x: torch.where(x > 0, x, x / 10), "int8"),
    ],
)
def test_a_layer_whose_rounding_could_tip_a_choice_stays_in_fp32(gate, precision):
    model = Function(lambda self, x: self.main(x) * gate(self.side(x)), main=nn.Linear(96, 32), side=nn.Linear(96, 32))
    x = torch.randn(8, 96)
    fast = natively(recexport.export(model, (x,)), precision="auto", calibration=[(x,)], max_error=1)
    assert types_of(fast) == {"main": "int8", "side": precision}


def test_an_input_far_outside_the_calibration_is_not_clipped(exported):
    model, program = exported
    fast, (x,) = natively(program, precision="auto", calibration=[batch()], max_error=0.05), batch()
    assert error_of(fast, model, x * 1000) < 0.02


def test_the_choice_outlasts_a_file_a_new_plan_and_an_update(exported, tmp_path, monkeypatch):
    (model, program), (x,) = exported, batch()
    (fast := program.compile(precision="auto", calibration=[x], max_error=2e-3)).save(path := tmp_path / "model.pt2")
    (served,) = recexport.Predictor(path).predict({program.schema["inputs"][0]["name"]: x.numpy()}).values()
    assert torch.equal(torch.from_numpy(served), fast(x)) and not torch.equal(fast(x), program.compile()(x))
    monkeypatch.setattr(file.Plan, "from_records", lambda records: None)
    loaded = recexport.load(path)
    assert torch.equal(loaded(x), fast(x)) and types_of(loaded) == types_of(fast)
    loaded.update(weights={name: -weight for name, weight in model.state_dict().items()})
    torch.testing.assert_close(loaded(x), -fast(x))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"calibration": None}, ValueError, "needs calibration"),
        ({"precision": "int8"}, ValueError, "only it takes"),
        ({"max_error": math.nan}, ValueError, "finite number"),
        ({"calibration": []}, ValueError, "calibration is empty"),
        ({"calibration": torch.ones(9, 96)}, TypeError, "calibration must be a list"),
        ({"calibration": [batch(), batch(0)]}, recexport.InputError, r"calibration\[1\] holds no samples"),
        ({"calibration": [batch() * 2]}, recexport.InputError, r"calibration\[0\] has 2 arguments"),
        ({"calibration": [(torch.ones(9, 5),)]}, recexport.InputError, r"calibration\[0\] does not fit"),
        ({"calibration": [(torch.full((9, 96), math.nan),)]}, recexport.InputError, "0 finite values of output"),
        ({"dense": "inductor"}, recexport.ExportError, "is for dense='native'"),
    ],
)
def test_what_is_refused(exported, keywords, error, message):
    with pytest.raises(error, match=message):
        exported[1].compile(**{"precision": "auto", "calibration": [batch()]} | keywords)


def test_errors_that_do_not_add_up_as_predicted_still_fit():
    ladders = {name: {"fp32": 2.0 + at, "int8": 1.0} for at, name in enumerate("abcd")}
    assert cheapest_types(ladders, lambda types: 0.4 * len(types), 1.0) == {"c": "int8", "d": "int8"}


def test_int16_sums_do_not_overflow():
    layer = nn.Linear(4096, 16, bias=False).requires_grad_(False)
    layer.weight.fill_(1)[1::2] = -1
    fast = natively(recexport.export(layer, (torch.ones(2, 4096),)), precision="int16")
    x = torch.tensor([[1.0], [-1e-20], [1e30], [0], [math.nan]]).expand(5, 4096)
    torch.testing.assert_close(fast(x), layer(x), rtol=2e-3, atol=0, equal_nan=True)
