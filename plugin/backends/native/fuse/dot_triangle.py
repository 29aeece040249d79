"""A dot interaction keeps one triangle of its Gram matrix, so the rest need not be computed."""

from typing import Any

import torch

from recexport.ir.constants import constants
from recexport.ir.graph import Graph
from recexport.ir.nodes import is_call, retarget, value
from recexport.ir.rows import MATMULS, permutation
from recexport.ops import fused

aten = torch.ops.aten


def _vectors_of_gram(node: Any) -> Any:
    if not is_call(node, *MATMULS) or len(node.users) != 1:
        return None
    left, right = node.args
    is_transposed = is_call(right, aten.transpose.int, aten.permute.default) and permutation(right) == [0, 2, 1]
    return left if is_transposed and right.args[0] is left else None


def dot_triangle(graph: Graph) -> int:
    """Computed only the used pairs of a dot interaction."""
    fixed, count = constants(graph), 0
    for node in graph.calls(aten.index.Tensor):
        indices: Any
        vectors, indices = _vectors_of_gram(node.args[0]), node.args[1]
        if vectors is None or len(indices) != 3 or indices[0] is not None or not fixed.issuperset(indices[1:]):
            continue
        if value(node).dim() == 2 and all(value(index).dtype == torch.int64 for index in indices[1:]):
            retarget(node, fused.dot_pairs, vectors, *indices[1:])
            count += 1
    return count
