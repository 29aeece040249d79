"""Running a model as the reference for its program, with its state restored."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torchrec.quant.embedding_modules import MODULE_ATTR_CACHE_FEATURES_ORDER

from recexport.capture.substitution import patched


def modules_of(model: object) -> list[nn.Module]:
    return list(model.modules()) if isinstance(model, nn.Module) else []


@contextlib.contextmanager
def encoders_as_trained(model: object) -> Iterator[bool]:
    """Keep each nn.TransformerEncoder from nested tensors, which drop padded positions. Gives whether any uses them."""
    encoders = [module for module in modules_of(model) if isinstance(module, nn.TransformerEncoder)]
    nesting = [module for module in encoders if getattr(module, "use_nested_tensor", False)]
    with contextlib.ExitStack() as undo:
        for module in nesting:
            undo.enter_context(patched(module, "use_nested_tensor", False))
        yield bool(nesting)


def _restore(held: Any, contents: Any) -> None:
    """Another thread may be calling the model, so nothing is taken out that belongs there."""
    if isinstance(held, dict):
        for key in held.keys() - contents.keys():
            del held[key]
        held.update(contents)
    elif isinstance(held, list):
        held[:] = contents
    else:
        held.intersection_update(contents)
        held.update(contents)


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
        for module in modules_of(model):
            for held in (vars(module), *vars(module).values()):
                if isinstance(held, dict) or type(held) in (list, set):
                    undo.callback(_restore, held, copy.copy(held))
            for buffer in _running_state(module):
                undo.callback(_write_back, buffer, buffer.clone())
        yield


def _forget_key_order(module: nn.Module) -> None:
    """Make one of TorchRec's modules take the order of its next call's keys, and not that of its first call's."""
    held = vars(module)
    if held.get("_features_order") is None:
        return
    held["_features_order"] = None if hasattr(module, MODULE_ATTR_CACHE_FEATURES_ORDER) else []
    unset = {"_created_feature_order": [False], "_has_uninitialized_input_dist": True, "_has_features_permute": True}
    held.update({name: unset[name] for name in unset.keys() & held.keys()})


@contextlib.contextmanager
def as_reference(model: object) -> Iterator[bool]:
    """Make `model` compute what its program should, and undo all afterwards. Gives what `encoders_as_trained` does."""
    with state_restored(model), encoders_as_trained(model) as has_encoders:
        for module in modules_of(model):
            _forget_key_order(module)
        yield has_encoders
