"""A model's weights in a torch.distributed.checkpoint folder. What we assume of that library's reader is here."""

import functools
import math
import os
import warnings
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    FileSystemReader,
    LoadPlan,
    ReadItem,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType
from torchrec.models.dlrm import InteractionArch
from torchrec.modules.mc_modules import ManagedCollisionModule

from recexport.capture.distributed.chunks import StoredWeight, WeightChunk
from recexport.capture.distributed.model import held_tensors, walk
from recexport.capture.errors.diagnosis import module_place
from recexport.ops.errors import ExportError

_LOAD_IT_FIRST = (
    "load the model with torch.distributed.checkpoint.load, and export it without `checkpoint`, but with "
    "sharding=recexport.training.sharding_of(dmp) if the job was sharded"
)


class _Receiver:
    """The planner and the destination of one read. It keeps the reader's tensor: a copy would double the peak."""

    tensor: Tensor

    def __init__(self, sizes: torch.Size) -> None:
        self._sizes = sizes

    def resolve_tensor(self, item: ReadItem) -> "_Receiver":
        return self

    def commit_tensor(self, item: ReadItem, destination: object) -> None:
        """Nothing to do: `copy_` has kept the tensor."""

    def detach(self) -> "_Receiver":
        return self

    def size(self) -> torch.Size:
        return self._sizes

    def copy_(self, tensor: Tensor) -> None:
        self.tensor = tensor


class _Folder:
    """Reads in this process alone, whether or not it belongs to a process group."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path, self._reader = path, FileSystemReader(path)
        if not Path(path, ".metadata").is_file():
            raise ExportError(
                f"{path} is not a finished checkpoint: it has no .metadata file",
                hint="give the folder that torch.distributed.checkpoint.save wrote",
            )
        metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(metadata, True)
        entries = metadata.state_dict_metadata.items()
        self.tensors = {key: entry for key, entry in entries if isinstance(entry, TensorStorageMetadata)}

    def stored(self, key: str) -> StoredWeight:
        entry = self.tensors[key]
        entries = {tuple(chunk.offsets): chunk for chunk in entry.chunks if math.prod(chunk.sizes)}
        chunks = [
            WeightChunk(at, tuple(one.sizes), functools.partial(self._read, key, one)) for at, one in entries.items()
        ]
        return StoredWeight(tuple(entry.size), chunks)

    def _read(self, key: str, chunk: ChunkStorageMetadata) -> Tensor:
        index, origin = MetadataIndex(key, chunk.offsets), torch.Size([0] * len(chunk.sizes))
        plan = LoadPlan([ReadItem(LoadItemType.TENSOR, index, origin, index, origin, chunk.sizes)])
        receiver: Any = _Receiver(torch.Size(chunk.sizes))
        try:
            self._reader.read_data(plan, receiver).wait()
        except (OSError, RuntimeError, EOFError, ValueError) as error:
            raise ExportError(
                f"{key} cannot be read from {self._path}: {error}",
                hint="copy every rank's files into the folder, whole",
            ) from error
        return receiver.tensor


def _prefix_of(names: Collection[str], keys: Collection[str]) -> str:
    """The prefix that the checkpoint puts before the model's names, or the closest one if none fits them all."""
    found = Counter[str]()
    for key in keys:
        for start in (0, *(at + 1 for at, letter in enumerate(key) if letter == ".")):
            if key[start:] in names:
                found[key[:start]] += 1
    complete = [prefix for prefix, count in found.items() if count == len(names)]
    if len(complete) > 1:
        raise ExportError(
            f"the checkpoint holds the model more than once, under the prefixes {complete}",
            hint=f"choose one, as in prefix={complete[0]!r}",
        )
    return max(found, key=found.__getitem__, default="")


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def _refuse_sharded_collisions(model: nn.Module, weights: dict[Tensor, StoredWeight]) -> None:
    for path, module in walk(model):
        if isinstance(module, ManagedCollisionModule) and any(len(weights[own].chunks) > 1 for own in module.buffers()):
            raise ExportError(
                "each rank has saved its own managed collision map, and together they are not the map of one module",
                where=module_place(module, path),
                hint="train this collection unsharded, or remap its ids before the model",
            )


def _refuse_load_hooks(model: nn.Module) -> None:
    """Refuse a model with a user's `load_state_dict` hook, which may compute weights, and which we never run."""
    for path, module in walk(model):
        for hook in (*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values()):
            if getattr(hook, "__module__", "").partition(".")[0] not in ("torch", "torchrec"):
                raise ExportError(
                    "a hook of load_state_dict would not run", where=module_place(module, path), hint=_LOAD_IT_FIRST
                )


def _unsaved_constants(model: nn.Module) -> dict[Tensor, StoredWeight]:
    """Recompute the index that TorchRec's DLRM keeps out of its state, which a model on the meta device lacks."""
    return {
        module.triu_indices: StoredWeight.of(torch.triu_indices(module.F + 1, module.F + 1, offset=1, device="cpu"))
        for _, module in walk(model)
        if type(module) is InteractionArch and module.triu_indices.is_meta
    }


def in_checkpoint(model: nn.Module, path: str | os.PathLike[str], prefix: str | None) -> dict[Tensor, StoredWeight]:
    """Where the values of each of the model's tensors are. Only the checkpoint's index is read."""
    folder, state, held = _Folder(path), model.state_dict(keep_vars=True), held_tensors(model)
    if extra := [name for name, entry in state.items() if not isinstance(entry, Tensor) or entry not in held]:
        raise ExportError(
            f"the model's state has {_some(extra)}, beside its parameters and buffers",
            hint=_LOAD_IT_FIRST,
        )
    _refuse_load_hooks(model)
    prefix = _prefix_of(state, folder.tensors) if prefix is None else prefix and prefix.removesuffix(".") + "."
    keys = {tensor: prefix + name for name, tensor in state.items() if prefix + name in folder.tensors}
    if missing := [prefix + name for name, tensor in state.items() if tensor not in keys]:
        raise ExportError(
            f"the checkpoint lacks {_some(missing)}",
            hint=f"build the model as it was trained. The checkpoint has {_some(list(folder.tensors))}",
        )
    # An optimizer or a head that the model lacks is no surprise. A layer that one of its own parts lacks is.
    parts = tuple(f"{prefix}{name}." for name, _ in model.named_children())
    if unread := [key for key in folder.tensors if key.startswith(parts) and key.removeprefix(prefix) not in state]:
        warnings.warn(f"the model has no place for the checkpoint's {_some(unread)}", stacklevel=3)
    weights = {tensor: folder.stored(keys[tensor]) if tensor in keys else StoredWeight.of(tensor) for tensor in held}
    _refuse_sharded_collisions(model, weights)
    return weights | _unsaved_constants(model)
