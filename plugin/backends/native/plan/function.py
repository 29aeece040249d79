"""Writing one function of a plan: its values, its batches and its calls. ops/native/runtime/function.cpp reads it."""

from collections.abc import Callable, Collection, Iterable, Sequence

import sympy
import torch
from torch import fx

from recexport.backends.native.plan import calls
from recexport.backends.native.plan.constants import Constants
from recexport.backends.native.plan.tables import Tables
from recexport.backends.native.plan.views import Fields
from recexport.batch.schema import dtype_name
from recexport.internals import value_range
from recexport.ir.lookups import Batch
from recexport.ir.nodes import dtype_of, is_tensor, shape_of
from recexport.ir.views import Size
from recexport.ops.checks import MAX_ELEMENTS
from recexport.ops.shortcuts import clamps_in, value_within


def _relation(size: sympy.Expr, given: sympy.Expr) -> Fields | None:
    """`size` as a multiple of `given`, or as `given` up to a limit, which is the size of `x[:k]` and of `x[-k:]`."""
    if isinstance(ratio := size / given, sympy.Rational):
        return {"times": ratio.p, "over": ratio.q}
    if size.free_symbols != {given} or not clamps_in(size):
        return None

    def is_between(least: int, most: int | None, equal: sympy.Expr) -> bool:
        return value_within(sympy.Eq(size, equal), {given: value_range(least, most)}) is sympy.true

    limit = value_within(size, {given: value_range(MAX_ELEMENTS, MAX_ELEMENTS)})
    if limit and limit > 0 and is_between(0, int(limit), given) and is_between(int(limit), None, limit):
        return {"times": 1, "over": 1, "most": int(limit)}
    return None


class Function:
    def __init__(
        self, inputs: Sequence[fx.Node], constants: Constants, tables: Tables, precision: str = "fp32"
    ) -> None:
        self.constants, self.tables, self.precision = constants, tables, precision
        self.calls: list[Fields] = []
        self._inputs, self._count = inputs, len(inputs)
        self._values = {node: number for number, node in enumerate(inputs)}
        self._deferred: dict[fx.Node, Callable[[], int]] = {}
        self._batches: dict[Batch, Fields] = {}

    def add(self, call: calls.Call) -> None:
        self.calls.append(calls.fields_of(call))

    def define(self, *nodes: fx.Node) -> int:
        """A new value, which these nodes stand for."""
        for node in nodes:
            self.alias(node, self._count)
        self._count += 1
        return self._count - 1

    def alias(self, node: fx.Node, number: int) -> None:
        """Let a node stand for a value that is defined already."""
        self._values[node] = number
        self._deferred.pop(node, None)

    def defer(self, node: fx.Node, compute: Callable[[], int]) -> None:
        """Have `compute` give the node's value, if anything asks for it."""
        self._deferred[node] = compute

    def value(self, node: fx.Node) -> int:
        """The number of an input, of what an earlier call has computed, or of a constant."""
        if node in self._deferred:
            self._values[node] = self._deferred.pop(node)()
        if node not in self._values:
            self.add(calls.Constant(constant=self.constants.of_node(node), value=self.define(node)))
        return self._values[node]

    def table(self, node: fx.Node) -> int:
        """The number of a constant of which only some rows are read, where they lie."""
        self.tables.constants_read.add(constant := self.constants.of_node(node))
        self.add(calls.Constant(self.define(), constant, is_table=True))
        return self._count - 1

    def check(self, holds: int | Fields, otherwise: str) -> None:
        """Refuse a request unless this expression of sizes is true."""
        self.add(calls.Check(holds, otherwise))

    def require(self, mask: int, otherwise: str) -> None:
        """Refuse a request unless this value is true throughout."""
        self.add(calls.Require(mask, otherwise))

    def floats(self, node: fx.Node) -> int:
        if dtype_of(node) == torch.float32:
            return self.value(node)
        self.add(calls.Convert(source=self.value(node), dtype=torch.float32, value=self.define()))
        return self._count - 1

    def batch(self, batch: Batch, keys: Sequence[str] | None, checked: Iterable[tuple[int, int]]) -> int:
        """The number of a jagged batch. For each key and table in `checked`, all of the key's ids must be in it."""
        if batch not in self._batches:
            assert batch.lengths is not None
            values = {role: self.value(node) for role, node in batch._asdict().items() if node is not None}
            numbered = [f"#{key}" for key in range(int(shape_of(batch.strides or batch.lengths)[0]))]
            self._batches[batch] = {"keys": numbered, **values, "checked": []}
        record = self._batches[batch]
        record["keys"] = list(keys or record["keys"])
        for key, table in checked:
            if (pair := {"key": key, "table": table}) not in record["checked"]:
                record["checked"].append(pair)
        return list(self._batches).index(batch)

    def _size_from_inputs(self, size: Size, unreliable: Collection[fx.Node]) -> int | Fields | None:
        if isinstance(size, int):
            return size
        for number, node in enumerate(self._inputs):
            for dim, given in enumerate(() if node in unreliable or not is_tensor(node) else shape_of(node)):
                if not isinstance(given, int) and (relation := _relation(size, given)):
                    return {"input": number, "dim": dim, **relation}
        return None

    def fields(self, outputs: Sequence[fx.Node], unreliable: Collection[fx.Node] = ()) -> Fields:
        """The function's record.

        Each size of an output is stated in terms of an input's where it can be, so that a caller can allocate the
        output. The sizes of the `unreliable` inputs are not used for that.
        """
        described = [
            {
                "value": self.value(node),
                "dtype": dtype_name(dtype_of(node)),
                "shape": [self._size_from_inputs(size, unreliable) for size in shape_of(node)],
            }
            for node in outputs
        ]
        batches = list(self._batches.values())
        return {
            "inputs": len(self._inputs),
            "values": self._count,
            "batches": batches,
            "calls": self.calls,
            "outputs": described,
        }
