"""The types that `precision="auto"` has chosen, in the form that a compiled file holds."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from recexport.backends.base import Calibration, LayerTypes
from recexport.backends.native.plan.file import Plan
from recexport.backends.native.plan.views import Fields
from recexport.backends.native.precision.costs import costs_of
from recexport.backends.native.precision.jumps import before_a_jump
from recexport.backends.native.precision.layers import watch_layers
from recexport.backends.native.precision.search import Types, cheapest_types
from recexport.ir.graph import Graph
from recexport.ir.partition import Run

_SPENT = 0.85  # of the budget. Other batches of the same kind err a little more or less.


def with_types(plan: Plan, layers: Mapping[str, Fields]) -> Plan:
    """A copy of the plan in which each of these layers has these fields."""

    def patched(item: Any) -> Any:
        if isinstance(item, list):
            return list(map(patched, item))
        if not isinstance(item, dict):
            return item
        return item | layers.get(item["layer"], {}) if "layer" in item else dict(zip(item, map(patched, item.values())))

    return Plan(plan.fields | {"functions": patched(plan.fields["functions"])}, plan.literals, plan.residual)


def choose(graph: Graph, plan: Plan, open_plan: Callable[[Plan], Run], calibration: Calibration) -> LayerTypes:
    """The types for a fused graph, whose plan in fp32 this is."""
    layers = watch_layers(graph, calibration.batches)
    exponents = {name: layer.input_exponents() for name, layer in layers.items()}

    def fields(types: Types) -> dict[str, Fields]:
        return {name: {"precision": own, "input_exponents": exponents[name]} for name, own in types.items()}

    measured: dict[frozenset[tuple[str, str]], dict[str, float]] = {}

    def errors(types: Types) -> dict[str, float]:
        if (key := frozenset(types.items())) not in measured:
            measured[key] = calibration.errors_of(open_plan(with_types(plan, fields(types))))
        return measured[key]

    # With no float among the outputs, nothing would bound the error.
    free = layers.keys() - before_a_jump(graph) if errors({}) else set()
    costs = {name: costs_of(layer) for name, layer in layers.items() if name in free}
    types = cheapest_types(costs, lambda own: max(errors(own).values(), default=0), _SPENT * calibration.max_error)
    in_fp32 = {name: {"precision": "fp32"} for name in layers}
    return {"max_error": calibration.max_error, "errors": errors(types), "layers": in_fp32 | fields(types)}


def described(chosen: LayerTypes) -> Iterator[str]:
    """Lines for `explain()`."""
    names = defaultdict(list)
    for name, fields in chosen["layers"].items():
        names[fields["precision"]].append(name)
    yield from (f"In {precision}: {', '.join(own)}" for precision, own in names.items())
    errors = ", ".join(f"{name} {error:.2g}" for name, error in chosen["errors"].items()) or "no output is a float"
    yield (
        f"Error on the calibration batches, with the weights that were compiled, as a share of each output's standard "
        f"deviation: {errors} (max_error={chosen['max_error']:g})"
    )
