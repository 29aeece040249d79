"""The last step of `export`: the program must answer its own example, and warn of sizes that it has narrowed."""

import warnings
from collections.abc import Sequence

from recexport.ops.errors import ExportError, InputError
from recexport.runtime.program import Program
from recexport.verification.selfcheck import has_values, without_side_effects


def confirm_sizes(program: Program, args: Sequence[object], kwargs: dict[str, object]) -> None:
    """Call `program` on the example as a user would, and raise `ExportError` if it refuses."""
    try:
        inputs = program.flatten(*args, **kwargs)
        if has_values(program._graph, inputs):
            with without_side_effects():
                program(*args, **kwargs)
    except InputError as error:
        raise ExportError(
            f"the program would refuse its own example: {error}",
            hint="check that the model runs on the example. If it does, it may broadcast one row whose count comes "
            "from the data, which a trace takes for the other operand's: take that row as x[0]",
        ) from None
    for note in program._schema.narrowed:
        warnings.warn(f"the program takes fewer sizes than the model may: {note}", stacklevel=4)
