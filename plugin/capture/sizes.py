"""Which sizes of the inputs vary, and whether the trace kept them varying."""

from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import Dim
from torch.utils._sympy.value_ranges import ValueRanges

from recexport.batch.schema import Size
from recexport.batch.tree import Leaf, Path
from recexport.capture.diagnosis import Guard
from recexport.internals import expression_of, hint_of
from recexport.ir.nodes import Shape
from recexport.ops.errors import ExportError

_HINT = (
    "use x.size(0) as it is, without len(), int(), range() or an `if`; "
    "or, for a size that never varies, pass dynamic_shapes with Dim.STATIC"
)


def batch_dim(leaf: Leaf) -> int | None:
    if leaf.role == "inverse" or (leaf.role == "lengths" and leaf.tensor.dim() == 2):
        return 1
    return 0 if leaf.tensor.dim() and (leaf.role == "tensor" or (leaf.role == "lengths" and not leaf.keys)) else None


def _override(shapes: Any, path: Path) -> Any:
    for step in path:
        if isinstance(shapes, dict):
            shapes = shapes.get(step)
        elif isinstance(shapes, list | tuple) and isinstance(step, int):
            shapes = shapes[step]
        else:
            shapes = getattr(shapes, str(step), None)
    return dict(enumerate(shapes)) if isinstance(shapes, list | tuple) else shapes


class Sizes:
    """The inputs' dynamic dimensions: by default each tensor's first, and a jagged container's batch and id count."""

    def __init__(self, leaves: list[Leaf], overrides: dict[str, object], broadcast: bool = False) -> None:
        """With `broadcast`, a jagged batch of one beside larger ones stays one: a user, with many candidates."""
        self.leaves = leaves
        found = [
            (leaf.role == "tensor", leaf.tensor.shape[dim]) for leaf in leaves if (dim := batch_dim(leaf)) is not None
        ]
        found = [(is_plain, size) for is_plain, size in found if size != 1 or not broadcast]
        jagged = {size for is_plain, size in found if not is_plain}
        self._batches = jagged or {next((size for _, size in found if size != 1), 1)}
        self._given = [_override(overrides, leaf.path) if leaf.role == "tensor" else None for leaf in leaves]
        self.dims = [self._inferred(leaf) if given is None else given for leaf, given in zip(leaves, self._given)]

    def _inferred(self, leaf: Leaf) -> dict[int, object]:
        if leaf.role == "strides" or not leaf.tensor.dim():
            return {}
        if (dim := batch_dim(leaf)) is not None and leaf.tensor.shape[dim] == 1 and 1 not in self._batches:
            return {}  # one row that is broadcast over the batch
        return {batch_dim(leaf) or 0: Dim.AUTO}

    def _is_batch(self, leaf: Leaf, dim: int) -> bool:
        return dim == batch_dim(leaf) and leaf.tensor.shape[dim] in self._batches

    def placeholders(self, enlarged: bool) -> tuple[Tensor, ...]:
        """Empty tensors to trace with. `enlarged` makes each dynamic size at least 2, so that none is specialised."""
        factor = 2 if 1 in self._batches else 1

        def size(leaf: Leaf, given: object, dims: dict[int, object], dim: int) -> int:
            own = leaf.tensor.shape[dim]
            if not enlarged or dim not in dims or (given is not None and not self._is_batch(leaf, dim)):
                return own
            return own * factor if own * factor >= 2 else 7

        return tuple(
            leaf.tensor.new_empty([size(leaf, given, dims, dim) for dim in range(leaf.tensor.dim())])
            for leaf, given, dims in zip(self.leaves, self._given, self.dims)
        )

    def assume_nonempty(self, traced: Iterable[Tensor]) -> None:
        for leaf, tensor in zip(self.leaves, traced):
            if (dim := batch_dim(leaf)) is not None and self._is_batch(leaf, dim):
                torch._check(tensor.shape[dim] >= 1)

    def tie_batches(self, traced: Iterable[Tensor], symbols: list[Shape], guards: list[Guard]) -> None:
        """Equate batch sizes that are equal in the example, where gather or scatter only bounded one by the other."""
        batches = {
            shape[dim]: tensor.shape[dim]
            for leaf, tensor, shape in zip(self.leaves, traced, symbols)
            if (dim := batch_dim(leaf)) is not None and self._is_batch(leaf, dim)
        }
        for condition in [
            each.condition for each in guards if not each.by_user and isinstance(each.condition, sympy.Le | sympy.Ge)
        ]:
            sides = [batches[side] for side in condition.args if side in batches]
            if len(sides) == 2 and hint_of(sides[0]) == hint_of(sides[1]):
                torch._check(sides[0] == sides[1])

    def refuse_specialised(
        self, names: list[str], symbols: list[Shape], traced: list[Tensor], guards: list[Guard]
    ) -> None:
        """Refuse a trace that holds for some sizes only. `symbols` are the sizes as they were when it began."""
        labels = {
            symbol: sympy.Symbol(f"{name}.size({dim})")
            for name, shape in zip(names, symbols)
            for dim, symbol in enumerate(shape)
            if isinstance(symbol, sympy.Symbol)
        }
        final = {
            before: expression_of(after)
            for shape, tensor in zip(symbols, traced)
            for before, after in zip(shape, tensor.shape)
            if before in labels
        }
        for leaf, given, shape in zip(self.leaves, self._given, symbols):
            for dim, symbol in enumerate(shape):
                must_vary = given is None and (leaf.role != "tensor" or self._is_batch(leaf, dim))
                if must_vary and isinstance(final.get(symbol), int):
                    culprits = [a for a in guards if isinstance(a.condition, sympy.Eq) and a.condition.rhs.is_Integer]
                    where = next((a.where for a in culprits if a.condition.subs(final) == sympy.true), None)
                    raise ExportError(f"the model specialises {labels[symbol]} to one number", where=where, hint=_HINT)
        for guard in guards:
            if guard.condition.free_symbols <= final.keys() and _can_fail(guard, final):
                raise ExportError(
                    f"the trace holds only while {guard.condition.xreplace(labels)}, which specialises a size",
                    where=guard.where,
                    hint=f"{_HINT}, or with a Dim that has these bounds",
                )

    def describe(self, names: list[str], traced: list[Tensor], ranges: dict[sympy.Expr, ValueRanges]) -> "Symbols":
        symbols = Symbols()
        for leaf, name, tensor, given in zip(self.leaves, names, traced, self._given):
            for dim, size in enumerate(tensor.shape):
                for symbol in getattr(expression_of(size), "free_symbols", ()):
                    is_batch = self._is_batch(leaf, dim)
                    bounds = ranges.get(symbol) if given is not None else None
                    symbols.add(symbol, "batch" if is_batch else f"{name}_size{dim or ''}", int(is_batch), bounds)
        return symbols


def _can_fail(guard: Guard, final: dict[int | sympy.Expr, int | sympy.Expr]) -> bool:
    condition = guard.condition.xreplace(final)
    free = sorted(getattr(condition, "free_symbols", ()), key=str)
    if guard.by_user:
        return bool(free)  # only a question that the known bounds leave open becomes a guard
    # Operators take shortcuts at sizes 0 and 1, which give the same result as their general way.
    trials = [2, 3, 5, 64, 1009, 2**24 + 1]
    for turn in range(len(trials)):
        for step in (1, -1) if isinstance(condition, sympy.Ne) else (0, 1, -1):
            sizes = {
                symbol: sympy.Integer(trials[(turn + step * index) % len(trials)]) for index, symbol in enumerate(free)
            }
            try:
                if free and condition.xreplace(sizes) == sympy.false:
                    return True
            except ZeroDivisionError:
                continue
    return False


class Symbols:
    """Readable names for the symbolic sizes, and their bounds."""

    def __init__(self) -> None:
        self._names: dict[sympy.Symbol, str] = {}
        self.bounds: dict[str, list[int | None]] = {}

    def add(self, symbol: sympy.Symbol, name: str, least: int, bounds: ValueRanges | None) -> None:
        name = self._names.setdefault(symbol, name if name not in self.bounds else f"{name}_{len(self.bounds)}")
        low, high = self.bounds.get(name, [0, None])
        if bounds is not None:
            least = max(least, int(bounds.lower) if bounds.lower > 2 else 0)
            high = int(bounds.upper) if bounds.upper.is_Integer else high
        self.bounds[name] = [max(low or 0, least), high]

    def shape(self, tensor: Tensor) -> list[int | Size | None]:
        return [self._size(expression_of(size)) for size in tensor.shape]

    def _size(self, expression: int | sympy.Expr) -> int | Size | None:
        if isinstance(expression, int):
            return expression
        offset, term = expression.as_coeff_Add()
        scale, symbol = term.as_coeff_Mul()
        return Size(self._names[symbol], int(scale), int(offset)) if symbol in self._names else None
