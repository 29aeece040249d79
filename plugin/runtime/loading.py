"""Opening a saved program, and pickling a program as its file."""

import copyreg
import tempfile
from pathlib import Path
from typing import Any

from recexport.backends.base import Settings
from recexport.files import archive
from recexport.files.atomic import PathLike
from recexport.runtime.compiled import CompiledProgram
from recexport.runtime.program import Program
from recexport.runtime.runnable import Runnable


def load(path: PathLike, *, verify_tables: bool = True) -> Program | CompiledProgram:
    """Open a file that `save` wrote. It needs no model code, and maps the weights rather than copying them.

    verify_tables: False leaves the tables unread, and their checksums unchecked until a save or another copy.

    A file that Inductor or TensorRT compiled holds native code: trust it as you would a program.
    """
    program: Program | CompiledProgram
    with archive.SERIALIZING:
        found = archive.read(path, verify_tables)
        if "compiled" in found.manifest:
            settings = Settings(**found.manifest["compiled"])
            program = CompiledProgram(found.graph, found.schema, settings, found.records)
        else:
            program = Program(found.graph, found.schema, is_portable=found.manifest["portable"])
    # The mapping is private, so a new row costs a copy of its page alone.
    program._owned = {name for name, weight in found.graph.weights.items() if weight.is_contiguous()}
    return program


def from_bytes(content: bytes) -> Program | CompiledProgram:
    """Load a file's content. Pickles name this function, so it must keep its name and module."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        return load(file.name)


def _reduce(program: Runnable) -> tuple[Any, ...]:
    with tempfile.TemporaryDirectory() as folder:
        program.save(path := Path(folder, "program.pt2"))
        return from_bytes, (path.read_bytes(),)


copyreg.pickle(Program, _reduce)
copyreg.pickle(CompiledProgram, _reduce)
