"""Our files: a standard .pt2 whose weights are aligned, uncompressed records that `read` maps.

docs/reference.md has the layout. A package's weights lie at the end of its library: the manifest's `embedded` gives
each one's record and offset, and `checksums` its CRC-32.
"""

import contextlib
import errno
import hashlib
import io
import json
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import recexport.backports
import recexport.ops.vbe  # noqa: F401
from recexport.batch.schema import SCHEMA_FILE, Schema
from recexport.files import size_functions  # noqa: F401
from recexport.files.atomic import PathLike, replacing
from recexport.files.mapped import Extent, copying, opened, record_origin
from recexport.files.vetting import vet_graph
from recexport.internals import deserialize_program, saved_tensors, tensor_metadata
from recexport.ir.graph import Graph
from recexport.ir.nodes import value, weight_name
from recexport.ir.source import failures_explained
from recexport.ops.errors import ExportError
from recexport.ops.forks import lock_that_fork_waits_for
from recexport.passes.fold_constants import gathered_weights

FORMAT_VERSION = 2
SERIALIZING = lock_that_fork_waits_for()  # torch's serializer keeps its state in globals
Pieces = list[bytes | str]  # a record's content, in which a string stands for the weight of that name

_ROOT = "model/"
_SCHEMA, _MANIFEST = f"extra/{SCHEMA_FILE}", "extra/recexport_manifest.json"
_GRAPH, _WEIGHTS, _WEIGHTS_CONFIG = "models/model.json", "data/weights/", "data/weights/model_weights_config.json"
_RECORDS, _PACKAGE = "recexport/", "data/aotinductor/model/"
# torch's loader of packages would read the tables a second time, for any graph that it found in the usual place.
_ASIDE = "program/"
_STANDARD = {"archive_format": b"pt2", "archive_version": b"0", "byteorder": b"little", ".data/version": b"6\n"}
_ALIGNMENT, _LOCAL_HEADER, _ZIP64_EXTRA = 64, 30, 20
_DIGEST_BYTES = 16


@dataclass
class Archive:
    graph: Graph
    schema: Schema
    manifest: dict[str, Any] = field(default_factory=dict)
    records: dict[str, bytes] = field(default_factory=dict)  # a back end's own, such as its plan
    package: dict[str, Pieces] = field(default_factory=dict)  # to write: the files that AOTInductor's loader opens


def bytes_of(tensor: Tensor) -> memoryview:
    """A tensor's bytes in row-major order. Those of a contiguous CPU tensor are not copied."""
    flat = tensor.detach().cpu().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy().data


def _padding_start(entry: zipfile.ZipInfo, header_offset: int) -> int:
    return header_offset + _LOCAL_HEADER + len(entry.filename.encode()) + 4


def _write_records(path: Path, records: dict[str, Pieces], weights: dict[str, Tensor]) -> None:
    """Write a zip file in which each record's content starts at a multiple of the alignment.

    The first record's padding holds a digest of all the checksums. So a copy over another file changes that file's
    first bytes before its weights, and a process that is serving it notices in time.
    """
    with open(path, "wb") as handle:
        with zipfile.ZipFile(handle, "w") as file:
            for name, pieces in records.items():
                entry = zipfile.ZipInfo(_ROOT + name)
                least = 0 if file.infolist() else _DIGEST_BYTES
                padding = least + -(_padding_start(entry, handle.tell()) + least + _ZIP64_EXTRA) % _ALIGNMENT
                entry.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
                with file.open(entry, "w", force_zip64=True) as record:
                    for piece in pieces:
                        record.write(bytes_of(weights[piece]) if isinstance(piece, str) else piece)
        checksums = struct.pack(f"<{len(records)}I", *(entry.CRC for entry in file.infolist()))
        handle.seek(_padding_start(file.infolist()[0], 0))
        handle.write(hashlib.sha256(checksums).digest()[:_DIGEST_BYTES])


def write_package(path: Path, files: dict[str, bytes]) -> None:
    """An AOTInductor package of these files and nothing else."""
    records = _STANDARD | {_PACKAGE + name: content for name, content in files.items()}
    _write_records(path, {name: [content] for name, content in records.items()}, {})


def _skeleton(graph: Graph) -> dict[str, bytes]:
    """What torch.export.save writes but for the weights' contents, each of which it would copy."""
    stubs = {name: torch.zeros(1) for name in graph.weights}
    buffer = io.BytesIO()
    with (
        SERIALIZING,
        failures_explained("saving the graph", "write that step with other operators, or use save_torchscript"),
    ):
        torch.export.save(Graph(graph.module, stubs, graph.ranges).to_exported(), buffer)
    with zipfile.ZipFile(buffer) as file:
        return {name.partition("/")[2]: file.read(name) for name in file.namelist()}


def serialized(graph: Graph) -> bytes:
    """A graph that has no weights, for a back end's record."""
    return _skeleton(graph)[_GRAPH]


def deserialized(record: bytes) -> Graph:
    vet_graph(record)
    with SERIALIZING:
        return Graph.from_exported(deserialize_program(record, {}))


def _embedded(archive: Archive) -> dict[str, tuple[str, int]]:
    """The record and the offset of each weight that a package's library holds, which need not be stored again."""
    places = {}
    for name, pieces in archive.package.items():
        offset = 0
        for piece in pieces:
            if isinstance(piece, bytes):
                offset += len(piece)
                continue
            if offset % _ALIGNMENT == 0:
                places[piece] = (_PACKAGE + name, offset)
            offset += archive.graph.weights[piece].nbytes
    return places


def write(path: PathLike, archive: Archive) -> None:
    skeleton, embedded = _skeleton(archive.graph), _embedded(archive)
    vet_graph(skeleton[_GRAPH])  # write nothing that we would refuse to read
    config = json.loads(skeleton[_WEIGHTS_CONFIG])
    records: dict[str, Pieces] = {name: [content] for name, content in skeleton.items()}
    for name, entry in config["config"].items():
        entry["tensor_meta"] = tensor_metadata(archive.graph.weights[name])
        records[_WEIGHTS + entry["path_name"]] = [] if name in embedded else [name]
    records[_WEIGHTS_CONFIG] = [json.dumps(config).encode()]
    manifest = {"format_version": FORMAT_VERSION, **archive.manifest}
    if not archive.package:
        manifest["weights"] = {name: _WEIGHTS + entry["path_name"] for name, entry in config["config"].items()}
    else:
        manifest["embedded"] = embedded
        manifest["checksums"] = {
            name: zlib.crc32(bytes_of(archive.graph.weights[name]))
            for name in embedded
            if name in archive.graph.weights
        }
        records = {name if name in _STANDARD else _ASIDE + name: pieces for name, pieces in records.items() if pieces}
        records.update({_PACKAGE + name: pieces for name, pieces in archive.package.items()})
    records[_SCHEMA] = [archive.schema.dumps().encode()]
    records[_MANIFEST] = [json.dumps(manifest).encode()]
    records.update({_RECORDS + name: [content] for name, content in archive.records.items()})
    with copying(archive.graph.weights.values()), replacing(path) as draft:
        _write_records(draft, records, archive.graph.weights)


class _Records:
    """The records of an open file. Whatever is wrong with them is damage."""

    def __init__(self, handle: io.BufferedReader, path: PathLike) -> None:
        self._path = path
        self.file = opened(handle, path)
        self._memory = self.file.memory()
        with self.damage_reported():
            self._zip = zipfile.ZipFile(handle)
        self.entries = {at.filename.partition("/")[2].removeprefix(_ASIDE): at for at in self._zip.infolist()}

    @contextlib.contextmanager
    def damage_reported(self) -> Iterator[None]:
        try:
            yield
        except (ExportError, MemoryError):
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # which is a seek to nowhere
                raise
            raise ExportError(f"{self._path} is truncated or damaged: {error}", hint="save or copy it again") from error

    def read(self, name: str) -> bytes:
        with self.damage_reported():
            return self._zip.read(self.entries[name])

    def start_of(self, name: str, offset: int, size: int) -> int:
        """Where in the file these bytes of a record are."""
        entry = self.entries[name]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{entry.filename} is compressed")
        signature, name_size, extra_size = struct.unpack_from("<4s22xHH", self._memory, entry.header_offset)
        if signature != b"PK\x03\x04":
            raise ValueError(f"{entry.filename} is not where the directory says")
        start = entry.header_offset + _LOCAL_HEADER + name_size + extra_size + offset
        if size < 0 or not 0 <= offset <= entry.file_size - size or start + size > len(self._memory):
            raise ValueError(f"{entry.filename} is too short")
        return start

    def extent(self, name: str) -> Extent:
        entry = self.entries[name]
        return Extent(self.start_of(name, 0, entry.file_size), entry.file_size, entry.CRC)

    def tensor(self, start: int, size: int) -> Tensor:
        return torch.frombuffer(self._memory[start : start + size], dtype=torch.uint8)


def _manifest(records: _Records, path: PathLike) -> dict[str, Any]:
    if _MANIFEST not in records.entries:
        raise ExportError(f"{path} is not a recexport file", hint="torch's own files open with torch's own loaders")
    manifest = json.loads(records.read(_MANIFEST))
    if (version := manifest.pop("format_version")) > FORMAT_VERSION:
        raise ExportError(
            f"{path} has format version {version}, from a newer recexport; this one reads up to {FORMAT_VERSION}",
            hint="upgrade recexport",
        )
    return manifest


def _check_fit(graph: Graph, schema: Schema) -> None:
    for node in graph.placeholders:
        if name := weight_name(node):
            weight, fake = graph.weights[name], value(node)
            if (weight.shape, weight.dtype) != (fake.shape, fake.dtype):
                raise ValueError(f"weight {name!r} does not fit the graph")
    if not all(port.name.isidentifier() and port.dtype.isidentifier() for port in (*schema.inputs, *schema.outputs)):
        raise ValueError("the schema has a name that is no identifier")


def _read(records: _Records, path: PathLike, verify_tables: bool) -> Archive:
    with records.damage_reported():
        manifest, schema = _manifest(records, path), Schema.loads(records.read(_SCHEMA))
        vet_graph(model := records.read(_GRAPH))
    embedded, checksums = manifest.pop("embedded", {}), manifest.pop("checksums", {})
    weights: dict[str, Tensor] = {}
    extents: dict[str, Extent] = {}
    in_place: set[str] = set()
    for name, record, dtype, sizes, _, _, device in saved_tensors(records.read(_WEIGHTS_CONFIG)):
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise ExportError(f"{path} has weights for {device}, which this machine lacks", hint="export on the CPU")
        with records.damage_reported():
            record, offset = embedded.get(name, (_WEIGHTS + record, 0))
            if not (size := math.prod(sizes) * dtype.itemsize):
                weights[name] = torch.empty(sizes, dtype=dtype, device=device)
                continue
            start = records.start_of(record, offset, size)
            # In format version 1, a package has one checksum for all its weights.
            extents[name] = Extent(start, size, checksums[name]) if name in checksums else records.extent(record)
        content = records.tensor(start, size)
        if records.file.address and device.type == "cpu" and start % _ALIGNMENT == 0:
            record_origin(content, name, records.file, extents[name])
            in_place.add(name)
        weights[name] = content.to(device, copy=start % _ALIGNMENT != 0).view(dtype).view(sizes)
    graph = Graph.from_exported(deserialize_program(model, weights))
    # `copying` verifies these later. A package of version 1 would be read whole for the sake of any one weight.
    trusted = set() if verify_tables else in_place & (gathered_weights(graph) | embedded.keys() - checksums.keys())
    with records.damage_reported():
        _check_fit(graph, schema)
        records.file.verify({extent: name for name, extent in extents.items() if name not in trusted})
    own = {name.removeprefix(_RECORDS): records.read(name) for name in records.entries if name.startswith(_RECORDS)}
    records.file.require_unchanged()
    return Archive(graph, schema, manifest, own)


def read(path: PathLike, verify_tables: bool = True) -> Archive:
    """Open a file. The weights are private mappings of it: processes share its pages until one of them writes."""
    with open(path, "rb") as handle, SERIALIZING:
        if not b"PK".startswith(handle.read(2)):
            raise ExportError(f"{path} is not a recexport file")
        try:
            return _read(_Records(handle, path), path, verify_tables)
        except (ExportError, OSError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise ExportError(
                f"torch {torch.__version__} could not open the graph in {path}: {type(error).__name__}: {error}",
                hint="its checksum is right, so run `recexport doctor`, or use the torch that saved it",
            ) from error
