"""The spellings of a matrix product."""

from typing import Any

import torch
from torch import Tensor

from recexport.backends.native.fuse.definitions.registry import defines, in_float32

aten = torch.ops.aten


@defines(aten.mm.default, aten.mv.default, aten.dot.default)
def _product(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@defines(aten.vdot.default)
def _vdot(a: Tensor, b: Tensor) -> Tensor:
    return a.conj_physical() @ b


def _added(addend: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    """With beta=0, a NaN in the addend is ignored."""
    if not (product.is_floating_point() or product.is_complex()):
        beta, alpha = int(beta), int(alpha)
    product = product * alpha if alpha else torch.zeros_like(product)  # BLAS skips it, so no infinity gives NaN
    return product + addend * beta if beta else product


@defines(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
@in_float32
def _added_product(addend: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    return _added(addend, a @ b, beta, alpha)


@defines(aten.addbmm.default)
@in_float32
def _added_sum_of_products(addend: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    return _added(addend, a.transpose(0, 1).flatten(1) @ b.flatten(0, 1), beta, alpha)
