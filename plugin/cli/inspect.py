"""`recexport inspect`."""

import argparse
import json
import os

from recexport.batch.schema import Schema, dtype_name
from recexport.cli.artifacts import kind_of, open_artifact
from recexport.cli.console import CommandError, Outcome, step
from recexport.files import archive
from recexport.files.records import torch_note
from recexport.ir.graph import Graph
from recexport.ir.lookups import Lookup
from recexport.runtime.explain import describe_port, explain, format_sections
from recexport.testing import snapshot


def _ports(schema: Schema) -> dict[str, object]:
    found = json.loads(schema.dumps())
    return {name: found[name] for name in ("inputs", "outputs", "sizes", "on_bad_id", "expand_sequences")}


def _listed(schema: Schema) -> str:
    sides = {"Inputs": schema.inputs, "Outputs": schema.outputs}
    return format_sections({title: list(map(describe_port, ports)) for title, ports in sides.items()})


def _contents(graph: Graph) -> dict[str, object]:
    layouts = [Lookup.of(node).layout for node in graph.lookups()]
    tables = dict.fromkeys(table for layout in layouts for table in layout.tables)
    return {
        "tables": [{name: getattr(table, name) for name in ("name", "rows", "dim", "format")} for table in tables],
        "weights": [
            {"name": name, "dtype": dtype_name(held.dtype), "shape": held.shape, "bytes": held.nbytes}
            for name, held in graph.weights.items()
        ],
    }


def _pt2(options: argparse.Namespace) -> tuple[str, str, dict[str, object]]:
    """Describe a .pt2 file. Without --load, none of its code runs."""
    found = archive.read(options.file)
    settings, portable = found.manifest.get("compiled"), found.manifest["portable"]
    format = ("aoti" if portable else "compiled") if settings else ("portable" if portable else "program")
    if settings and options.load:
        with step(f"Loading {options.file}"):
            text = open_artifact(options.file).explain()  # type: ignore[union-attr]
    else:
        chosen = ", ".join(f"{name}={value}" for name, value in (settings or {}).items() if value not in (None, []))
        how = [f"Compiled with {chosen}.", "--load says what runs where."] if settings else []
        how += [f"Not wholly native: {note}"] if (note := torch_note(options.file)) else []
        text = explain(found.graph, found.schema, how)
    data = {**_ports(found.schema), **_contents(found.graph), "compiled": settings, "explanation": text}
    if options.graph:
        calls = snapshot(found.graph).splitlines()
        data["graph"] = calls
        text += "\n" + format_sections({"Calls": calls})
    return format, text, data


def run(options: argparse.Namespace) -> Outcome:
    if (format := kind_of(options.file)) == "pt2":
        format, text, data = _pt2(options)
    elif options.graph:
        raise CommandError(f"--graph reads .pt2 files, and {options.file} is in the format {format}")
    else:
        schema = open_artifact(options.file)._schema
        text, data = _listed(schema), _ports(schema)
    size = os.path.getsize(options.file)
    title = f"{options.file}: {format}, {size / 1e6:,.2f} MB"
    return Outcome(f"{title}\n\n{text}", {"path": options.file, "format": format, "bytes": size, **data})
