"""The arguments of a lookup node, by name."""

from typing import NamedTuple

import torch
from torch import fx

import recexport.ops.lookup
import recexport.ops.vbe  # noqa: F401
from recexport.ir.nodes import arguments, retarget
from recexport.ops.tables.layout import Layout, parse

ops = torch.ops.recexport
# These read a jagged batch, and give one entry for each sample.
BY_SAMPLE = (ops.pooled_lookup.default, ops.padded_lookup.default, ops.single_lookup.default, ops.key_lengths.default)


class Batch(NamedTuple):
    """The tensors of a jagged batch. Plain ids have no lengths, and only a variable batch has the last two."""

    ids: fx.Node
    lengths: fx.Node | None = None
    strides: fx.Node | None = None
    inverse: fx.Node | None = None

    @staticmethod
    def of(node: fx.Node) -> "Batch":
        """The batch that a lookup reads, or that `checked_lengths` checks."""
        given = arguments(node)
        return Batch(given.get("ids") or given["values"], *map(given.get, Batch._fields[1:]))


class Lookup(NamedTuple):
    storage: list[fx.Node]
    layout: Layout
    batch: Batch
    weights: fx.Node | None  # one for each id

    @staticmethod
    def of(node: fx.Node) -> "Lookup":
        given = arguments(node)
        return Lookup(list(given["storage"]), parse(given["layout"]), Batch.of(node), given.get("weights"))


def change_tables(lookup: fx.Node, storage: list[fx.Node], layout: Layout) -> None:
    """Make `lookup` read the same batch from other tables."""
    assert callable(lookup.target)
    retarget(lookup, lookup.target, *(arguments(lookup) | {"storage": storage, "layout": layout.dumps()}).values())
