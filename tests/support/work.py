"""How much work a program's linear layers do, counted rather than timed."""

import math
from typing import NamedTuple

import torch
from torch import fx

from recexport.backends.native.fuse.stage import fuse
from recexport.ops import fused


class LayerCall(NamedTuple):
    rows: int  # that it is given
    products: int  # at the rows that it computes


def layer_calls(program, batch):
    """Runs the fused graph in torch, with NaN in each row that a layer leaves out. Returns its results too."""
    graph, found = program._graph.copy(), []
    fuse(graph, program._schema.shared_rows, fixed=set())

    class Counting(fx.Interpreter):
        def call_function(self, target, args, kwargs):
            result = super().call_function(target, args, kwargs)
            if target is not fused.linear:
                return result
            x, weight, *_, live = args
            live = torch.ones(x.shape[:-1], dtype=torch.bool) if live is None else (live != 0).expand(x.shape[:-1])
            found.append(LayerCall(live.numel(), int(live.sum()) * math.prod(weight.shape[-2:])))
            return result.masked_fill(~live[..., None], math.nan)

    with torch.no_grad():
        return found, Counting(graph.module).run(*graph.held(), *program.flatten(*batch))


def products_of(program, batch):
    return sum(call.products for call in layer_calls(program, batch)[0])
