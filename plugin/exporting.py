"""`export`: capture a model, and tidy its graph."""

import time
from typing import Any

from torch import nn

import recexport.runtime.loading  # noqa: F401, as it makes programs picklable
from recexport.capture.distributed.modules import process_group_of
from recexport.capture.distributed.ranks import on_first_rank
from recexport.capture.model import capture_model
from recexport.capture.reference.agreement import compare_with_model
from recexport.capture.reference.own_example import confirm_sizes
from recexport.capture.reference.rounded_tables import table_formats
from recexport.capture.tracing.substitution import Options
from recexport.capture.weights.aliases import aliases_of
from recexport.passes.pipeline import AFTER_CAPTURE, run_passes
from recexport.passes.tables.id_ranges import record_id_ranges
from recexport.runtime.program import Program
from recexport.runtime.snapshot import snapshot


def export(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    *,
    expand_sequences: bool = False,
    on_bad_id: str = "raise",
    dynamic_shapes: Any = None,
    share_weights: bool = False,
) -> Program | Any:  # Any stands for the None of other ranks, which most callers need not check for
    """Capture `model` from one example call. The batch size and the id counts are dynamic.

    The model is also called twice on a copy of the example, and `ExportError` says where the program differs from it.

    On a model that is sharded for training this is a collective call: rank 0 gets the program, with a copy of all
    the weights, and the other ranks None. `recexport.training.export` also quantizes, and reads checkpoints.

    expand_sequences: on a variable batch, sequence lookups return the full batch, not the deduplicated rows.
    on_bad_id: "raise" refuses an id outside its table with an `InputError`; "skip" treats it as absent.
    dynamic_shapes: as torch.export takes it, for plain tensors of which more, or less, than dimension 0 varies.
    share_weights: spare the memory of the program's own copy of the weights. The model's must then never change.
    """
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of the model's arguments, not a {type(args).__name__}")
    options = Options(expand_sequences, on_bad_id)
    is_sharded = process_group_of(model) is not None

    def program_of(plain: nn.Module) -> Program:
        start = time.perf_counter()
        graph, schema, frozen = capture_model(plain, tuple(args), kwargs or {}, options, dynamic_shapes)
        schema.table_formats = table_formats(graph)
        run_passes(graph, AFTER_CAPTURE)
        record_id_ranges(graph, schema)
        schema.state_dict = aliases_of(plain, graph.weights, frozen)
        if not (share_weights or is_sharded):  # a sharded model's have been gathered into a copy
            graph.weights = snapshot(graph.weights)
        program = Program(graph, schema)
        confirm_sizes(program, plain, args, kwargs or {})
        program._example, program._notes = compare_with_model(program, plain, args, kwargs or {}, start)
        return program

    return on_first_rank(model, None, program_of) if is_sharded else program_of(model)
