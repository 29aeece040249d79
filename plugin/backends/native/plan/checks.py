"""The checks on sizes in a whole program's plan: the schema's rules, and the graph's assertions."""

from collections.abc import Iterator

import torch
from torch import fx

from recexport.backends.native.plan import calls
from recexport.backends.native.plan.calls import Expression
from recexport.backends.native.plan.expressions import applied, expression, not_computable
from recexport.backends.native.plan.function import Function
from recexport.backends.native.plan.views import Fields
from recexport.batch.schema import Schema, Size
from recexport.ir.nodes import argument, is_call
from recexport.ir.size_rules import Term, size_rules
from recexport.ir.source import where_line
from recexport.ops.checks import DOES_NOT_FIT

aten = torch.ops.aten
_RELATIONS = {"==": "eq", "!=": "ne", ">=": "ge", "<=": "le"}
SIZE_ASSERTIONS = (aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)


def schema_checks(schema: Schema) -> Iterator[Fields]:
    """A call for each rule on the sizes of a request's inputs."""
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
        holds, expected = applied(_RELATIONS[rule.relation], total, rule.number), None
        if "{expected}" in message:
            expected = applied("floordiv", applied("sub", rule.number, *map(product, others)), own.factor)
        message += f"\n  Where: {origin}" if origin else ""
        yield calls.fields_of(calls.Check(holds, message, number_of[name], expected))


def _is_about_memory(assertion: fx.Node) -> bool:
    """torch asserts where in its storage a view at an index from the data starts. The library checks its own views."""
    unknown = not_computable(assertion.args[0])
    return bool(unknown) and all(is_call(each, aten.sym_storage_offset.default) for each in unknown)


def left_to_torch(node: fx.Node) -> list[fx.Node]:
    """The nodes behind a number, or behind an assertion on sizes, that a plan cannot compute."""
    if not is_call(node, *SIZE_ASSERTIONS):
        return not_computable(node)
    return [] if _is_about_memory(node) else not_computable(node.args[0])


def add_assertion(function: Function, node: fx.Node) -> None:
    """Add a check for one of the `SIZE_ASSERTIONS`."""
    if _is_about_memory(node):
        return
    holds, said = expression(function, node.args[0]), "a size is out of range"
    if is_call(node, aten._assert_scalar.default):
        said = str(node.args[1]).partition("\n")[0]
    else:
        least, most = argument(node, "min") or 0, argument(node, "max")
        below_most = [] if most is None else [applied("le", holds, most)]
        holds = applied("and", applied("ge", holds, least), *below_most)
    function.check(holds, f"{DOES_NOT_FIT}{said}{where_line(node)}")
