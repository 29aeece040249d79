"""The part of `explain()` that says where the time of one batch goes."""

import statistics
import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from recexport.backends.base import Timed

_SECONDS, _LEAST_CALLS, _MOST_CALLS = 0.3, 3, 1000
_LEAST_SHARE = 0.005  # smaller steps share a line


def timing_report(timed: Timed, inputs: Sequence[Tensor]) -> Iterator[str]:
    """Each figure is a median of several calls, after one that warms the caches."""
    totals, steps, end = list[float](), list[dict[str, float]](), time.perf_counter() + _SECONDS
    while len(totals) <= _LEAST_CALLS or (time.perf_counter() < end and len(totals) <= _MOST_CALLS):
        start = time.perf_counter()
        for device in {result.device for result in timed.run(*inputs) if result.is_cuda}:
            torch.cuda.synchronize(device)
        totals.append(time.perf_counter() - start)
        steps.append(timed.take())
    total = statistics.median(totals[1:])
    yield f"Time on this batch: {total * 1e6:.0f} us"
    if not steps[0]:
        return
    medians = {label: statistics.median(each[label] for each in steps[1:]) for label in steps[0]}
    large = {label: seconds for label, seconds in medians.items() if seconds >= _LEAST_SHARE * total}
    lines = sorted(large.items(), key=lambda line: -line[1])
    if small := len(medians) - len(large):
        lines.append(
            (f"{small} smaller {'step' if small == 1 else 'steps'}", sum(medians.values()) - sum(large.values()))
        )
    lines.append(("outside the native steps", max(total - sum(medians.values()), 0)))
    yield from (f"  {seconds * 1e6:9.1f} us {seconds / total:6.1%}  {label}" for label, seconds in lines)
