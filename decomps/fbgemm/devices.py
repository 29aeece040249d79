"""FBGEMM's operators that bring tensors from several devices to one."""

import functools

import torch
from torch import Tensor

from recexport.decomps.registry import decomposes
from recexport.ops.fbgemm.fakes import gathering_device, indexed


@decomposes("fbgemm.merge_pooled_embeddings")
def merge_pooled_embeddings(pooled: list[Tensor], other_size: int, target: torch.device, dim: int = 1) -> Tensor:
    return torch.cat([tensor.to(indexed(target)) for tensor in pooled], dim)


@decomposes("fbgemm.all_to_one_device")
def all_to_one_device(tensors: list[Tensor], target: torch.device) -> list[Tensor]:
    return [tensor.to(gathering_device(tensors, target), copy=True) for tensor in tensors]


@decomposes("fbgemm.sum_reduce_to_one")
def sum_reduce_to_one(tensors: list[Tensor], target: torch.device) -> Tensor:
    moved = [tensor.to(gathering_device(tensors, target)) for tensor in tensors]
    return functools.reduce(torch.add, moved) if len(moved) > 1 else moved[0].clone()
