"""What torch 2.13 mended in tracing and saving, for an older torch. Its private parts are used here."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._export.serde import serialize
from torch._subclasses import fake_impls
from torch.fx.experimental.symbolic_shapes import (
    ShapeEnv,
    cast_symbool_to_symint_guardless,
    free_unbacked_symbols,
    guard_or_false,
    statically_known_true,
)
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts
from torch.utils._sympy.reference import PythonReferenceAnalysis

aten = torch.ops.aten
_IS_OLD = torch.__version__ < "2.13"
_stock_defer_assert, _stock_unique = ShapeEnv.guard_or_defer_runtime_assert, fake_impls._unique
_INSERTING_ASSERTS = ("_export.utils", "export.exported_program", "_higher_order_ops.utils", "_dynamo.output_graph")

# torch 2.11 has no codes for these types in a saved graph. They are those of later releases.
for _dtype, _code in ((torch.uint32, 34), (torch.uint64, 35)):
    serialize._TORCH_TO_SERIALIZE_DTYPE.setdefault(_dtype, _code)  # type: ignore[arg-type]
    serialize._SERIALIZE_TO_TORCH_DTYPE.setdefault(_code, _dtype)  # type: ignore[call-overload]


@contextlib.contextmanager
def backports() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if _IS_OLD:
            fakes = fake_impls.op_implementations_dict
            for operator, fake in ((aten.slice.Tensor, _slice), (aten.bincount.default, _bincount)):
                undo.callback(fakes.__setitem__, operator, fakes[operator])
                fakes[operator] = fake
            undo.enter_context(mock.patch.object(fake_impls, "_unique", _unique))
            for name, method in (("expr_cond_pair", lambda *pair: pair), ("piecewise", _piecewise)):
                undo.enter_context(mock.patch.object(PythonReferenceAnalysis, name, staticmethod(method), create=True))
            undo.enter_context(mock.patch.object(ShapeEnv, "guard_or_defer_runtime_assert", _defer_assert))
            for name in _INSERTING_ASSERTS:
                module = importlib.import_module(f"torch.{name}")
                undo.enter_context(mock.patch.object(module, "insert_deferred_runtime_asserts", _insert_asserts))
        yield


@contextlib.contextmanager
def inductor_backports() -> Iterator[None]:
    """For Inductor to compile what was traced with `backports`. They are apart, since it is slow to import."""
    with contextlib.ExitStack() as undo:
        if _IS_OLD:
            from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
            from torch._inductor.lowering import lowerings

            # This entry alone is restored, since Inductor adds others as it compiles.
            undo.callback(lowerings.__setitem__, aten.slice.Tensor, lowerings[aten.slice.Tensor])
            lowerings[aten.slice.Tensor] = _lowered_slice
            for name, method in (("codegen_input_symbol_assignment", _assign_symbols), ("codegen_while_loop", _loop)):
                around = functools.partialmethod(method, getattr(CppWrapperCpu, name))
                undo.enter_context(mock.patch.object(CppWrapperCpu, name, around))
        yield


def _assign_symbols(wrapper: Any, assign: Any, name: str, value: Any, bound: Any) -> None:
    """Inductor solves an input's size for one symbol, so an input of `users * items` rows must follow the others."""

    def most_symbols(entry: tuple[str, Any]) -> int:
        sizes = entry[1].get_size() if hasattr(entry[1], "data") else ()
        return max((len(getattr(size, "free_symbols", ())) for size in sizes), default=0)

    for entry in () if bound else sorted(wrapper.get_graph_inputs().items(), key=most_symbols):
        assign(wrapper, *entry, bound)
    assign(wrapper, name, value, bound)


def _loop(wrapper: Any, write: Any, loop: Any, *args: Any, **kwargs: Any) -> None:
    """Inductor loses the carried values that a loop changes in place, as a scan does its results."""
    new, mutated = {output.indices[0][1]: output for output in loop.outputs}, iter(loop.mutation_outputs)
    carried = [new[at] if at in new else next(mutated) for at in range(len(loop.carried_inputs))]
    with mock.patch.object(loop, "outputs", carried):
        write(wrapper, loop, *args, **kwargs)


def _position(size: Any, bound: Any) -> Any:
    """A slice's bound as a position in [0, size]. None if its sign is unknown."""
    if (position := fake_impls._compute_slice_index(size, bound)) is not None:
        return position
    if guard_or_false(bound >= 0):
        return torch.sym_min(bound, size)
    return torch.sym_max(bound + size, 0) if guard_or_false(bound < 0) else None


def _extent(size: Any, start: Any, end: Any) -> tuple[Any, Any] | None:
    """Where a slice begins, and how many places it spans."""
    first = 0 if start is None else _position(size, start)
    last = size if end is None or statically_known_true(end >= sys.maxsize) else _position(size, end)
    if first is None or last is None:
        return None
    if guard_or_false(last >= first):
        return first, last - first
    return first, 0 if guard_or_false(first >= last) else torch.sym_max(last - first, 0)


def _slice(mode: Any, operator: Any, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    """The fake of a slice. torch's takes the length of one that may be cut short, as `x[:, -1:]`, to come from data."""
    is_plain = -x.dim() <= dim < x.dim() and step > 0 and not x.is_quantized
    if not is_plain or (extent := _extent(x.shape[dim], start, end)) is None:
        return fake_impls.slice_forward(mode, operator, x, dim, start, end, step)
    (first, span), sizes, strides = extent, list(x.shape), list(x.stride())
    offset = x.storage_offset() + first * strides[dim]
    sizes[dim], strides[dim] = (span + step - 1) // step, strides[dim] * step
    return x.as_strided(sizes, strides, offset)


def _lowered_slice(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    """Inductor takes the length of a slice that may be cut short from a new symbol, which `_slice` does not make."""
    from torch._inductor.lowering import slice_
    from torch._inductor.utils import convert_shape_to_inductor, convert_to_symint
    from torch._inductor.virtualized import V

    sizes = [None if each is None else convert_to_symint(each) for each in (x.get_size()[dim], start, end)]
    if V.graph.current_node.meta.get("unbacked_bindings") or (extent := _extent(*sizes)) is None:
        return slice_(x, dim, start, end, step)
    first, span = convert_shape_to_inductor(extent)
    return slice_(x, dim, first, first + span, step, clamp=False)


def _bincount(mode: Any, operator: Any, ids: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """torch's fake gives the counts the type of the ids, also where they are sums of weights."""
    counts = fake_impls.bincount(mode, operator, ids, weights, minlength)  # type: ignore[arg-type]
    dtype = torch.int64 if weights is None else torch.float32 if weights.dtype == torch.float32 else torch.float64
    return counts.new_empty(counts.shape, dtype=dtype)


def _unique(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """torch's fake gives the inverse and the counts the type of the values."""
    values, *rest = _stock_unique(*args, **kwargs)
    return values, *(each.new_empty(each.shape, dtype=torch.int64) for each in rest)


def _defer_assert(shapes: ShapeEnv, *args: Any, **kwargs: Any) -> bool:
    """torch files a check on a float from the data with those on the inputs' sizes, whose solver then fails."""
    holds, deferred = _stock_defer_assert(shapes, *args, **kwargs), shapes.deferred_runtime_asserts
    if deferred.get(None) and (symbols := free_unbacked_symbols(deferred[None][-1].expr)):
        deferred.setdefault(max(symbols, key=str), []).append(deferred[None].pop())
    return holds


def _piecewise(*cases: tuple[Any, Any]) -> Any:
    """The value of the first case whose condition holds, as the last one's always does."""
    (chosen, condition), *rest = cases
    return torch.sym_ite(condition, chosen, _piecewise(*rest)) if rest else chosen


def _insert_asserts(module: fx.GraphModule, *args: Any, **kwargs: Any) -> None:
    """torch reads a bool from the data with a function that no later trace can follow, and no file can hold."""
    insert_deferred_runtime_asserts(module, *args, **kwargs)
    for node in module.graph.find_nodes(op="call_function", target=cast_symbool_to_symint_guardless):
        with module.graph.inserting_before(node):
            choice = module.graph.call_function(torch.sym_ite, (*node.args, 1, 0))
        choice.meta = node.meta
        node.replace_all_uses_with(choice)
        module.graph.erase_node(node)
