"""Fakes for operators of torch's that lack one, or whose own is wrong at times. Importing this registers them."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from recexport.ops.quantized_bags import ROW_FORMATS

aten = torch.ops.aten


def _same_shape(
    mode: FakeTensorMode, target: Any, types: Any, args: Any, kwargs: Any
) -> Tensor | tuple[Tensor, Tensor]:
    """A second result is the mask that the gradient needs."""
    with mode:
        result = torch.empty_like(args[0])
        return result if len(target._schema.returns) == 1 else (result, torch.empty_like(result, dtype=torch.bool))


def _pooled(mode: FakeTensorMode, target: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
    given = dict(zip((each.name for each in target._schema.arguments), args)) | kwargs
    rows, ids, offsets = given["weight"], given["indices"], given.get("offsets")
    bags = ids.shape[0] if offsets is None else offsets.shape[0] - int(given.get("include_last_offset", False))
    with mode:
        return rows.new_empty(bags, ROW_FORMATS[target].dim_of(rows.shape[1]), dtype=torch.float32)


def _selected(mode: FakeTensorMode, target: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
    """torch's fake of `masked_select` does not broadcast, and so may bound the result's length too tightly."""
    with mode:
        x, mask = torch.broadcast_tensors(*args, *kwargs.values())
        return x.new_empty(mask.new_empty(mask.shape).nonzero().shape[0])


def _consecutive(mode: FakeTensorMode, target: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """torch's fake of `unique_consecutive` gives a result of the wrong rank for a negative dimension."""
    if len(args) == 4 and args[3] is not None and args[0].dim():
        args = (*args[:3], args[3] % args[0].dim())
    return mode.__torch_dispatch__(target, types, args, kwargs)


def _as_var_mean(mode: FakeTensorMode, target: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """torch's fake of `std_mean` raises if `unbiased` or `keepdim` comes by position, as the dispatcher passes them."""
    return mode.__torch_dispatch__(aten.var_mean.dim, types, args, kwargs)


torch.library.register_torch_dispatch(aten.std_mean.dim, FakeTensorMode, _as_var_mean)
torch.library.register_torch_dispatch(aten.unique_consecutive.default, FakeTensorMode, _consecutive)
torch.library.register_torch_dispatch(aten.masked_select.default, FakeTensorMode, _selected)
for _packet in (
    aten._sample_dirichlet,
    aten.fake_quantize_per_channel_affine_cachemask,
    aten.fake_quantize_per_tensor_affine_cachemask,
    aten._fake_quantize_learnable_per_tensor_affine,
    aten._fake_quantize_learnable_per_channel_affine,
):
    torch.library.register_torch_dispatch(_packet.default, FakeTensorMode, _same_shape)
for _target in ROW_FORMATS:
    torch.library.register_torch_dispatch(_target, FakeTensorMode, _pooled)
