"""Translates the nodes between a score and its weight into a `PairTerm`, and lays out the tensors that it reads."""

import math

import torch
from torch import fx

from recexport.ir.builder import Builder, CannotBuild
from recexport.ir.constants import weights_behind
from recexport.ir.formulas import DEFINITIONS, Formula, domain_of, formula_of, function_in
from recexport.ir.loops import LoopPiece, is_varying, pieces_of, product, rest_of, through, to_front
from recexport.ir.nodes import (
    INDEX_TYPES,
    argument,
    dtype_of,
    is_call,
    is_tensor,
    operand,
    shape_of,
    tensor_of,
    value,
)
from recexport.ir.views import Size
from recexport.passes.canonicalize.arithmetic import fill_of
from recexport.passes.canonicalize.masks import two_valued
from recexport.passes.sequences.masks.terms import (
    KEY,
    QUERY,
    SCORE,
    PairOperand,
    PairTerm,
    Roles,
    apply,
    cast,
    number,
)

aten = torch.ops.aten
VIEWS = (aten.reshape.default, aten.permute.default, aten.expand.default)
_TYPES = (torch.float32, torch.bool, torch.int64)
_FEW_PAIRS = 1 << 16  # a constant mask of no more is read, which is quicker than computing it


def roles_through(node: fx.Node, source: fx.Node, roles: Roles) -> Roles | None:
    found = [through(node, source, loops) for loops in roles]
    return None if None in found else tuple(loops for loops in found if loops is not None)


def is_computable(node: fx.Node) -> bool:
    """Whether a formula can compute this pointwise node."""

    def has_kernels(formula: object) -> bool:
        if not isinstance(formula, Formula):
            return not isinstance(formula, fx.Node) or is_tensor(formula) or isinstance(value(formula), torch.SymInt)
        return function_in(domain_of(node), formula.function) is not None and all(map(has_kernels, formula.operands))

    if is_call(node, aten._to_copy.default):
        return dtype_of(node) in _TYPES and dtype_of(operand(node)) in _TYPES and "device" not in node.kwargs
    return node.target in DEFINITIONS and domain_of(node) in _TYPES and has_kernels(formula_of(node))


class PairReader:
    """Translates nodes into terms. `start` is the node of the scores, and `chain` has those that depend on it."""

    def __init__(self, build: Builder, chain: set[fx.Node] | None = None, start: fx.Node | None = None) -> None:
        self._build, self._chain, self._start = build, chain or set(), start
        self.start_roles: Roles | None = None

    def term(self, node: fx.Node, roles: Roles) -> PairTerm:
        if node is self._start:
            if self.start_roles not in (None, roles):
                raise CannotBuild
            self.start_roles = roles
            return SCORE
        if found := self._computed(node, roles):
            return found
        if node in self._chain:
            raise CannotBuild
        dtype = dtype_of(node)
        wide = dtype if dtype in _TYPES else torch.float32 if dtype.is_floating_point else torch.int64
        return PairTerm("load", wide, source=PairOperand(node, roles))

    def _is_worth_computing(self, node: fx.Node, roles: Roles) -> bool:
        if node in self._chain or (dtype_of(node) != torch.bool and two_valued(node)):
            return True
        if not (is_varying(roles[KEY]) and is_varying(roles[QUERY])):
            return False
        if node not in self._build.constants:
            return True
        is_small = math.prod(shape_of(node)) <= _FEW_PAIRS
        return not is_small or (
            dtype_of(node) == torch.float32 and not weights_behind(node) and is_call(node, aten.where.self)
        )

    def _computed(self, node: fx.Node, roles: Roles) -> PairTerm | None:
        if dtype_of(node) in _TYPES and (filler := fill_of(node)) is not None:
            return number(filler, dtype_of(node))
        if is_call(node, *VIEWS):
            inner = roles_through(node, operand(node), roles)
            return self.term(operand(node), inner) if inner else None
        if node.op != "call_function" or not self._is_worth_computing(node, roles):
            return None
        if is_call(node, aten.index.Tensor, aten.index_select.default):
            return self._lookup(node, roles)
        if not is_computable(node):
            return None
        parts: dict[fx.Node, PairTerm] = {}
        for each in node.all_input_nodes:
            if not is_tensor(each):
                size = self._build.call(aten.full.default, [], each, dtype=torch.int64, device=tensor_of(node).device)
                parts[each] = PairTerm("load", torch.int64, source=PairOperand(size, ((),) * 4))
            elif inner := roles_through(node, each, roles):
                parts[each] = self.term(each, inner)
            else:
                return None
        if is_call(node, aten._to_copy.default):
            return cast(parts[operand(node)], dtype_of(node))
        domain = domain_of(node)

        def typed(formula: Formula | fx.Node | float) -> PairTerm:
            if isinstance(formula, Formula):
                return _apply(formula.function, [cast(typed(each), domain) for each in formula.operands])
            return parts[formula] if isinstance(formula, fx.Node) else number(formula, domain)

        return cast(typed(formula_of(node)), dtype_of(node))

    def _lookup(self, node: fx.Node, roles: Roles) -> PairTerm | None:
        """A bias from a table, by an index for each pair."""
        table, wraps = operand(node), node.target is aten.index.Tensor
        indices = argument(node, "indices") if wraps else [argument(node, "index")] * (argument(node, "dim") == 0)
        if len(indices) != 1 or table not in self._build.constants or dtype_of(table) != torch.float32:
            return None
        (index,) = indices
        if dtype_of(index) not in INDEX_TYPES or 0 in shape_of(table):
            return None
        in_index, in_table = (roles_through(node, x, roles) for x in (index, table))
        if in_index is None or in_table is None or is_varying(in_table[KEY]) or is_varying(in_table[QUERY]):
            return None
        return PairTerm("lookup", torch.float32, (self.term(index, in_index),), PairOperand(table, in_table), wraps)


def _apply(function: str, operands: list[PairTerm]) -> PairTerm:
    if function == "div" and "score" in operands[0].varies and not operands[1].varies:
        return apply("mul", operands[0], apply("div", number(1), operands[1]))
    return apply(function, *operands)


def laid_out(build: Builder, source: PairOperand, whole: tuple[bool, ...] = (False,) * 4) -> fx.Node:
    """The tensor with a dimension for each of its roles, and then one for whatever else it holds.

    A role that it lacks has size 1, unless `whole` asks for it.
    """
    x, by_role = source.node, list[list[LoopPiece]]()
    for loops in source.loops:
        if (found := pieces_of(shape_of(x), loops)) is None:
            raise CannotBuild
        by_role.append(found)
    pieces = [piece for own in by_role for piece in own]
    rest = product(rest_of(shape_of(x), pieces))
    sizes: list[list[Size]] = [
        [piece.size if is_whole or is_varying(loops) else 1 for piece in own]
        for own, loops, is_whole in zip(by_role, source.loops, whole)
    ]
    held, wanted = [1 if piece.dim is None else piece.size for piece in pieces], [size for own in sizes for size in own]
    shape = [*map(product, sizes), rest]
    if held == wanted:
        return to_front(build, x, pieces, shape)
    return build.reshape(build.expand(to_front(build, x, pieces, [*held, rest]), [*wanted, rest]), shape)
