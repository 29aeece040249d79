"""Capturing a model as a user gives it: under training's wrappers, and with Python that reads its own tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

from recexport.batch.schema import Schema
from recexport.capture.distributed.wrappers import ddp_bypassed
from recexport.capture.modules.fake_quantize import refuse_observers
from recexport.capture.python.constants import Frozen, freezing_constants
from recexport.capture.tracing.own_bags import capture_by_sample
from recexport.capture.tracing.substitution import Options
from recexport.ir.graph import Graph
from recexport.ops.errors import ExportError


class CapturedModel(NamedTuple):
    graph: Graph
    schema: Schema
    frozen: Frozen


def capture_model(
    model: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object], options: Options, shapes: Any
) -> CapturedModel:
    try:
        with ddp_bypassed(model):
            captured, frozen = freezing_constants(
                model, lambda: capture_by_sample(model, args, kwargs, options, shapes)
            )
    except ExportError:
        refuse_observers(model)  # the likeliest cause, though an observer that is never called does no harm
        raise
    return CapturedModel(*captured, frozen)
