"""Finding the embedding bags of a portable graph, for a back end that pools them in its own way.

torch's kernels want each bag's ids next to the last one's, and give the bags in that order. A back end that reads
each bag at its own place, and writes samples first, saves the gather before them and the transposition after them.
"""

import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import fx

from recexport.ir.graph import ASSERTIONS, Graph
from recexport.ir.nodes import ITEMS, argument, arguments, is_call, is_number, operand, outputs_of, rank_of, shape_of
from recexport.ir.patterns import Call, match

aten = torch.ops.aten
_QUANTIZED = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default
_SUM, _MAX = 0, 2

# `ids[start : start + length]` for each start and length, joined: as `decomps.bags.join_spans` writes it.
_ENDS = Call(aten.cumsum.default, "lengths", 0)
_STOPS = Call(aten.constant_pad_nd.default, Call(aten.add.Tensor, "starts", "lengths", 1), [1, -1], 1)
_STEPS = Call(
    aten.scatter_add.default,
    Call(aten.new_ones.default),
    0,
    Call(aten.sub.Tensor, _ENDS, "lengths", 1),
    Call(aten.sub.Tensor, "starts", _STOPS, 1),
)
_POSITIONS = Call(aten.slice.Tensor, Call(aten.cumsum.default, _STEPS, 0), 0, 0, "total", 1, name="positions")
_JOINED = Call(aten.index_select.default, "values", 0, _POSITIONS)
_OFFSETS = Call(aten.constant_pad_nd.default, _ENDS, [1, 0], 0)


class BagSpans(NamedTuple):
    """For each [key, sample], the sum or maximum of `table[ids[start : start + length]]`. All indices are int64."""

    table: fx.Node
    ids: fx.Node
    starts: fx.Node
    lengths: fx.Node
    weights: fx.Node | None  # one for each id
    quantized: bool  # the rows are TORCH_INT8's
    maximum: bool
    result: fx.Node  # has the elements of [samples, keys, dim], in that order

    def replace(self, graph: Graph, pooled: fx.Node) -> None:
        """Use `pooled`, of shape [samples, keys, dim], in place of torch's kernel."""
        if rank_of(self.result) == 2:
            pooled = graph.call(self.result, aten.squeeze.dim, pooled, 1)
        self.result.replace_all_uses_with(pooled)


def _spans(graph: Graph, node: fx.Node) -> tuple[fx.Node, fx.Node | None, fx.Node, fx.Node]:
    """The ids, weights, starts and lengths of a call of torch's kernel."""
    ids, offsets, weights = (argument(node, name) for name in ("indices", "offsets", "per_sample_weights"))
    joined, cuts, shares = match(_JOINED, ids), match(_OFFSETS, offsets), match(_JOINED, weights)
    is_joined = joined and cuts and joined["lengths"] is cuts["lengths"]
    if joined and is_joined and (weights is None or (shares and shares["positions"] is joined["positions"])):
        return joined["values"], shares["values"] if shares else None, joined["starts"], joined["lengths"]
    starts, ends = (graph.call(node, aten.slice.Tensor, offsets, 0, *span) for span in ((0, -1), (1, None)))
    return ids, weights, starts, graph.call(node, aten.sub.Tensor, ends, starts)


def _transposed(result: fx.Node) -> tuple[fx.Node, int] | None:
    """The [samples, keys, dim] form of `result` and the number of keys, if it is used in no other form."""
    if len(result.users) != 1 or not is_call(view := next(iter(result.users)), aten.view.default):
        return None
    shape, users = shape_of(view), list(view.users)
    if len(shape) != 3 or not isinstance(shape[0], int) or not shape[0] or shape[2] != shape_of(result)[1]:
        return None
    return (users[0], shape[0]) if len(users) == 1 and match(Call(aten.transpose.int, "_", 0, 1), users[0]) else None


def _is_plain(node: fx.Node) -> bool:
    given = arguments(node)
    has_extras = given.get("pruned_weights") or given.get("padding_idx", -1) != -1
    has_offsets = given["offsets"] is not None and given["include_last_offset"] and rank_of(given["indices"]) == 1
    modes = (_SUM,) if node.target is _QUANTIZED else (_SUM, _MAX)
    return has_offsets and not has_extras and given["mode"] in modes


def find_bags(graph: Graph) -> Iterator[BagSpans]:
    """Each plain call of torch's bag kernels, as `BagSpans` whose index nodes are inserted into the graph.

    Call `drop_unused_sizes` after replacing any.
    """
    for node in graph.calls(_QUANTIZED, aten._embedding_bag_forward_only.default, aten._embedding_bag.default):
        quantized = node.target is _QUANTIZED
        if not _is_plain(node) or not (quantized or set(outputs_of(node)) == {0}):
            continue
        result = node if quantized else outputs_of(node)[0]
        result, keys = _transposed(result) or (result, 1)
        ids, weights, starts, lengths = _spans(graph, node)
        starts, lengths = (graph.call(node, aten.reshape.default, each, [keys, -1]) for each in (starts, lengths))
        ids, starts, lengths = (
            graph.call(node, aten._to_copy.default, each, dtype=torch.int64) for each in (ids, starts, lengths)
        )
        maximum = argument(node, "mode") == _MAX
        yield BagSpans(argument(node, "weight"), ids, starts, lengths, weights, quantized, maximum, result)


def drop_unused_sizes(graph: Graph) -> None:
    """Erase each `item()` that gave the size of a replaced tensor, and is now only asserted not to be negative."""
    graph.prune()
    for size in graph.calls(*ITEMS):
        is_size = match(Call(aten.clamp.default, "_", 0, None), size.args[0])
        tests = [
            user for user in size.users if is_number(user) and user.args == (size, 0) and user.target is operator.ge
        ]
        checks = [check for test in tests for check in test.users]
        checks += [user for user in size.users if user not in tests]
        if is_size and all(is_call(check, *ASSERTIONS) and is_number(operand(check)) for check in checks):
            for check in checks:
                graph.module.graph.erase_node(check)
    graph.prune()
