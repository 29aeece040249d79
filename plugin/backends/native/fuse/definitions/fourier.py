"""Fourier transforms, as matrix products over pairs of real numbers.

| Length | Method |
| --- | --- |
| Short | One product, which is a linear layer if the length is fixed |
| Long, with factors | Cooley-Tukey: transforms of the two factors' lengths |
| Long and prime, or long and varying | Bluestein: a convolution, by transforms of a length that has factors |

Inside this file a signal is [..., length, 2], and `sign` is that of the exponent: -1 forwards, and 1 backwards.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from recexport.backends.native.fuse.definitions.registry import defines, is_fixed
from recexport.internals import hint_of

aten = torch.ops.aten
_MOST_FIXED, _MOST_VARYING = 256, 1024  # the longest that is one product. A varying length is judged by its example.
_FACTOR = 64


def _is_short(length: Any) -> bool:
    return (hint_of(length) or 0) <= (_MOST_FIXED if is_fixed(length) else _MOST_VARYING)


def _roots(powers: Tensor, length: Any, sign: int, dtype: torch.dtype) -> Tensor:
    """exp(sign * 2 pi i * powers / length). The powers are reduced as integers, so that large ones lose nothing."""
    angles = torch.arange(length).double() * (sign * 2 * math.pi) / length
    return torch.stack([angles.cos(), angles.sin()], -1).to(dtype)[powers % length]


def _grid(rows: Any, columns: Any, length: Any, sign: int, dtype: torch.dtype) -> Tensor:
    """[rows, columns, 2]: the root for the product of each row's and each column's number."""
    return _roots(torch.arange(rows)[:, None] * torch.arange(columns), length, sign, dtype)


def _times(z: Tensor, w: Tensor) -> Tensor:
    (a, b), (c, d) = z.unbind(-1), w.unbind(-1)
    return torch.stack([a * c - b * d, a * d + b * c], -1)


def _conjugate(z: Tensor) -> Tensor:
    return torch.stack([z[..., 0], -z[..., 1]], -1)


def _by_a_product(z: Tensor, sign: int) -> Tensor:
    roots = _grid(length := z.shape[-2], length, length, sign, z.dtype)
    matrix = torch.stack([_conjugate(roots), roots.flip(-1)], 1).reshape(2 * length, 2 * length)
    return linear(z.flatten(-2), matrix).reshape(z.shape)


def _cooley_tukey(z: Tensor, rows: Any, columns: Any, sign: int) -> Tensor:
    by_column = _transform(z.unflatten(-2, (rows, columns)).transpose(-3, -2), sign, is_a_factor=True)
    twiddled = _times(by_column, _grid(columns, rows, rows * columns, sign, z.dtype)).transpose(-3, -2)
    return _transform(twiddled, sign, is_a_factor=True).transpose(-3, -2).reshape(z.shape)


def _bluestein(z: Tensor, sign: int) -> Tensor:
    """Since j * k = (j^2 + k^2 - (k - j)^2) / 2, the transform is a convolution with a chirp."""
    length = z.shape[-2]
    rows = (2 * length + _FACTOR - 1) // _FACTOR
    rows = 1 << (rows - 1).bit_length() if is_fixed(rows) else rows
    size, places = rows * _FACTOR, torch.arange(length)
    chirp, lags = _roots(places * places, 2 * length, sign, z.dtype), torch.arange(size)
    lags = torch.minimum(lags, size - lags)
    signal = z.new_zeros(*z.shape[:-2], size, 2).index_copy(-2, places, _times(z, chirp))
    spectra = (_cooley_tukey(x, rows, _FACTOR, -1) for x in (signal, _roots(lags * lags, 2 * length, -sign, z.dtype)))
    return _times(_cooley_tukey(_times(*spectra), rows, _FACTOR, 1).index_select(-2, places), chirp) / size


def _transform(z: Tensor, sign: int, is_a_factor: bool = False) -> Tensor:
    if _is_short(length := z.shape[-2]) or (is_a_factor and not is_fixed(length)):
        return _by_a_product(z, sign)
    rows = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0) if is_fixed(length) else 1
    return _cooley_tukey(z, rows, length // rows, sign) if rows > 1 else _bluestein(z, sign)


def _along_each(z: Tensor, dims: list[int], sign: int) -> Tensor:
    for dim in dims:
        z = _transform(z.movedim(dim, -2), sign).movedim(-2, dim)
    return z


def _normalized(x: Tensor, normalization: int, lengths: list[Any]) -> Tensor:
    """torch's codes are 0 for no division, 1 for that by the root of the count, and 2 for that by the count."""
    return x / torch.full((), math.prod(lengths), dtype=x.dtype).pow(normalization / 2) if normalization else x


@defines(aten._fft_c2c.default)
def _complex_to_complex(z: Tensor, dims: list[int], normalization: int, forward: bool) -> Tensor:
    found = _along_each(torch.view_as_real(z.resolve_conj()), dims, -1 if forward else 1)
    return torch.view_as_complex(_normalized(found, normalization, [z.shape[dim] for dim in dims]).contiguous())


@defines(aten._fft_r2c.default)
def _real_to_complex(x: Tensor, dims: list[int], normalization: int, onesided: bool) -> Tensor:
    lengths, x = [x.shape[dim] for dim in dims], x.movedim(dims[-1], -1)
    count = lengths[-1] // 2 + 1 if onesided else lengths[-1]
    if _is_short(length := lengths[-1]):
        matrix = _normalized(_grid(count, length, length, -1, x.dtype), normalization, lengths)
        z = linear(x, matrix.mT.reshape(2 * count, length)).unflatten(-1, (count, 2))
    else:
        z = _transform(pad(x.unsqueeze(-1), (0, 1)), -1).index_select(-2, torch.arange(count))
        z = _normalized(z, normalization, lengths)
    return torch.view_as_complex(_along_each(z.movedim(-2, dims[-1]), dims[:-1], -1).contiguous())


@defines(aten._fft_c2r.default)
def _complex_to_real(z: Tensor, dims: list[int], normalization: int, length: Any) -> Tensor:
    """A frequency stands for its mirror image too, and so counts twice, unless it is its own."""
    lengths, count = [*(z.shape[dim] for dim in dims[:-1]), length], z.shape[dims[-1]]
    z = _along_each(torch.view_as_real(z.resolve_conj()), dims[:-1], 1).movedim(dims[-1], -2)
    doubled = 2 * (frequencies := torch.arange(count))
    weights = ((doubled <= length).to(z.dtype) + ((doubled > 0) & (doubled < length)).to(z.dtype))[:, None]
    weights = _normalized(weights, normalization, lengths)
    if _is_short(length):
        x = linear(z.flatten(-2), (_grid(length, count, length, -1, z.dtype) * weights).flatten(1))
    else:
        whole = z.new_zeros(*z.shape[:-2], length, 2).index_add(-2, frequencies % length, z * weights)
        x = _transform(whole, 1)[..., 0]
    return x.movedim(-1, dims[-1])
