"""What a linear layer costs in each type on this CPU. It is an estimate, so that a model always compiles alike."""

from typing import NamedTuple

import torch

from recexport.backends.native.precision.layers import Layer
from recexport.ops.native.library import instruction_set

BYTES = {"fp32": 4, "int16": 2, "bf16": 2, "int8": 1}  # from the most accurate type to the least
_PER_ROW = 40  # starting on a row costs as much as narrowing this many inputs
_PER_BYTE = 0.6  # reading weights, once for each call


class _Cost(NamedTuple):
    """For one row, in multiply-adds of fp32."""

    per_weight: float
    per_input: float = 7  # to narrow it
    per_output: float = 2  # to scale its sum


def _costs(has_negatives: bool) -> dict[str, _Cost]:
    """The types that this CPU has instructions for."""
    found, has = {"fp32": _Cost(1, 0, 0)}, torch.cpu.get_capabilities()
    if instruction_set() == "plain":
        return found
    if instruction_set() != "avx512" or not has.get("avx512_vnni"):
        return found | {"int16": _Cost(0.62), "int8": _Cost(0.71 if has_negatives else 0.5)}
    # Intel's CPUs multiply bf16 no faster than fp32.
    has_bf16 = has.get("avx512_bf16") and "AMD" in has.get("cpu_name", "")
    return found | {"int16": _Cost(0.5), "int8": _Cost(0.25)} | ({"bf16": _Cost(0.5, 4, 0)} if has_bf16 else {})


def costs_of(layer: Layer) -> dict[str, float]:
    """The layer's cost in fp32, and in each type that is cheaper than all the more accurate ones."""
    (_, outputs, inputs), costs, found = layer.weight.shape, _costs(layer.has_negatives), dict[str, float]()
    for precision in filter(costs.__contains__, BYTES):
        own = costs[precision]
        for_a_row = own.per_weight * inputs * outputs + own.per_input * (inputs + _PER_ROW) + own.per_output * outputs
        cost = layer.rows * for_a_row + layer.calls * _PER_BYTE * BYTES[precision] * layer.weight.numel()
        if not found or cost < 0.97 * min(found.values()):
            found[precision] = cost
    return found
