"""Running a model as the reference for its program, with its state restored."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from recexport.capture.substitution import patched
from recexport.capture.variable_batches import corrected  # noqa: F401


def _modules(model: object) -> list[nn.Module]:
    return list(model.modules()) if isinstance(model, nn.Module) else []


@contextlib.contextmanager
def encoders_as_trained(model: object) -> Iterator[bool]:
    """Keep each nn.TransformerEncoder from nested tensors, which drop padded positions. Gives whether any uses them."""
    encoders = [module for module in _modules(model) if isinstance(module, nn.TransformerEncoder)]
    nesting = [module for module in encoders if getattr(module, "use_nested_tensor", False)]
    with contextlib.ExitStack() as undo:
        for module in nesting:
            undo.enter_context(patched(module, "use_nested_tensor", False))
        yield bool(nesting)


def _restore(held: Any, contents: Any) -> None:
    held.clear()
    (held.extend if isinstance(held, list) else held.update)(contents)


def _write_back(buffer: Tensor, contents: Tensor) -> None:
    if not torch.equal(buffer, contents):
        buffer.copy_(contents)


def _running_state(module: nn.Module) -> list[Tensor]:
    """The buffers that a call in training mode may write, such as running means. Tables are not among them."""
    if not module.training or type(module).__module__.startswith(("fbgemm_gpu", "torchrec.quant")):
        return []
    return [held for held in module.buffers(recurse=False) if type(held) is Tensor and held.dtype != torch.uint8]


@contextlib.contextmanager
def state_restored(model: object) -> Iterator[None]:
    """Undo what the model's modules set on themselves meanwhile: TorchRec's remember their first call."""
    with contextlib.ExitStack() as undo:
        for module in _modules(model):
            for held in (vars(module), *vars(module).values()):
                if isinstance(held, dict) or type(held) in (list, set):
                    undo.callback(_restore, held, copy.copy(held))
            for buffer in _running_state(module):
                undo.callback(_write_back, buffer, buffer.clone())
        yield
