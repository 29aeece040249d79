"""Warnings for where a program may differ from the sharded job that trained its model."""

import warnings

from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection

from recexport.batch.schema import Schema
from recexport.capture.distributed.model import walk
from recexport.capture.modules.lookups import pooling_of


def warn_of_differences(model: nn.Module, schema: Schema) -> None:
    """`model` has plain collections: ours for a live job's, which follow it, or its own beside a checkpoint."""
    roles = {port.role for port in schema.inputs}
    for path, module in walk(model):
        said = None
        if isinstance(module, EmbeddingCollection) and "inverse" in roles and not schema.expand_sequences:
            said = (
                "returns each key's deduplicated rows of a variable batch, where a sharded job's returns a row for each "
                "sample. Pass expand_sequences=True to get the job's"
            )
        elif (
            isinstance(module, EmbeddingBagCollection)
            and "weights" in roles
            and getattr(module, "sharded_by_rows", None) is None
        ):
            if not module.is_weighted():
                said = "ignores the batch's weights, which a sharded job applies. Build it with is_weighted=True to get the job's"
            elif any(pooling_of(config) == "mean" for config in module.embedding_bag_configs()):
                said = "divides a mean by the bag's length, where a row-wise job divides by its weights. Export the live job"
        if said:
            warnings.warn(f"in the program, {path or 'the collection'} {said}", stacklevel=3)
