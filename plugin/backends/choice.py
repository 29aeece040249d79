"""Which back end compiles a graph."""

from recexport.backends.settings import Executable, Settings
from recexport.batch.schema import Schema
from recexport.graph import Graph


def build(graph: Graph, schema: Schema, settings: Settings, saved: dict[str, bytes] | None = None) -> Executable:
    """`graph` is left as it is. `saved` holds the records of the same compilation, when it comes from a file."""
    from recexport.backends.native.executable import NativeExecutable

    return NativeExecutable(graph, schema.shared_rows, settings.precision, saved)
