"""A readable report on a program."""

from collections.abc import Iterator, Mapping, Sequence

from recexport.batch.schema import Port, Schema
from recexport.ir.graph import Graph
from recexport.ir.lookups import Lookup
from recexport.ir.printing import operator_counts
from recexport.ops.tables.layout import Table

_MOST_NAMES = 8


def _some(names: Sequence[str]) -> str:
    more = f", and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def describe_port(port: Port) -> str:
    line = f"{port.name}: {port.dtype}[{', '.join('?' if size is None else str(size) for size in port.shape)}]"
    if port.role != "values" and not port.id_limits:
        return line
    keys = port.keys or list(port.id_limits)
    return f"{line}  {_some([f'{key} < {port.id_limits[key]}' if key in port.id_limits else key for key in keys])}"


def _table(table: Table, readers: list[str]) -> Iterator[str]:
    pruned = f", pruned from {table.pruning.ids} ids" if table.pruning else ""
    yield f"  {table.name}: {table.rows} x {table.dim} {table.format}{pruned}; {_some(readers)}"
    for shard in table.shards:
        if shard.placement:
            rows, columns = shard.first_row + shard.rows, shard.first_column + shard.dim
            yield f"    rows {shard.first_row}:{rows}, columns {shard.first_column}:{columns} on {shard.placement}"


def _lookups(graph: Graph) -> Iterator[str]:
    for node in graph.lookups():
        layout = Lookup.of(node).layout
        yield f"{node.name}: {len(layout.features)} features of {len(layout.tables)} tables, fused in one node"
        readers: dict[int, list[str]] = {}
        for feature in layout.features:
            how = "sequence" if feature.pooling == "none" else feature.pooling
            readers.setdefault(feature.table, []).append(f"{layout.keys[feature.key]} ({how})")
        for index, table in enumerate(layout.tables):
            yield from _table(table, readers.get(index, []))


def format_sections(sections: Mapping[str, Sequence[str]]) -> str:
    """Each title over its indented lines. A section without lines is left out."""
    return "\n".join(
        f"{title}\n" + "".join(f"  {line}\n" for line in lines) for title, lines in sections.items() if lines
    )


def explain(
    graph: Graph, schema: Schema, compiled: Sequence[str] = (), passes: Sequence[str] = (), checks: Sequence[str] = ()
) -> str:
    calls = [node.target for node in graph.nodes if node.op == "call_function"]
    weight_bytes = sum(weight.nbytes for weight in graph.weights.values())
    sections = {
        "Inputs": [
            *map(describe_port, schema.inputs),
            f"A bad id is {'skipped' if schema.on_bad_id == 'skip' else 'refused'}.",
        ],
        "Sizes": list(schema.size_notes()),
        "Outputs": [describe_port(port) for port in schema.outputs],
        "Lookups": list(_lookups(graph)),
        "Graph": [f"{len(calls)} calls: {operator_counts(calls)}", f"{weight_bytes / 1e6:,.2f} MB of weights"],
        "Self-check": list(checks),
        "Passes": list(passes),
        "Execution": list(compiled) or ["Each operator runs in torch, one at a time. compile() is the fast way."],
    }
    return format_sections(sections)
