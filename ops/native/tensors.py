"""Calling a plan's functions with torch's tensors, on torch's threads. It looks inside torch's StorageImpl."""

import ctypes
import functools
import math
import os
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recexport.ops.checks import MAX_ELEMENTS
from recexport.ops.errors import InputError
from recexport.ops.native.library import (
    DTYPES,
    MAX_RANK,
    NO_TENSOR,
    PACK_INPUT,
    PACK_KEYED_INPUT,
    PACK_TENSOR,
    TENSOR,
    Handle,
    allocated_array,
    error_of,
    library,
)

CODES: dict[torch.dtype, int] = {getattr(torch, name): code for code, name in enumerate(DTYPES)}
_PACK_CALL = struct.Struct("=QiiiiQQQQQ").pack
_PAUSE_SOFT, _MOVED, _NOT_PLAIN = 1, 7, 8


class Refused(InputError):
    """The library does not take this batch. torch then runs it, or says what is wrong with it."""


class Moved(Exception):
    """A table is no longer where the plan was bound to it, as after `share_memory`."""


@functools.cache
def _offset_of_address() -> int:
    storage = torch.UntypedStorage(8, device="cpu")
    return 8 * list((ctypes.c_uint64 * 6).from_address(storage._cdata)).index(storage.data_ptr())


def watches_on(tables: Sequence[Tensor]) -> "ctypes.Array[ctypes.c_uint64]":
    """A recexport_hosted_watch for each table, by which the library notices that its memory has moved.

    Asking torch for each address on each call would cost as much as a small batch.
    """
    storages = [table.untyped_storage() for table in tables]
    words = [word for storage in storages for word in (storage._cdata + _offset_of_address(), storage.data_ptr())]
    return (ctypes.c_uint64 * len(words))(*words)


def _torchs_openmp() -> int:
    """The address of GOMP_parallel, or 0 for the library's own threads.

    A child of fork() would wait for ever for the parent's OpenMP threads, in our calls and in torch's. So they end
    before each fork, and start again when they are next needed.
    """
    try:
        linked = ctypes.CDLL(torch._C.__file__)
        parallel, pause = linked.GOMP_parallel, linked.omp_pause_resource_all
    except (OSError, AttributeError):
        return 0
    os.register_at_fork(before=functools.partial(pause, _PAUSE_SOFT))
    return ctypes.cast(parallel, ctypes.c_void_p).value or 0


_PARALLEL = _torchs_openmp()


class KeyNames(bytes):
    """The bytes of an array of C string pointers. `held` keeps the strings alive."""

    held: "ctypes.Array[ctypes.c_char_p]"


class Spelled(NamedTuple):
    """Lengths, offsets or inverse indices as a request has them, for the library to bring into the schema's form."""

    tensor: Tensor
    keys: KeyNames | None  # None for the schema's own
    holds_offsets: bool
    shape: tuple[int, ...]  # in the schema's form, as far as the sizes of results depend on it


_KNOWN_OBJECTS = (Tensor, Spelled, Tensor.is_neg, True, None)  # as recexport_hosted_python has them


@functools.lru_cache(maxsize=256)
def key_names(keys: tuple[str, ...]) -> KeyNames:
    if not all(isinstance(key, str) and "\0" not in key for key in keys):
        raise Refused("a key is not a C string")
    held = (ctypes.c_char_p * len(keys))(*(key.encode(errors="surrogatepass") for key in keys))
    (names := KeyNames(held)).held = held
    return names


def is_describable(tensor: Tensor) -> bool:
    return tensor.dtype in CODES and tensor.dim() <= MAX_RANK


def packed_weight(weight: Tensor) -> bytes:
    """A contiguous weight as a recexport_tensor. One that no recexport_tensor describes goes as its bytes."""
    dtype, shape = (weight.dtype, weight.shape) if is_describable(weight) else (torch.uint8, [weight.nbytes])
    return PACK_TENSOR[len(shape)](weight.data_ptr(), CODES[dtype], len(shape), *shape)


def _packed_input(given: Tensor | Spelled, held: list[Tensor]) -> bytes:
    held.append(tensor := (given.tensor if isinstance(given, Spelled) else given).resolve_conj().contiguous())
    if not tensor.is_cpu or tensor.is_neg():
        raise Refused("a tensor's values are not in the CPU's memory")
    fields = tensor.data_ptr(), CODES[tensor.dtype], tensor.dim(), *tensor.shape
    if not isinstance(given, Spelled):
        return PACK_INPUT[tensor.dim()](*fields)
    keys = (0, 0) if given.keys is None else (ctypes.addressof(given.keys.held), len(given.keys.held))
    return PACK_KEYED_INPUT[tensor.dim()](*fields, *keys, given.holds_offsets)


def _packed_output(result: Tensor | None) -> bytes:
    if result is None:
        return NO_TENSOR
    # An empty tensor has no address, and nothing is written to the one that stands in.
    return PACK_TENSOR[result.dim()](result.data_ptr() or 64, CODES[result.dtype], result.dim(), *result.shape)


def _allocator(output: dict[str, Any]) -> Callable[[Sequence[Any]], Tensor | None]:
    """A function from the inputs to the memory for an output, or to None if their sizes do not tell its own."""
    if None in (sizes := output["shape"]):
        return lambda inputs: None
    with torch.inference_mode(False):
        new_empty = torch.empty(0, dtype=getattr(torch, output["dtype"]), device="cpu").new_empty
    ratios = {dim: size for dim, size in enumerate(sizes) if type(size) is dict}
    varying = [(dim, size["input"], size["dim"], size["times"], size["over"]) for dim, size in ratios.items()]
    limits = [(dim, size["most"]) for dim, size in ratios.items() if "most" in size]

    def allocate(inputs: Sequence[Any]) -> Tensor:
        shape = sizes.copy()
        for dim, source, source_dim, times, over in varying:
            shape[dim] = inputs[source].shape[source_dim] * times // over
        for dim, most in limits:
            shape[dim] = min(shape[dim], most)
        if math.prod(shape) > MAX_ELEMENTS:
            raise Refused("a result is too large")
        return new_empty(shape)

    return allocate


def _on_objects(call: bytes) -> Callable[[tuple[Any, ...], tuple[Any, ...], int], int]:
    """`recexport_hosted_run_objects` for this packed call, which takes the inputs, the outputs and the threads."""
    if (capsule := getattr(Tensor, "__dlpack_c_exchange_api__", None)) is None:
        return lambda inputs, outputs, threads: _NOT_PLAIN
    objects, pointer = ctypes.py_object, ctypes.c_void_p
    address_of = ctypes.PYFUNCTYPE(pointer, objects, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
    host = struct.pack("=6Q", address_of(capsule, b"dlpack_exchange_api"), *map(id, _KNOWN_OBJECTS)) + call
    signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_char_p, objects, objects, ctypes.c_int32)
    return functools.partial(signature(("recexport_hosted_run_objects", library())), host)


def caller(
    handle: Handle, number: int, outputs: list[dict[str, Any]], watches: Any = None, seconds: Any = None
) -> Callable[..., Sequence[Tensor]]:
    """The plan's function of this number, whose `outputs` these are. It takes tensors and `Spelled`s.

    `watches` are from `watches_on`, and the handle must hold them and their tables. Each call adds to `seconds`, an
    array of doubles that the caller keeps alive.
    """
    watching = (ctypes.addressof(watches), len(watches) // 2) if watches else (0, 0)
    timing = (ctypes.addressof(seconds), len(seconds)) if seconds else (0, 0)
    threads, allocators = torch.get_num_threads, list(map(_allocator, outputs))
    only = allocators[0] if len(allocators) == 1 else None

    def header(input_count: int) -> bytes:
        return _PACK_CALL(handle.address, number, threads(), input_count, len(outputs), _PARALLEL, *watching, *timing)

    def on_packed(inputs: Sequence[Any], results: Sequence[Tensor | None]) -> tuple[int, Sequence[Any]]:
        held: list[Tensor] = []
        parts = [header(len(inputs)), *(_packed_input(given, held) for given in inputs), *map(_packed_output, results)]
        arguments = ctypes.create_string_buffer(packed := b"".join(parts), len(packed))
        if status := library().recexport_hosted_run(arguments):
            return status, ()

        def allocated(at: int) -> Tensor:
            tensor = torch.from_numpy(allocated_array(arguments, len(packed) - (len(outputs) - at) * TENSOR.size))
            return tensor.view(getattr(torch, outputs[at]["dtype"]))  # NumPy holds some floats as their bits

        return 0, [allocated(at) if result is None else result for at, result in enumerate(results)]

    on_objects = _on_objects(header(0))

    def call(*inputs: Any) -> Sequence[Tensor]:
        results: Any
        try:
            results = (only(inputs),) if only else tuple([allocate(inputs) for allocate in allocators])
            if (status := on_objects(inputs, results, threads())) == _NOT_PLAIN:
                status, results = on_packed(inputs, results)
        except (KeyError, IndexError):
            raise Refused("a tensor has a type or a rank that the plan does not take") from None
        if status:
            error = Moved() if status == _MOVED else error_of(status)
            raise Refused(*error.args) if isinstance(error, InputError | MemoryError) else error
        return results

    return call
