"""Expressions of two tensors, [batch, 4, 6] each, for every mix of their types."""

import torch
import torch.nn.functional as F

DAY = 86_400_000
UNARY = (
    *("abs", "neg", "sign", "floor", "ceil", "round", "trunc", "exp", "expm1", "erf", "sin", "cos", "atan", "asinh"),
    *("sigmoid", "tanh", "relu", "isnan", "isinf", "logical_not", "bitwise_not", "clone", "square", "nan_to_num"),
)
UNARY += ("signbit", "isposinf", "isfinite")  # torch runs these, whose results say nothing of their operands' types
OF_POSITIVES = ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal")
ACTIVATIONS = ("gelu", "silu", "elu", "selu", "leaky_relu", "softplus", "hardsigmoid", "hardswish", "hardtanh", "mish")
BINARY = (
    *("add", "sub", "mul", "maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge"),
    *("logical_and", "logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor"),
)
DIVISIONS = {
    "div": torch.div,
    "floor_divide": torch.floor_divide,
    "remainder": torch.remainder,
    "fmod": torch.fmod,
    "div trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "div floor": lambda a, b: torch.div(a, b, rounding_mode="floor"),
}
REDUCTIONS = ("sum", "mean", "amax", "amin", "any", "all", "argmax", "argmin", "cumsum", "logsumexp", "var", "softmax")


def small(x):
    return x.clamp(-3, 3) if x.dtype != torch.bool else x


def places(b, size):
    return b.long().clamp(0, size - 1)


def distinct(a):
    """Ties would leave the order of indices open."""
    return a * 24 + torch.arange(24, dtype=torch.int32).view(4, 6)


def weight(like, *shape):
    return (torch.arange(torch.Size(shape).numel()).view(shape) % 7 / 8 - 0.3).to(like.dtype)


OF_ONE = {
    **{
        name: lambda a, name=name: getattr(torch, name)(
            small(a) if name in ("square", "exp", "expm1", "sin", "cos") else a
        )
        for name in UNARY
    },
    **{name: lambda a, name=name: getattr(torch, name)(a.abs() + 1) for name in OF_POSITIVES},
    **{name: lambda a, name=name: getattr(F, name)(a) for name in ACTIVATIONS},
    **{f"{name} {n}": lambda a, name=name, n=n: getattr(torch, name)(a, n) for name in BINARY for n in (3, 0.1, True)},
    **{
        f"{name} {n}": lambda a, how=how, n=n: how(a, n) for name, how in DIVISIONS.items() for n in (50, -3, 0.25, DAY)
    },
    **{
        f"{name} along": lambda a, name=name: getattr(torch, name)(distinct(a) if "arg" in name else a, 2)
        for name in REDUCTIONS
    },
    **{
        f"to {dtype}": lambda a, dtype=dtype: small(a).to(dtype)
        for dtype in (torch.float32, torch.int32, torch.int64, torch.bool)
    },
    "large scalars": lambda a: (a - 20_000 * DAY, a > 20_000 * DAY, a.clamp(max=20_000 * DAY)),
    "scalar first": lambda a: (1.5 - a, 2 / (a.abs() + 1), 0.9 ** small(a)),
    "powers": lambda a: (small(a) ** 2, small(a) ** 3, a.abs() ** 0.5),
    "clamp": lambda a: (a.clamp(1, 5), a.clamp(min=0.5), a.clamp(max=-1)),
    "masked": lambda a: (torch.where(a > 0, a, 0), torch.where(a > 0, 0.5, a), a.masked_fill(a > 1, 1)),
    "masked with infinity": lambda a: a.masked_fill(a > 1, -torch.inf),
    "by a size": lambda a: (a * a.shape[0], a / a.shape[0], a + a.shape[0] // 2, a < a.shape[0]),
    "whole": lambda a: (a.sum(), a.max(), a.min(), a.any()),
    "mean of all": lambda a: a.mean(),
    "products": lambda a: small(a).prod(1),
    "extrema": lambda a: (*distinct(a).max(1), *distinct(a).min(2)),
    "topk": lambda a: (*distinct(a).topk(2), *distinct(a).sort(1)),
    "views": lambda a: (a.flatten(1), a.mT, a[:, 1], a[:, None, 1:3, ::2], a[:, :1].squeeze(1), a[:, :1].expand_as(a)),
    "parts": lambda a: (*a.split(4, 2), *a.split([1, 3], 1), a.flip(1), a.roll(1, 2), a.repeat(1, 2, 1)),
    "pad": lambda a: (F.pad(a, (1, 2)), F.pad(a, (0, 0, 1, 0), value=1)),
    "triangle": lambda a: (a.tril(), a[..., :4].diagonal(0, 1, 2)),
    "fills": lambda a: (a + torch.full_like(a, 1), a.new_zeros(a.shape[0], 2), a[:, 0, 0] + torch.arange(a.shape[0])),
    "layers": lambda a: (
        F.linear(a, weight(a, 3, 6), weight(a, 3)),
        a @ weight(a, 6, 2),
        torch.addmm(weight(a, 2), a[:, 0], weight(a, 6, 2)),
        a[:, 0].mv(weight(a, 6)),
        a.bmm(a.mT),
        a[:, 0].mm(a[0].T),
        F.conv1d(a, weight(a, 2, 4, 3), weight(a, 2), padding=1),
    ),
    "norms": lambda a: (
        F.layer_norm(a, [6], weight(a, 6), weight(a, 6)),
        F.batch_norm(a, weight(a, 4), weight(a, 4) + 1, weight(a, 4), weight(a, 4)),
        F.group_norm(a, 2),
        F.normalize(a, dim=2),
        F.prelu(a, weight(a, 4)),
        F.glu(a),
        a.log_softmax(1),
        F.scaled_dot_product_attention(a, a, a, is_causal=True),
    ),
    "pools": lambda a: (F.avg_pool1d(a, 2), F.max_pool1d(a, 2), F.adaptive_avg_pool1d(a, 1)),
}
OF_TWO = {
    **{name: getattr(torch, name) for name in BINARY if name != "mul"},
    **{name: lambda a, b, how=how: how(a, b.masked_fill(b == 0, 1)) for name, how in DIVISIONS.items()},
    "mul": lambda a, b: a * small(b),
    "scaled": lambda a, b: (torch.add(a, b, alpha=2), torch.sub(a, b, alpha=3)),
    "pow": lambda a, b: (small(a).abs() + 1) ** small(b).abs(),
    "one number": lambda a, b: (a * small(b[0, 0, 0]), a < b[0, 0, 0]),
    "where": lambda a, b: torch.where(a > b, a, b),
    "clamp": lambda a, b: a.clamp(min=b),
    "cat": lambda a, b: torch.cat([a, b], 1),
    "gathers": lambda a, b: (
        a.gather(2, places(b, 6)),
        a.index_select(1, places(b[0, 0], 4)),
        a[torch.arange(a.shape[0]), places(b[:, 0, 0], 4) - 1],
    ),
    "scatters": lambda a, b: (a.scatter(2, places(b[..., :1], 6), 1), a.scatter(2, places(b[..., :1], 6), a[..., :1])),
    "into a slice": lambda a, b: a.slice_scatter(b[:, :2].to(a.dtype), 1, 1, 3),
}


def drawn(dtype, samples, seed):
    """An int64 tensor also holds timestamps, which neither int32 nor float32 can."""
    generator = torch.Generator().manual_seed(seed)
    whole = torch.randint(-9, 10, (samples, 4, 6), generator=generator)
    if dtype == torch.int64:
        whole[:, 3] += 1_790_000_000_001
    return whole > 0 if dtype == torch.bool else (whole * 0.75 if dtype.is_floating_point else whole).to(dtype)


def defined_for(expressions, *tensors):
    """Those that torch itself computes for these types."""
    found = {}
    for name, function in expressions.items():
        try:
            function(*tensors)
        except (RuntimeError, TypeError):
            continue
        found[name] = function
    return found
