"""The checks on sizes in a whole program's plan: the schema's rules, and the graph's assertions."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch
from torch import fx

from recexport.backends.native.plan.function import Function
from recexport.backends.native.plan.views import Fields
from recexport.batch.schema import Schema, Size
from recexport.ir.nodes import ITEMS, argument, dtype_of, is_call, operand, rank_of, value
from recexport.ir.size_rules import Term, size_rules
from recexport.ir.source import where_line
from recexport.ops.checks import DOES_NOT_FIT

aten = torch.ops.aten
Expression = int | Fields

_RELATIONS = {"==": "eq", "!=": "ne", ">=": "ge", "<=": "le"}
_SAME_NAMES = ("add", "sub", "mul", "floordiv", "mod", "eq", "ne", "lt", "le", "gt", "ge")
_OPERATORS: dict[Any, str] = {
    **{getattr(operator, name): name for name in _SAME_NAMES},
    operator.and_: "and",
    operator.or_: "or",
    torch.sym_min: "min",
    torch.sym_max: "max",
}
SIZE_ASSERTIONS = (aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)


def applied(name: str, *operands: Expression) -> Expression:
    """The operator, applied from the left. A chain of one operator stays flat, however long it is."""
    first, *rest = operands
    if isinstance(first, dict) and first.get("operator") == name:
        return {"operator": name, "operands": [*first["operands"], *rest]}
    return {"operator": name, "operands": list(operands)} if rest else first


def schema_checks(schema: Schema) -> Iterator[Fields]:
    number_of = {port.name: number for number, port in enumerate(schema.inputs)}

    def product(term: Term) -> Expression:
        sizes = [{"value": number_of[name], "dim": dim} for name, dim in term.dimensions]
        return applied("mul", *sizes) if sizes and term.factor == 1 else applied("mul", term.factor, *sizes)

    for rule in size_rules(schema):
        total = applied("add", *map(product, rule.terms))
        total = total if rule.modulus is None else applied("mod", total, product(rule.modulus))
        (name, dim), (own, *others) = rule.subject, rule.terms
        size = schema.inputs[number_of[name]].shape[dim]
        origin = schema.origins.get(size.name) if isinstance(size, Size) else None
        message = f"{name} has shape {{shape}}, but its dimension {dim} {rule.detail or rule.requirement}"
        check: Fields = {"call": "check", "holds": applied(_RELATIONS[rule.relation], total, rule.number)}
        if "{expected}" in message:
            check["expected"] = applied("floordiv", applied("sub", rule.number, *map(product, others)), own.factor)
        yield check | {"subject": number_of[name], "message": message + (f"\n  Where: {origin}" if origin else "")}


def _operands(number: fx.Node) -> Iterable[fx.Node]:
    """A number, and those that it is computed from."""
    seen, waiting = {number: None}, [number]
    while waiting:
        if not is_call(node := waiting.pop(), aten.sym_size.int, *ITEMS):
            waiting += (new := [each for each in node.all_input_nodes if each not in seen])
            seen |= dict.fromkeys(new)
    return seen


def left_to_torch(number: fx.Node) -> list[fx.Node]:
    """The nodes behind a number, or an assertion on sizes, that a plan cannot compute."""

    def is_arithmetic(node: fx.Node) -> bool:
        is_whole = all(isinstance(each, fx.Node) or (isinstance(each, int) and abs(each) < 2**63) for each in node.args)
        if is_call(node, *SIZE_ASSERTIONS):
            return True
        if node.op == "placeholder":
            return isinstance(value(node), torch.SymInt)
        if is_call(node, *ITEMS):
            return not dtype_of(operand(node)).is_floating_point
        if is_call(node, operator.pow):
            return isinstance(node.args[1], int) and 0 < node.args[1] <= 8
        return is_whole and is_call(node, aten.sym_size.int, operator.neg, torch.sym_not, *_OPERATORS)

    return [node for node in _operands(number) if not is_arithmetic(node)]


def expression(function: Function, node: object) -> Expression:
    if not isinstance(node, fx.Node):
        assert isinstance(node, int)
        return int(node)
    if is_call(node, aten.sym_size.int):
        return {"value": function.value(operand(node)), "dim": argument(node, "dim") % rank_of(operand(node))}
    if node.op == "placeholder" or is_call(node, *ITEMS):
        return {"element_of": function.value(operand(node) if node.args else node)}
    operands = [expression(function, each) for each in node.args]
    if is_call(node, operator.pow):
        return applied("mul", *[operands[0]] * cast(int, operands[1]))
    if is_call(node, operator.neg, torch.sym_not):
        return applied("sub" if node.target is operator.neg else "eq", 0, *operands)
    return applied(_OPERATORS[node.target], *operands)


def add_assertion(function: Function, node: fx.Node) -> None:
    holds, said = expression(function, node.args[0]), "a size is out of range"
    if is_call(node, aten._assert_scalar.default):
        said = str(node.args[1]).partition("\n")[0]
    else:
        least, most = argument(node, "min") or 0, argument(node, "max")
        below_most = [] if most is None else [applied("le", holds, most)]
        holds = applied("and", applied("ge", holds, least), *below_most)
    function.check(holds, f"{DOES_NOT_FIT}{said}{where_line(node)}")
