"""Our files: a standard .pt2 whose weights are aligned, uncompressed records that `read` maps. See docs/files.md."""

import contextlib
import io
import json
import mmap
import os
import secrets
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import recexport.ops.vbe  # noqa: F401
from recexport.batch.schema import SCHEMA_FILE, Schema
from recexport.graph import Graph
from recexport.internals import deserialize_program, saved_tensors, tensor_metadata
from recexport.ops.errors import ExportError

FORMAT_VERSION = 1
PathLike = str | os.PathLike[str]

_ROOT = "model/"
_SCHEMA, _MANIFEST = f"extra/{SCHEMA_FILE}", "extra/recexport_manifest.json"
_GRAPH, _WEIGHTS, _WEIGHTS_CONFIG = "models/model.json", "data/weights/", "data/weights/model_weights_config.json"
_RECORDS = "recexport/"
_ALIGNMENT, _LOCAL_HEADER, _ZIP64_EXTRA = 64, 30, 20


@dataclass
class Archive:
    graph: Graph
    schema: Schema
    manifest: dict[str, Any] = field(default_factory=dict)
    records: dict[str, bytes] = field(default_factory=dict)  # a back end's own, such as its native code


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A path to write, which takes the place of `path` only once it is whole and on the disk."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{secrets.token_hex(6)}.{target.name[-100:]}")
    try:
        yield draft
        with open(draft, "rb") as file:
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode & 0o777)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def write_record(file: zipfile.ZipFile, name: str, content: Any) -> None:
    """Append a record whose content starts at a multiple of the alignment."""
    entry = zipfile.ZipInfo(name)
    assert file.fp is not None
    padding = -(file.fp.tell() + _LOCAL_HEADER + len(name.encode()) + 4 + _ZIP64_EXTRA) % _ALIGNMENT
    entry.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    with file.open(entry, "w", force_zip64=True) as record:
        record.write(content)


def _skeleton(graph: Graph) -> dict[str, bytes]:
    """What torch.export.save writes but for the weights' contents, each of which it would copy."""
    stubs = {name: torch.zeros(1) for name in graph.weights}
    buffer = io.BytesIO()
    torch.export.save(Graph(graph.module, stubs, graph.ranges).to_exported(), buffer)
    with zipfile.ZipFile(buffer) as file:
        return {name.partition("/")[2]: file.read(name) for name in file.namelist()}


def write(path: PathLike, archive: Archive) -> None:
    records: dict[str, Any] = _skeleton(archive.graph)
    config = json.loads(records[_WEIGHTS_CONFIG])
    weights = {}
    for name, entry in config["config"].items():
        entry["tensor_meta"] = tensor_metadata(archive.graph.weights[name])
        weights[_WEIGHTS + entry["path_name"]] = archive.graph.weights[name]
    records[_WEIGHTS_CONFIG] = json.dumps(config).encode()
    records[_SCHEMA] = archive.schema.dumps().encode()
    records[_MANIFEST] = json.dumps({"format_version": FORMAT_VERSION, **archive.manifest}).encode()
    records.update({_RECORDS + name: content for name, content in archive.records.items()})
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as file:
        for name, content in records.items():
            if name in weights:
                content = weights[name].cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            write_record(file, _ROOT + name, content)


def _mapped(memory: mmap.mmap, entry: zipfile.ZipInfo, dtype: torch.dtype) -> Tensor:
    if entry.compress_type != zipfile.ZIP_STORED:
        raise ValueError(f"{entry.filename} is compressed")
    if not entry.file_size:
        return torch.empty(0, dtype=dtype)
    name_size, extra_size = struct.unpack_from("<HH", memory, entry.header_offset + _LOCAL_HEADER - 4)
    start = entry.header_offset + _LOCAL_HEADER + name_size + extra_size
    found = torch.frombuffer(memory, dtype=torch.uint8, count=entry.file_size, offset=start)
    return (found.clone() if start % dtype.itemsize else found).view(dtype)


def _read(file: zipfile.ZipFile, memory: mmap.mmap, path: PathLike) -> Archive:
    entries = {entry.filename.partition("/")[2]: entry for entry in file.infolist()}
    if _MANIFEST not in entries:
        raise ExportError(f"{path} is not a recexport file", hint="torch's own files open with torch's own loaders")
    manifest = json.loads(file.read(entries[_MANIFEST]))
    if (version := manifest.pop("format_version")) > FORMAT_VERSION:
        raise ExportError(
            f"{path} has format version {version}, from a newer recexport; this one reads up to {FORMAT_VERSION}",
            hint="upgrade recexport",
        )
    weights = {
        name: _mapped(memory, entries[_WEIGHTS + record], dtype).as_strided(sizes, strides, offset).to(device)
        for name, record, dtype, sizes, strides, offset, device in saved_tensors(file.read(entries[_WEIGHTS_CONFIG]))
    }
    graph = Graph.from_exported(deserialize_program(file.read(entries[_GRAPH]), weights))
    records = {name.removeprefix(_RECORDS): file.read(at) for name, at in entries.items() if name.startswith(_RECORDS)}
    return Archive(graph, Schema.loads(file.read(entries[_SCHEMA])), manifest, records)


def read(path: PathLike) -> Archive:
    """The weights are private mappings of the file: processes share its pages until one of them writes."""
    with open(path, "rb") as handle:
        start = handle.read(4)
        if len(start) == 4 and not start.startswith(b"PK"):
            raise ExportError(f"{path} is not a recexport file")
        try:
            with zipfile.ZipFile(handle) as file:
                return _read(file, mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_COPY), path)
        except ExportError:
            raise
        except Exception as error:
            raise ExportError(f"{path} is truncated or damaged: {error}", hint="save or copy it again") from error
