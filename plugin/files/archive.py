"""Our files: a standard .pt2 whose weights are aligned, uncompressed records that `read` maps. See docs/files.md."""

import io
import json
import math
import mmap
import struct
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import recexport.ops.vbe  # noqa: F401
from recexport.batch.schema import SCHEMA_FILE, Schema
from recexport.files.atomic import PathLike, replacing
from recexport.files.vetting import vet_graph
from recexport.internals import deserialize_program, saved_tensors, tensor_metadata
from recexport.ir.graph import Graph
from recexport.ir.nodes import value, weight_name
from recexport.ir.source import failures_explained
from recexport.ops.errors import ExportError

FORMAT_VERSION = 1
Pieces = list[bytes | str]  # a record's content, in which a string stands for the weight of that name

_ROOT = "model/"
_SCHEMA, _MANIFEST = f"extra/{SCHEMA_FILE}", "extra/recexport_manifest.json"
_GRAPH, _WEIGHTS, _WEIGHTS_CONFIG = "models/model.json", "data/weights/", "data/weights/model_weights_config.json"
_RECORDS, _PACKAGE = "recexport/", "data/aotinductor/model/"
# torch's loader of packages would read the tables a second time, for any graph that it found in the usual place.
_ASIDE = "program/"
_STANDARD = {"archive_format": b"pt2", "archive_version": b"0", "byteorder": b"little", ".data/version": b"6\n"}
_ALIGNMENT, _LOCAL_HEADER, _ZIP64_EXTRA = 64, 30, 20


@dataclass
class Archive:
    graph: Graph
    schema: Schema
    manifest: dict[str, Any] = field(default_factory=dict)
    records: dict[str, bytes] = field(default_factory=dict)  # a back end's own, such as its native code
    package: dict[str, Pieces] = field(default_factory=dict)  # to write: the files that AOTInductor's loader opens


def bytes_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, without a copy."""
    flat = tensor.detach().cpu().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy().data


def _write_records(path: Path, records: dict[str, Pieces], weights: dict[str, Tensor]) -> None:
    """Write a zip file in which each record's content starts at a multiple of the alignment."""
    with open(path, "wb") as handle, zipfile.ZipFile(handle, "w") as file:
        for name, pieces in records.items():
            entry = zipfile.ZipInfo(_ROOT + name)
            padding = -(handle.tell() + _LOCAL_HEADER + len(entry.filename.encode()) + 4 + _ZIP64_EXTRA) % _ALIGNMENT
            entry.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with file.open(entry, "w", force_zip64=True) as record:
                for piece in pieces:
                    record.write(bytes_of(weights[piece]) if isinstance(piece, str) else piece)


def write_package(path: Path, files: dict[str, bytes]) -> None:
    """An AOTInductor package of these files and nothing else."""
    records = _STANDARD | {_PACKAGE + name: content for name, content in files.items()}
    _write_records(path, {name: [content] for name, content in records.items()}, {})


def _skeleton(graph: Graph) -> dict[str, bytes]:
    """What torch.export.save writes but for the weights' contents, each of which it would copy."""
    stubs = {name: torch.zeros(1) for name in graph.weights}
    buffer = io.BytesIO()
    with failures_explained("saving the graph", "write that step with other operators, or use save_torchscript"):
        torch.export.save(Graph(graph.module, stubs, graph.ranges).to_exported(), buffer)
    with zipfile.ZipFile(buffer) as file:
        return {name.partition("/")[2]: file.read(name) for name in file.namelist()}


def serialized(graph: Graph) -> bytes:
    """A graph that has no weights, for a back end's record."""
    return _skeleton(graph)[_GRAPH]


def deserialized(record: bytes) -> Graph:
    vet_graph(record)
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
    if archive.package:
        manifest["embedded"] = embedded
        records = {name if name in _STANDARD else _ASIDE + name: pieces for name, pieces in records.items() if pieces}
        records.update({_PACKAGE + name: pieces for name, pieces in archive.package.items()})
    records[_SCHEMA] = [archive.schema.dumps().encode()]
    records[_MANIFEST] = [json.dumps(manifest).encode()]
    records.update({_RECORDS + name: [content] for name, content in archive.records.items()})
    with replacing(path) as draft:
        _write_records(draft, records, archive.graph.weights)


def _mapped(memory: mmap.mmap, entry: zipfile.ZipInfo, offset: int, dtype: torch.dtype, sizes: list[int]) -> Tensor:
    size = math.prod(sizes) * dtype.itemsize
    if entry.compress_type != zipfile.ZIP_STORED:
        raise ValueError(f"{entry.filename} is compressed")
    if not 0 <= offset <= entry.file_size - size:
        raise ValueError(f"{entry.filename} is too short")
    if not size:
        return torch.empty(sizes, dtype=dtype)
    signature, name_size, extra_size = struct.unpack_from("<4s22xHH", memory, entry.header_offset)
    if signature != b"PK\x03\x04":
        raise ValueError(f"{entry.filename} is not where the directory says")
    start = entry.header_offset + _LOCAL_HEADER + name_size + extra_size + offset
    found = torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=start)
    return (found.clone() if start % _ALIGNMENT else found).view(dtype).view(sizes)


def _read(file: zipfile.ZipFile, memory: mmap.mmap, path: PathLike) -> Archive:
    entries = {entry.filename.partition("/")[2].removeprefix(_ASIDE): entry for entry in file.infolist()}
    if _MANIFEST not in entries:
        raise ExportError(f"{path} is not a recexport file", hint="torch's own files open with torch's own loaders")
    manifest = json.loads(file.read(entries[_MANIFEST]))
    if (version := manifest.pop("format_version")) > FORMAT_VERSION:
        raise ExportError(
            f"{path} has format version {version}, from a newer recexport; this one reads up to {FORMAT_VERSION}",
            hint="upgrade recexport",
        )
    weights, embedded = {}, manifest.pop("embedded", {})
    for name, record, dtype, sizes, _, _, device in saved_tensors(file.read(entries[_WEIGHTS_CONFIG])):
        record, offset = embedded.get(name, (_WEIGHTS + record, 0))
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise ExportError(f"{path} has weights for {device}, which this machine lacks", hint="export on the CPU")
        weights[name] = _mapped(memory, entries[record], offset, dtype, sizes).to(device)
    vet_graph(model := file.read(entries[_GRAPH]))
    graph = Graph.from_exported(deserialize_program(model, weights))
    for node in graph.placeholders:
        if (held := weight_name(node)) and (graph.weights[held].shape, graph.weights[held].dtype) != (
            value(node).shape,
            value(node).dtype,
        ):
            raise ValueError(f"weight {held!r} does not fit the graph")
    schema = Schema.loads(file.read(entries[_SCHEMA]))
    if not all(port.name.isidentifier() and port.dtype.isidentifier() for port in (*schema.inputs, *schema.outputs)):
        raise ValueError("the schema has a name that is no identifier")
    records = {name.removeprefix(_RECORDS): file.read(at) for name, at in entries.items() if name.startswith(_RECORDS)}
    return Archive(graph, schema, manifest, records)


def read(path: PathLike) -> Archive:
    """Open a file. The weights are private mappings of it: processes share its pages until one of them writes."""
    with open(path, "rb") as handle:
        if not b"PK".startswith(handle.read(2)):
            raise ExportError(f"{path} is not a recexport file")
        try:
            with zipfile.ZipFile(handle) as file:
                return _read(file, mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_COPY), path)
        except (ExportError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise ExportError(f"{path} is truncated or damaged: {error}", hint="save or copy it again") from error
