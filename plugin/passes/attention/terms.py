"""What attention does to a score, as a term over pairs of a query and a key, and which pairs that leaves no weight."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from recexport.ir.formulas import COMPARISONS, function_in
from recexport.ir.loops import Loops
from recexport.ops.formulas import applied

DROWNS_A_SCORE = -1e9  # added to any score under 1e8, its share of a softmax is exactly 0
ROLES = ("sample", "head", "key", "query")
SAMPLE, HEAD, KEY, QUERY = range(len(ROLES))
Roles = tuple[Loops, ...]  # where each of the ROLES lies in a tensor


class Operand(NamedTuple):
    node: fx.Node
    loops: Roles


def is_varying(loops: Loops) -> bool:
    return any(loop.stride != 0 for loop in loops)


@dataclass(frozen=True)
class Term:
    """A "score", a "number", a "load", a "lookup", a boolean as a "float", or one of the kernels' functions."""

    function: str
    dtype: torch.dtype  # float32, bool or int64
    operands: tuple["Term", ...] = ()
    source: Operand | None = None  # of a load or a lookup
    detail: Any = None  # a number, or whether a lookup's negative indices count from the end

    @functools.cached_property
    def varies(self) -> frozenset[str]:
        """The ROLES that it depends on, and "score" if it does on that."""
        if self.function == "score":
            return frozenset(("score", *ROLES))
        loops = zip(ROLES, self.source.loops) if self.source else ()
        own = frozenset(role for role, each in loops if is_varying(each))
        return own.union(*(each.varies for each in self.operands))

    @property
    def number(self) -> Any:
        return self.detail if self.function == "number" else None


SCORE = Term("score", torch.float32)


def number(value: float, dtype: torch.dtype = torch.float32) -> Term:
    return Term(
        "number",
        dtype,
        detail=torch.tensor(value, device="cpu").to(dtype).item() if dtype != torch.float32 else float(value),
    )


def apply(function: str, *operands: Term) -> Term:
    return Term(function, torch.bool if function in COMPARISONS else operands[-1].dtype, operands)


def cast(term: Term, dtype: torch.dtype) -> Term:
    if term.dtype == dtype:
        return term
    if term.number is not None:
        return number(term.number, dtype)
    if dtype == torch.bool:
        return apply("ne", term, number(0, term.dtype))
    return Term("float" if (term.dtype, dtype) == (torch.bool, torch.float32) else "cast", dtype, (term,))


def _kernel_of(term: Term) -> str:
    found = term.function if term.function == "cast" else function_in(term.operands[-1].dtype, term.function)
    assert found is not None
    return found


def _register_type(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.int64 else torch.float32


def assuming(term: Term, facts: Mapping[Term, float], drowns: bool = False) -> Term:
    """`term` simplified, given the values of some of its parts. What is multiplied by 0 is taken to be finite.

    With `drowns`, a sum with a very negative mask is taken to be that mask.
    """
    if term in facts:
        return number(facts[term], term.dtype)
    operands = tuple(assuming(each, facts, drowns) for each in term.operands)
    name, known = term.function, [each.number for each in operands]
    if name == "float" and known[0] is not None:
        return number(known[0])
    if operands and None not in known and name != "lookup":
        tensors = [torch.tensor(each.number, dtype=_register_type(each.dtype), device="cpu") for each in operands]
        try:
            return number(applied(_kernel_of(term), *tensors).item(), term.dtype)
        except RuntimeError:  # a division by zero, for a case that no batch need have
            return term
    if name == "where" and known[0] is not None:
        return operands[1 if known[0] else 2]
    for own, other in ((0, 1), (1, 0)) if len(operands) == 2 else ():
        if (value := known[own]) is None:
            continue
        is_logic = term.dtype == torch.bool
        if value == 0 and (name in ("mul", "and") or (name, own) == ("div", 0)):
            return number(0, term.dtype)
        if value and is_logic and name == "or":
            return number(1, term.dtype)
        if (name, value) in (("mul", 1), ("add", 0), ("or", 0)) or (is_logic and name == "and"):
            return operands[other]
        if (name, value, own) in (("div", 1, 1), ("sub", 0, 1)):
            return operands[other]
        added = value if name == "add" else -value if (name, own) == ("sub", 1) else 0
        if term.dtype == torch.float32 and (added == -math.inf or (drowns and added <= DROWNS_A_SCORE)):
            return number(added)
    return Term(name, term.dtype, operands, term.source, term.detail)


class Condition(NamedTuple):
    """Where `term` is `value`, or at most that if it is negative, a pair's result is `result`."""

    term: Term
    value: float
    result: float

    def keeps(self) -> Term:
        if self.term.dtype == torch.bool:
            return apply("eq", self.term, number(0, torch.bool)) if self.value else self.term
        if self.value < 0:
            return apply("eq", apply("le", self.term, number(self.value)), number(0, torch.bool))
        return apply("ne", self.term, number(0))


def conditions(
    whole: Term, drops: Callable[[float], bool], mask_values: Callable[[Operand], Iterator[float]]
) -> list[Condition]:
    """The simplest conditions under each of which `whole` is a number that `drops` a pair.

    `mask_values` gives the values that a tensor of floats may hold as a mask.
    """

    def found_in(term: Term) -> list[Condition]:
        if term.varies.isdisjoint(("key", "query")):
            return []
        if found := [each for part in term.operands for each in found_in(part)]:
            return found
        if "head" in term.varies:
            return []
        is_floats = term.function == "load" and term.dtype == torch.float32
        for value in (
            (0, 1) if term.dtype == torch.bool else mask_values(term.source) if is_floats and term.source else ()
        ):
            if (result := assuming(whole, {term: value}, drowns=True).number) is not None and drops(result):
                return [Condition(term, value, result)]
        return []

    return [] if assuming(whole, {}, drowns=True).number is not None else list(dict.fromkeys(found_in(whole)))


def program(term: Term, tensor_of: Callable[[Term], int]) -> dict[str, Any]:
    """The instructions that compute a term. `tensor_of` numbers the tensor behind a number, a load or a lookup."""
    seen: dict[Term, None] = {}

    def plain(part: Term) -> Term:
        return part.operands[0] if part.function == "float" else part

    def visit(part: Term) -> None:
        if part not in seen:
            for each in part.operands:
                visit(plain(each))
            seen[part] = None

    def stage(part: Term) -> int:
        return 2 if "head" in part.varies else int(bool(part.varies))

    def instruction(part: Term) -> dict[str, Any]:
        operands = [order.index(plain(each)) for each in part.operands]
        within = "int64" if (part.operands[-1] if part.operands else part).dtype == torch.int64 else "float32"
        if part.function == "score":
            return {"kind": "score", "operands": []}
        if part.function == "lookup":
            return {"kind": "lookup", "operands": operands, "tensor": tensor_of(part), "wraps": part.detail}
        if part.function in ("number", "load"):
            return {"kind": "load", "operands": [], "tensor": tensor_of(part), "in": within}
        return {"kind": "function", "operands": operands, "function": _kernel_of(part), "in": within}

    visit(plain(term))
    order = sorted(seen, key=stage)
    fixed, shared = (sum(stage(part) < end for part in order) for end in (1, 2))
    return {"instructions": list(map(instruction, order)), "fixed": fixed, "shared": shared}
