"""How much narrowed layers and quantized tables change a model's results, over a user's batches."""

import math
from collections.abc import Sequence

import torch

from recexport.verification.comparison import _FILL, Output


def by_name(batches: Sequence[Sequence[Output]]) -> dict[str, list[Output]]:
    found: dict[str, list[Output]] = {}
    for output in (output for outputs in batches for output in outputs):
        found.setdefault(output.name, []).append(output)
    return found


def _spread_error(outputs: Sequence[Output]) -> float:
    errors = torch.cat([output.errors().flatten() for output in outputs])
    want = torch.cat([output.want.flatten().double() for output in outputs])
    if not errors.any():
        return 0.0
    if errors.isinf().any():
        return math.inf
    # Prices can be as large as a fill, so a fill must also dwarf the numbers that differ. NaN fails the test too.
    counted = want.abs() < max(_FILL, 10 * float(want[errors > 0].abs().max()))
    errors, want = errors[counted], want[counted]
    if want.min() == want.max():  # rounding can leave a constant's deviation above 0
        return math.inf
    return float(errors.square().mean().sqrt() / want.std(correction=0))


def spread_errors(batches: Sequence[Sequence[Output]]) -> dict[str, float]:
    """Each float output's root mean square error over all batches, as a share of its standard deviation over them.

    Places where both sides hold the same NaN, infinity or mask fill count in neither. Any other difference that is not
    finite gives infinity, and so does any difference in an output that never varies.
    """
    floats = [[output for output in outputs if output.want.is_floating_point()] for outputs in batches]
    return {name: _spread_error(outputs) for name, outputs in by_name(floats).items()}
