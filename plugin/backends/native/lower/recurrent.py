"""The scan of a GRU or an LSTM layer."""

import math

from torch import fx

from recexport.backends.native import steps
from recexport.backends.native.lower.dtypes import why_not_float
from recexport.backends.native.region import Builder
from recexport.backends.native.registry import lowers
from recexport.backends.native.views import View, unmerged
from recexport.ir.nodes import argument, operand, shape_of
from recexport.ops import fused


@lowers(fused.recurrent, why_not=why_not_float, is_heavy=True)
def recurrent(builder: Builder, node: fx.Node) -> View:
    emit, weight, bias, out = builder.emit, operand(node, "weight"), argument(node, "bias"), builder.out(node)
    given, (gates, width) = emit.dense_along_last(builder.view(operand(node))), shape_of(weight)
    state, own = emit.map("copy", builder.view(operand(node, "state"))), emit.scratch([1, gates])
    product = steps.Linear(
        precision=builder.precision,
        weight=builder.constants.of_node(weight),
        bias=bias and builder.constants.of_node(bias),
        rectifies=False,
        shape=[1],
        source=unmerged(state, 0),
        addend=unmerged(None),
        out=unmerged(own, 0),
        live=unmerged(None),
    )
    step = steps.Recurrent(
        cell=argument(node, "cell"),
        is_reversed=argument(node, "is_reversed"),
        length=out.shape[1],
        width=width,
        product=product,
        given=unmerged(given.transformed(lambda meta: meta[0]), 1),
        own=unmerged(own, 0),
        state=unmerged(state, 0),
        out=unmerged(out.transformed(lambda meta: meta[0]), 1),
    )
    emit.add(step, work=math.prod(given.shape) * (width + 32))
    return out
