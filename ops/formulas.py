"""The formulas of a fused attention, as data. ops/native/kernels/formula.h computes the same, tile by tile."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_NOT_AS_IN_TORCH: dict[str, Callable[..., Tensor]] = {
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
    "floor_div": torch.floor_divide,
    "trunc_div": functools.partial(torch.div, rounding_mode="trunc"),
    "cast": lambda x: x.long() if x.is_floating_point() else x.float(),
    "polygamma": lambda order, x: torch.polygamma(int(order.max()), x),
    "copy": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "prelu": lambda x, slope: torch.where(x > 0, x, x * slope),
    "muladd": lambda x, y, z: x * y + z,
    "where": lambda x, y, z: torch.where(x != 0, y, z),
}


def applied(function: str, *operands: Tensor) -> Tensor:
    """One of the kernels' functions, on float32 or int64. A boolean is a float, 0 or 1."""
    in_torch = _NOT_AS_IN_TORCH.get(function) or getattr(torch, function, None) or getattr(torch.special, function)
    result = in_torch(*operands)
    return result.float() if result.dtype == torch.bool else result


class PairFormulas(NamedTuple):
    """weights = after(softmax(logits(query . key))), over [samples, heads, keys, queries].

    Each program may be absent. A pair outside "keeps" has no weight, so "logits" need hold only for the others. But if
    there is an "unmasked", it gives the logits of all pairs for a query that keeps no key, or none with a logit above
    `floor`. Only passes read "sees": a query for which that holds at no key may give NaN.
    """

    softmax: str  # "none", "plain" or "safe"
    programs: dict[str, dict[str, Any]]  # as in a plan, but with the number of a "tensor" in place of a view
    floor: float | None = None
    needs_all_keys: bool = False  # since a query may keep some, and yet have no logit above the floor

    @property
    def can_leave_out_keys(self) -> bool:
        return "keeps" in self.programs and not self.needs_all_keys

    def dumps(self) -> str:
        return json.dumps(self)

    @staticmethod
    def parse(text: str) -> "PairFormulas":
        return PairFormulas(*json.loads(text))

    def evaluate(self, name: str, tensors: Sequence[Tensor], score: Tensor) -> Tensor:
        """A program's result, or `score` if there is no such program."""
        found: list[Tensor] = []
        for each in self.programs[name]["instructions"] if name in self.programs else ():
            operands = [found[at] for at in each["operands"]]
            if each["kind"] == "function":
                found.append(applied(each["function"], *operands))
            elif each["kind"] == "load":
                found.append(tensors[each["tensor"]].to(getattr(torch, each["in"])))
            elif each["kind"] == "lookup":
                table, index = tensors[each["tensor"]], operands[0]
                index = torch.where(index < 0, index + table.shape[-1], index) if each["wraps"] else index
                shape = torch.broadcast_shapes(table.shape[:-1], index.shape)
                found.append(table.expand(*shape, -1).gather(-1, index.expand(shape)[..., None])[..., 0])
            else:
                found.append(score)
        return found[-1] if found else score
