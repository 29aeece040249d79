"""Definitions must not fix a size: each family runs natively at other batch sizes, and at other lengths."""

import pytest
import torch
from natively import Function, natively
from torch import fft, linalg, nn
from torch.nn import functional as F

import recexport

pytestmark = [pytest.mark.exhaustive, pytest.mark.one_stack]


def filtered(self, x):
    """FMLP-Rec's layer."""
    spectrum = fft.rfft(x, dim=2, norm="ortho") * torch.view_as_complex(self.pairs)
    return fft.irfft(spectrum, n=x.shape[2], dim=2, norm="ortho")


def low_pass(self, x):
    """BSARec's."""
    spectrum = fft.rfft(x, dim=2, norm="ortho")
    spectrum[:, :, 3:] = 0
    return fft.irfft(spectrum, n=x.shape[2], dim=2, norm="ortho")


def written_in_place(self, x):
    scores = x.mT @ x
    scores.diagonal(dim1=1, dim2=2).zero_()
    scores[:, ::2, 0] += 1
    return scores


def definite(x):
    return x @ x.mT + torch.eye(4)


# x is [batch, 4, length].
USES = {
    "convolution": lambda self, x: (self.conv(x), self.depthwise(x), self.transposed(x)),
    "max pools": lambda self, x: (
        F.max_pool2d(x, 3, 2, 1),
        *F.max_pool2d(x, 2, 2, ceil_mode=True, return_indices=True),
    ),
    "mean pools": lambda self, x: (F.avg_pool1d(x, 3, 2, 1, count_include_pad=False), F.avg_pool2d(x, 2)),
    "adaptive pools": lambda self, x: (
        F.adaptive_avg_pool1d(x, 3),
        F.adaptive_max_pool1d(x, 1),
        F.adaptive_max_pool1d(x, 5),
    ),
    "padding": lambda self, x: [F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular")],
    "interpolation": lambda self, x: (
        F.interpolate(x, 7, mode="linear"),
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, 5),
    ),
    "moves": lambda self, x: (x.roll(2, 2), x.unfold(2, 3, 2), x.repeat(1, 2, 2), x.roll(1)),
    "norms": lambda self, x: (F.instance_norm(x), F.group_norm(x, 2), x.std(2), x.norm(3, 2), x.renorm(2, 1, 1.0)),
    "order statistics": lambda self, x: (*x.median(2), *x.kthvalue(2, 2), x.round().mode(2).values, x.median()),
    "histogram": lambda self, x: (x.histc(5, -2, 2), x.logsumexp(2), x.logcumsumexp(2)),
    "masked_scatter": lambda self, x: x.masked_scatter(x > 0, x.flip(2)),
    "spectra": lambda self, x: (fft.rfft(x).abs(), fft.fft2(x).real, fft.ifft(fft.fft(x) * fft.fft(x).conj()).real),
    "complex weights": lambda self, x: fft.irfft(fft.rfft(x, dim=1).mT @ self.mixing, dim=2),
    "written in place": written_in_place,
    "solving": lambda self, x: (linalg.inv(definite(x)), linalg.solve(definite(x), x), definite(x).logdet()),
    "cholesky": lambda self, x: torch.cholesky_solve(x, linalg.cholesky(definite(x))),
    "projected lstm": lambda self, x: self.lstm(x.mT),
    "rnn": lambda self, x: self.rnn(x.mT),
}


def model_of(function):
    torch.manual_seed(0)
    layers = {
        "conv": nn.Conv1d(4, 6, 3, 2, 1),
        "depthwise": nn.Conv1d(4, 4, 3, groups=4),
        "transposed": nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, groups=2),
        "lstm": nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True, proj_size=3),
        "rnn": nn.RNN(4, 6, batch_first=True, nonlinearity="relu"),
    }
    return Function(function, pairs=torch.randn(4, 7, 2), mixing=torch.randn(3, 3, dtype=torch.cfloat), **layers).eval()


def check(function, example, others, varies):
    model, shapes = (
        model_of(function),
        [{0: torch.export.Dim.DYNAMIC} | ({2: torch.export.Dim.DYNAMIC} if varies else {})],
    )
    fast = natively(recexport.export(model, (torch.randn(3, 4, example),), dynamic_shapes=(tuple(shapes),)))
    assert "In torch" not in fast.explain(), fast.explain()
    with torch.no_grad():
        for batch, length in zip((1, 6, 2), others):
            torch.testing.assert_close(fast(x := torch.randn(batch, 4, length)), model(x), rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("name", USES)
def test_a_length_that_varies(name):
    check(USES[name], 12, (5, 8, 31), varies=True)


def test_the_caller_allocates_a_result_that_is_cut_to_a_limit():
    model = Function(lambda self, x: (x[:, :4] * 2, x[:, -1:] * 2, x[:, 2:5] * 2))
    varying = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    fast = natively(recexport.export(model, (torch.randn(3, 9),), dynamic_shapes=((varying,),)))
    first, last, middle = (each["shape"][1] for each in fast._executable._plan.fields["functions"][0]["outputs"])
    assert (first["most"], last["most"], middle) == (4, 1, None)
    for length in (1, 3, 4, 5, 30):
        torch.testing.assert_close(fast(x := torch.randn(2, length)), model(x))


@pytest.mark.parametrize("function", [filtered, low_pass])
def test_a_filter_over_a_fixed_length(function):
    check(function, 12, (12, 12), varies=False)


@pytest.mark.parametrize(("example", "others"), [(600, [600]), (521, [521]), (1500, (7, 1031, 64))])
def test_a_long_transform_is_factored(example, others):
    def transforms(self, x):
        return torch.view_as_real(spectrum := fft.rfft(x, norm="ortho")), fft.irfft(spectrum, norm="ortho")

    check(transforms, example, others, varies=len(others) > 1)


@pytest.mark.parametrize(
    "function",
    [lambda self, x: linalg.inv(x[:, :, :4]), lambda self, x: x.masked_scatter(x == 0, x[:, :2])],
    ids=["a singular matrix", "too few values to scatter"],
)
def test_what_eager_refuses_is_refused(function):
    fast = natively(recexport.export(model_of(function), (torch.randn(3, 4, 5),)))
    with pytest.raises((recexport.InputError, ValueError)):
        fast(torch.zeros(2, 4, 5))
