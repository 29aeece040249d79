"""torch's distributions, from the uniform floats of `rand` and the uniform integers of `randint`.

Each draws the same distribution as torch's kernel, but other numbers. A `generator` argument is always None, since a
graph cannot hold one.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from recexport.backends.native.fuse.definitions.registry import defines
from recexport.ops.checks import require

aten = torch.ops.aten
Shape = Sequence[int]
_GAMMA_TRIES = 8  # each is accepted at least 95% of the time, so that all fail about once in 10**11 draws
_POISSON_TRIES = 18  # likewise, at 75%
_MOST_EVENTS = 44  # at a rate below 10, more come less than once in 10**14 draws


def _working_type(dtype: torch.dtype | None) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _integer_type(dtype: torch.dtype | int | None) -> torch.dtype:
    """A schema gives its default type, int64, as a number."""
    return dtype if isinstance(dtype, torch.dtype) else torch.int64


def _uniform(shape: Shape, dtype: torch.dtype | None) -> Tensor:
    """In [0, 1), and in the type in which to compute a result of `dtype`."""
    return torch.rand(list(shape), dtype=_working_type(dtype))


def _positive_uniform(shape: Shape, dtype: torch.dtype | None) -> Tensor:
    """In (0, 1), so that its logarithm is neither infinite nor 0."""
    return _uniform(shape, dtype).clamp_min(torch.finfo(_working_type(dtype)).eps / 4)


def _normal(shape: Shape, dtype: torch.dtype | None) -> Tensor:
    """By the Box-Muller transform."""
    return (-2 * _positive_uniform(shape, dtype).log()).sqrt() * (2 * math.pi * _uniform(shape, dtype)).cos()


def _digits(dtype: torch.dtype) -> int:
    """The bits in a float's significand."""
    return 1 - round(math.log2(torch.finfo(dtype).eps))


@defines(aten.rand.default, when=lambda size, dtype, *options: dtype in (torch.float16, torch.bfloat16))
def rand(size: Shape, dtype: torch.dtype, *options: object) -> Tensor:
    if dtype == _working_type(dtype):
        return _uniform(size, dtype)
    steps = 2 ** _digits(dtype)  # rounding a float32 could give 1
    return ((_uniform(size, dtype) * steps).floor() / steps).to(dtype)


@defines(aten.rand_like.default)
def rand_like(x: Tensor, dtype: torch.dtype | None, *options: object) -> Tensor:
    return rand(x.shape, dtype or x.dtype)


@defines(aten.uniform.default)
def uniform(x: Tensor, low: float, high: float, generator: None) -> Tensor:
    found = (_uniform(x.shape, x.dtype) * (high - low) + low).to(x.dtype)
    return found.masked_fill(found == high, low)


@defines(aten.randn.default)
def randn(size: Shape, dtype: torch.dtype | None, *options: object) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    return _normal(size, dtype).to(dtype)


@defines(aten.randn_like.default)
def randn_like(x: Tensor, dtype: torch.dtype | None, *options: object) -> Tensor:
    return randn(x.shape, dtype or x.dtype)


@defines(aten.normal_functional.default)
def normal_like(x: Tensor, mean: float, std: float, generator: None) -> Tensor:
    return (_normal(x.shape, x.dtype) * std + mean).to(x.dtype)


@defines(aten.normal.float_float)
def normal_of_size(
    mean: float, std: float, size: Shape, generator: None, dtype: torch.dtype | None, *_: object
) -> Tensor:
    return randn(size, dtype) * std + mean


@defines(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)
def normal(mean: Tensor | float, std: Tensor | float, generator: None) -> Tensor:
    if isinstance(std, Tensor):
        require((std >= 0).all(), "a normal distribution has a standard deviation that is negative or NaN")
    like = torch.broadcast_tensors(*(each for each in (mean, std) if isinstance(each, Tensor)))[0]
    return (_normal(like.shape, like.dtype) * std + mean).to(like.dtype)


@defines(aten.log_normal.default)
def log_normal(x: Tensor, mean: float, std: float, generator: None) -> Tensor:
    return (_normal(x.shape, x.dtype) * std + mean).exp().to(x.dtype)


@defines(aten.exponential.default)
def exponential(x: Tensor, rate: float, generator: None = None) -> Tensor:
    found = (_positive_uniform(x.shape, x.dtype).log() / -rate).to(x.dtype)
    return found.clamp_min(2**-24) if x.dtype == torch.float16 else found  # a Gumbel draw takes its logarithm


@defines(aten.cauchy.default)
def cauchy(x: Tensor, median: float, sigma: float, generator: None) -> Tensor:
    return ((math.pi * (_positive_uniform(x.shape, x.dtype) - 0.5)).tan() * sigma + median).to(x.dtype)


@defines(aten.geometric.default)
def geometric(x: Tensor, p: float, generator: None) -> Tensor:
    return (_positive_uniform(x.shape, x.dtype).log() / math.log1p(-p)).ceil().to(x.dtype)


@defines(aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli_like(x: Tensor, p: Tensor | float, generator: None = None) -> Tensor:
    if isinstance(p, Tensor):
        require(((p >= 0) & (p <= 1)).all(), "a probability is outside [0, 1]")
    return (_uniform(x.shape, getattr(p, "dtype", None)) < p).to(x.dtype)


@defines(aten.bernoulli.default)
def bernoulli(p: Tensor, generator: None) -> Tensor:
    return bernoulli_like(p, p)


@defines(aten.native_dropout.default, when=lambda x, p, train: train is not False)
def dropout(x: Tensor, p: float, train: bool | None) -> list[Tensor]:
    keeps = _uniform(x.shape, None) >= p
    return [x * keeps * (0.0 if p == 1 else 1 / (1 - p)), keeps]


@defines(aten.randint.low)
def randint(low: int, high: int, size: Shape, dtype: torch.dtype | None, *options: object) -> Tensor:
    if isinstance(span := high - low, int) and span >= 2**63:  # too wide for int64, so draw its two halves
        found = torch.randint(span // 2, list(size)) * 2 + torch.randint(2, list(size))
    else:
        found = torch.randint(span, list(size))
    return (found + low).to(_integer_type(dtype))


@defines(aten.randint.default, when=lambda high, size, dtype, *options: _integer_type(dtype) != torch.int64)
def randint_from_0(high: int, size: Shape, dtype: torch.dtype, *options: object) -> Tensor:
    return randint(0, high, size, dtype)


@defines(aten.randint_like.low_dtype)
def randint_like(x: Tensor, low: int, high: int, dtype: torch.dtype | None, *options: object) -> Tensor:
    return randint(low, high, x.shape, dtype or x.dtype)


@defines(aten.randint_like.default)
def randint_like_from_0(x: Tensor, high: int, dtype: torch.dtype | None, *options: object) -> Tensor:
    return randint_like(x, 0, high, dtype)


@defines(aten.randperm.default)
def randperm(count: int, dtype: torch.dtype | None, *options: object) -> Tensor:
    return torch.randint(2**62, [count]).sort(stable=True).indices.to(_integer_type(dtype))


@defines(aten.multinomial.default)
def multinomial(weights: Tensor, count: int, replacement: bool, generator: None) -> Tensor:
    weights = weights.to(_working_type(weights.dtype))
    is_valid = ((weights >= 0) & (weights < math.inf)).all() & (weights.sum(-1) > 0).all()
    require(is_valid, "the weights of a multinomial draw are negative, not finite, or all 0")
    if not replacement:  # the first to finish among exponential waits at these rates
        return (weights.log() - exponential(weights, 1).log()).topk(count).indices
    totals = weights.cumsum(-1)
    points = _uniform((*weights.shape[:-1], count), weights.dtype) * totals.amax(-1, keepdim=True)
    return torch.searchsorted(totals, points, right=True).clamp_max(weights.shape[-1] - 1)


def _first_accepted(candidates: Tensor, is_accepted: Tensor) -> Tensor:
    """Of the tries of a rejection sampler, which lie along the first dimension."""
    return torch.where(is_accepted & (is_accepted.cumsum(0) == 1), candidates, 0).sum(0)


def _log_gamma(shape: Tensor) -> Tensor:
    """Logarithms of gamma draws, by Marsaglia and Tsang's rejection. A small shape's draws would underflow."""
    shape, tries = shape.to(_working_type(shape.dtype)), (_GAMMA_TRIES, *shape.shape)
    is_small = shape < 1
    d = shape + is_small - 1 / 3
    x = _normal(tries, shape.dtype)
    step = x / (9 * d).sqrt()
    # d * (1 - v + log(v)) for v = (1 + step)**3. It is NaN, and so rejected, where v is negative.
    log_v = 3 * step.log1p()
    is_accepted = _positive_uniform(tries, shape.dtype).log() < x * x / 2 + d * (log_v - log_v.expm1())
    boost = torch.where(is_small, _positive_uniform(shape.shape, shape.dtype).log() / shape, 0)
    return _first_accepted(log_v, is_accepted) + d.log() + boost


@defines(aten._standard_gamma.default)
def standard_gamma(shape: Tensor, generator: None) -> Tensor:
    return _log_gamma(shape).exp().to(shape.dtype).clamp_min(torch.finfo(shape.dtype).tiny)


@defines(aten._sample_dirichlet.default)
def dirichlet(concentration: Tensor, generator: None) -> Tensor:
    limits = torch.finfo(concentration.dtype)
    return _log_gamma(concentration).softmax(-1).to(concentration.dtype).clamp(limits.tiny, 1 - limits.eps / 2)


@defines(aten.poisson.default)
def poisson(rate: Tensor, generator: None) -> Tensor:
    """Below a rate of 10 by inverting the distribution, and from there by Hörmann's transformed rejection (PTRS)."""
    require(rate >= 0, "the rate of a Poisson draw is negative or NaN")
    mean, tries = rate.double(), (_POISSON_TRIES, *rate.shape)
    counts = torch.arange(_MOST_EVENTS, dtype=torch.float64).reshape(-1, *[1] * rate.dim())
    masses = torch.where(counts == 0, 1, mean / counts).cumprod(0) * (-mean).exp()
    small = (masses.cumsum(0) <= _uniform(rate.shape, mean.dtype)).sum(0)

    b = 0.931 + 2.53 * mean.sqrt()
    a, u = -0.059 + 0.02483 * b, _positive_uniform(tries, mean.dtype) - 0.5
    edge = 0.5 - u.abs()
    large = ((2 * a / edge + b) * u + mean + 0.43).floor()
    height = _positive_uniform(tries, mean.dtype) * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b)
    is_accepted = (large >= 0) & (height.log() <= large * mean.log() - mean - (large + 1).lgamma())
    return torch.where(mean < 10, small, _first_accepted(large, is_accepted)).to(rate.dtype)
