"""Warnings for where a program may differ from the sharded job that trained its model."""

import warnings

from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection

from recexport.batch.schema import Schema
from recexport.capture.distributed.model import walk
from recexport.capture.modules.lookups import pooling_of


def _difference(module: nn.Module, schema: Schema) -> str | None:
    roles = {port.role for port in schema.inputs}
    if isinstance(module, EmbeddingCollection) and "inverse" in roles and not schema.expand_sequences:
        return (
            "returns each key's deduplicated rows of a variable batch, where a sharded job returns a row for each "
            "sample. Pass expand_sequences=True to get the job's"
        )
    follows_the_job = getattr(module, "sharded_by_rows", None) is not None
    if not isinstance(module, EmbeddingBagCollection) or "weights" not in roles or follows_the_job:
        return None
    if not module.is_weighted():
        return "ignores the batch's weights, which a sharded job applies. Build it with is_weighted=True to apply them"
    if any(pooling_of(config) == "mean" for config in module.embedding_bag_configs()):
        return "divides a mean by the bag's length, where a row-wise job divides by its weights. Export the live job"
    return None


def warn_of_differences(model: nn.Module, schema: Schema) -> None:
    """`model` has plain collections: ours for a live job's, or its own beside a checkpoint."""
    for path, module in walk(model):
        if said := _difference(module, schema):
            warnings.warn(f"in the program, {path or 'the collection'} {said}", stacklevel=4)
