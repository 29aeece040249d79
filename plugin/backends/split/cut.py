"""The cut between a graph's sparse side, of lookups and ragged sizes, and its dense side. See docs/gpu.md."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from recexport.backends.split.hints import tuned
from recexport.backends.split.indices import (
    GATHERS,
    check_index,
    index_range,
    indices_of,
    is_clamped_inside,
    is_inside,
    is_surely_inside,
    nan_unless_inside,
    refuse_an_empty_source,
    unviewed,
)
from recexport.backends.split.retrace import retraced
from recexport.backends.split.sizes import reads_a_size
from recexport.batch.schema import Schema
from recexport.decomps import decompositions
from recexport.ir.constants import constants
from recexport.ir.graph import ASSERTIONS, Graph
from recexport.ir.matmuls import is_matmul
from recexport.ir.nodes import is_call, is_number, operand, tensor_of, weight_name
from recexport.ir.partition import Assignment, Partition, Subgraph
from recexport.ir.source import is_or_was, locate_node
from recexport.ops.errors import ExportError
from recexport.passes.pipeline import optimized

aten = torch.ops.aten
# These may follow a product, and then go into the dense half as torch's own operators.
_FBGEMM_PADDING = (torch.ops.recexport.pad_by_offsets.default, torch.ops.recexport.unpad_by_offsets.default)
_MOST_BIASES = 1 << 12


def _descendants(graph: Graph, roots: Iterable[fx.Node]) -> set[fx.Node]:
    """What is computed from the values of `roots`, and not only from their sizes."""
    found = set(roots)
    for node in graph.nodes:
        if not is_call(node, aten.sym_size.int) and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _weight_under(node: object) -> str | None:
    return weight_name(unviewed(node)) if isinstance(node, fx.Node) else None


def _is_bucketed_bias(node: fx.Node) -> bool:
    """Whether this reads a small weight by a clamped index, as a relative bias does. It stays with its attention."""
    if not is_call(node, *GATHERS) or _weight_under(operand(node)) is None:
        return False
    is_small = tensor_of(operand(node)).numel() <= _MOST_BIASES
    return is_small and all(is_clamped_inside(node, dim, index) for dim, index in indices_of(node))


def _check_indices(graph: Graph, late_ones_too: bool, safe: set[fx.Node]) -> None:
    """Check the indices that the batch gives before any product, and with `late_ones_too` all that may be bad.

    Without it, a bad index that follows a product makes the results NaN.
    """
    late = _descendants(graph, filter(is_matmul, graph.nodes))
    early, known, unasserted = _descendants(graph, graph.inputs) - late, constants(graph), []
    for node in graph.nodes:
        if node in safe or is_or_was(node, "recexport.") or is_or_was(node, "fbgemm."):
            continue
        for dim, index in [*indices_of(node)]:
            is_fixed = index in known and isinstance(index_range(node, dim)[1], int)
            may_be_bad = not is_fixed and not is_surely_inside(node, dim, index)
            if index in early or (late_ones_too and may_be_bad):
                if late_ones_too:
                    refuse_an_empty_source(graph, node, dim, index, early)
                check_index(graph, node, dim, index, early)
            elif may_be_bad and not is_clamped_inside(node, dim, index):
                unasserted.append(is_inside(graph, node, dim, index, early))
    if unasserted:
        nan_unless_inside(graph, unasserted)


class Cut:
    """Assigns a graph's nodes to sides for the partitioner: dense stages are delegated, and sparse ones are not."""

    def __init__(
        self,
        graph: Graph,
        schema: Schema,
        *,
        optimize: bool = True,
        checks_late_indices: bool = False,
        max_batch: int | None = None,
        max_length: int | None = None,
    ) -> None:
        """optimize: False for a portable graph, whose decomposed lookups the passes would mix with the model.
        checks_late_indices: also check the indices that follow a product or a size, which may need another stage.
        max_batch, max_length: the sizes that the stages are tuned for. They limit nothing.
        """
        graph, self.report = optimized(graph, schema.shared_rows) if optimize else (graph, [])
        self.graph, self.sizes, self.hints = tuned(graph, schema, max_batch, max_length)
        biases = set(filter(_is_bucketed_bias, self.graph.nodes if optimize else ()))
        _check_indices(self.graph, checks_late_indices, biases)
        self._varying = _descendants(self.graph, self.graph.inputs)
        self._lookups = set(filter(self._is_lookup, self.graph.nodes)) - biases
        sources = pytree.tree_leaves([node.args[:1] for node in self._lookups])
        self.tables = {name for name in map(_weight_under, sources) if name is not None}

    def _is_lookup(self, node: fx.Node) -> bool:
        if node.op == "get_attr":  # a branch of torch.cond, say
            branches: Any = getattr(getattr(self.graph.module, str(node.target), None), "modules", tuple)()
            return any(is_or_was(inner, "recexport.") for branch in branches for inner in branch.graph.nodes)
        if any(is_or_was(node, str(target)) for target in _FBGEMM_PADDING):
            return False
        if is_or_was(node, "recexport.") or "embedding" in getattr(node.target, "__name__", ""):
            return True
        is_gather = is_call(node, *GATHERS) and _weight_under(operand(node)) is not None
        return is_gather and any(index in self._varying for _, index in indices_of(node))

    def _assignment(self, node: fx.Node, for_engines: bool) -> Assignment | None:
        # An engine needs a bound on each size, and drops assertions. An ExportedProgram can do with either.
        unfit = Assignment.FALLBACK if for_engines else Assignment.EARLIEST
        has_lookups = any(each.op == "get_attr" and each in self._lookups for each in node.all_input_nodes)
        if node in self._lookups or has_lookups or reads_a_size(node):
            return Assignment.FALLBACK
        if is_number(node):
            return None
        if is_matmul(node) and not (for_engines and self.sizes.is_ragged(node)):
            return Assignment.DELEGATE
        if self.sizes.is_ragged(node) or is_call(node, aten._assert_async.msg, *_FBGEMM_PADDING):
            return unfit
        return Assignment.EARLIEST if is_call(node, *ASSERTIONS) or is_or_was(node, "fbgemm.") else None

    def partition(self, *, for_engines: bool) -> Partition:
        assignments = {
            node: self._assignment(node, for_engines) for node in self.graph.nodes if node.op == "call_function"
        }
        return Partition(self.graph, {node: given for node, given in assignments.items() if given})

    def stages(self) -> list[Subgraph]:
        """Sparse and dense stages, in the order in which they run."""
        return [
            dataclasses.replace(stage, graph=retraced(stage.graph, self.sizes, self.hints)) if stage.number else stage
            for stage in self.partition(for_engines=True).subgraphs()
        ]

    def ragged_matmuls(self, stage: Subgraph) -> list[str]:
        """A line of `explain` for each product that a sparse stage holds."""
        nodes = () if stage.is_delegated else filter(is_matmul, stage.graph.nodes)
        return [f"{node.name} is on the sparse side, since its size depends on the ids" for node in nodes]


def _uncuttable(node: fx.Node, why: str) -> ExportError:
    return ExportError(
        f"the model cannot be cut once into a sparse and a dense half: {getattr(node.target, '__name__', '')} {why}",
        where=locate_node(node),
        hint="compile() and tensorrt_plans() still work, and cut it as often as it needs",
    )


def halves(graph: Graph, schema: Schema, *, is_portable: bool) -> tuple[ExportedProgram, ExportedProgram]:
    cut = Cut(graph, schema, optimize=not is_portable)
    partition = cut.partition(for_engines=False)
    if late := [node for node in cut.graph.nodes if partition.stages[node] == 2]:
        raise _uncuttable(late[0], "belongs to the sparse side, and needs a result of the dense side")
    dense = partition.subgraph(1, cut.graph.results)
    if node := next(filter(reads_a_size, dense.graph.nodes), None):
        raise _uncuttable(node, "reads a number from a tensor, and the dense side needs that number")
    sparse = partition.subgraph(0, dense.inputs, cut.graph.inputs)
    half = retraced(dense.graph, cut.sizes, cut.hints, nonempty=True)
    if any(half.calls(*_FBGEMM_PADDING)):
        half = half.decomposed(decompositions())
    return sparse.graph.to_exported(), half.to_exported()
