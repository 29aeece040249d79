"""Weights that are mapped from a file, and whether they are still what was saved."""

import contextlib
import ctypes
import mmap
import os
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

from torch import Tensor, UntypedStorage

from recexport.files.atomic import PathLike, confirmed_by
from recexport.ops.errors import ExportError
from recexport.ops.native.library import LibraryError, error_of, library


class Extent(NamedTuple):
    """A range of a file, and the CRC-32 that it should have."""

    offset: int
    size: int
    checksum: int


class File:
    """An open file. ops/native/runtime/mapping.h says how a write into it is noticed."""

    address: int | None = None  # of the library's recexport_hosted_file, if it is mapped

    def __init__(self, path: PathLike) -> None:
        self.path = path
        self._verified: set[Extent] = set()

    def memory(self) -> memoryview:
        """Its bytes, which are writable and private, and keep it open."""
        raise NotImplementedError

    def require_unchanged(self) -> None:
        """Raise if it has been written into. Ask after reading weights, and before using what was read."""

    def _first_damaged(self, extents: Sequence[Extent]) -> int:
        raise NotImplementedError

    def verify(self, weights: dict[Extent, str]) -> None:
        """Raise unless the checksums of these weights match. Each is read only once."""
        extents = [extent for extent in weights if extent not in self._verified]
        if (at := self._first_damaged(extents)) < len(extents):
            self.require_unchanged()
            why = f"the checksum of weight {weights[extents[at]]!r} does not match"
            raise ExportError(f"{self.path} is truncated or damaged: {why}", hint="save or copy it again")
        self._verified.update(extents)


class _Mapped(File):
    def __init__(self, handle: BinaryIO, path: PathLike) -> None:
        super().__init__(path)
        self._native, file, data, size = library(), ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t()
        self._check(self._native.recexport_hosted_map(handle.fileno(), file, data, size))
        self.address, self._data, self._size = file.value, data.value or 0, size.value
        # Not at exit, when a daemon thread may still be reading it.
        weakref.finalize(self, self._native.recexport_hosted_unmap, self.address).atexit = False

    def _check(self, status: int) -> None:
        if status:
            error = error_of(status, os.fspath(self.path))
            if isinstance(error, ExportError):
                raise ExportError(f"{self.path}{str(error).removeprefix('the file')}")
            raise error

    def memory(self) -> memoryview:
        content = (ctypes.c_ubyte * self._size).from_address(self._data)
        content.owner = self  # type: ignore[attr-defined]
        return memoryview(content).cast("B")

    def require_unchanged(self) -> None:
        self._check(self._native.recexport_hosted_unchanged(self.address))

    def _first_damaged(self, extents: Sequence[Extent]) -> int:
        words, first = [word for extent in extents for word in extent], ctypes.c_size_t()
        packed = (ctypes.c_uint64 * len(words))(*words)
        self._check(self._native.recexport_hosted_first_damaged(self.address, packed, len(extents), first))
        return first.value


class _Copied(File):
    """For an install without the library, where nothing could guard a mapping."""

    def __init__(self, handle: BinaryIO, path: PathLike) -> None:
        super().__init__(path)
        self._content = mmap.mmap(-1, max(handle.seek(0, os.SEEK_END), 1), access=mmap.ACCESS_COPY)
        handle.seek(0)
        handle.readinto(self._content)  # type: ignore[attr-defined]

    def memory(self) -> memoryview:
        return memoryview(self._content)

    def _first_damaged(self, extents: Sequence[Extent]) -> int:
        sound = [zlib.crc32(self.memory()[offset : offset + size]) == checksum for offset, size, checksum in extents]
        return [*sound, False].index(False)


def opened(handle: BinaryIO, path: PathLike) -> File:
    try:
        return _Mapped(handle, path)
    except LibraryError:
        return _Copied(handle, path)


# By storage, so that a weight's origin follows it into every view, graph and program that shares it.
_origins: "weakref.WeakKeyDictionary[UntypedStorage, tuple[File, Extent, str]]" = weakref.WeakKeyDictionary()


def record_origin(weight: Tensor, name: str, file: File, extent: Extent) -> None:
    _origins[weight.untyped_storage()] = file, extent, name


def files_of(weights: Iterable[Tensor]) -> dict[File, dict[Extent, str]]:
    """The files that these weights are mapped from, and where in each they lie."""
    files: dict[File, dict[Extent, str]] = {}
    for file, extent, name in filter(None, (_origins.get(weight.untyped_storage()) for weight in weights)):
        files.setdefault(file, {})[extent] = name
    return files


@contextlib.contextmanager
def copying(weights: Iterable[Tensor]) -> Iterator[None]:
    """Surround work that copies these weights, as a save does, since a copy would get a new checksum.

    It raises if one is damaged in its file, or if that has been written into. No file is replaced after that.
    """
    files = files_of(weights)

    def require_unchanged() -> None:
        for file in files:
            file.require_unchanged()

    require_unchanged()
    for file, extents in files.items():
        file.verify(extents)
    with confirmed_by(require_unchanged):
        yield
    require_unchanged()
