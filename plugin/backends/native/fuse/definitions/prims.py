"""The private operators that torch's decompositions call. Any other prim is the ATen code that torch runs for it."""

from typing import Any

import torch
from torch import Tensor

from recexport.backends.native.fuse.definitions.registry import defines

aten, prims = torch.ops.aten, torch.ops.prims


@defines(prims.convert_element_type.default)
def _convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


@defines(prims.clone.default, prims.copy_strided.default, prims.view_of.default, aten.lift_fresh_copy.default)
def _copy(x: Tensor, *layout: object) -> Tensor:
    return x.clone()


@defines(prims.reshape.default)
def _reshape(x: Tensor, shape: list[int]) -> Tensor:
    return x.reshape(shape)


@defines(prims.collapse.default, prims.collapse_view.default)
def _collapse(x: Tensor, first: int, last: int) -> Tensor:
    return x.flatten(first, last)


@defines(aten._unsafe_index.Tensor)
def _index(*arguments: Any) -> Tensor:
    return aten.index.Tensor(*arguments)


@defines(aten._unsafe_index_put.default)
def _index_put(*arguments: Any) -> Tensor:
    return aten.index_put.default(*arguments)
