"""The result of scheduling: where each node runs, why, and in which order."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx

from recexport.backends.native.lower.segments import Segment
from recexport.ir.partition import Region


class Site(enum.Enum):
    CONSTANT = "constant"  # computed from the weights, before any request
    REGION = "region"  # by kernels, one tile of rows at a time
    CALL = "whole tensors"  # by one or more calls of the library on whole tensors
    SIZES = "sizes"  # arithmetic on sizes or a check of them, evaluated where it is needed
    TORCH = "torch"


class Placement(NamedTuple):
    place: Site
    reason: str


@dataclass
class Schedule:
    placements: dict[fx.Node, Placement]  # of every node but the inputs and the output
    order: list[Segment | fx.Node]  # the native functions, and the nodes that Python runs between them
    # The root causes that keep the program from being wholly native, each with its reason. Nodes that run in torch
    # only as a consequence are not among them.
    obstacles: dict[fx.Node, str] = field(default_factory=dict)
    is_whole: bool = False  # whether `order` is one native function, which takes requests as they come

    @property
    def segments(self) -> list[Segment]:
        return [each for each in self.order if isinstance(each, Segment)]

    @property
    def regions(self) -> list[Region]:
        return [step for segment in self.segments for step in segment.steps if isinstance(step, Region)]

    def nodes_in(self, place: Site) -> list[fx.Node]:
        return [node for node, placement in self.placements.items() if placement.place is place]
