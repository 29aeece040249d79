"""Seeding the library's random numbers from torch's, so that `torch.manual_seed` applies to a compiled program."""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from recexport.ops.native.library import library

Result = TypeVar("Result")


def _draws(calls: list[dict[str, Any]]) -> bool:
    nested = (each[name] for each in calls for name in ("then", "otherwise") if name in each)
    return any(each["call"] == "random" for each in calls) or any(map(_draws, nested))


def seeded(run: Callable[..., Result], calls: list[dict[str, Any]]) -> Callable[..., Result]:
    """`run`, which makes these calls of a plan. If they draw, each run first takes a seed from torch's generator."""
    if not _draws(calls):
        return run
    seed = ctypes.CFUNCTYPE(None, ctypes.c_uint64)(("recexport_hosted_seed", library()))

    def with_a_seed(*inputs: Any) -> Result:
        seed(torch.empty((), dtype=torch.int64, device="cpu").random_().item())
        return run(*inputs)

    return with_a_seed
