"""Merges neighbouring slices that are concatenated again, as when pooled embeddings are split by key and joined."""

import operator
from typing import NamedTuple

import torch
from torch import fx

from recexport.ir.graph import Graph
from recexport.ir.layouts import of_unknown_rank
from recexport.ir.nodes import cat_dim, is_call, operand, parts_of, rank_of, retarget, shape_of
from recexport.ir.patterns import Call, match
from recexport.passes.canonicalize.fold_views import fixed_range

aten = torch.ops.aten
_PART_OF_A_SPLIT = Call(operator.getitem, Call(aten.split_with_sizes.default, "source", "sizes", "dim"), "index")


class _Range(NamedTuple):
    source: fx.Node
    dim: int
    start: int
    stop: int


def _as_range(node: fx.Node) -> _Range | None:
    if is_call(node, aten.slice.Tensor) and (found := fixed_range(node)):
        return _Range(operand(node), *found)
    if (split := match(_PART_OF_A_SPLIT, node)) and all(isinstance(size, int) for size in split["sizes"]):
        sizes = split["sizes"][: split["index"] + 1]
        return _Range(split["source"], split["dim"] % rank_of(node), sum(sizes[:-1]), sum(sizes))
    return None


def merge_slices(graph: Graph) -> int:
    """Joined neighbouring slices of one tensor that were concatenated again."""
    count, unranked = 0, of_unknown_rank(graph)
    for node in graph.calls(aten.cat.default):
        dim = cat_dim(node)
        runs: list[fx.Node | _Range] = []
        last = None
        for part in parts_of(node):
            found = None if part in unranked else _as_range(part)
            if (
                found
                and last
                and (last.source, last.dim, last.stop) == (found.source, dim, found.start)
                and found.dim == dim
            ):
                runs[-1] = last = last._replace(stop=found.stop)
            else:
                runs.append(part)
                last = found
        if len(runs) < len(parts_of(node)):
            retarget(
                node,
                aten.cat.default,
                [run if isinstance(run, fx.Node) else _sliced(graph, node, run) for run in runs],
                dim,
            )
            count += 1
    return count


def _sliced(graph: Graph, before: fx.Node, run: _Range) -> fx.Node:
    is_whole = run.stop - run.start == shape_of(run.source)[run.dim]
    return run.source if is_whole else graph.call(before, aten.slice.Tensor, *run)
