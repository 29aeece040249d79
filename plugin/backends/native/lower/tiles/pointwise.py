"""Pointwise operators, as steps that compute their formulas in float32."""

import torch
from torch import fx

from recexport.backends.native.lower.tiles.dtypes import (
    why_not_float,
    why_not_logic,
    why_not_readable,
    why_not_selection,
)
from recexport.backends.native.lower.tiles.region import RegionWriter
from recexport.backends.native.lower.tiles.registry import lowers
from recexport.backends.native.plan.views import View
from recexport.ir.axes.table import FILLS
from recexport.ir.formulas import DEFINITIONS, Formula, call, formula_of, function_in
from recexport.ir.nodes import argument, dtype_of, operand

aten = torch.ops.aten
_RULES = {
    "arithmetic": why_not_float,
    "selection": why_not_selection,
    "comparison": why_not_readable,
    "logic": why_not_logic,
}


def _evaluate(region: RegionWriter, formula: Formula | fx.Node | float, out: View | None = None) -> View:
    if not isinstance(formula, Formula):
        return region.view(formula)
    function = function_in(torch.float32, formula.function) or function_in(torch.bool, formula.function)
    assert function is not None
    return region.emit.map(function, *(_evaluate(region, each) for each in formula.operands), out=out)


def pointwise(region: RegionWriter, node: fx.Node) -> View:
    return _evaluate(region, formula_of(node), region.out(node))


for _target, _definition in DEFINITIONS.items():
    assert callable(_target)
    lowers(_target, why_not=_RULES[_definition.kind])(pointwise)


def _cast(x: fx.Node | float, dtype: torch.dtype) -> Formula | fx.Node | float:
    """Convert as torch does. A float tensor never gets here for an integer type: `why_not_selection` refuses it."""
    if not isinstance(x, fx.Node):
        return bool(x) if dtype == torch.bool else x if dtype.is_floating_point else int(x)
    return call("ne", x, 0) if dtype == torch.bool and dtype_of(x) != torch.bool else x


@lowers(aten._to_copy.default, aten.clone.default, aten.alias.default, aten.detach.default, why_not=why_not_selection)
def convert(region: RegionWriter, node: fx.Node) -> View:
    formula = _cast(operand(node), dtype_of(node))
    return _evaluate(region, formula, region.out(node) if isinstance(formula, Formula) else None)


@lowers(*FILLS, why_not=why_not_selection)
def fill(region: RegionWriter, node: fx.Node) -> View:
    region.view(operand(node))  # it may be the only input that has the number of samples
    is_full = node.target is aten.full_like.default
    number = argument(node, "fill_value") if is_full else float(node.target is aten.ones_like.default)
    return _evaluate(region, _cast(number, dtype_of(node))).expand(region.shape(node))
