"""The eager model as the reference on variable batches (VBE), which many of TorchRec's modules misread."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import EmbeddingCollection, JaggedTensor, KeyedJaggedTensor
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

from recexport.batch.jagged import INTEGERS, Bags, bags_of, keyed
from recexport.batch.schema import Port
from recexport.batch.tree import Leaf, describe, rebuild
from recexport.batch.vbe import expand_vbe
from recexport.capture.modules.expanded import can_expand, with_identity_inverse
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
    inverse: dict[str, Tensor],
    forward: Callable[..., object],
    features: KeyedJaggedTensor,
    *args: object,
    **kwargs: object,
) -> object:
    """A lookup for each sample. `inverse` has the arguments' inverse indices, which `permute` and `split` drop."""
    if _is_variable(features) and not can_expand(features) and inverse.keys() >= set(features.keys()):
        rows = torch.stack([inverse[key] for key in features.keys()])
        features = keyed(features.keys(), bags_of(features)._replace(inverse=rows))
    return forward(expand_vbe(features) if can_expand(features) else features, *args, **kwargs)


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


def _correction(module: nn.Module, expand_sequences: bool, inverse: dict[str, Tensor]) -> Callable[..., object] | None:
    """The wrapper that makes a module read a variable batch rightly, or None if it needs none."""
    if isinstance(module, _POOLED) or (isinstance(module, _SEQUENCES) and expand_sequences):
        return functools.partial(_on_expanded, inverse)
    return _on_padded if isinstance(module, _SEQUENCES) and not isinstance(module, EmbeddingCollection) else None


def _set_forward(module: nn.Module, forward: Callable[..., object] | None) -> None:
    """Set `forward` on this instance alone. None restores its class's."""
    vars(module).pop("forward", None)
    if forward is not None:
        vars(module)["forward"] = forward


def _expanded_argument(_: object, part: Any) -> Any:
    return with_identity_inverse(expand_vbe(part)) if can_expand(part) else part


def _may_describe_a_variable_batch(port: Port) -> bool:
    """Whether an input holds strides, or plain integers from which the model may build a variable batch."""
    return port.role == "strides" or (port.role == "tensor" and port.torch_dtype in INTEGERS)


def corrected(model: Callable[..., object], inputs: Sequence[Port], expand_sequences: bool) -> Callable[..., object]:
    """`model`, reading a variable batch as a program with this `expand_sequences` should. It changes only in a call."""
    if not expand_sequences and not any(map(_may_describe_a_variable_batch, inputs)):
        return model
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    if all(port.role != "strides" for port in inputs) and not any(isinstance(m, _POOLED + _SEQUENCES) for m in modules):
        return model

    def call(*args: object, **kwargs: object) -> object:
        leaves: list[Leaf] = []
        tree = describe((args, kwargs), leaves, is_argument=True)
        inverse = {key: row for leaf in leaves if leaf.role == "inverse" for key, row in zip(leaf.keys, leaf.tensor)}
        if expand_sequences and inverse:
            args, kwargs = rebuild(tree, (leaf.tensor for leaf in leaves), _expanded_argument)
            inverse = {}
        with contextlib.ExitStack() as undo:
            for module in modules:
                if correction := _correction(module, expand_sequences, inverse):
                    undo.callback(_set_forward, module, vars(module).get("forward"))
                    _set_forward(module, functools.partial(correction, module.forward))
            return model(*args, **kwargs)

    return call
