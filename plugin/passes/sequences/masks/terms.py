"""Expression trees for what a model does to each attention score, that is, to each pair of a query and a key."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from recexport.ir.formulas import COMPARISONS, function_in
from recexport.ir.loops import Loops, is_varying

ROLES = ("sample", "head", "key", "query")
SAMPLE, HEAD, KEY, QUERY = range(len(ROLES))
Roles = tuple[Loops, ...]  # where each of the ROLES lies in a tensor


class PairOperand(NamedTuple):
    """A tensor, and where the samples, heads, keys and queries lie in it."""

    node: fx.Node
    loops: Roles


@dataclass(frozen=True)
class PairTerm:
    """A "score", a "number", a "load", a "lookup", a boolean as a "float", or one of the kernels' functions."""

    function: str
    dtype: torch.dtype  # float32, bool or int64
    operands: tuple["PairTerm", ...] = ()
    source: PairOperand | None = None  # of a load or a lookup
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


SCORE = PairTerm("score", torch.float32)


def number(value: float, dtype: torch.dtype = torch.float32) -> PairTerm:
    return PairTerm(
        "number",
        dtype,
        detail=torch.tensor(value, device="cpu").to(dtype).item() if dtype != torch.float32 else float(value),
    )


def apply(function: str, *operands: PairTerm) -> PairTerm:
    return PairTerm(function, torch.bool if function in COMPARISONS else operands[-1].dtype, operands)


def negated(term: PairTerm) -> PairTerm:
    return apply("eq", term, number(0, torch.bool))


def cast(term: PairTerm, dtype: torch.dtype) -> PairTerm:
    if term.dtype == dtype:
        return term
    if term.number is not None:
        return number(term.number, dtype)
    if dtype == torch.bool:
        return apply("ne", term, number(0, term.dtype))
    return PairTerm("float" if (term.dtype, dtype) == (torch.bool, torch.float32) else "cast", dtype, (term,))


def kernel_of(term: PairTerm) -> str:
    found = term.function if term.function == "cast" else function_in(term.operands[-1].dtype, term.function)
    assert found is not None
    return found


def parts_of_term(term: PairTerm) -> list[PairTerm]:
    """The term and all that it is computed from, each after its own operands."""
    seen: dict[PairTerm, None] = {}

    def visit(part: PairTerm) -> None:
        if part not in seen:
            for each in part.operands:
                visit(each)
            seen[part] = None

    visit(term)
    return list(seen)


def program(term: PairTerm, tensor_of: Callable[[PairTerm], int]) -> dict[str, Any]:
    """The instructions that compute a term. `tensor_of` numbers the tensor behind a number, a load or a lookup."""

    def plain(part: PairTerm) -> PairTerm:
        return part.operands[0] if part.function == "float" else part

    def stage(part: PairTerm) -> int:
        return 2 if "head" in part.varies else int(bool(part.varies))

    def instruction(part: PairTerm) -> dict[str, Any]:
        operands = [order.index(plain(each)) for each in part.operands]
        within = "int64" if (part.operands[-1] if part.operands else part).dtype == torch.int64 else "float32"
        if part.function == "score":
            return {"kind": "score", "operands": []}
        if part.function == "lookup":
            return {"kind": "lookup", "operands": operands, "tensor": tensor_of(part), "wraps": part.detail}
        if part.function in ("number", "load"):
            return {"kind": "load", "operands": [], "tensor": tensor_of(part), "in": within}
        return {"kind": "function", "operands": operands, "function": kernel_of(part), "in": within}

    order = sorted((part for part in parts_of_term(term) if part.function != "float"), key=stage)
    fixed, shared = (sum(stage(part) < end for part in order) for end in (1, 2))
    return {"instructions": list(map(instruction, order)), "fixed": fixed, "shared": shared}
