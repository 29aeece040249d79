"""Export from training: from a live job or its checkpoint, one table at a time, quantizing on the way."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from recexport import export as export_plain  # first, since it says what to do if FBGEMM cannot load
from recexport.capture.distributed.checkpoint import in_checkpoint
from recexport.capture.distributed.chunks import StoredWeight
from recexport.capture.distributed.model import filled, held_tensors
from recexport.capture.distributed.modules import process_group_of, sharding_of
from recexport.capture.distributed.ranks import on_first_rank
from recexport.capture.distributed.sharding import Sharding, as_sharded, by_collection
from recexport.capture.distributed.unstated import refuse_unstated
from recexport.capture.model import capture_model
from recexport.capture.tracing.substitution import Options
from recexport.runtime.program import Program

__all__ = ["export", "sharding_of"]


def export(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    prefix: str | None = None,
    sharding: Sharding | None = None,
    quantize: torch.dtype | Mapping[str, torch.dtype] | None = None,
    expand_sequences: bool = False,
    on_bad_id: str = "raise",
    dynamic_shapes: Any = None,
) -> Program | Any:
    """As `recexport.export`, but the program has its own copy of the weights, on the CPU. `model` is left as it was.

    On a live sharded model this is a collective call: rank 0 gets the program, and the other ranks None.

    checkpoint: a torch.distributed.checkpoint folder to take the weights from. `model` may be on the meta device.
        The folder's index is a pickle: trust it as you would a program.
    prefix: what the checkpoint puts before the model's names. It is needed only if more than one would fit.
    sharding: how the job that trained the weights was sharded: what `sharding_of` returned there, or False if it was
        not. Sharding reorders results, applies a batch's weights and expands variable batches, and a checkpoint does
        not record it. Where that would change this model's scores, a checkpoint is refused without `sharding`.
    quantize: torch.int8, torch.quint4x2, torch.quint2x4, torch.float16 or torch.float32, for every table of every
        collection. Or a dict of them by table name, and the tables that it leaves out stay as they are.
    """
    options = Options(expand_sequences, on_bad_id)

    def program_of(plain: nn.Module) -> Program:
        return export_plain(
            plain,
            args,
            kwargs,
            expand_sequences=expand_sequences,
            on_bad_id=on_bad_id,
            dynamic_shapes=dynamic_shapes,
            share_weights=True,  # `filled` has made copies
        )

    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of the model's arguments, not a {type(args).__name__}")
    if checkpoint is None and prefix is not None:
        raise ValueError("prefix is for the names in a checkpoint, and none is given")
    if process_group_of(model) is not None:
        if checkpoint is not None:
            raise ValueError("a checkpoint goes with the unsharded model, which may be on the meta device")
        if sharding is not None:
            raise ValueError("sharding goes with the unsharded model: a live job's is read from the job")
        return on_first_rank(model, quantize, program_of)
    statements = by_collection(model, sharding)
    if checkpoint is None:
        weights = {tensor: StoredWeight.of(tensor) for tensor in held_tensors(model)}
    else:
        weights = in_checkpoint(model, checkpoint, prefix)
    with filled(model, weights, quantize), as_sharded(model, statements):
        if checkpoint is not None or sharding is not None:
            call = model, tuple(args), kwargs or {}, options, dynamic_shapes
            refuse_unstated(model, statements, lambda: capture_model(*call)[:2])
        return program_of(model)
