"""AOTInductor: one library, which runs on weights that we lend it, or alone once they are appended to it."""

import copy
import json
import platform
import re
import struct
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export.passes import move_to_device_pass

from recexport.backends.aoti.guards import encoded, guard_checks, guarded, on_dimensions
from recexport.backends.aoti.internals import compile_library
from recexport.backends.aoti.recurrent import with_scans
from recexport.backends.aoti.runner import open_package
from recexport.backends.aoti.shims import pack_linears, sum_bags
from recexport.backends.aoti.source import input_checks
from recexport.backends.aoti.variances import with_wide_variances
from recexport.backends.base import Executable, Job, Settings, refuse_native_precisions
from recexport.backends.devices import aligned
from recexport.backends.split.hints import tuned
from recexport.backends.split.internals import forget_guards, unchecked_bounds
from recexport.batch.names import quotable
from recexport.batch.schema import SCHEMA_FILE, Schema, dtype_name
from recexport.files import archive
from recexport.internals import computing_fakes
from recexport.ir.graph import Graph
from recexport.ir.nodes import shape_of, value, weight_name
from recexport.ir.partition import Run
from recexport.ir.size_rules import size_rules, traced_size_rules
from recexport.ops.errors import ExportError
from recexport.ops.gpu.descriptor import ALIGNMENT
from recexport.passes.canonicalize.unify_sizes import unify_sizes
from recexport.passes.fold_constants import Derivation, split_constants
from recexport.passes.pipeline import run_passes
from recexport.passes.precision import set_precision

aten = torch.ops.aten

_BUILD, _FILES, _EXTRAS = "aoti/build.json", "aoti/files/", "aoti/constants/"
_DERIVATION = "aoti/derivation.json"
_INSTRUCTION_SETS = re.compile(r"\b(?:s?sse|avx|amx|fma|f16c|bmi|gfni|vaes|vpclmul|asimd|sve|sme|i8mm|bf16)\w*")


def _machine(device: torch.device) -> dict[str, Any]:
    """What compiled code depends on. It runs where the build is the same, and there are at least these features."""
    cpuinfo = Path("/proc/cpuinfo")
    features = _INSTRUCTION_SETS.findall(cpuinfo.read_text().partition("\n\n")[0]) if cpuinfo.exists() else []
    build = f"torch {torch.__version__} on {platform.system()} {platform.machine()}"
    if device.type == "cuda":
        build += " with CUDA capability {}.{}".format(*torch.cuda.get_device_capability(device))
    features.append(torch.backends.cpu.get_cpu_capability().lower())
    return {"build": build, "features": sorted(set(features)), "wide_indices": device.type == "cuda"}


def _mismatch(built: dict[str, Any], here: dict[str, Any]) -> str | None:
    if built["build"] != here["build"]:
        return f"{built['build']}, and this is {here['build']}"
    if here["wide_indices"] and not built.get("wide_indices"):
        return "a GPU by an earlier recexport, whose 32-bit indices overflow on a large batch"
    missing = sorted(set(built["features"]) - set(here["features"]))
    return f"a CPU with {', '.join(missing)}, which this one lacks" if missing else None


def _on_device(graph: Graph, device: str | None) -> Graph:
    """`graph`, moved. If some of it is on that kind of device already, only that part moves."""
    if device is None:
        return graph
    wanted = torch.device(device)
    own = {value(node).device for node in graph.placeholders if value(node).device.type == wanted.type}
    if own and (wanted.index is None or wanted.type == "cpu" or own == {wanted}):
        return graph
    program = graph.to_exported()
    program._state_dict = copy.copy(program.state_dict)
    return Graph.from_exported(move_to_device_pass(program, dict.fromkeys(map(str, own), device) or device))


def _on_gpu(record: bytes, index: int | None) -> bytes:
    """torch's JSON of a graph, with each GPU's number replaced. None stands for the current GPU."""

    def moved(entry: dict[str, Any]) -> dict[str, Any]:
        return entry | {"index": index} if entry.get("type") == "cuda" else entry

    return json.dumps(json.loads(record, object_hook=moved)).encode()


def _standalone(graph: Graph, precision: str) -> Graph:
    """A copy in this precision, with its assertions on the CPU. A portable program has no stage to see to either."""
    refuse_native_precisions(precision)
    graph = graph.copy()
    set_precision(graph, precision)
    # An assertion that fails on a GPU ends the process's use of it.
    for node in graph.calls(aten._assert_async.msg):
        if not value(node.args[0]).is_cpu:
            node.update_arg(0, graph.call(node, aten._to_copy.default, node.args[0], device=torch.device("cpu")))
    return graph


def _with_attributes(graph: Graph) -> tuple[fx.GraphModule, dict[str, str]]:
    """The graph as a module that holds its weights, and which weight each attribute stands for."""
    graph, names, seen = graph.copy(), {}, set()
    module: nn.Module = graph.module
    for node in graph.placeholders:
        fake = value(node)
        if (name := weight_name(node)) is None:
            with computing_fakes(graph.fake_mode):
                node.meta["val"] = fake if fake.is_contiguous() else fake.new_empty(fake.shape)
            continue
        weight = graph.weights[name]
        # Inductor takes a constant's whole storage, and merges constants that share one.
        storage = weight.untyped_storage()
        if not weight.is_contiguous() or storage.nbytes() != weight.nbytes or storage.data_ptr() in seen:
            weight = weight.new_empty(weight.shape)
        seen.add(storage.data_ptr())
        names[node.name] = name
        module.register_buffer(node.name, weight.detach())
        with graph.module.graph.inserting_after(graph.placeholders[-1]):
            attribute = graph.module.graph.get_attr(node.name)
        node.replace_all_uses_with(attribute)
        graph.module.graph.erase_node(node)
    graph.module.recompile()
    return graph.module, names


def _compile(graph: Graph, device: torch.device, schema: Schema | None) -> dict[str, bytes]:
    """The records of a compiled graph. Its inputs are checked against `schema`, or for a stage against the trace."""
    graph = with_wide_variances(with_scans(graph))
    forget_guards((general := graph.copy()).fake_mode, graph.ranges)
    try:
        return _records(general, device, schema, [])
    except ExportError:
        # Some graphs trace only under a bound, as `x[:, -1:] * x` does under a length of at least 1.
        if not (bounds := unchecked_bounds(graph.fake_mode, graph.ranges)):
            raise
    return _records(graph.copy(), device, schema, bounds)


def _records(graph: Graph, device: torch.device, schema: Schema | None, bounds: list[sympy.Basic]) -> dict[str, bytes]:
    """It changes `graph`. The `bounds` are guards of the code, beside those that Inductor adds."""
    notes = run_passes(graph, [sum_bags, pack_linears])
    unify_sizes(graph)  # Inductor traces again, and any pass may have merged the operands of two reads
    derivation = split_constants(graph)
    for part in graph.module.modules():  # Inductor pastes each message, which may be the user's, into C++
        for node in Graph(part, {}).calls(aten._assert_async.msg):  # type: ignore[arg-type]
            node.update_arg(1, quotable(str(node.args[1])))
        part.recompile()  # type: ignore[operator]
    module, names = _with_attributes(graph)
    inputs = {node.name: value(node) for node in module.graph.nodes if node.op == "placeholder"}
    if schema is None:
        checks = input_checks(inputs, traced_size_rules({n.name: shape_of(n) for n in graph.inputs}, graph.ranges))
    else:
        checks = input_checks(
            {port.name: fake for port, fake in zip(schema.inputs, inputs.values())}, size_rules(schema)
        )
    assumed = on_dimensions(bounds, [fake.shape for fake in inputs.values()])
    files, constants, added = compile_library(module, list(inputs.values()), checks + guard_checks(assumed))
    # An operator that the library calls through torch takes its device from a JSON file.
    records = {_FILES + name: _on_gpu(data, None) if name.endswith(".json") else data for name, data in files.items()}
    entries = []
    for constant in constants:
        tensor = constant.tensor
        entries.append(
            {
                "name": constant.name,
                "weight": names.get(constant.name),
                "size": constant.size,
                "dtype": dtype_name(tensor.dtype),
                "shape": list(tensor.shape),
                "device": tensor.device.type,
            }
        )
        if constant.name not in names:  # one of Inductor's own
            records[_EXTRAS + constant.name] = bytes(archive.bytes_of(tensor))
    build = {**_machine(device), "constants": entries, "notes": notes}
    if guards := assumed + added:
        build["guards"] = list(map(encoded, guards))
        notes.append(f"A batch runs in torch, uncompiled, unless {' and '.join(map(str, guards))}")
    if derivation.names:
        # Saved with the code, which then does not depend on what the passes of a later version would do.
        records[_DERIVATION] = archive.serialized(derivation.graph)
        build["derivation"] = {"sources": derivation.sources, "names": derivation.names}
    return records | {_BUILD: json.dumps(build).encode()}


class AotiExecutable(Executable):
    """A graph as one AOTInductor library. It applies `settings.precision` only to a portable program."""

    @classmethod
    def compile(cls, job: Job) -> Executable:
        return cls(job.graph, job.settings, job.saved, None if job.stage else job.schema)

    def __init__(
        self, graph: Graph, settings: Settings, saved: dict[str, bytes] | None = None, schema: Schema | None = None
    ) -> None:
        graph = _on_device(graph, settings.device)
        graph = _standalone(graph, settings.precision) if settings.portable else graph
        self._input_devices = [value(node).device for node in graph.inputs]
        devices = [value(node).device for node in graph.placeholders]
        self._device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        if saved and (reason := _mismatch(json.loads(saved[_BUILD]), _machine(self._device))):
            warnings.warn(f"rebuilding a program from its graph: it was compiled for {reason}", stacklevel=2)
            saved = None
        if schema is not None and not saved:  # a stage has its hints from the cut
            graph, _, _ = tuned(graph, schema, settings.max_batch, settings.max_length)
        self._records = dict(saved) if saved else _compile(graph, self._device, schema)
        build = json.loads(self._records[_BUILD])
        self._constants: list[dict[str, Any]] = build["constants"]
        self._notes: list[str] = build.get("notes", [])
        self._guards: list[Any] = build.get("guards", [])
        self._plain = Graph(graph.module, {}) if self._guards else None
        self._derivation = None
        if "derivation" in build:
            record = _on_gpu(self._records[_DERIVATION], self._device.index)
            self._derivation = Derivation(archive.deserialized(record), **build["derivation"])
        self._files = {
            name.removeprefix(_FILES): data for name, data in self._records.items() if name.startswith(_FILES)
        }

    def _derived(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._derivation(weights) if self._derivation else {}

    def _device_of(self, entry: dict[str, Any]) -> torch.device:
        """The code goes to this process's GPU, whose number may not be that of the one it was compiled on."""
        return self._device if entry["device"] != "cpu" else torch.device("cpu")

    def _constant(self, entry: dict[str, Any], weights: dict[str, Tensor]) -> Tensor:
        dtype = getattr(torch, entry["dtype"])
        if entry["weight"] is None:
            content = torch.tensor(bytearray(self._records[_EXTRAS + entry["name"]]), dtype=torch.uint8)
            return content.view(dtype).view(entry["shape"]).to(self._device_of(entry))
        weight = weights[entry["weight"]]
        if (weight.dtype, list(weight.shape)) != (dtype, entry["shape"]):
            raise ValueError(f"weight {entry['weight']!r} must be {entry['dtype']}, of shape {entry['shape']}")
        return aligned(weight.detach().to(self._device_of(entry)).contiguous(), ALIGNMENT)

    def bind(self, weights: dict[str, Tensor]) -> Run:
        held = weights | self._derived(weights)
        constants = {entry["name"]: self._constant(entry, held) for entry in self._constants}
        run = open_package(self._files, self._device, constants)
        devices = None if self._device.type == "cpu" else self._input_devices
        if self._plain is not None:
            run = guarded(run, self._guards, self._plain, weights)

        def call(*inputs: Tensor) -> Sequence[Tensor]:
            return run(*(inputs if devices is None else map(Tensor.to, inputs, devices)))

        return call

    def records(self, weights: dict[str, Tensor]) -> dict[str, bytes]:
        return dict(self._records)

    def package(self, weights: dict[str, Tensor], schema: Schema) -> dict[str, archive.Pieces]:
        """The files of a package that torch loads alone: the library with its weights, and the schema as metadata."""
        files: dict[str, archive.Pieces] = {}
        for name, content in self._files.items():
            if name.endswith(".so"):
                files[name] = self._with_weights(content, weights)
            elif name.endswith("metadata.json"):
                files[name] = [json.dumps({**json.loads(content), SCHEMA_FILE: schema.dumps()}).encode()]
            else:
                files[name] = [content]
        return files

    def _with_weights(self, library: bytes, weights: dict[str, Tensor]) -> archive.Pieces:
        """The library ends with a magic number, and holds it once more after the size of what is appended."""
        code, magic, pieces = library[:-8], library[-8:], []
        derived = {name: bytes(archive.bytes_of(weight)) for name, weight in self._derived(weights).items()}
        for entry in self._constants:
            name = entry["weight"]
            piece = self._records[_EXTRAS + entry["name"]] if name is None else derived.get(name, name)
            pieces += [piece, bytes(entry["size"] - (len(piece) if isinstance(piece, bytes) else weights[name].nbytes))]
        before, after = code.split(struct.pack("q", 8) + magic)
        spare = b"" if pieces else bytes(8)  # by what is appended, a library knows that it runs alone
        size = sum(entry["size"] for entry in self._constants) + len(spare) + 8
        return [before + struct.pack("q", size) + magic + after, *pieces, spare + magic]

    def explain(self) -> list[str]:
        folded = len(self._derivation.names) if self._derivation else 0
        weights = f"reads {len(self._constants) - folded} weights in place, and {folded} that are computed from others"
        return [f"AOTInductor runs the graph on {self._device}, and {weights}", *self._notes]
