"""The last step of `export`: the program must answer its own example, and warn of sizes that it has narrowed."""

import warnings
from collections.abc import Sequence

from torch import nn

from recexport.capture.tracing.call import ModelCall
from recexport.ops.errors import ExportError, InputError
from recexport.runtime.program import Program
from recexport.verification.selfcheck import has_values, without_side_effects

_HINT = (
    "check that the model runs on the example. If it does, it may broadcast one row whose count comes from the data, "
    "which a trace cannot see: take that row as x[0]"
)


def confirm_sizes(program: Program, model: nn.Module, args: Sequence[object], kwargs: dict[str, object]) -> None:
    """Call `program` on the example as a user would, and raise `ExportError` if it fails."""
    tensors = [leaf.tensor for leaf in ModelCall(model, tuple(args), kwargs).leaves]
    try:
        if has_values(program._graph, tensors):
            with without_side_effects():
                program(*args, **kwargs)
    except (InputError, RuntimeError, IndexError) as error:
        # An operator may have kernels only for the device that will serve it.
        if not any(isinstance(each, NotImplementedError) for each in (error, error.__context__)):
            raise ExportError(f"the program would refuse its own example: {error}", hint=_HINT) from None
    for note in program._schema.narrowed:
        warnings.warn(f"the program takes fewer sizes than the model may: {note}", stacklevel=4)
