"""Running a model as the reference for its program, with its state restored."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torchrec.quant.embedding_modules import MODULE_ATTR_CACHE_FEATURES_ORDER

from recexport.batch.schema import Port
from recexport.capture.distributed.wrappers import ddp_bypassed
from recexport.capture.python.state import modules_restored
from recexport.capture.reference.variable_batches import corrected


def modules_of(model: object) -> list[nn.Module]:
    return list(model.modules()) if isinstance(model, nn.Module) else []


def drops_padding(module: nn.Module) -> bool:
    """Whether it is an nn.TransformerEncoder whose fast path drops padded positions."""
    return isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False)


def _write_back(buffer: Tensor, contents: Tensor) -> None:
    if not torch.equal(buffer, contents):
        buffer.copy_(contents)


def _running_state(module: nn.Module) -> list[Tensor]:
    """The buffers that a call in training mode may write, such as running means. Tables are not among them."""
    if not module.training or type(module).__module__.startswith(("fbgemm_gpu", "torchrec.quant")):
        return []
    return [held for held in module.buffers(recurse=False) if type(held) is Tensor and held.dtype != torch.uint8]


def _forget_key_order(module: nn.Module) -> None:
    """Make one of TorchRec's modules take the order of its next call's keys, and not that of its first call's."""
    held = vars(module)
    if held.get("_features_order") is None:
        return
    held["_features_order"] = None if hasattr(module, MODULE_ATTR_CACHE_FEATURES_ORDER) else []
    unset = {"_created_feature_order": [False], "_has_uninitialized_input_dist": True, "_has_features_permute": True}
    held.update({name: unset[name] for name in unset.keys() & held.keys()})


@contextlib.contextmanager
def as_reference(
    model: Callable[..., object], inputs: Sequence[Port], expand_sequences: bool
) -> Iterator[Callable[..., object]]:
    """Gives a function that calls `model` so that it computes what its program should, and undoes all afterwards."""
    call = corrected(model, inputs, expand_sequences)

    def as_trained(*args: object, **kwargs: object) -> object:
        # Attention's fast paths read some masks in another way. Any mode keeps this thread alone off them.
        with torch.overrides.BaseTorchFunctionMode():
            return call(*args, **kwargs)

    with modules_restored(model), ddp_bypassed(model), contextlib.ExitStack() as undo:
        for module in modules_of(model):
            for buffer in _running_state(module):
                undo.callback(_write_back, buffer, buffer.clone())
            _forget_key_order(module)
        yield as_trained if any(isinstance(module, nn.MultiheadAttention) for module in modules_of(model)) else call
