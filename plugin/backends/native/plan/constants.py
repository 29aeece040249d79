"""A plan's constants: parts of weights, what the library derives from weights, and literals."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, fx

from recexport.backends.native.plan.views import Fields
from recexport.batch.schema import dtype_name
from recexport.files.archive import bytes_of
from recexport.ir.constants import value_of, weights_behind
from recexport.ir.nodes import weight_name
from recexport.ops.native.tensors import is_describable
from recexport.passes.fold_constants import base_of

_ALIGNMENT = 64


def digest(weight: Tensor) -> str:
    return hashlib.sha256(bytes_of(weight)).hexdigest()


def type_fields(tensor: Tensor) -> Fields:
    return {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}


class Constants:
    """Numbers each constant as it is first asked for.

    `derive` gives the region that computes a node from the weights, or None if the kernels cannot. The node's value is
    then computed here and stored in the plan, which suits only these values of the weights behind it. `fixed` names
    the weights of which that is already so.
    """

    def __init__(
        self,
        weights: dict[str, Tensor],
        derive: Callable[["Constants", fx.Node], Fields | None] = lambda constants, node: None,
        fixed: Iterable[str] = (),
    ) -> None:
        self.records: list[Fields] = []
        self.literals = bytearray()
        self.weights, self._derive = weights, derive
        self._weight_numbers = {name: number for number, name in enumerate(weights)}
        self._numbers: dict[object, int] = {}
        self._values: dict[fx.Node, Any] = {}
        self._fixed = set(fixed)

    def _add(self, key: object, record: Callable[[], Fields]) -> int:
        if key not in self._numbers:
            self.records.append(record())
            self._numbers[key] = len(self.records) - 1
        return self._numbers[key]

    def _computed(self, node: fx.Node) -> Any:
        return value_of(node, self.weights, self._values)

    def fixed_value(self, node: fx.Node) -> Tensor:
        """A node's value, to write into the plan. The plan then suits only these values of the weights behind it."""
        self._fixed |= weights_behind(node)
        return self._computed(node)

    def view_of_weight(self, node: fx.Node) -> tuple[str, Tensor] | None:
        """The name of the contiguous weight that a node is a view of, and that view."""
        if (name := weight_name(base_of(node))) is None or not self.weights[name].is_contiguous():
            return None
        view = self._computed(node)
        is_inside = isinstance(view, Tensor) and view.untyped_storage() is self.weights[name].untyped_storage()
        return (name, view) if is_inside else None

    def of_weight(self, name: str, part: Tensor | None = None) -> int:
        """The constant for a weight, or for a contiguous view of it."""
        whole = self.weights[name]
        # An empty view has no address.
        offset = 0 if part is None or not part.numel() else part.data_ptr() - whole.data_ptr()
        record = {
            "weight": self._weight_numbers[name],
            "offset": offset,
            **type_fields(whole if part is None else part),
        }
        return self._add(repr(record), lambda: record)

    def of_literal(self, tensor: Tensor) -> int:
        content = bytes(bytes_of(tensor))

        def record() -> Fields:
            offset = len(self.literals)
            self.literals += content + bytes(-len(content) % _ALIGNMENT)
            return {"offset": offset, **type_fields(tensor)}

        return self._add((content, tensor.dtype, tensor.shape), record)

    def of_node(self, node: fx.Node) -> int:
        if node not in self._numbers:
            self._numbers[node] = self._of_new_node(node)
        return self._numbers[node]

    def _of_new_node(self, node: fx.Node) -> int:
        if (name := weight_name(node)) is not None:
            return self.of_weight(name)
        if (found := self.view_of_weight(node)) and found[1].is_contiguous():
            return self.of_weight(*found)
        if weights_behind(node) and (region := self._derive(self, node)):
            return self._add(node, lambda: {"region": region})
        return self.of_literal(self.fixed_value(node))

    def weight_records(self, in_tables: set[int]) -> list[Fields]:
        """`in_tables` has the constants that hold tables."""
        tables = {self.records[constant].get("weight") for constant in in_tables}
        records = []
        for number, (name, weight) in enumerate(self.weights.items()):
            described = type_fields(weight) if is_describable(weight) else {"dtype": "uint8", "shape": [weight.nbytes]}
            fixed = {"fixed_at": digest(weight)} if name in self._fixed else {}
            records.append({"name": name, **described, "is_table": number in tables, **fixed})
        return records
