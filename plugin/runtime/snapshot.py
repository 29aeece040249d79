"""Copies of weights, which no later write to the originals reaches.

Nothing cheaper is sound. A fused optimizer, `.data` and NumPy all write without a trace in the version counter, and
torch's copy-on-write storage would make the model's own kernels fail inside a parallel loop.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, UntypedStorage

from recexport.internals import is_fake
from recexport.ops.native.pages import empty_on_huge_pages


def _copy_of(storage: UntypedStorage) -> UntypedStorage:
    copy = empty_on_huge_pages(storage.nbytes(), storage.device)
    return copy.copy_(copy.new_empty(0).set_(storage)).untyped_storage()


def snapshot(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies with the same strides. Weights that are views of one storage stay so, and it is copied once."""
    storages: dict[UntypedStorage, UntypedStorage] = {}
    copies = dict(weights)
    with torch.inference_mode(False):
        for name, weight in weights.items():
            if is_fake(weight) or not weight.untyped_storage().nbytes():  # empty, or freed as FSDP does
                continue
            if (storage := weight.untyped_storage()) not in storages:
                storages[storage] = _copy_of(storage)
            copies[name] = weight.new_empty(0).set_(
                storages[storage], weight.storage_offset(), weight.shape, weight.stride()
            )
    return copies
