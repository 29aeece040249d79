"""Graphs in files of format version 1 spell out what is now one operator."""

import operator

import torch
from torch import fx

from recexport.ir.builder import Builder
from recexport.ir.lookups import Batch
from recexport.ir.patterns import Call, Replacement, Rules

aten, ops = torch.ops.aten, torch.ops.recexport
version_1 = Rules("version_1", "Read a variable batch's lengths, as an older file spells them, by one operator.")

_BY_KEY = Call(ops.split_by_lengths.default, Call(ops.checked_lengths.default, name="checked"), "strides")
_TAKEN = Call(
    aten.index_select.default,
    Call(aten.cat.default, [Call(operator.getitem, _BY_KEY, "key", name="own"), Call(aten.new_zeros.default)]),
    0,
    Call(aten.clamp.default, Call(aten.select.int, "inverse", 0, "key"), 0, Call(aten.sym_size.int, "own", 0)),
)


@version_1.rule(_TAKEN)
def _key_lengths(
    build: Builder, node: fx.Node, checked: fx.Node, strides: fx.Node, inverse: fx.Node, key: int, own: fx.Node
) -> Replacement:
    batch = Batch.of(checked)
    return (
        build.call(ops.key_lengths.default, *batch, key)
        if (batch.strides, batch.inverse) == (strides, inverse)
        else None
    )
