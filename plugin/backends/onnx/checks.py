"""What a file checks beyond the graph's own assertions: the sizes of its inputs, and the ranges of indices."""

import functools
import operator
from collections.abc import Sequence

import torch
from torch import fx

from recexport.backends.onnx.builder import OnnxOps, Size, Value
from recexport.backends.split.indices import indices_of, is_clamped_inside, is_surely_inside
from recexport.batch.schema import Schema
from recexport.ir.nodes import argument, dtype_of, is_tensor, operand, parts_of
from recexport.ir.size_rules import Term, size_rules
from recexport.ir.source import is_or_was

aten = torch.ops.aten
_COMPARISONS = {"==": "Equal", "!=": "Equal", ">=": "GreaterOrEqual", "<=": "LessOrEqual"}
# torch refuses a negative index in these, and ONNX would count it from the end.
_INDEXED: dict[object, str] = {
    aten.embedding: "indices",
    **dict.fromkeys([aten.index_select, aten.gather, aten.index_add, aten.index_copy, aten.index_reduce], "index"),
    **dict.fromkeys([aten.scatter, aten.scatter_add, aten.scatter_reduce], "index"),
}
_POSITIONS = {aten.nonzero, aten.argmax, aten.argmin, aten.argsort, aten.bucketize, aten.searchsorted}
_MOVES = {
    *(aten.view, aten.reshape, aten._unsafe_view, aten.flatten, aten.squeeze, aten.unsqueeze, aten.expand, aten.clone),
    *(aten.permute, aten.transpose, aten.t, aten.slice, aten.narrow, aten.select, aten.index_select, aten.gather),
}


def check_sizes(op: OnnxOps, schema: Schema, inputs: list[Value]) -> None:
    """A runtime checks the sizes that are numbers, and not that those of one name agree."""
    named = {port.name: given for port, given in zip(schema.inputs, inputs, strict=True)}

    def value_of(term: Term) -> Value:
        sizes = (op.Shape(named[name], start=dim, end=dim + 1) for name, dim in term.dimensions)
        product = functools.reduce(operator.mul, sizes)
        return product if abs(term.factor) == 1 else product * abs(term.factor)

    for rule in size_rules(schema):
        if rule.is_fixed_size:
            continue
        total = value_of(rule.terms[0]) if rule.terms[0].factor > 0 else op.Neg(value_of(rule.terms[0]))
        for term in rule.terms[1:]:
            total = total + value_of(term) if term.factor > 0 else total - value_of(term)
        if rule.modulus is not None:  # checks run in any order, and a remainder by 0 ends the process
            total = op.Mod(total, op.Max(value_of(rule.modulus), 1) if rule.modulus.dimensions else rule.modulus.factor)
        holds = op.call(_COMPARISONS[rule.relation], total, rule.number)
        op.check((op.Not(holds) if rule.relation == "!=" else holds).shaped([1]), rule.otherwise)


def _is_never_negative(node: object, depth: int = 12) -> bool:
    if not is_tensor(node):
        return isinstance(node, int) and node >= 0
    if dtype_of(node) in (torch.bool, torch.uint8):
        return True
    kind = getattr(node.target, "overloadpacket", None)
    if kind in _POSITIONS or node.target is aten.arange.default:
        return True
    if kind in _MOVES or (kind is aten._to_copy and dtype_of(node) == torch.int64):
        sources: Sequence[object] = [operand(node)]
    elif kind in (aten.clamp, aten.clamp_min):
        high = argument(node, "max")
        is_size = isinstance(high, fx.Node) and high.target is aten.sym_size.int
        sources = [argument(node, "min"), 0 if high is None or is_size else high]
    elif kind is aten.remainder:
        sources = [argument(node, "other")]
    elif kind is aten.cat:
        sources = parts_of(node)
    else:
        return False
    return depth > 0 and all(_is_never_negative(source, depth - 1) for source in sources)


def unchecked_index(node: fx.Node) -> fx.Node | None:
    """The index of this call, if it must not be negative and might be."""
    name = _INDEXED.get(getattr(node.target, "overloadpacket", None))
    return None if name is None or _is_never_negative(operand(node, name)) else operand(node, name)


def _stays_inside(node: fx.Node) -> bool:
    """Whether no index of this call can be out of range. Our own operators check theirs, or make them harmless."""
    inside = [is_surely_inside(node, *each) or is_clamped_inside(node, *each) for each in indices_of(node)]
    return is_or_was(node, "recexport.") or (bool(inside) and all(inside))


def check_range(op: OnnxOps, index: Value, size: Size, *, from_end: bool = False) -> None:
    """Check an index of the call that is being translated, since a runtime may read zeros for it, or clamp it.

    With `from_end`, a negative index counts from the end. Any other's sign is checked by `unchecked_index`.
    """
    if _stays_inside(op.source):
        return
    limit, index = op.vector([size]), index.wide()
    holds = op.ReduceMax(index, keepdims=0).to(torch.int64) < limit
    if from_end:
        holds &= op.ReduceMin(index, keepdims=0).to(torch.int64) >= -limit
    op.check(holds.shaped([1]), "an index is out of range")
