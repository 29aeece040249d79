"""A model's float tables, rounded as its program stores them, so that the two can be compared closely."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection

from recexport.capture.distributed.chunks import rows_per_block
from recexport.capture.errors.diagnosis import paths_of
from recexport.capture.modules.float_collections import members_of
from recexport.ir.graph import Graph
from recexport.ir.lookups import Lookup
from recexport.ops.tables.formats import FORMATS, Format
from recexport.ops.tables.layout import UNNAMED

_COLLECTIONS = (EmbeddingBagCollection, EmbeddingCollection)


def table_formats(graph: Graph) -> dict[str, str]:
    """The format of each collection's table that is narrower than fp32, by name, unless a name has two formats.

    Call it before `name_weights`, while plain embeddings have no names.
    """
    found: dict[str, set[str]] = {}
    for table in (table for node in graph.lookups() for table in Lookup.of(node).layout.tables):
        found.setdefault(table.name, set()).add(table.format)
    found.pop(UNNAMED, None)
    return {name: format for name, (format, *others) in found.items() if not others and FORMATS[format].bits < 32}


def _rounded(weight: Tensor, format: Format) -> Tensor:
    """In fp32, in which a program sums a table of any format."""
    rounded, step = torch.empty_like(weight, dtype=torch.float32), rows_per_block(weight.shape[1])
    for rows, target in zip(weight.detach().split(step), rounded.split(step)):
        target.copy_(format.decode(format.encode(rows), weight.shape[1]))
    return rounded


@contextlib.contextmanager
def tables_rounded(model: object, formats: Mapping[str, str]) -> Iterator[list[str]]:
    """Give the float collections in `model` tables that have been through `formats`. Yields the names of those."""
    names = []
    with contextlib.ExitStack() as undo:
        for collection in (module for module in paths_of(model) if isinstance(module, _COLLECTIONS)):
            for name, member in members_of(collection).items():
                if name not in formats or (weight := member._parameters.get("weight")) is None:
                    continue
                names.append(name)
                # A new tensor, since a dense layer that is tied to the table keeps the float one in the program too.
                undo.callback(member._parameters.__setitem__, "weight", weight)
                member._parameters["weight"] = nn.Parameter(_rounded(weight, FORMATS[formats[name]]), False)
        yield list(dict.fromkeys(names))
