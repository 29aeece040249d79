"""Noticing weights that change between calls, and binding them again.

An executable reads tables in place where it can, and keeps copies of the other weights. A write through `.data` or
NumPy leaves no trace but in the bytes, so each call compares those with a snapshot.
"""

import ctypes
import dataclasses
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recexport.backends.base import Executable
from recexport.backends.devices import read_in_place
from recexport.ir.graph import Graph

# Many times as fast as torch.equal, and a NaN equals itself.
_memcmp = ctypes.PyDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
_JOINED_BYTES = 1 << 25  # of weights that are compared as one tensor, which bounds the memory that this takes


def _bytes_of(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.uint8 and tensor.stride() == (1,):
        return tensor
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def _joined(tensors: list[Tensor]) -> Tensor:
    return _bytes_of(tensors[0]) if len(tensors) == 1 else torch.cat([_bytes_of(tensor) for tensor in tensors])


class _Comparison:
    """Compares strided or GPU weights with their snapshots, in a few kernel launches and one synchronization."""

    def __init__(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        groups: list[list[tuple[Tensor, Tensor]]] = []
        room: dict[torch.device, int] = {}
        for weight, snapshot in sorted(pairs, key=lambda pair: str(pair[0].device)):
            if weight.nbytes > room.get(weight.device, -1):
                groups.append([])
                room[weight.device] = _JOINED_BYTES
            room[weight.device] -= weight.nbytes
            # A view of the bytes follows later writes, and a strided weight has none.
            groups[-1].append((_bytes_of(weight) if weight.is_contiguous() else weight, snapshot))
        self._groups = [([weight for weight, _ in own], _joined([old for _, old in own])) for own in groups]

    def holds(self) -> bool:
        flags = [(_joined(weights) != old).any() for weights, old in self._groups]
        return not flags or not torch.stack([flag.to(flags[-1].device) for flag in flags]).any()


class Binding:
    """An executable with one set of weights, as they were at one moment."""

    def __init__(
        self, graph: Graph, executable: Executable | None, weights: dict[str, Tensor], tables: set[str]
    ) -> None:
        """Without an executable, the graph runs in torch."""
        in_place = tables if executable is None or executable.reads_tables_in_place else set()
        # A strided table is copied when it is bound.
        copied = [name for name, weight in weights.items() if name not in in_place or not weight.is_contiguous()]
        snapshots = {name: weights[name].clone() for name in copied}
        self.graph = dataclasses.replace(graph, weights=weights)  # keeps alive the memory that is compared
        self.run = (executable.bind if executable else graph.bound)(weights | snapshots)
        if executable:
            with executable.writing(self.run) as on_another_device:
                snapshots |= {name: weights[name].clone() for name in on_another_device.keys() - snapshots.keys()}
        self._on_host: list[tuple[int, int, int]] = []
        self._snapshots, others = [], []  # `_on_host` holds only addresses
        for name, snapshot in snapshots.items():
            if (weight := weights[name]).is_cpu and weight.is_contiguous():
                self._on_host.append((weight.data_ptr(), snapshot.data_ptr(), weight.nbytes))
                self._snapshots.append(snapshot)
            else:
                others.append((weight, snapshot))
        self._others = _Comparison(others)

    def is_current(self) -> bool:
        return not any(_memcmp(*memory) for memory in self._on_host) and self._others.holds()


class _Cached(NamedTuple):
    addresses: list[int]
    binding: Binding
    watchers: list[weakref.ref[Tensor]]  # which drop this entry when a weight dies


class WeightTracker:
    """Keeps a `Binding` for each live set of weights, since Dynamo lets models of one class share a graph."""

    def __init__(self, graph: Graph, executable: Executable | None, places: dict[str, int]) -> None:
        """`places` says where among a call's arguments each weight is. The others are constants."""
        self._constants = {name: weight for name, weight in graph.weights.items() if name not in places}
        self._graph, self._executable, self._places = dataclasses.replace(graph, weights={}), executable, places
        self._tables = read_in_place(graph)
        self._bindings: dict[tuple[int, ...], _Cached] = {}

    def binding(self, arguments: list[Any]) -> Binding:
        weights = [arguments[place] for place in self._places.values()]
        identity, addresses = tuple(map(id, weights)), list(map(Tensor.data_ptr, weights))
        known = self._bindings.get(identity)
        if known is not None and known.addresses == addresses and known.binding.is_current():
            return known.binding
        named = {name: weight.detach() for name, weight in zip(self._places, weights)}
        binding = Binding(self._graph, self._executable, named | self._constants, self._tables)
        bindings = self._bindings  # so that the callbacks do not keep `self` alive
        watchers = [weakref.ref(weight, lambda _: bindings.pop(identity, None)) for weight in weights]
        bindings[identity] = _Cached(addresses, binding, watchers)
        return binding
