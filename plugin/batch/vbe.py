"""From a variable-batch (VBE) KeyedJaggedTensor to an ordinary one."""

import torch
from torchrec import KeyedJaggedTensor

import recexport.ops.vbe  # noqa: F401
from recexport.batch.jagged import Bags, bags_of, gathered, keyed
from recexport.ops.errors import InputError


def pad_vbe(kjt: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """Append empty bags to each key, up to the full batch size. It traces, and keeps weights."""
    bags = bags_of(kjt)
    if bags.strides is None:
        return kjt
    lengths = torch.ops.recexport.pad_vbe(bags.lengths, bags.strides, bags.inverse)
    return keyed(kjt.keys(), Bags(bags.values, bags.weights, lengths))


def expand_vbe(kjt: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """Repeat bags by the inverse indices, so that each sample has its own. It traces, and keeps weights."""
    bags = bags_of(kjt)
    if bags.strides is None:
        return kjt
    if bags.inverse is None:
        raise InputError("a variable batch cannot be expanded without inverse indices")
    index, lengths = torch.ops.recexport.expand_vbe(bags.values, bags.lengths, bags.strides, bags.inverse)
    values, weights = gathered(bags, index)
    return keyed(kjt.keys(), Bags(values, weights, lengths))
