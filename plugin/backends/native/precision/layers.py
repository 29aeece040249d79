"""A graph's linear layers: names that outlast a plan, and what their inputs are like."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from recexport.ir.constants import weights_behind
from recexport.ir.graph import Graph
from recexport.ir.nodes import argument, arguments, is_call, operand, shape_of
from recexport.ops import fused

_MOST_EXPONENT, _RAREST = 40, 1 / 16


def name_layers(graph: Graph) -> None:
    """Gives each layer a `meta["layer"]`, which is the same whenever the same model is planned."""
    counts: Counter[str] = Counter()
    for node in graph.calls(fused.linear, fused.recurrent):
        weight = operand(node, "weight")
        name = f"{min(weights_behind(weight), default='a constant')} {list(shape_of(weight))}"
        counts[name] += 1
        node.meta["layer"] = name if counts[name] == 1 else f"{name} #{counts[name]}"


@dataclass
class Layer:
    """What a layer has met in all batches together."""

    weight: Tensor  # [groups, outputs, inputs]
    squares: Tensor  # the sum for each input
    rows: int = 0  # of all groups
    calls: int = 0
    has_negatives: bool = False

    def input_exponents(self) -> list[int]:
        """The powers of 2 that make each input as large as its weights, so that neither is lost in rounding."""
        weights, inputs = (_relative_sizes(each) for each in (self.weight.double().square().sum((0, 1)), self.squares))
        # An input that hardly counts now may count in another batch, or after an update.
        weights, inputs = (
            own.maximum(_RAREST / other.clamp(min=1)) for own, other in ((weights, inputs), (inputs, weights))
        )
        return ((weights / inputs).log2() / 2).round().clamp(-_MOST_EXPONENT, _MOST_EXPONENT).int().tolist()


def _relative_sizes(squares: Tensor) -> Tensor:
    """Their roots, as multiples of the median one."""
    squares = squares.nan_to_num(0, 0)
    return (squares / squares[squares > 0].median().nan_to_num(1)).sqrt()


class _Watcher(fx.Interpreter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.module)
        self.layers: dict[str, Layer] = {}

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if "layer" in node.meta:
            weight = self.env[argument(node, "weight")]
            weight = weight.reshape(-1, *weight.shape[-2:])
            layer = self.layers.setdefault(node.meta["layer"], Layer(weight, torch.zeros_like(weight[0, 0]).double()))
            x = self._inputs(node, result, weight.shape[-1])
            layer.squares += x.double().nan_to_num(0, 0, 0).square().sum(0)
            layer.rows, layer.calls = layer.rows + len(x), layer.calls + 1
            layer.has_negatives |= bool((x < 0).any())
        return result

    def _inputs(self, node: fx.Node, result: Tensor, width: int) -> Tensor:
        """[rows, inputs]: those that the layer computes."""
        if is_call(node, fused.recurrent):  # its states
            return result[:, :width]
        x, live = (each and self.env[each] for each in map(arguments(node).get, ("x", "live")))
        assert isinstance(x, Tensor)
        return x.reshape(-1, width) if live is None else x[live.expand(x.shape[:-1]) != 0]


def watch_layers(graph: Graph, batches: Sequence[Sequence[Tensor]]) -> dict[str, Layer]:
    """Runs a fused graph in torch, and returns its layers by name."""
    watcher = _Watcher(graph)
    for inputs in batches:
        watcher.run(*graph.held(), *inputs)
    return watcher.layers
