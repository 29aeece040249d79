"""Gathering a live model on rank 0.

Rank 0 asks for one block at a time, and the others answer until it says how the export ended. So whatever goes
wrong there, and when, no rank is left waiting, and the job's next collective finds them all in step.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch import distributed as dist

from recexport.capture.distributed.chunks import StoredWeight, WeightChunk, rows_per_block
from recexport.capture.distributed.model import Quantize, filled, held_tensors
from recexport.capture.distributed.modules import local_shards, process_group_of, unsharded
from recexport.ops.errors import ExportError

Result = TypeVar("Result")


class _Request(NamedTuple):
    rank: int
    table: int
    shard: tuple[int, ...]  # its offsets
    rows: slice


class _End(NamedTuple):
    error: str | None


class _Exchange:
    def __init__(self, group: dist.ProcessGroup | None, tables: list[Tensor]) -> None:
        self._group, self.rank = group, dist.get_rank(group)
        self._shards = [local_shards(table) for table in tables]
        self._device = torch.device("cuda" if dist.get_backend(group) == "nccl" else "cpu")
        self._sizes_by_rank: list[Any] = [None] * dist.get_world_size(group)
        sizes = [{at: tuple(shard.shape) for at, shard in own.items() if shard.numel()} for own in self._shards]
        dist.all_gather_object(self._sizes_by_rank, sizes, group)

    def announce(self, message: _Request | _End | None = None) -> Any:
        """Broadcast rank 0's message, and return it on every rank."""
        box = [message]
        dist.broadcast_object_list(box, group=self._group, group_src=0)
        return box[0]

    def _own(self, request: _Request) -> Tensor:
        return self._shards[request.table][request.shard].detach()[request.rows]

    def _fetch(self, request: _Request, sizes: tuple[int, int]) -> Tensor:
        if request.rank == self.rank:
            return self._own(request)
        block = torch.empty(sizes, dtype=torch.float32, device=self._device)
        self.announce(request)
        dist.recv(block, group=self._group, group_src=request.rank)
        return block

    def answer(self) -> None:
        while isinstance(message := self.announce(), _Request):
            if message.rank == self.rank:
                dist.send(
                    self._own(message).to(self._device, torch.float32).contiguous(), group=self._group, group_dst=0
                )
        if message.error is not None:
            raise ExportError(f"the export failed on rank 0: {message.error}")

    def stored(self, table: int, shape: tuple[int, ...]) -> StoredWeight:
        owners: dict[tuple[int, ...], tuple[int, tuple[int, int]]] = {}
        for rank, sizes in enumerate(self._sizes_by_rank):
            # Of a shard's replicas, the lowest rank's is read.
            owners = {at: (rank, size) for at, size in sizes[table].items()} | owners
        chunks, step = [], rows_per_block(shape[1])
        for at, (rank, (rows, columns)) in owners.items():
            for first in range(0, rows, step):
                request, block = (
                    _Request(rank, table, at, slice(first, first + step)),
                    (min(step, rows - first), columns),
                )
                chunks.append(
                    WeightChunk((at[0] + first, at[1]), block, functools.partial(self._fetch, request, block))
                )
        return StoredWeight(shape, chunks)


def on_first_rank(model: nn.Module, quantize: Quantize, use: Callable[[nn.Module], Result]) -> Result | None:
    """A collective. Rank 0 calls `use` on the unsharded model with a copy of all its weights. Others get None."""
    group = process_group_of(model)
    with unsharded(model) as (plain, tables):
        exchange = _Exchange(group, list(tables.values()))
        if exchange.rank != 0:
            exchange.answer()
            return None
        try:
            sharded = {tensor: exchange.stored(index, tuple(tensor.shape)) for index, tensor in enumerate(tables)}
            with filled(plain, {tensor: StoredWeight.of(tensor) for tensor in held_tensors(plain)} | sharded, quantize):
                result = use(plain)
        except BaseException as error:
            exchange.announce(_End(str(error) or type(error).__name__))
            raise
        exchange.announce(_End(None))
        return result
