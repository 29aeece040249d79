"""Pointwise operators, which are exact in int64, and assertions."""

from typing import Any

import torch
from torch import fx

from recexport.backends.native.lower.tensors.writer import NoKernel, Strided, Writer, computes
from recexport.ir.formulas import DEFINITIONS, Call, domain_of, formula_of, function_in
from recexport.ir.nodes import dtype_of, operand, shape_of
from recexport.ir.source import where_line
from recexport.ops.checks import BAD_BATCH

aten = torch.ops.aten


def _evaluate(writer: Writer, formula: Any, domain: torch.dtype, node: fx.Node, dtype: torch.dtype) -> Strided:
    if not isinstance(formula, Call):
        view = writer.view(formula, domain)
        # An integer is read in int64, so one that torch would narrow must be narrowed first.
        is_narrowed = domain != torch.float32 and torch.promote_types(view.dtype, domain) != domain
        return writer.cast(view, domain) if is_narrowed else view
    if (function := function_in(domain, formula.function)) is None:
        raise NoKernel(f"it computes in {domain}")
    views = [_evaluate(writer, each, domain, node, domain) for each in formula.operands]
    return writer.map(function, domain, dtype, shape_of(node), *views)


@computes(*filter(callable, DEFINITIONS))
def pointwise(writer: Writer, node: fx.Node) -> Strided:
    found = _evaluate(writer, formula_of(node), domain_of(node), node, dtype_of(node))
    return writer.cast(found, dtype_of(node)).expanded(shape_of(node))


@computes(aten._assert_async.msg)
def require(writer: Writer, node: fx.Node) -> list[Strided]:
    said = str(node.args[1]).partition("\n")[0]
    message = (
        said.removeprefix(BAD_BATCH) if said.startswith(BAD_BATCH) else f"the batch fails a check of the model: {said}"
    )
    source = writer.value(writer.cast(writer.view(operand(node)), torch.bool))
    writer.function.require(source, message + where_line(node))
    return []
