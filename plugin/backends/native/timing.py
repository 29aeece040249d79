"""Where a native call's time goes, by the operator and the module that each step of its plan comes from."""

import ctypes
from collections import Counter
from collections.abc import Iterator, Sequence

from recexport.backends.native.plan.views import Fields


def _labels(calls: Sequence[Fields]) -> Iterator[str]:
    """In the order of the library's timers: one for each step, and for each call that holds no steps or calls."""
    for call in calls:
        inner = [step.get("label") or step["step"] for step in call.get("steps", ())]
        inner += _labels([*call.get("then", ()), *call.get("otherwise", ())])
        yield from inner or [call.get("label") or call["call"]]


class Timers:
    """The sums of seconds that the library adds to, for each of a plan's functions."""

    def __init__(self, functions: Sequence[Fields]) -> None:
        self._labels = [list(_labels(function["calls"])) for function in functions]
        self.arrays = [(ctypes.c_double * len(labels))() for labels in self._labels]

    def take(self) -> dict[str, float]:
        """The seconds so far by label. They then start again from 0."""
        found: Counter[str] = Counter()
        for labels, array in zip(self._labels, self.arrays):
            for label, seconds in zip(labels, array):
                found[label] += seconds
            ctypes.memset(array, 0, ctypes.sizeof(array))
        return dict(found)
