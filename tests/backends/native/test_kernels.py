"""The native kernels against torch. These and the property tests are what `make sanitize` runs."""

import copy
import math

import numpy as np
import pytest
import torch
from models import MODELS, randomized
from natively import Function, assert_all_native, natively
from operators import samples
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import recexport
from recexport.ops import fused

pytestmark = pytest.mark.one_stack

SPECIAL = [0.0, 1e-6, 0.3, 0.5, 1.0, 4.0, 20.0, 88.0, 90.0, 110.0, 1e9, math.inf, math.nan]


def stacked(self, x):
    """Each pointwise function, on every special value and a few ordinary ones."""
    y, positive = self.other, x > 0
    unary = [torch.neg, torch.abs, torch.relu, torch.exp, torch.sigmoid, torch.tanh, torch.erf, torch.sqrt, torch.rsqrt]
    unary += [torch.log, torch.log1p, torch.reciprocal, torch.square, F.leaky_relu, F.hardtanh]
    binary = [torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum]
    compared = [x == y, x != y, x < y, x <= 0.5, x > y, x >= 1, ~positive, positive & (y > 0), positive | (y > 0)]
    return [
        *(function(x) for function in unary),
        *(function(x, y) for function in binary),
        *compared,
        *(x**power for power in (2, 3, -1)),
        1 - x,
        torch.add(x, y, alpha=2),
        x.clamp(-1, 2),
        x.clamp(min=0.1),
        torch.where(positive, y, 3.0),
        x.masked_fill(positive, -math.inf),
        positive.float() * 2,
        torch.ones_like(x) + x,
    ]


def test_pointwise_functions_on_special_values():
    values = torch.tensor(SPECIAL + [-value for value in SPECIAL])
    model = Function(stacked, other=torch.randn(2 * len(SPECIAL) + 9))
    assert_all_native(
        model,
        lambda batch: (torch.cat([values.expand(batch, -1), 3 * torch.randn(batch, 9)], 1),),
        rtol=2e-6,
        atol=3e-7,
    )


def test_sines_and_cosines_are_right_to_the_last_places():
    """Near their zeros and far from 0 too, where a short value of pi would show."""
    angles = torch.cat(
        [torch.arange(1, 300_000, 997) * (math.pi / 2), torch.logspace(-30, 30, 300), torch.tensor(SPECIAL)]
    )
    model = Function(lambda self, x: (x.sin(), x.cos(), x.flip(0).sin().flip(0)))
    assert_all_native(model, lambda batch: (angles * torch.randn(batch, 1).sign(),), rtol=4e-7, atol=0)


OF_ONE = "log1p expm1 log2 log10 exp2 erfc tan asin acos atan sinh cosh asinh acosh atanh round floor ceil trunc"
OF_TWO = "atan2 hypot pow fmod remainder floor_divide copysign nextafter"


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 6e-7), (torch.float64, 2e-15)], ids=str)
def test_functions_are_right_to_the_last_places_at_any_magnitude(dtype, error):
    """Against float64, but for those that depend on the type's own rounding."""
    names = [*OF_ONE.split(), *(["exp", "log", "sin", "cos", "tanh"] if dtype == torch.float64 else [])]

    def functions(x, y):
        return {name: getattr(x, name)() for name in names} | {name: getattr(x, name)(y) for name in OF_TWO.split()}

    limits = torch.finfo(dtype)
    edges = torch.tensor([*SPECIAL, 2.0, 3.0, 1 - limits.eps, 1 + limits.eps, 89.2, limits.tiny / 8], dtype=dtype)
    edges = torch.cat([edges, -edges])
    spread = torch.cat([torch.logspace(-15, 15, 2000), torch.rand(2000), torch.rand(2000) * 110]).to(dtype)
    spread = torch.stack([spread, spread[torch.randperm(6000)]], 1) * torch.randn(6000, 2).sign()
    x, y = torch.cat([torch.cartesian_prod(edges, edges), spread]).T.contiguous()
    fast = natively(recexport.export(Function(lambda self, *given: functions(*given)), (x[:4], y[:4])))
    assert "In torch" not in fast.explain()
    wanted = functions(x.double(), y.double()) | {"nextafter": x.nextafter(y)}
    with np.errstate(all="ignore"):  # torch's vectors give NaN where the quotient overflows
        for name in ("fmod", "remainder", "floor_divide"):
            wanted[name] = torch.from_numpy(getattr(np, name)(x.numpy(), y.numpy()))
    wanted["remainder"] = wanted["remainder"].where(wanted["fmod"] != 0, wanted["fmod"])  # as torch signs a zero
    for name, found in fast(x, y).items():
        exact = wanted[name].to(dtype)
        torch.testing.assert_close({name: found}, {name: exact}, rtol=error, atol=limits.tiny / 1e6, equal_nan=True)
        assert found.signbit().equal(exact.signbit().where(exact == 0, found.signbit())), name


def test_powers_of_a_base_are_exact():
    """Models take the floor of a logarithm as a bucket."""
    model = Function(lambda self, n: ((2**n).log2(), n.exp2(), (10**n).log10(), 10**n, n**4))
    assert_all_native(model, lambda batch: (torch.arange(11.0).repeat(batch, 1),), rtol=0, atol=0)


def test_a_write_over_all_of_a_dimension_of_size_1():
    def written(self, x):
        y = x.unsqueeze(1).clone()
        y[:, 0] = y[:, 0] * 2
        return y, x.unsqueeze(0).select_scatter((x > 0).long(), 0, -1)

    assert_all_native(Function(written), lambda batch: (torch.randn(batch, 5, 8),))


def test_values_are_cast_to_the_type_of_the_tensor_that_they_fill():
    def filled(self, x):
        hidden, low = self.layer(x), x < -0.5
        flags, counts = x > 0, (x > 0).sum(1, keepdim=True)
        results = [
            *(flags.masked_fill(low, filler) for filler in (-1e9, 0.25, 1e-60, 2, False, self.filler)),
            *(counts.masked_fill(counts < 2, filler) for filler in (1.5, -2.7, True)),
            torch.full_like(flags, 3),
            torch.full_like(counts, 2.5),
            torch.where(low, counts, 1.5),
            counts.clamp(0.5, 1.5),
        ]
        return [hidden * result for result in results]

    model = Function(filled, layer=nn.Linear(4, 4), filler=torch.tensor(0.25))
    assert_all_native(model, lambda batch: (torch.randn(batch, 4),))


def through_a_layer(function):
    return lambda self, x: function(self, self.layer(x))


ROWWISE = {
    "activations": lambda self, x: (F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), self.prelu(x)),
    "reductions": lambda self, x: (
        x.sum(1),
        x.mean((1, 2), True),
        x.amax(2),
        x.amin(1),
        x.max(1).values,
        (x > 0).sum(2),
    ),
    "sum_products": lambda self, x: (
        (x * x[:, :1]).sum(2),
        (x * x[:, :, :1]).sum(1),
        (x * self.matrix[:, 0]).sum((1, 2)),
    ),
    "softmax": lambda self, x: (x.softmax(1), x.softmax(2), (x * 200).softmax(-1)),
    "norms": lambda self, x: (
        self.layer_norm(x),
        self.batch_norm(x),
        F.normalize(x, dim=2),
        F.layer_norm(x, x.shape[1:]),
    ),
    "views": lambda self, x: (
        x.transpose(1, 2).flatten(1),
        x[:, ::2, 3:],
        x.permute(2, 0, 1) + 1,
        x.flatten(0, 1),
        x[:, -1],
        x.unfold(1, 3, 1).mean(3),
        torch.cat([x.mT.flatten(1), x.repeat(1, 1, 2).flatten(1), x.roll(2, 2).flatten(1)], 1),
    ),
    "joins": lambda self, x: (
        torch.cat([x, x.relu(), x], 2),
        torch.stack(x.unbind(1)[::-1], 2),
        torch.cat(x.chunk(2, 2)[::-1], 2),
    ),
    "picks": lambda self, x: (x[:, [4, 0, 0]], x.index_select(2, self.places), x[:, self.places[:2], self.places[1:]]),
    "products": lambda self, x: (
        x @ x.transpose(1, 2),
        x.transpose(1, 2) @ x,
        x @ self.matrix,
        self.matrix[:2, :5] @ x,
        x[:, :1, :5] @ x,
    ),
    "triangle": lambda self, x: (x @ x.transpose(1, 2))[(slice(None), *torch.tril_indices(5, 5))],
    "attention": lambda self, x: (
        F.scaled_dot_product_attention(x, x, x, is_causal=True),
        F.scaled_dot_product_attention(x, x, x, attn_mask=x[:, :, :5] > 1, scale=0.1),
    ),
}


@pytest.mark.parametrize("name", ROWWISE)
@pytest.mark.parametrize("width", [6, 75])
def test_operators_on_each_samples_own_values(name, width):
    norm = nn.BatchNorm1d(5)
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2), norm.bias.data.normal_()
    parts = {
        "layer_norm": nn.LayerNorm(width),
        "batch_norm": norm,
        "prelu": nn.PReLU(5),
        "places": torch.tensor([3, 0, 4]),
    }
    model = Function(through_a_layer(ROWWISE[name]), layer=nn.Linear(9, width), matrix=torch.randn(width, 19), **parts)
    assert_all_native(model, lambda batch: (torch.randn(batch, 5, 9),), atol=1e-4)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-6), ("int16", 1e-3), ("bf16", 1e-2), ("int8", 3e-2)])
def test_linear_layers_of_awkward_sizes(precision, error, threads):
    torch.set_num_threads(threads)
    sizes = [(1, 1), (13, 3), (40, 2), (17, 36), (64, 64), (2101, 131)]
    layers = nn.ModuleList(nn.Linear(*size, bias=index % 3 > 0) for index, size in enumerate(sizes))
    model = Function(lambda self, x: [layer(x[:, : layer.in_features]).relu() for layer in self.layers], layers=layers)
    fast = natively(recexport.export(model, (torch.randn(2, 2101),)), precision=precision)
    for batch in (1, 2, 7, 8, 15, 203):
        x = torch.randn(batch, 2101)
        for got, want in zip(fast(x), model(x)):
            torch.testing.assert_close(got, want.detach(), rtol=0, atol=4 * error)
    assert precision == "fp32" or not torch.allclose(fast(x)[-1], model(x)[-1], atol=1e-4)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-5), ("int8", 5e-2)])
def test_layers_after_a_relu(precision, error, threads):
    def forward(self, x):
        hidden = self.first(x).relu()
        return self.last(self.second(hidden).relu()) + hidden[:, :150]

    torch.set_num_threads(threads)
    model = Function(forward, first=nn.Linear(9, 301), second=nn.Linear(301, 530), last=nn.Linear(530, 150)).eval()
    fast = natively(recexport.export(model, (torch.randn(2, 9),)), precision=precision)
    for batch in (1, 2, 13, 203):
        x = torch.randn(batch, 9)
        x[5::6, 0] = math.nan
        torch.testing.assert_close(fast(x), model(x).detach(), rtol=0, atol=error, equal_nan=True)


def test_an_infinite_weight_after_a_relu_makes_nan_of_a_zero():
    model = nn.Sequential(nn.Linear(9, 256), nn.ReLU(), nn.Linear(256, 256)).requires_grad_(False)
    model[2].weight[3, 7] = math.inf
    assert_all_native(model, lambda batch: (torch.randn(batch, 9),))


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize(
    "options", [{"batch_first": True}, {"num_layers": 2, "bidirectional": True, "bias": False}], ids=["plain", "deep"]
)
def test_recurrent_layers(kind, options):
    def forward(self, x):
        x = x.transpose(0, 0 if self.layer.batch_first else 1)
        return (first := self.layer(x)), self.layer(x, first[1])

    assert_all_native(Function(forward, layer=kind(5, 19, **options)), lambda batch: (torch.randn(batch, 7, 5),))


@pytest.mark.parametrize(("kind", "cell"), [(nn.GRU, "gru"), (nn.LSTM, "lstm")])
def test_the_definition_of_a_scan(kind, cell):
    layer, x = kind(5, 3, batch_first=True, bidirectional=True), torch.randn(2, 4, 5)
    *_, (from_input, from_state, input_bias, bias) = layer.all_weights
    state = torch.zeros(2, 3 if cell == "gru" else 6)
    gates = F.linear(x, from_input, input_bias).flatten(0, 1)
    scanned = fused.recurrent(gates, None, None, 4, state, from_state, bias, cell, True)
    torch.testing.assert_close(scanned[:, :3], layer(x)[0][..., 3:].flatten(0, 1))


DERIVED = [
    lambda w: (w / 2).softmax(-1),
    lambda w: w.exp().sum(0),
    lambda w: (w * w).mean(-1, True).rsqrt(),
    lambda w: torch.stack([w.tanh(), w]).amax(0),
    lambda w: (w + 1).flatten()[[0, 0]].sum(),
    lambda w: torch.where(w > 0, w, 0.5).transpose(0, -1),
    lambda w: F.normalize(w.reshape(1, -1)),
    lambda w: (w.reshape(-1, 1) @ w.reshape(1, -1)).cumsum(0),
    lambda w: (w > 0).sum(-1) * w.sign(),
]


@pytest.mark.parametrize("shape", [(), (1,), (3,), (3, 3), (2, 1, 2)], ids=str)
def test_constants_that_are_computed_from_weights(shape):
    def forward(self, x):
        return [self.layer(x) * function(self.weight).reshape(-1) for function in DERIVED]

    old, new = (Function(forward, layer=nn.Linear(2, 1), weight=torch.randn(shape)) for _ in range(2))
    fast = natively(recexport.export(old, (x := torch.randn(4, 2),)))
    torch.testing.assert_close(fast(x), old(x))
    fast.update(weights=new.state_dict())
    torch.testing.assert_close(fast(x), new(x))


@pytest.mark.parametrize("name", MODELS)
def test_whole_models_need_nothing_of_torch(name):
    torch.set_num_threads(2)
    case = MODELS[name]
    fast = natively(case.export(model := case.build()))
    case.check(fast, model)
    assert "In torch" not in fast.explain()


def test_what_mixes_samples_runs_in_torch_between_regions():
    def mixing(self, x):
        hidden = self.first(x)
        mixed = torch.cat([hidden - hidden.mean(0), torch.special.airy_ai(hidden), hidden.softmax(0)], 1)
        return self.second(mixed) / x.size(0)

    model, x = Function(mixing, first=nn.Linear(3, 4), second=nn.Linear(12, 2)), torch.randn(300, 3)
    fast = natively(recexport.export(model, (x[:5],)))
    torch.testing.assert_close(fast(x), model(x).detach())
    assert fast.explain().count("One native call") == 2 and "airy_ai" in fast.explain().partition("In torch")[2]


def test_ids_are_never_rounded_to_floats():
    model = Function(lambda self, x, ids: self.layer(x).masked_fill(ids == 2**24 + 1, 0), layer=nn.Linear(1, 2))
    inputs = torch.ones(2, 1), torch.tensor([[2**24, 2**24 + 1]] * 2)
    torch.testing.assert_close(natively(recexport.export(model, inputs))(*inputs), model(*inputs).detach())


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(9, 5, 3, padding=2, dilation=2), (9, 7)),
        (nn.Conv1d(8, 8, 4, padding="same", groups=8), (8, 7)),
        (nn.Sequential(nn.Conv1d(4, 6, 2, 2, groups=2, bias=False), nn.MaxPool1d(2, padding=1)), (4, 9)),
        (nn.Sequential(nn.Conv2d(1, 3, (4, 1)), nn.AvgPool2d(2), nn.MaxPool2d((2, 1), 1)), (1, 9, 6)),
        (nn.Sequential(nn.GroupNorm(2, 6), nn.AdaptiveMaxPool1d(1)), (6, 5)),
        (nn.LayerNorm([3, 7]), (2, 3, 7)),
    ],
    ids=["dilated", "depthwise", "grouped", "two_dimensions", "group_norm", "layer_norm"],
)
def test_convolutions_pools_and_norms(layer, shape):
    assert_all_native(
        randomized(Function(lambda self, x: self.layer(x), layer=layer)), lambda batch: (torch.randn(batch, *shape),)
    )


@pytest.mark.parametrize(("dim", "padding_id"), [(3, None), (117, 2)])
def test_bags_that_are_pooled_by_maximum(dim, padding_id):
    def inputs(batch):
        lengths = torch.randint(5, (batch,))
        return torch.randint(9, (int(lengths.sum()),)), lengths.cumsum(0) - lengths, torch.randint(9, (batch, 3))

    table = torch.randn(9, dim) - 1
    table[:3, 0] = torch.tensor([math.nan, -math.inf, math.inf])
    bag = nn.EmbeddingBag.from_pretrained(table, mode="max", padding_idx=padding_id)
    assert_all_native(Function(lambda self, ids, at, grid: (self.bag(ids, at), self.bag(grid)), bag=bag), inputs)


def test_the_maximum_of_quantized_rows_is_that_of_their_values():
    def inputs(batch):
        lengths = torch.randint(5, (3, batch))
        return torch.randint(samples.ROWS, (int(lengths.sum()),)), lengths

    def forward(self, ids, lengths):
        return torch.ops.recexport.pooled_lookup([self.a, self.b, self.c], layout, ids, lengths, None, None, None)

    storage, layout = samples.tables(samples.Draw(4, 0), ["sum", "max", "mean", "max"])
    model = Function(forward, **dict(zip("abc", storage)))
    fast = natively(recexport.export(model, inputs(4), dynamic_shapes=(({0: Dim.DYNAMIC}, {1: Dim.DYNAMIC}),)))
    assert "In torch" not in fast.explain()
    batch = inputs(50)
    torch.testing.assert_close(fast(*batch), model(*batch))


def test_k_max_pooling_counts_nan_as_the_largest():
    def inputs(batch):
        return (
            torch.tensor([math.nan, -math.inf, -1.0, 0.0, 2.0, 2.0, 5.0, math.inf])[torch.randint(8, (batch, 9, 11))],
        )

    assert_all_native(Function(lambda self, x: (x.topk(3, 1).values, x.topk(11).values)), inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_model_is_computed_in_float32(dtype):
    def forward(self, x, ids):
        hidden = self.norm(self.layer(x) + self.table(ids)).relu()
        return self.layer(hidden), (hidden @ hidden.transpose(1, 2)).softmax(2).float()

    model = Function(forward, layer=nn.Linear(8, 8), table=nn.Embedding(9, 8), norm=nn.LayerNorm(8)).to(dtype)
    x, ids = torch.randn(5, 3, 8).to(dtype), torch.randint(9, (5, 3))
    fast = natively(recexport.export(model, (x[:2], ids[:2])))
    assert "In torch" not in fast.explain()
    scores, weights = copy.deepcopy(model).float()(x.float(), ids)
    torch.testing.assert_close(fast(x, ids), (scores.to(dtype), weights))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.int64], ids=str)
def test_ids_are_read_where_they_lie_in_a_matrix(dtype):
    def forward(self, x):
        return self.table(x[:, 1:2].long())[:, 0] + self.table(x.long()[:, -1]) + self.table(x[:, 2:5].long()).sum(1)

    model, x = Function(forward, table=nn.Embedding(9, 4)), (torch.rand(700, 6) * 9).to(dtype)
    fast = (program := recexport.export(model, (x[:3],))).compile()
    assert "column_lookup x3" in fast.explain() and "whole tensors" not in fast.explain()
    torch.testing.assert_close(natively(program)(x), model(x))
    x[650, 3] = 9
    with pytest.raises(recexport.InputError, match="id 9"):
        fast(x)
