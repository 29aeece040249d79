"""The engine against eager in every type: as inputs, in arithmetic, and as results."""

import math

import numpy as np
import pytest
import torch
from batches import Requests
from models import Apply, Case, bag_collection, sequence_collection
from natively import Function, assert_all_native, natively
from torch import nn
from torch.nn import functional as F
from torchrec import JaggedTensor

import recexport
from recexport.ops.native.library import DTYPES

TYPES = [getattr(torch, name) for name in DTYPES]
SMALL_FLOATS = [dtype for dtype in TYPES if dtype.is_floating_point and dtype.itemsize < 4]
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
PLACES = torch.tensor([0, 2, 2, 1, 0, 5]).expand(1, 4, 6)


def drawn(dtype, batch):
    """[batch, 4, 6]. Some of the integers are from the whole of their type's range."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(batch, 4, 6, dtype=torch.complex128 if dtype.is_complex else torch.float64).to(dtype)
    small, large = torch.randint(-3, 9, (batch, 4, 6)), torch.randint(-(2**63), 2**63 - 1, (batch, 4, 6))
    return small.where(torch.rand(batch, 4, 6) < 0.7, large).to(dtype)


def check(function, make_inputs, tolerance=0.0, **weights):
    model = Function(
        lambda self, *given: function(*given, **{name: getattr(self, name) for name in weights}), **weights
    )
    assert_all_native(model, make_inputs, (1, 9), rtol=tolerance, atol=tolerance)


def served(model, example, tmp_path):
    recexport.export(model.eval(), example).compile().save(tmp_path / "model.pt2")
    predictor = recexport.Predictor(tmp_path / "model.pt2")
    names = [port["name"] for port in predictor.schema["inputs"]]
    return lambda *arrays: list(predictor.predict(dict(zip(names, arrays))).values())


def places_for(x):
    return PLACES.expand(x.shape[0], -1, -1)


PRIMITIVES = (
    lambda x: (x * x, x == x.flip(1), x / 3),
    lambda x: (x + x.flip(2), 100 - x, x.abs(), x.sign(), x.square()),
    lambda x: (x < x.flip(1), x.maximum(x.flip(2)), x.where(x > 1, 0), x.signbit()),
    lambda x: (x // 3, x % 5, x.fmod(3), x.relu(), x.addcmul(x, x)),
    lambda x: (x << 3, x >> 2, ~x, x.gcd(x.flip(1)), x ** (x & 7)),
    lambda x: (x.sum(1), x.prod(2), x.any(1)),
    lambda x: (x.cumsum(0), x.amax(0), x.argmin(1), *x.cummax(2)),
    lambda x: (x.mean((0, 2)), x.softmax(1), x.logcumsumexp(2), x.tanh(), *x.frexp(), x.nextafter(x.flip(1))),
    lambda x: x.sort(dim=1, stable=True),
    lambda x: (x.topk(2).values, torch.searchsorted(x, x.flip(2), sorter=x.argsort(stable=True))),
    lambda x: (x.gather(2, places_for(x)), x.scatter_add(2, places_for(x), x)),
    lambda x: [x.scatter_reduce(2, places_for(x), x, how, include_self=False) for how in ("mean", "amin", "prod")],
    lambda x: (x @ x.mT, x[:, 0] @ x[0, 1]),
    lambda x: (x.mT.flatten(1), torch.cat([x, x], 2), F.pad(x, (-1, 2), value=1), x.view(torch.uint8)),
    lambda x: (x.slice_scatter(x[..., :3], 2, 0, 6, 2), x.diagonal_scatter(x[:, 0, :4], 1, 1, 2)),
    lambda x: (x[:, :0].sum(1), x[0, 0, 0].cumsum(0), x[0, 0, 0].gather(0, PLACES[0, 0, 0]), x.diff(n=2)),
)


def eager_takes(function, x):
    try:
        function(x)
    except (RuntimeError, TypeError):
        return False
    return True


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(
            dtype,
            marks=() if dtype in (torch.float64, torch.uint64) else (pytest.mark.exhaustive, pytest.mark.one_stack),
            id=name,
        )
        for name, dtype in zip(DTYPES, TYPES)
        if not dtype.is_complex and "float8" not in name
    ],
)
def test_each_primitive_that_eager_takes(dtype):
    taken = [function for function in PRIMITIVES if eager_takes(function, drawn(dtype, 2))]
    assert len(taken) >= 3
    tolerance = TOLERANCES.get(dtype, 1e-6)
    check(lambda x: [list(function(x)) for function in taken], lambda batch: (drawn(dtype, batch),), tolerance)


@pytest.mark.parametrize("dtype", SMALL_FLOATS, ids=str)
def test_a_small_float_rounds_as_in_torch_at_each_value_and_between(dtype):
    every = torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)
    values = every.float().sort().values
    ties = values[1:] / 2 + values[:-1] / 2
    values = torch.cat([values, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), values * 1.04])
    check(lambda x: x.to(dtype).double(), lambda batch: (values.repeat(min(batch, 2)),))


def test_each_type_is_an_input_and_a_result_of_a_predictor(tmp_path):
    def as_array(x):
        return (x.float() if x.dtype in SMALL_FLOATS[1:] else x).numpy()

    model = Function(lambda self, *given: [x.mT.contiguous() for x in given])
    predict = served(model, tuple(drawn(dtype, 2) for dtype in TYPES), tmp_path)
    given = [drawn(dtype, 5) for dtype in TYPES]
    for got, want in zip(predict(*map(as_array, given)), map(as_array, model(*given)), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_timestamps_are_subtracted_in_float64(tmp_path):
    model = Function(lambda self, times: self.layer(((times[:, -1:] - times) / 60).float()), layer=nn.Linear(3, 2))
    times = 1.8e9 + torch.rand(7, 3, dtype=torch.float64).cumsum(1)
    (got,) = served(model, (times[:4],), tmp_path)(times.numpy())
    torch.testing.assert_close(torch.from_numpy(got), model(times))


@pytest.mark.parametrize("dtype", [torch.uint32, torch.uint64], ids=str)
def test_unsigned_ids_are_hashed_and_looked_up(dtype, tmp_path):
    model = Function(lambda self, ids: self.table((ids.long() * 31 >> 7) % 13), table=nn.Embedding(13, 4))
    ids = drawn(dtype, 7)
    (got,) = served(model, (ids[:4],), tmp_path)(ids.numpy())
    torch.testing.assert_close(torch.from_numpy(got), model(ids))


@pytest.mark.parametrize(("dtype", "of_lengths"), [(torch.float64, torch.int64), (torch.uint64, torch.int16)], ids=str)
def test_a_jagged_tensor_of_any_type(dtype, of_lengths):
    def jagged(*lengths, count=None):
        return JaggedTensor(drawn(dtype, count or sum(lengths)), lengths=torch.tensor(lengths, dtype=of_lengths))

    model = Function(lambda self, given: (given.values() * 3, given.lengths() + 1))
    fast = natively(recexport.export(model, (jagged(2, 0, 3),)))
    assert "In torch" not in fast.explain()
    torch.testing.assert_close(fast(given := jagged(1, 4, 0, 2)), model(given))
    with pytest.raises(ValueError, match=r"refused|add up"):
        fast(jagged(1, 4, count=6))


def test_uint64_above_the_signed_range():
    check(
        lambda x: (x.double(), x.sort().values, (x.double() * 0.9).to(torch.uint64)),
        lambda batch: (drawn(torch.uint64, batch),),
    )


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_complex_numbers_are_moved_and_viewed(dtype):
    def function(z):
        swapped = torch.view_as_complex(torch.view_as_real(z).flip(-1))
        return swapped, torch.cat([z, z.real.to(dtype)], 1).mT, z.bool(), z[:, PLACES[0, 0, :3]]

    check(function, lambda batch: (drawn(dtype, batch),))
    check(lambda z: z.flip(1), lambda batch: (drawn(dtype, batch).conj() if batch == 9 else drawn(dtype, batch),))


def test_a_model_in_float64():
    layers = nn.Sequential(nn.Linear(6, 19), nn.GELU(), nn.LayerNorm(19), nn.Linear(19, 3), nn.ReLU()).double()
    check(lambda x, layers: layers(x), lambda batch: (drawn(torch.float64, batch),), 1e-12, layers=layers)


@pytest.mark.parametrize("kind", [{}, {"vbe": True}], ids=str)
def test_tables_of_float64(kind):
    def forward(self, dense, kjt):
        return (
            self.bags(kjt).values(),
            self.table(dense.abs().long() % 5),
            *([] if kind else [self.rows(kjt)["item"].values()]),
        )

    def make():
        return Apply(forward, bags=bag_collection(), rows=sequence_collection(), table=nn.Embedding(5, 2)).double()

    case = Case(make, Requests(**kind))
    fast = natively(case.export(model := case.build()))
    assert "In torch" not in fast.explain()
    case.check(fast, model, rtol=1e-12, atol=1e-12)


def test_rounding_to_integers():
    def inputs(batch):
        edges = torch.tensor(
            [0, 0.3, 0.5, 1.5, 2.5, 2**23 - 0.5, 2**23 + 1, 2**52 - 0.5, 2**52 + 1, math.inf, math.nan],
            dtype=torch.float64,
        )
        return (torch.cat([edges, -edges]).repeat(batch),)

    def function(x):
        found = [how(each) for each in (x, x.float()) for how in (torch.round, torch.floor, torch.ceil, torch.trunc)]
        return found, [1 / each for each in found]  # which shows the sign of a zero

    check(function, inputs)


def test_a_product_of_bytes_is_exact():
    def inputs(batch):
        return (torch.randint(-128, -120, (batch, 1500), dtype=torch.int8),)

    check(lambda x: (torch._int_mm(x, x.T), torch._int_mm(x[:, :1000], x.T[:1000])), inputs)


def test_as_strided_reads_past_its_operand():
    def function(x):
        moved = (x + 1).mT
        return moved[:, 1].as_strided((2, 3), (5, 2)), moved.as_strided_scatter(x[0, :2, :2], (2, 2), (7, 2), 3)

    check(function, lambda batch: (drawn(torch.int32, batch),))


def test_more_dimensions_than_a_value_may_have():
    def function(x):
        wide = x.view(-1, 2, 1, 2, 1, 2, 1, 3, 1).expand(-1, 2, 2, 2, 2, 2, 2, 3, 2)
        turned = wide.permute(0, 8, 7, 6, 5, 4, 3, 2, 1)
        return turned.flatten(1), torch.cat([wide, wide * 2], 3).cumsum(4).sum((1, 2))

    check(function, lambda batch: (drawn(torch.int64, batch),))


SPECIAL = "erfc erfcx erfinv ndtri log_ndtr gammaln digamma exp2 i0 i0e i1 i1e modified_bessel_k0 modified_bessel_k1"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_special_functions(dtype):
    def function(x, y):
        of_two = torch.igamma(x, y), torch.igammac(x, y), x.hypot(y), x.copysign(y), x.fmax(y), x.round(decimals=1)
        return [getattr(torch.special, name)(x) for name in SPECIAL.split()], of_two, x.clamp(0, 9).polygamma(2)

    def inputs(batch):
        edges = torch.tensor([0, -0.0, 1, -1, 0.5, -2, 1e-7, 1 - 1e-7, 12, 45, -45.5, math.nan], dtype=dtype)
        x = torch.cat([torch.randn(batch, 24, dtype=dtype), edges.expand(batch, -1)], 1)
        return x, x.flip(1).abs().nan_to_num(3)

    check(function, inputs, 1e-4 if dtype == torch.float32 else 1e-9)
