"""The values of a model's counters at which it takes a branch that its first calls do not."""

import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from recexport.capture.python.state import Count

# Past any warm-up, and a multiple of any period up to 16 and of the round ones.
_LATE = 720_720_000
_MOST_CALLS = 8  # after the two late ones
_NEXT = 1024  # counts that are tried besides those that the model's numbers suggest


class _Formula(NamedTuple):
    """A function of one counter."""

    counter: Count
    function: Callable[[Any], Any]
    numbers: tuple[Any, ...]  # that it uses
    path: list["_Test"]  # the tests of that counter in this call, so far

    def then(self, operation: Callable[[Any, Any], Any], number: Any) -> "_Formula":
        return self._replace(function=lambda n: operation(self.function(n), number), numbers=(*self.numbers, number))

    def tested(self, outcome: bool) -> bool:
        frame = sys._getframe(2)
        self.path.append(_Test((frame.f_code, frame.f_lasti, self.numbers), self, outcome))
        return outcome


class _Test(NamedTuple):
    site: object
    formula: _Formula
    outcome: bool

    def agrees_at(self, number: Any) -> bool:
        return bool(self.formula.function(number)) == self.outcome


def _count_that_turns(tests: list[_Test]) -> Any:
    """A count that is still to come, at which the last of these tests has its other outcome and the rest do not."""
    count, numbers = tests[-1].formula.counter, {number for test in tests for number in test.formula.numbers}
    pairs = itertools.permutations(tests[-1].formula.numbers, 2)
    marks = [*numbers, *(operation(*pair) for pair in pairs for operation in (operator.mul, operator.sub))]
    near = [mark + shift * count.step for mark in marks for shift in (-2, -1, 0, 1)]
    for number in (*(count.value + calls * count.step for calls in range(_NEXT)), *near):
        is_to_come = (number - count.value) * count.step >= 0
        if is_to_come and not tests[-1].agrees_at(number) and all(test.agrees_at(number) for test in tests[:-1]):
            return number
    return None


class _Followed:
    """A counter, or a number computed from one. It notes how it is tested."""

    formula: _Formula
    plain: Any

    def __bool__(self) -> bool:
        return self.formula.tested(bool(self.plain))

    def __hash__(self) -> int:
        return hash(self.plain)


class _Int(_Followed, int):
    pass


class _Float(_Followed, float):
    pass


def _followed(number: Any, formula: _Formula) -> _Followed:
    result = _Int(number) if isinstance(number, int) else _Float(number)
    result.formula, result.plain = formula, number
    return result


def _follow(name: str, operation: Callable[[Any, Any], Any]) -> None:
    def method(self: _Followed, other: Any) -> Any:
        other = other.plain if isinstance(other, _Followed) else other
        result = operation(self.plain, other)
        if type(other) not in (int, float):
            return result
        formula = self.formula.then(operation, other)
        return formula.tested(result) if type(result) is bool else _followed(result, formula)

    setattr(_Followed, f"__{name}__", method)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "eq", "ne", "lt", "le", "gt", "ge"):
    _follow(_name, getattr(operator, f"__{_name}__"))
for _name in ("add", "sub", "mul"):
    _follow(f"r{_name}", lambda right, left, name=_name: getattr(operator, name)(left, right))  # type: ignore[misc]


def later_counts(counts: list[Count]) -> Iterator[None]:
    """Set the counters as a later call would find them, and yield for that call to be made."""
    paths: list[list[_Test]] = []
    tried: set[tuple[object, bool]] = set()

    def set_to(count: Count, number: Any) -> None:
        paths.append([])
        count.set(_followed(type(count.value)(number), _Formula(count, lambda n: n, (), paths[-1])))

    def untried() -> Iterator[tuple[Count, Any]]:
        for path in paths:
            for at, test in enumerate(list(path)):
                tried.update((each.site, each.outcome) for own in paths for each in own)
                wanted = test.site, not test.outcome
                if wanted not in tried and (number := _count_that_turns(path[: at + 1])) is not None:
                    tried.add(wanted)
                    yield test.formula.counter, number

    for offset in (-1, 0) if counts else ():
        for count in counts:
            set_to(count, (_LATE + offset) * (1 if count.step > 0 else -1))
        yield
    for count, number in itertools.islice(untried(), _MOST_CALLS):
        set_to(count, number)
        yield
