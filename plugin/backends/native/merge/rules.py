"""Where the samples of merged requests lie in each value, by the table of axes."""

from torch import fx

from recexport.backends.native.merge.joins import uniform_axis
from recexport.ir.rows import Axis, Rowwise
from recexport.ir.views import Size


class MergedAxes(Rowwise):
    """Unlike `Rowwise`, it takes a value to have samples only once the proof has put it in `axes`."""

    def __init__(self, constants: set[fx.Node], equal_sizes: dict[Size, Size]) -> None:
        self.constants, self.axes, self._equal_sizes = constants, {}, equal_sizes

    def axis(self, node: fx.Node) -> Axis | None:
        axis = self.axes.get(node)
        return axis and axis._replace(samples=self._equal_sizes.get(axis.samples, axis.samples))

    def _of_a_broadcast(self, node: fx.Node) -> Axis | None:
        return uniform_axis(node)

    def derive(self, node: fx.Node) -> Axis | None:
        """The axis of a node, each of whose tensor operands has its axis already or is a constant."""
        if (axis := self._derived(node)) is None:
            return None
        names = [axis.samples, *(size for size, same in self._equal_sizes.items() if same == axis.samples)]
        return next((each for size in names if self._fits(node, each := axis._replace(samples=size))), None)
