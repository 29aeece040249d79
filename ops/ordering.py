"""A lexicographic sort, which ATen has only inside `unique`."""

import torch
from torch import Tensor


@torch.library.custom_op("recexport::row_order", mutates_args=())
def row_order(rows: Tensor) -> Tensor:
    """The indices that sort the rows of a matrix by their first column, then by their second, and so on."""
    order = torch.arange(len(rows), device=rows.device)
    for column in reversed(rows.unbind(1)):
        order = order[column[order].argsort(stable=True)]
    return order


@row_order.register_fake
def _(rows: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], dtype=torch.int64)
