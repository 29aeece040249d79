"""Choosing the cheapest types whose errors stay within a budget.

Layers round independently, so the squares of their errors add up. That picks the types, and a run of the engine with
all of them decides.
"""

import bisect
import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

Types = dict[str, str]  # by layer. One that is left out is fp32.
_NOISE = {"fp32": 0, "int16": 2e-4, "bf16": 2e-3, "int8": 1e-2}  # of one product, as a share of its spread


class _Narrowing(NamedTuple):
    """One layer's step to its next type."""

    layer: str
    precision: str
    saving: float
    variance: float  # that it adds


def cheapest_types(
    costs: Mapping[str, Mapping[str, float]], error_with: Callable[[Types], float], budget: float
) -> Types:
    """`costs` has each layer's types, from fp32 to its cheapest."""
    cheapest = {layer: list(own)[-1] for layer, own in costs.items() if len(own) > 1}
    if error_with(cheapest) <= budget:
        return cheapest
    steps = []
    for layer, precision in cheapest.items():
        own, sensitivity = costs[layer], min(error_with({layer: precision}), 1e9) / _NOISE[precision]
        for old, new in itertools.pairwise(own):
            variance = sensitivity**2 * (_NOISE[new] ** 2 - _NOISE[old] ** 2)
            steps.append(_Narrowing(layer, new, own[old] - own[new], variance))

    taken, left = list[_Narrowing](), budget**2
    for step in sorted(steps, key=lambda step: step.variance / step.saving):
        if step.variance <= left:
            taken.append(step)
            left -= step.variance

    def types(count: int) -> Types:
        return {step.layer: step.precision for step in sorted(taken[:count], key=lambda step: _NOISE[step.precision])}

    if error_with(types(len(taken))) <= budget:
        return types(len(taken))
    # Each count that this can return has been run, but for 0.
    too_many = bisect.bisect_left(range(len(taken)), True, 1, key=lambda count: error_with(types(count)) > budget)
    return types(too_many - 1)
