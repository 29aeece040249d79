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
_PAUSE_SOFT, _MOVED = 1, 7
_MANY_INPUTS = 4  # fewer are described more quickly one by one


class Refused(InputError):
    """The library does not take this batch. torch then runs it, or says what is wrong with it."""


class Moved(Exception):
    """A table is no longer where the plan was bound to it, as after `share_memory`."""


@functools.cache
def _offset_of_address() -> int:
    storage = torch.UntypedStorage(8, device="cpu")
    return 8 * list((ctypes.c_uint64 * 6).from_address(storage._cdata)).index(storage.data_ptr())


def watches_on(tables: Sequence[Tensor]) -> "ctypes.Array[ctypes.c_uint64]":
    """recexport_hosted_watches. Asking torch for each address on each call would cost as much as a small batch."""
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


class Spelled(NamedTuple):
    """Lengths, offsets or inverse indices as a request has them, for the library to bring into the schema's form."""

    tensor: Tensor
    keys: "ctypes.Array[ctypes.c_char_p] | None"  # None for the schema's own
    holds_offsets: bool
    shape: tuple[int, ...]  # in the schema's form, as far as the sizes of results depend on it


@functools.lru_cache(maxsize=256)
def key_names(keys: tuple[str, ...]) -> "ctypes.Array[ctypes.c_char_p]":
    if not all(isinstance(key, str) and "\0" not in key for key in keys):
        raise Refused("a key is not a C string")
    return (ctypes.c_char_p * len(keys))(*(key.encode(errors="surrogatepass") for key in keys))


def is_describable(tensor: Tensor) -> bool:
    return tensor.dtype in CODES and tensor.dim() <= MAX_RANK


def packed_weight(weight: Tensor) -> bytes:
    """A contiguous weight as a recexport_tensor. One that no recexport_tensor describes goes as its bytes."""
    dtype, shape = (weight.dtype, weight.shape) if is_describable(weight) else (torch.uint8, [weight.nbytes])
    return PACK_TENSOR[len(shape)](weight.data_ptr(), CODES[dtype], len(shape), *shape)


@functools.cache
def _describer(count: int) -> Callable[[Sequence[Any]], bytes | None]:
    """A function from this many inputs to their packed form, or to None unless all are plain and contiguous tensors."""
    if count < _MANY_INPUTS or (capsule := getattr(Tensor, "__dlpack_c_exchange_api__", None)) is None:
        return lambda inputs: None
    # These hold Python's lock.
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_char_p)
    exchange, describe = (
        pointer_of(capsule, b"dlpack_exchange_api"),
        signature(("recexport_hosted_describe", library())),
    )
    pack, room_for = struct.Struct(f"={count}Q").pack, ctypes.c_char * (count * len(PACK_INPUT[0](0, 0, 0)))
    plain, is_neg = {Tensor}, Tensor.is_neg

    def described(inputs: Sequence[Any]) -> bytes | None:
        if set(map(type, inputs)) != plain or any(map(is_neg, inputs)):
            return None
        try:
            return room.raw if describe(exchange, pack(*map(id, inputs)), count, room := room_for()) else None
        except (RuntimeError, BufferError):  # a tensor without memory of its own
            return None

    return described


def _allocator(output: dict[str, Any]) -> Callable[[Sequence[Any]], tuple[Tensor, bytes]] | None:
    """A function from the inputs to the memory for an output, or None if their sizes do not tell its own."""
    if None in (sizes := output["shape"]):
        return None
    dtype = getattr(torch, output["dtype"])
    code, rank, pack, cpu = CODES[dtype], len(sizes), PACK_TENSOR[len(sizes)], torch.device("cpu")
    ratios = {dim: size for dim, size in enumerate(sizes) if type(size) is dict}
    varying = [(dim, size["input"], size["dim"], size["times"], size["over"]) for dim, size in ratios.items()]

    def allocate(inputs: Sequence[Any]) -> tuple[Tensor, bytes]:
        shape = sizes.copy()
        for dim, source, source_dim, times, over in varying:
            shape[dim] = inputs[source].shape[source_dim] * times // over
        if math.prod(shape) > MAX_ELEMENTS:
            raise Refused("a result is too large")
        tensor = torch.empty(shape, dtype=dtype, device=cpu)
        # An empty tensor has no address, and nothing is written to the one that stands in.
        return tensor, pack(tensor.data_ptr() or 64, code, rank, *shape)

    return allocate


def caller(
    handle: Handle, number: int, outputs: list[dict[str, Any]], watches: Any = None, seconds: Any = None
) -> Callable[..., list[Tensor]]:
    """The plan's function of this number, whose `outputs` these are. It takes tensors and `Spelled`s.

    `watches` are from `watches_on`, and the handle must hold them and their tables. Each call adds to
    `seconds`, an array of doubles that the caller keeps alive.
    """
    watching = (ctypes.addressof(watches), len(watches) // 2) if watches else (0, 0)
    watching += (ctypes.addressof(seconds), len(seconds)) if seconds else (0, 0)
    run, threads, allocators = library().recexport_hosted_run, torch.get_num_threads, list(map(_allocator, outputs))
    dtypes = [getattr(torch, output["dtype"]) for output in outputs]
    left_to_library = [at for at, allocate in enumerate(allocators) if allocate is None]

    def call(*inputs: Any) -> list[Tensor]:
        parts, held = (
            [_PACK_CALL(handle.address, number, threads(), len(inputs), len(outputs), _PARALLEL, *watching)],
            [],
        )
        results: list[Any] = []
        try:
            if together := _describer(len(inputs))(inputs):
                parts.append(together)
            for given in () if together else inputs:
                is_spelled = type(given) is Spelled
                held.append(tensor := (given.tensor if is_spelled else given).contiguous())
                if not tensor.is_cpu or tensor.is_neg():
                    raise Refused("a tensor's values are not in the CPU's memory")
                rank = len(shape := tensor.shape)
                if is_spelled:
                    keys = (0, 0) if given.keys is None else (ctypes.addressof(given.keys), len(given.keys))
                    fields = tensor.data_ptr(), CODES[tensor.dtype], rank, *shape, *keys, given.holds_offsets
                    parts.append(PACK_KEYED_INPUT[rank](*fields))
                else:
                    parts.append(PACK_INPUT[rank](tensor.data_ptr(), CODES[tensor.dtype], rank, *shape))
            for allocate in allocators:
                result, part = allocate(inputs) if allocate else (None, NO_TENSOR)
                results.append(result)
                parts.append(part)
        except (KeyError, IndexError):
            raise Refused("a tensor has a type or a rank that the plan does not take") from None
        arguments: Any = b"".join(parts)
        if left_to_library:
            arguments = ctypes.create_string_buffer(arguments, len(arguments))
        if status := run(arguments):
            error = Moved() if status == _MOVED else error_of(status)
            raise Refused(*error.args) if isinstance(error, InputError | MemoryError) else error
        for at in left_to_library:
            array = allocated_array(arguments, len(arguments) - (len(outputs) - at) * TENSOR.size)
            results[at] = torch.from_numpy(array)
            if dtypes[at] is torch.bfloat16:
                results[at] = results[at].view(torch.bfloat16)
        return results

    return call
