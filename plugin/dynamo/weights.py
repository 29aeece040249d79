"""Noticing weights that change between calls, and binding them again.

An executable reads tables in place where it can, and keeps copies of the other weights. A write through `.data` or
NumPy leaves no trace but in the bytes, so each call compares those with a snapshot.
"""

import ctypes
import dataclasses
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from recexport.backends.base import Executable
from recexport.ir.graph import Graph
from recexport.ir.lookups import Lookup
from recexport.ir.nodes import is_call, weight_name
from recexport.ops.lookup import LOOKUPS

# Many times as fast as torch.equal, and a NaN equals itself.
_memcmp = ctypes.PyDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def _is_only_storage(node: fx.Node, call: fx.Node) -> bool:
    lookup = Lookup.of(call)
    return node not in (*lookup.batch, lookup.weights)


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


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
        self._others: list[tuple[Tensor, Tensor]] = []
        for name, snapshot in snapshots.items():
            if (weight := weights[name]).is_cpu and weight.is_contiguous():
                self._on_host.append((weight.data_ptr(), snapshot.data_ptr(), weight.nbytes))
            else:
                self._others.append((weight, snapshot))
        self._snapshots = snapshots  # `_on_host` holds only their addresses

    def is_current(self) -> bool:
        return not any(_memcmp(*memory) for memory in self._on_host) and all(
            torch.equal(_bytes_of(weight), _bytes_of(snapshot)) for weight, snapshot in self._others
        )


class _Cached(NamedTuple):
    addresses: list[int]
    binding: Binding
    watchers: list[weakref.ref[Tensor]]  # which drop this entry when a weight dies


class WeightTracker:
    """Models of one class may share a graph, so there is a binding for each set of weights that is still alive."""

    def __init__(self, graph: Graph, executable: Executable | None, places: dict[str, int]) -> None:
        """`places` says where among a call's arguments each weight is. The others are constants."""
        self._constants = {name: weight for name, weight in graph.weights.items() if name not in places}
        self._graph, self._executable, self._places = dataclasses.replace(graph, weights={}), executable, places
        self._tables = {
            name
            for node in graph.placeholders
            if (name := weight_name(node)) is not None
            and all(is_call(user, *LOOKUPS) and _is_only_storage(node, user) for user in node.users)
        }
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
