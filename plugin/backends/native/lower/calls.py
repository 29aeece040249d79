"""Writing a schedule's regions and other nodes as the calls of a function."""

from collections.abc import Iterable

from torch import fx

from recexport.backends.native.lower.sequences import (
    DISTINCT_SAMPLES,
    SEQUENCE_LOOKUP,
    add_distinct_samples,
    add_sequence_lookup,
)
from recexport.backends.native.lower.tensors.writer import OPERATORS, NoKernel, Writer
from recexport.backends.native.lower.tiles.region import RegionWriter
from recexport.backends.native.lower.tiles.registry import LOWERINGS, lower_node
from recexport.backends.native.plan.checks import SIZE_ASSERTIONS, add_assertion
from recexport.backends.native.schedule.order import Schedule
from recexport.ir.nodes import is_call, is_tensor
from recexport.ir.partition import Region
from recexport.ir.printing import label_of, operator_name


def _add_region(writer: Writer, schedule: Schedule, region: Region) -> None:
    function, first = writer.function, region.nodes[0]
    if is_call(first, SEQUENCE_LOOKUP):
        add_sequence_lookup(function, first)
    elif is_call(first, DISTINCT_SAMPLES):
        add_distinct_samples(function, first)
    elif first.target in LOWERINGS:
        function.calls.append(RegionWriter(region, schedule.rows, function).write(lower_node))
    else:
        writer.add(first)
    writer.learn_sizes(region.outputs)


def add_steps(writer: Writer, schedule: Schedule, steps: Iterable[Region | fx.Node]) -> None:
    calls = writer.function.calls
    for step in steps:
        count = len(calls)
        if isinstance(step, Region):
            _add_region(writer, schedule, step)
        elif is_call(step, *SIZE_ASSERTIONS):
            add_assertion(writer.function, step)
        elif is_tensor(step) or step.target in OPERATORS:
            try:
                writer.add(step)
            except NoKernel as why:
                raise NoKernel(f"{operator_name(step.target)}, since {why}") from None
        for call in calls[count:]:
            if "steps" not in call:
                is_copy = isinstance(step, Region) and step.nodes[0].target in LOWERINGS
                call["label"] = "copy" if is_copy else label_of(step.nodes[0] if isinstance(step, Region) else step)
