"""The operators that regions take. Each one's lowering and its test of support are registered together."""

from collections.abc import Callable
from typing import NamedTuple

from torch import fx

from recexport.backends.native.lower.tiles.region import RegionWriter
from recexport.backends.native.plan.views import View
from recexport.ir.nodes import Target
from recexport.ir.rows import Rowwise

Lower = Callable[[RegionWriter, fx.Node], View]
WhyNot = Callable[[fx.Node, Rowwise], str | None]


class Lowering(NamedTuple):
    lower: Lower
    why_not: WhyNot
    is_heavy: bool
    ignores_sizes: bool


LOWERINGS: dict[Target | str, Lowering] = {}


def lowers(
    *targets: Target, why_not: WhyNot, is_heavy: bool = False, ignores_sizes: bool = False
) -> Callable[[Lower], Lower]:
    """Register a function that adds the steps for these operators, and returns the view of the result.

    why_not: the reason to keep a node out of regions, or None if the steps compute it exactly.
    is_heavy: one such node is worth a call from Python, in a program that needs torch.
    ignores_sizes: it reads its first argument only. The others are sizes, which the plan knows.
    """

    def register(lower: Lower) -> Lower:
        for target in targets:
            assert target not in LOWERINGS, f"{target} is lowered twice"
            LOWERINGS[target] = Lowering(lower, why_not, is_heavy, ignores_sizes)
        return lower

    return register


def lower_node(region: RegionWriter, node: fx.Node) -> View:
    return LOWERINGS[node.target].lower(region, node)
