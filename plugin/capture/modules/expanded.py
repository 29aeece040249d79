"""A variable batch that the model sees as `expand_vbe` makes it, while lookups still read each distinct bag once.

The model gets an ordinary KeyedJaggedTensor, so whatever it does with it is right. That one remembers the variable
batch it came from, and our substitutes work on the latter. An expansion that nothing reads is dead code.
"""

from typing import Any

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from recexport.batch.jagged import Bags, bags_of, fields_of, gathered, keyed
from recexport.capture.tracing.substitution import expands_sequences, keeps_views
from recexport.ops.errors import ExportError
from recexport.ops.segments import take
from recexport.ops.vbe import bags_of_samples

ops = torch.ops.recexport


def can_expand(value: object) -> bool:
    return isinstance(value, KeyedJaggedTensor) and fields_of(value).inverse is not None


def with_identity_inverse(kjt: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """An expanded batch, which tells a model that was written for variable ones that each sample has its own bag."""
    lengths, keys = bags_of(kjt).lengths, kjt.keys()
    kjt.inverse_indices = lambda: (keys, torch.arange(lengths.shape[1], device=lengths.device).repeat(len(keys), 1))
    kjt.stride_per_key_per_rank = lambda: [[lengths.shape[1]] for _ in keys]
    return kjt


def _state(kjt: KeyedJaggedTensor) -> list[object]:
    """A fingerprint of a batch, which changes when the model replaces a field or writes to one."""
    return [(id(field), field._version) if isinstance(field, Tensor) else field for field in fields_of(kjt)]


def _expanded(variable: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """As `expand_vbe`, but with lengths that can be read without gathering the ids."""
    bags = bags_of(variable)
    assert bags.strides is not None and bags.inverse is not None
    rows = bags_of_samples(bags.strides, bags.inverse)
    values, weights = gathered(bags, ops.segment_index(bags.values, bags.lengths, rows.flatten()))
    kjt = with_identity_inverse(keyed(variable.keys(), Bags(values, weights, take(bags.lengths, rows))))
    kjt._expansion_of = variable, _state(kjt), fields_of(kjt)  # the fields are held so that no id is used again
    return kjt


def as_seen(argument: Any) -> Any:
    """An argument of the model that is being traced. A variable batch is expanded if sequences are."""
    return _expanded(argument) if can_expand(argument) and expands_sequences() else argument


def refuse_unexpanded(kjt: KeyedJaggedTensor) -> None:
    """Raise if the model is about to read raw bags that should have been expanded, and could not be."""
    if expands_sequences() and can_expand(kjt):
        raise ExportError(
            "the model reads a key's own bags of a variable batch, beside sequences that have a bag for each sample",
            hint="read them from recexport.expand_vbe(kjt), or make the batch an argument of recexport.export",
        )


def compact(kjt: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """The variable batch of which `kjt` is the expansion, unless the model has changed it since. Otherwise `kjt`."""
    if not hasattr(kjt, "_expansion_of") or keeps_views():
        return kjt
    variable, state, _ = kjt._expansion_of
    return variable if state == _state(kjt) else kjt


def expanded_like(given: KeyedJaggedTensor, result: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """`result`, which was made from `compact(given)`, as the model should see it."""
    return result if compact(given) is given else _expanded(result)


def index_by_sample(bags: Bags, key: int, rows: Tensor, own_lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The index that repeats `rows`, one for each of a key's ids, for each sample, and the samples' lengths."""
    assert bags.inverse is not None
    index = ops.segment_index(rows, own_lengths, bags.inverse[key])
    return index, ops.key_lengths(bags.values, bags.lengths, bags.strides, bags.inverse, key)
