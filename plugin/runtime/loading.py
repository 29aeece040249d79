"""`load`: open a saved program."""

from recexport.backends.base import Settings
from recexport.files import archive
from recexport.files.atomic import PathLike
from recexport.runtime.compiled import CompiledProgram
from recexport.runtime.program import Program


def load(path: PathLike) -> Program | CompiledProgram:
    """Open a file that `save` wrote. It needs no model code, and maps the weights rather than reading them.

    A compiled file holds native code: trust it as you would a program.
    """
    found = archive.read(path)
    program: Program | CompiledProgram
    if "compiled" in found.manifest:
        program = CompiledProgram(found.graph, found.schema, Settings(**found.manifest["compiled"]), found.records)
    else:
        program = Program(found.graph, found.schema, is_portable=found.manifest["portable"])
    # The mapping is private, so a new row costs a copy of its page alone.
    program._owned = {name for name, weight in found.graph.weights.items() if weight.is_contiguous()}
    return program
