"""Operators that work sample by sample, beyond those that a region of the engine holds."""

import operator

import torch
from torch import fx

from recexport.backends.native.merge.joins import uniform_axis
from recexport.ir.nodes import argument, aten_name, is_call, is_tensor, operand, picked_index, rank_of, shape_of
from recexport.ir.rows import Axis, Rowwise
from recexport.ir.views import Size

aten = torch.ops.aten
# These work along their `dim` or `dims` alone. A result has the operand's rank, or lacks just those dimensions.
_ALONG = {
    *("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "sort", "argsort", "topk", "flip", "diff"),
    *("log_softmax", "_log_softmax", "gather", "scatter", "scatter_add", "scatter_reduce"),
    "slice_scatter",
    *("max", "min", "argmax", "argmin", "any", "all", "prod", "logsumexp", "linalg_vector_norm", "var", "std"),
}
# These work on this many last dimensions.
_ON_LAST = {"tril": 2, "triu": 2, "one_hot": 0, "bucketize": 0}
_FILLS = {"expand", "full", "zeros", "ones", "new_full", "new_zeros", "new_ones"}


class SampleRules(Rowwise):
    """Unlike its base, it takes no value to have samples unless it is told so, in `axes`."""

    def __init__(self, constants: set[fx.Node], equal_sizes: dict[Size, Size]) -> None:
        self.constants, self.axes, self._equal_sizes = constants, {}, equal_sizes

    def axis(self, node: fx.Node) -> Axis | None:
        axis = self.axes.get(node)
        return axis and axis._replace(samples=self._equal_sizes.get(axis.samples, axis.samples))

    def derive(self, node: fx.Node) -> Axis | None:
        """Each tensor operand has its axis already, or is a constant."""
        if is_call(node, operator.getitem):
            axis = self._picked(operand(node), picked_index(node), node)
        elif aten_name(node) in _FILLS and (aten_name(node) != "expand" or operand(node) in self.constants):
            uses_size = isinstance(argument(node, "fill_value"), fx.Node)
            axis = None if uses_size else uniform_axis(node)
        else:
            axis = self._derived(node) or self._of_any_operator(node, node)
        if axis is None:
            return None
        names = [axis.samples, *(size for size, same in self._equal_sizes.items() if same == axis.samples)]
        return next((each for size in names if self._fits(node, each := axis._replace(samples=size))), None)

    def _picked(self, call: fx.Node, index: int, result: fx.Node) -> Axis | None:
        if not is_call(call, aten.gru.input, aten.lstm.input):
            return self._of_any_operator(call, result)
        steps, state = self.axis(operand(call)), argument(call, "hx")
        if steps is None or steps.dim != (0 if argument(call, "batch_first") else 1):
            return None
        states = {self.axis(each) for each in (state if isinstance(state, list) else [state])}
        is_sound = states == {steps._replace(dim=1)} and self.constants.issuperset(argument(call, "params"))
        return (steps._replace(dim=1) if index else steps) if is_sound else None

    def _of_any_operator(self, call: fx.Node, result: fx.Node) -> Axis | None:
        name, operands = aten_name(call), call.all_input_nodes
        if not call.args or not all(map(is_tensor, [call.args[0], *operands])):
            return None
        if name in ("index", "index_select") and operand(call) in self.constants:
            return self._read_from_constant(call)
        if (axis := self.axis(operand(call))) is None:
            return None
        rank = rank_of(operand(call))
        if name in _ON_LAST:
            others = filter(is_tensor, call.args[1:])
            return axis if axis.dim < rank - _ON_LAST[name] and self.constants.issuperset(others) else None
        dims = argument(call, "dim") if argument(call, "dims") is None else argument(call, "dims")
        if name not in _ALONG or dims in (None, []):
            return None
        dims = [dim % rank for dim in ([dims] if isinstance(dims, int) else dims)]
        size = shape_of(operand(call))[axis.dim]
        if axis.dim in dims or any(self.axis(each) != axis or shape_of(each)[axis.dim] != size for each in operands):
            return None
        return axis if rank_of(result) == rank else axis._replace(dim=axis.dim - sum(dim < axis.dim for dim in dims))

    def _read_from_constant(self, call: fx.Node) -> Axis | None:
        if is_call(call, aten.index_select.default):
            axis = self.axis(operand(call, "index"))
            return axis and axis._replace(dim=argument(call, "dim") % rank_of(call))
        return self.of_indices(argument(call, "indices"))

    def of_indices(self, indices: list[fx.Node | None]) -> Axis | None:
        """Where the samples of these indices lie in what they pick."""
        used = {dim: index for dim, index in enumerate(indices) if index is not None}
        axis = self._common(used.values(), max(map(rank_of, used.values())))
        are_neighbours = max(used) - min(used) < len(used)
        return axis and axis._replace(dim=axis.dim + min(used) * are_neighbours)
