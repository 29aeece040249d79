"""Running a model as the reference for its program: corrected for variable batches, and with its state restored."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, JaggedTensor, KeyedJaggedTensor
from torchrec.distributed.quant_embedding import ShardedQuantEmbeddingCollection
from torchrec.distributed.quant_embeddingbag import ShardedQuantEmbeddingBagCollection
from torchrec.modules.embedding_modules import (
    EmbeddingBagCollectionInterface,
    EmbeddingCollectionInterface,
)
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)

from recexport.batch.jagged import Bags, bags_of, keyed
from recexport.batch.schema import Port
from recexport.batch.vbe import expand_vbe
from recexport.capture.substitution import patched
from recexport.ops.padding import pad_runs

_POOLED = (
    EmbeddingBagCollectionInterface,
    FeatureProcessedEmbeddingBagCollection,
    ManagedCollisionEmbeddingBagCollection,
    ShardedQuantEmbeddingBagCollection,
)
_SEQUENCES = (EmbeddingCollectionInterface, ManagedCollisionEmbeddingCollection, ShardedQuantEmbeddingCollection)


def _is_variable(features: object) -> bool:
    return isinstance(features, KeyedJaggedTensor) and features.variable_stride_per_key()


def _on_expanded(
    forward: Callable[..., object], features: KeyedJaggedTensor, *args: object, **kwargs: object
) -> object:
    expands = _is_variable(features) and features.inverse_indices_or_none() is not None
    return forward(expand_vbe(features) if expands else features, *args, **kwargs)


def _on_padded(forward: Callable[..., Any], features: KeyedJaggedTensor, *args: object, **kwargs: object) -> object:
    """A sequence lookup of each key's own rows. Empty bags after them add no embedding, and are cut off again."""
    if not _is_variable(features):
        return forward(features, *args, **kwargs)
    values, weights, lengths, strides, _ = bags_of(features)
    assert strides is not None
    padded = pad_runs(lengths, strides.to(lengths.device), int(strides.max()), 0)
    result = forward(keyed(features.keys(), Bags(values, weights, padded)), *args, **kwargs)
    rows = dict(zip(features.keys(), strides.tolist()))
    found = result[0] if isinstance(result, tuple) else result
    for name, jagged in found.items():
        own = rows[name if name in rows else name.rpartition("@")[0]]  # a key of two tables is named key@table
        found[name] = JaggedTensor(jagged.values(), jagged.weights_or_none(), jagged.lengths()[:own])
    return result


def _correction(module: nn.Module, expand_sequences: bool) -> Callable[..., object] | None:
    """The wrapper that makes a module read a variable batch rightly, or None if it does, as plain float ones do."""
    if isinstance(module, _POOLED) and not isinstance(module, EmbeddingBagCollection):
        return _on_expanded
    if isinstance(module, _SEQUENCES) and expand_sequences:
        return _on_expanded
    return _on_padded if isinstance(module, _SEQUENCES) and not isinstance(module, EmbeddingCollection) else None


def _modules(model: object) -> list[nn.Module]:
    return list(model.modules()) if isinstance(model, nn.Module) else []


def _set_forward(module: nn.Module, forward: Callable[..., object] | None) -> None:
    """Set `forward` on this instance alone. None restores its class's."""
    vars(module).pop("forward", None)
    if forward is not None:
        vars(module)["forward"] = forward


def corrected(model: Callable[..., object], inputs: Sequence[Port], expand_sequences: bool) -> Callable[..., object]:
    """`model`, with each collection reading a variable batch as the program should. It changes only during a call."""
    if not any(port.role == "strides" for port in inputs):
        return model
    corrections = {module: found for module in _modules(model) if (found := _correction(module, expand_sequences))}

    def call(*args: object, **kwargs: object) -> object:
        with contextlib.ExitStack() as undo:
            for module, correction in corrections.items():
                undo.callback(_set_forward, module, vars(module).get("forward"))
                _set_forward(module, functools.partial(correction, module.forward))
            return model(*args, **kwargs)

    return call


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
