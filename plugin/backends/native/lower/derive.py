"""Constants that the library computes when it binds the weights, such as a layer with a batch norm folded in.

Each is a region of one row whose operands are all constants. An update of the weights then needs no torch.
"""

import math

import torch
from torch import fx

from recexport.backends.native.lower.tiles.products import linear_of_constants
from recexport.backends.native.lower.tiles.region import RegionWriter
from recexport.backends.native.lower.tiles.registry import lower_node
from recexport.backends.native.lower.tiles.support import data_operands, operands_read, why_not_one_row
from recexport.backends.native.plan.constants import Constants
from recexport.backends.native.plan.emitter import Emitter
from recexport.backends.native.plan.function import Function
from recexport.backends.native.plan.tables import Tables, why_not_native
from recexport.backends.native.plan.views import Fields, View
from recexport.ir.constants import weights_behind
from recexport.ir.faults import recover
from recexport.ir.lookups import Lookup
from recexport.ir.nodes import ancestors, argument, dtype_of, is_call, is_tensor, operand, rank_of, shape_of
from recexport.ir.partition import Region
from recexport.ir.printing import label_of
from recexport.ir.rows import Rowwise
from recexport.ops import fused

aten = torch.ops.aten
_ROW_LOOKUP = torch.ops.recexport.row_lookup.default
_LINEARS = (aten.linear.default, fused.linear)
_MOST_ELEMENTS = 1 << 26  # a larger one is stored, so that processes share it as they share a table


class _AllConstant(Rowwise):
    """The analysis of rows for a constant's ancestors, which are all constants and have no samples."""

    def __init__(self, result: fx.Node) -> None:
        self.constants, self.axes = ancestors(result), {}


def _has_steps(node: fx.Node, rows: Rowwise) -> bool:
    """Whether a region of one row can compute this constant."""
    if node.op != "call_function" or not is_tensor(node) or dtype_of(node) not in (torch.float32, torch.bool):
        return False
    if not 0 < math.prod(shape_of(node)) <= _MOST_ELEMENTS:
        return False
    if is_call(node, _ROW_LOOKUP):
        return why_not_native(Lookup.of(node).layout) is None
    operands = data_operands(node)
    if not all(map(is_tensor, operands)):
        return False
    if is_call(node, aten._to_copy.default) and dtype_of(operand(node)).is_floating_point:
        return dtype_of(node) == torch.float32 and dtype_of(operand(node)).itemsize > 1
    if any(dtype_of(each) not in (torch.float32, torch.bool) for each in operands):
        return False
    if is_call(node, *_LINEARS):
        is_plain = node.target is aten.linear.default or not (argument(node, "activation") or argument(node, "addend"))
        return is_plain and rank_of(operand(node, "weight")) == 2 and 0 not in shape_of(operand(node))
    return why_not_one_row(node, rows) is None


def _copy_of_view(constants: Constants, name: str, view: torch.Tensor) -> Fields:
    emit, weight = Emitter(constants), constants.weights[name]
    whole = emit.numbered_constant(constants.of_weight(name), [weight.numel()])
    offset = int(view.storage_offset() - weight.storage_offset())
    source = View(whole.buffer, whole.meta.as_strided(view.shape, view.stride(), offset))
    emit.map("copy", source, out=emit.argument("output", 0, view.dtype, list(view.shape), None))
    return emit.fields()


def _lower_once(region: RegionWriter, node: fx.Node) -> View:
    return (linear_of_constants if is_call(node, *_LINEARS) else lower_node)(region, node)


def _region_for(constants: Constants, tables: Tables, result: fx.Node) -> Fields | None:
    if found := constants.view_of_weight(result):
        name, view = found
        is_exact = view.dtype == constants.weights[name].dtype and view.dtype in (torch.float32, torch.bool)
        return _copy_of_view(constants, name, view) if is_exact and view.numel() <= _MOST_ELEMENTS else None
    if not _has_steps(result, rows := _AllConstant(result)):
        return None
    members: dict[fx.Node, None] = {}

    def add(node: fx.Node) -> None:
        operands = node.all_input_nodes if is_call(node, *_LINEARS) else operands_read(node)
        for each in () if is_call(node, _ROW_LOOKUP) else operands:
            if (
                each not in members
                and weights_behind(each)
                and not constants.view_of_weight(each)
                and _has_steps(each, rows)
            ):
                add(each)
        members[node] = None

    add(result)
    return RegionWriter(Region(list(members), [], [result]), rows, Function([], constants, tables)).write(_lower_once)


def derivation(constants: Constants, tables: Tables, result: fx.Node) -> Fields | None:
    """The region that computes `result`, or None if the kernels cannot."""
    try:
        return _region_for(constants, tables, result)
    except Exception as error:
        recover(error, f"lowering the constant {label_of(result)}, which was computed at compile time instead")
        return None
