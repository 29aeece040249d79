"""A model with its trained weights in it, quantized if asked, for as long as it is being exported."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection, FusedEmbeddingCollection

from recexport.capture.distributed.chunks import StoredWeight, quantized, whole
from recexport.capture.distributed.collections import QuantizedTable, trained_kind
from recexport.capture.distributed.wrappers import refuse_fsdp
from recexport.capture.errors.diagnosis import module_place
from recexport.capture.modules.float_collections import Collection, members_of
from recexport.capture.modules.lookups import runs_as
from recexport.capture.modules.tbe.tables import TBE
from recexport.ops.errors import ExportError
from recexport.ops.tables.formats import BY_QUANTIZE_DTYPE, Format

Quantize = torch.dtype | Mapping[str, torch.dtype] | None

COLLECTIONS = (EmbeddingBagCollection, EmbeddingCollection, FusedEmbeddingBagCollection, FusedEmbeddingCollection)
_PRECISIONS = (torch.float32, torch.float16, *BY_QUANTIZE_DTYPE)


def walk(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """As `named_modules`, which TorchRec's sharded modules override to hide their parts."""
    yield path, module
    for name, child in module._modules.items():
        if child is not None:
            yield from walk(child, f"{path}.{name}".lstrip("."))


def _places(model: nn.Module) -> Iterator[tuple[str, nn.Module, dict[str, Any], str]]:
    """Each place that holds a tensor: its full name, the module, the module's registry, and the key in it."""
    for path, module in walk(model):
        for registry in (module._parameters, module._buffers):
            for key, tensor in registry.items():
                if tensor is not None:
                    yield f"{path}.{key}".lstrip("."), module, registry, key


def _aliases(model: nn.Module) -> Iterator[tuple[Any, Any]]:
    """Each place outside the registries that holds a tensor, such as TorchRec's `position_weights_dict`."""
    for _, module in walk(model):
        attributes = vars(module)
        others = [held for name, held in attributes.items() if name not in ("_parameters", "_buffers")]
        for held in (attributes, *(each for each in others if isinstance(each, dict | list))):
            entries = held.items() if isinstance(held, dict) else enumerate(held)
            yield from ((held, key) for key, entry in entries if isinstance(entry, Tensor))


def held_tensors(model: nn.Module) -> dict[Tensor, str]:
    """The parameters and buffers, and a name for each. A model that is quantized already, or under FSDP, is refused."""
    for path, module in walk(model):
        refuse_fsdp(module, path)
        # Their buffers are views of a storage that the lookup reads, and replacing them would change nothing.
        if any(isinstance(part, TBE) for part in (module, *getattr(module, "_emb_modules", ()))):
            raise ExportError(
                "the model is quantized already",
                where=module_place(module, path),
                hint="give the float model and `quantize`, or give this one to recexport.export",
            )
    return {registry[key]: name for name, _, registry, key in _places(model)}


def _is_plain(member: nn.Module) -> bool:
    is_stock = runs_as(member, nn.EmbeddingBag) or runs_as(member, nn.Embedding)
    return is_stock and "weight" in member._parameters and not member.max_norm and member.padding_idx is None


def _check_quantizable(collection: nn.Module, name: str, dtype: torch.dtype) -> None:
    member = members_of(collection)[name]
    if dtype not in _PRECISIONS:
        raise ValueError(f"a table's precision must be one of {', '.join(map(str, _PRECISIONS))}, not {dtype!r}")
    # Integer rows put the whole collection on our lookup, which knows nothing of what was done to its modules.
    for other in members_of(collection) if dtype in BY_QUANTIZE_DTYPE else [name]:
        if not _is_plain(members_of(collection)[other]):
            raise ExportError(
                f"table {name!r} cannot be quantized, because {other!r} is not a plain nn.EmbeddingBag or nn.Embedding",
                hint="give `quantize` a dict that leaves this collection's tables out",
            )
    if (format := BY_QUANTIZE_DTYPE.get(dtype)) and member.embedding_dim * format.bits % 8:
        raise ExportError(
            f"table {name!r} has {member.embedding_dim} columns, not whole bytes of {format.name}",
            hint="give it torch.int8",
        )


def _precisions(model: nn.Module, quantize: Quantize) -> dict[tuple[Collection, str], torch.dtype]:
    """The precision of each table that is given one, by its collection and its name."""
    tables = [(part, name) for _, part in walk(model) if isinstance(part, COLLECTIONS) for name in members_of(part)]
    known = [name for _, name in tables]
    if not isinstance(quantize, Mapping):
        if quantize is not None and not tables:
            raise ValueError("the model has no EmbeddingBagCollection or EmbeddingCollection to quantize")
        quantize = {} if quantize is None else dict.fromkeys(known, quantize)
    if unknown := [name for name in quantize if name not in known]:
        raise ValueError(f"quantize names the tables {unknown}, but the model has {known}")
    chosen = {(collection, name): quantize[name] for collection, name in tables if name in quantize}
    for (collection, name), dtype in chosen.items():
        _check_quantizable(collection, name, dtype)
    return chosen


def _check_source(name: str, tensor: Tensor, stored: StoredWeight) -> None:
    if stored.shape != tensor.shape:
        raise ExportError(
            f"{name} has shape {list(tensor.shape)}, but was trained with {list(stored.shape)}",
            hint="build the model as it was trained",
        )
    if not stored.is_complete:
        raise ExportError(f"the shards of {name} do not make up the whole of it", hint="every rank must take part")
    if not stored.has_values:
        raise ExportError(
            f"{name} is on the meta device, and no checkpoint gives it values",
            hint="pass `checkpoint`; build a buffer that is not persistent on the CPU",
        )


@contextlib.contextmanager
def filled(model: nn.Module, weights: Mapping[Tensor, StoredWeight], quantize: Quantize) -> Iterator[None]:
    """Replace each of the model's tensors by a new one from `weights`. All is checked before any is read."""
    precisions = _precisions(model, quantize)
    for tensor, name in held_tensors(model).items():
        _check_source(name, tensor, weights[tensor])

    @functools.cache  # so that tied weights stay tied
    def read(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        values = whole(weights[tensor], dtype)
        return nn.Parameter(values, requires_grad=False) if isinstance(tensor, nn.Parameter) else values

    @functools.cache
    def read_integers(tensor: Tensor, format: Format) -> Tensor:
        return quantized(weights[tensor], format)

    changes: list[tuple[dict[str, Any], str, Tensor | nn.Module]] = []
    chosen = {members_of(collection)[name]: dtype for (collection, name), dtype in precisions.items()}
    formats = {table: BY_QUANTIZE_DTYPE[dtype] for table, dtype in precisions.items() if dtype in BY_QUANTIZE_DTYPE}
    for (collection, name), format in formats.items():
        member = members_of(collection)[name]
        table = QuantizedTable(name, read_integers(member.weight, format), member.embedding_dim, format.name)
        changes.append((members_of(collection)._modules, name, table))
    for _, owner, registry, key in _places(model):
        if chosen.get(owner) not in BY_QUANTIZE_DTYPE:
            changes.append((registry, key, read(registry[key], chosen.get(owner, registry[key].dtype))))
    new = {registry[key]: replacement for registry, key, replacement in changes}
    changes += [(held, key, new[held[key]]) for held, key in _aliases(model) if held[key] in new]

    with contextlib.ExitStack() as undo:
        for registry, key, replacement in changes:
            undo.callback(registry.__setitem__, key, registry[key])
            registry[key] = replacement
        for collection in {collection for collection, _ in formats}:
            undo.callback(setattr, collection, "__class__", type(collection))
            collection.__class__ = trained_kind(collection.__class__)
        yield
