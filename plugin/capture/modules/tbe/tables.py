"""The tables inside FBGEMM's inference TBE. Its private attributes are read here."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen as TBE
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import rounded_row_size_in_bytes
from torch import Tensor, nn

from recexport.capture.tracing.substitution import patched, static
from recexport.internals import outside_the_trace
from recexport.ops.errors import ExportError
from recexport.ops.tables.formats import INT8
from recexport.ops.tables.layout import Pruning, Shard, Table

_STORAGE_AT = {
    EmbeddingLocation.HOST.value: "weights_host",
    EmbeddingLocation.DEVICE.value: "weights_dev",
    EmbeddingLocation.MTIA.value: "weights_dev",
}


class _Maps(NamedTuple):
    """A TBE's pruning maps."""

    sizes: list[int]  # for each table, the number of ids that its map takes, or 0 without one
    from_hash: Tensor | None  # what a hash map answers for every id, since no graph should hold its script object


# While torch.export traces, a module's buffers are fake. What they held is kept here.
_read_before_tracing: dict[nn.Module, _Maps] = {}


def _maps(tbe: TBE) -> _Maps:
    if tbe in _read_before_tracing:
        return _read_before_tracing[tbe]
    on_cpu, table = tbe.index_remapping_hash_table_cpu, tbe.index_remapping_hash_table
    with outside_the_trace(), torch._C.DisableTorchFunction():
        if on_cpu is None and not table.numel():
            has_array = tbe.index_remappings_array.numel() > 0
            sizes = tbe.index_remappings_array_offsets.diff().tolist() if has_array else [0] * len(tbe.embedding_specs)
            return _Maps(sizes, None)
        by_table = dict(zip(tbe.feature_table_map, tbe.original_rows_per_table.tolist()))
        sizes = [by_table[index] for index in range(len(tbe.embedding_specs))]
        ids = torch.cat([torch.arange(size, dtype=torch.int32) for size in sizes])
        offsets = torch.tensor([0, *sizes]).cumsum(0).int()
        if on_cpu is not None:
            return _Maps(sizes, on_cpu.lookup(ids, offsets))
        starts = tbe.index_remapping_hash_table_offsets
        return _Maps(sizes, torch.ops.fbgemm.pruned_hashmap_lookup(ids.to(table), offsets.to(table), table, starts))


@contextlib.contextmanager
def ready_for_export(tbe: nn.Module) -> Iterator[None]:
    """Read a TBE's layout while its tensors are real, and remove the script objects that export cannot fake."""
    with contextlib.ExitStack() as undo:
        if tbe not in _read_before_tracing:
            _read_before_tracing[tbe] = _maps(tbe)
            undo.callback(_read_before_tracing.pop, tbe)
        for name, attribute in list(vars(tbe).items()):
            if isinstance(attribute, torch.ScriptObject):
                undo.enter_context(patched(tbe, name, None))
        yield


@static
def _map_from_hash(tbe: TBE) -> Tensor:
    return cast(Tensor, _maps(tbe).from_hash)


@static
def _storage_names(tbe: TBE) -> tuple[str, ...]:
    names = dict.fromkeys(_STORAGE_AT.get(place, "weights_uvm") for place in tbe.weights_physical_placements)
    sizes, from_hash = _maps(tbe)
    return (*names, "index_remappings_array" if from_hash is None else "hash") if any(sizes) else (*names,)


def storage_of(tbes: Iterable[TBE]) -> list[Tensor]:
    return [
        _map_from_hash(tbe) if name == "hash" else getattr(tbe, name) for tbe in tbes for name in _storage_names(tbe)
    ]


def _check_servable(tbe: TBE) -> None:
    name = tbe.embedding_specs[0][0]
    if not isinstance(tbe, TBE) or hasattr(tbe, "kv_embedding_cache"):
        raise ExportError(f"table {name!r} is in a {type(tbe).__name__}, whose rows are not in a tensor")
    if not tbe.weight_initialized:
        raise ExportError(f"table {name!r} has no weights yet", hint="call initialize_weights(), and load them")
    if tbe.scale_bias_size_in_bytes != INT8.scale_bias_bytes or tbe.reverse_qparam:
        raise ExportError(
            f"table {name!r} does not start its rows with an fp16 scale and bias",
            hint="build the TBE with the default scale_bias_size_in_bytes and reverse_qparam",
        )


def tables_of(tbes: Iterable[TBE]) -> list[Table]:
    """The tables of all these TBEs, in order, over `storage_of(tbes)`."""
    tables, first = [], 0
    for tbe in tbes:
        _check_servable(tbe)
        names, sizes = _storage_names(tbe), _maps(tbe).sizes
        for index, (name, rows, dim, kind, _) in enumerate(tbe.embedding_specs):
            storage = first + names.index(_STORAGE_AT.get(tbe.weights_physical_placements[index], "weights_uvm"))
            pitch = rounded_row_size_in_bytes(dim, kind, tbe.row_alignment, INT8.scale_bias_bytes)
            shard = Shard(storage, rows, dim, pitch, offset=int(tbe.weights_physical_offsets[index]))
            pruning = Pruning(first + len(names) - 1, sum(sizes[:index]), sizes[index]) if sizes[index] else None
            fp8 = (tbe.fp8_exponent_bits, tbe.fp8_exponent_bias) if kind.value == "fp8" else ()
            tables.append(Table(name or f"table_{index}", rows, dim, kind.value, (shard,), pruning, None, *fp8))
        first += len(names)
    return tables
