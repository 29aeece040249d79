"""Unsigned 64-bit arithmetic, and the MurmurHash3 functions, on int64 tensors. Sums and products wrap."""

import torch
from torch import Tensor

_LOW_32 = 2**32 - 1


def _signed(number: int) -> int:
    return number - 2**64 if number >= 2**63 else number


def as_unsigned(ids: Tensor) -> Tensor:
    """What C makes of `ids` when it casts them to the unsigned type of the same width."""
    return ids if ids.dtype == torch.int64 else ids.long() & _LOW_32


def shift_right(x: Tensor, bits: int) -> Tensor:
    return torch.bitwise_right_shift(x, bits) & (2 ** (64 - bits) - 1)


def divide(x: Tensor, divisor: Tensor | int) -> tuple[Tensor, Tensor]:
    """Quotient and remainder, for a divisor in [1, 2**62]. Halving first clears the sign bit."""
    half = shift_right(x, 1)
    rest = half % divisor * 2 + (x & 1)
    carry = (rest >= divisor).long()
    return half // divisor * 2 + carry, rest - carry * divisor


def _rotate_left(x: Tensor, bits: int) -> Tensor:
    return (x * 2**bits) | shift_right(x, 64 - bits)


def mix_32(x: Tensor) -> Tensor:
    x = ((x ^ shift_right(x, 16)) * 0x85EBCA6B) & _LOW_32
    x = ((x ^ shift_right(x, 13)) * 0xC2B2AE35) & _LOW_32
    return x ^ shift_right(x, 16)


def mix_64(x: Tensor) -> Tensor:
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        x = (x ^ shift_right(x, 33)) * _signed(factor)
    return x ^ shift_right(x, 33)


def murmur3(x: Tensor) -> Tensor:
    """The two halves of the 128-bit hash of the 16 bytes (x, 0) with seed 0, combined by exclusive or."""
    block = _rotate_left(x * _signed(0x87C37B91114253D5), 31) * 0x4CF5AD432745937F
    low = _rotate_left(block, 27) * 5 + 0x52DCE729
    high = (low * 5 + 0x38495AB5) ^ 16
    low = (low ^ 16) + high
    low, high = mix_64(low), mix_64(high + low)
    low = low + high
    return low ^ (high + low)
