"""torch's wrappers for data-parallel training: DistributedDataParallel is bypassed, and FSDP is refused."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.distributed.fsdp import FlatParameter, FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from recexport.capture.errors.diagnosis import module_place, paths_of
from recexport.ops.errors import ExportError


def _bypassing(kind: type[DistributedDataParallel]) -> type:
    """A class like `kind`. A subclass's own `forward` stays, and reaches the bypass through `super()`."""
    thread = threading.get_ident()

    class Bypassing(DistributedDataParallel):
        @property
        def forward(self) -> Callable[..., Any]:  # type: ignore[override]
            if threading.get_ident() != thread:
                return super().forward
            # With the module's own signature, after which the program's inputs are named.
            return functools.wraps(self.module.forward, updated=())(functools.partial(self.module))

    bases = (Bypassing,) if kind is DistributedDataParallel else (kind, Bypassing)
    return type(kind.__name__, bases, {"__module__": kind.__module__})


@contextlib.contextmanager
def ddp_bypassed(model: object) -> Iterator[None]:
    """In this thread, each DistributedDataParallel only calls its module, and waits for no other rank."""
    with contextlib.ExitStack() as undo:
        for module in paths_of(model):
            if isinstance(module, DistributedDataParallel):
                undo.callback(setattr, module, "__class__", type(module))
                module.__class__ = _bypassing(type(module))
        yield


def refuse_fsdp(module: nn.Module, path: str) -> None:
    """Raise if FSDP manages this module, or tensor parallelism has sharded its own parameters."""
    parameters = module._parameters.values()
    is_fsdp = isinstance(module, FullyShardedDataParallel | FSDPModule) or vars(module).get("_is_fsdp_managed_module")
    if is_fsdp or any(isinstance(each, DTensor | FlatParameter) for each in parameters):
        raise ExportError(
            f"{'FSDP' if is_fsdp else 'FSDP or tensor parallelism'} has sharded this module's dense weights",
            where=module_place(module, path),
            hint="build the model again without it, and export that: save a checkpoint with "
            "torch.distributed.checkpoint and pass it as recexport.training.export(..., checkpoint=...), or load "
            "get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)) into it",
        )
