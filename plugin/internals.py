"""The private parts of torch.export and its shape machinery that we rely on. tests/test_internals.py watches them."""

import contextlib
import copy
import functools
import importlib
import json
import logging
import math
import os
import re
import sys
import types
import typing
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, MutableSet, Sequence
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch
from torch import Tensor, nn
from torch._guards import TracingContext
from torch._refs import fft as fft_references
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, disable_fake_tensor_cache
from torch.export import ExportedProgram
from torch.fx import _pytree as fx_pytree
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import _constrain_range_for_size
from torch.fx.immutable_collections import immutable_list
from torch.utils import _pytree as pytree
from torch.utils._mode_utils import no_dispatch
from torch.utils._sympy.functions import FloorDiv, Max, Mod, PythonMod
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from recexport.backports import backports
from recexport.ops import shortcuts
from recexport.ops.derived_sizes import SizeArithmetic, derived_sizes

_UNBOUNDED = sys.maxsize - 1
_SYMBOLIC_MATH = types.SimpleNamespace(**vars(math) | {"sqrt": torch.sym_sqrt})


@contextlib.contextmanager
def general_sizes() -> Iterator[None]:
    """Trace without assuming that a dynamic size is at least 2, and with every bound on a size within int64."""
    with (
        shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        mock.patch.object(symbolic_shapes, "_constrain_range_for_size", _constrain_within_int64),
        mock.patch.object(symbolic_shapes, "bound_sympy", _cached_bounds),
        _cond_without_stride_guards(),
        derived_sizes(),
        symbolic_fft_scales(),
        backports(),
    ):
        yield


def symbolic_fft_scales() -> contextlib.AbstractContextManager[Any]:
    """With `norm="ortho"`, torch's FFTs call `math.sqrt` on the length, which would fix it."""
    return mock.patch.object(fft_references, "math", _SYMBOLIC_MATH)


def _constrain_within_int64(size: torch.SymInt, min: int | None = None, max: int | None = None) -> None:
    """A mask of masked rows is bounded by a multiple of torch's number for no bound, which no back end can write."""
    _constrain_range_for_size(size, min, _UNBOUNDED if max is not None and max > _UNBOUNDED else max)


def _cached_bounds(expression: sympy.Expr, ranges: dict[sympy.Symbol, ValueRanges] | None = None) -> ValueRanges:
    """`bound_sympy`. torch asks it the same again and again, to simplify the minima and maxima that slices nest."""
    context = TracingContext.try_get()
    shapes = context and context.fake_mode and context.fake_mode.shape_env
    known = ChainMap(ranges or {}, shapes.var_to_range if shapes else {})
    return _bounds(expression, frozenset((each, known[each]) for each in expression.free_symbols if each in known))


@functools.lru_cache(maxsize=4096, typed=True)
def _bounds(expression: sympy.Expr, ranges: frozenset[tuple[sympy.Symbol, ValueRanges]]) -> ValueRanges:
    return bound_sympy(expression, dict(ranges))


def _cond_without_stride_guards() -> contextlib.AbstractContextManager[Any]:
    """Where both sides of a `cond` give one layout, keep it.

    torch's own merge guards on each stride being 0 or 1, and before 2.14 refuses one that holds `max(size, 1)`.
    """
    cond: Any = importlib.import_module("torch._higher_order_ops.cond")
    merge = cond._merge_output

    def merge_output(first: Any, second: Any, mode: FakeTensorMode) -> Any:
        if (layout := _layout(first)) is None or layout != _layout(second):
            return merge(first, second, mode)
        with mode:
            return torch.empty_strided(first.shape, first.stride(), dtype=first.dtype, device=first.device)

    return mock.patch.object(cond, "_merge_output", merge_output)


def _layout(fake: Any) -> tuple[object, ...] | None:
    """What must agree between two sides. None where a size comes from the data, since `cond` gives it a new symbol."""
    if not is_fake(fake) or fake.layout != torch.strided or symbolic_shapes.has_free_unbacked_symbols(fake):
        return None
    sizes = list(map(expression_of, fake.shape))
    # An empty tensor's strides do not matter.
    not_empty = {Max(1, size): size for size in sizes if not isinstance(size, int)}
    strides = [sympy.sympify(expression_of(stride)).xreplace(not_empty) for stride in fake.stride()]
    return fake.dtype, fake.device, expression_of(fake.storage_offset()), sizes, strides


def sizes_may_be_0() -> contextlib.AbstractContextManager[Any]:
    """Let sizes be 0. torch makes their symbols positive, and so decides `ids.numel() == 0` without a guard."""
    make: Any = symbolic_shapes.make_symbol

    def maybe_zero(*args: Any, positive: Any = None, **assumptions: Any) -> Any:
        return make(*args, **assumptions, **({"nonnegative": True} if positive else {}))

    return mock.patch.object(symbolic_shapes, "make_symbol", maybe_zero)


@contextlib.contextmanager
def pytree_node_replaced(
    kind: type, fields: Sequence[str], flatten: Callable[..., Any], unflatten: Callable[..., Any]
) -> Iterator[None]:
    def with_keys(value: Any) -> Any:
        children, context = flatten(value)
        return [(pytree.GetAttrKey(name), child) for name, child in zip(fields, children)], context

    with contextlib.ExitStack() as undo:
        registry: Any
        for registry, entry in (
            (pytree.SUPPORTED_NODES, pytree.NodeDef(kind, flatten, unflatten, with_keys)),
            (fx_pytree.SUPPORTED_NODES, lambda value, spec: flatten(value)[0]),
        ):
            undo.callback(registry.__setitem__, kind, registry[kind])
            registry[kind] = entry
        yield


def sizes_in(values: Any) -> set[Any]:
    """The sizes of the fake tensors among `values`."""
    return {expression_of(size) for fake in filter(is_fake, pytree.tree_leaves(values)) for size in fake.shape}


def _without_shortcut_guards(program: ExportedProgram) -> ExportedProgram:
    """torch's own modules ask whether a size is 1 only to skip a copy. The general way is right there too."""
    from torch.export.exported_program import _convert_guards_to_code

    def is_shortcut(guard: Any) -> bool:
        place = guard.sloc.framework_loc
        file = getattr(place, "filename", place) or ""
        is_torchs = isinstance(guard.expr, sympy.Ne) and file.startswith(torch.__path__[0] + os.sep)
        return is_torchs and guard.expr.rhs == 1 and shortcuts.is_shortcut(guard.expr, sizes=sizes_in(fakes))

    def is_settled(guard: Any) -> bool:
        """`a == 1 or a == b`, once a is b. `run_decompositions` traces its first half, and assumes that a is not 1."""
        return isinstance(guard.expr, sympy.Or) and shapes.replace(guard.expr) == sympy.true

    if fakes := [node.meta["val"] for node in program.graph.nodes if is_fake(node.meta.get("val"))]:
        shapes = fakes[0].fake_mode.shape_env
        shapes.guards[:] = [guard for guard in shapes.guards if not is_shortcut(guard) and not is_settled(guard)]
        program._guards_code = _convert_guards_to_code(program.graph_module)
    return program


def around_export(wrapper: Callable[..., ExportedProgram]) -> contextlib.AbstractContextManager[Any]:
    """Make each torch.export.export go through `wrapper(model, export)`, where `export` takes no arguments."""
    from torch.export import _trace

    export = _trace._export

    def scoped(model: nn.Module, *args: Any, **kwargs: Any) -> ExportedProgram:
        return wrapper(model, lambda: _without_shortcut_guards(export(model, *args, **kwargs)))

    return mock.patch.object(_trace, "_export", scoped)


def partial_graphs_unprinted() -> contextlib.AbstractContextManager[Any]:
    from torch.export import _trace

    return mock.patch.object(_trace, "print", lambda *args, **kwargs: None, create=True)


def on_each_guard(tensor: Tensor, notice: Callable[[Any], None]) -> contextlib.AbstractContextManager[Any]:
    """Call `notice` with each assumption about sizes, at the moment when the trace of fake `tensor` makes it."""
    shapes = tensor.fake_mode.shape_env  # type: ignore[attr-defined]
    log = shapes._log_guard

    def logged(prefix: str, guard: Any, *args: Any, **kwargs: Any) -> None:
        if "suppressed" not in prefix:
            notice(guard)
        log(prefix, guard, *args, **kwargs)

    return mock.patch.object(shapes, "_log_guard", logged)


def on_unknown_claim(
    tensor: Tensor, answer: Callable[[sympy.Basic], bool | None]
) -> contextlib.AbstractContextManager[Any]:
    """Ask `answer` where the trace of fake `tensor` would stop at a question about data. None lets it stop."""
    shapes = tensor.fake_mode.shape_env  # type: ignore[attr-defined]
    evaluate = shapes.evaluate_expr

    def answered(claim: sympy.Basic, *args: Any, **kwargs: Any) -> Any:
        try:
            return evaluate(claim, *args, **kwargs)
        except symbolic_shapes.GuardOnDataDependentSymNode:
            if (found := answer(claim)) is None:
                raise
            return sympy.sympify(found)

    return mock.patch.object(shapes, "evaluate_expr", answered)


def check_on_each_call(tensor: Tensor, condition: sympy.Basic) -> None:
    """`torch._check` of an expression, in the trace of fake `tensor`."""
    shapes = tensor.fake_mode.shape_env  # type: ignore[attr-defined]
    shapes.guard_or_defer_runtime_assert(condition, str(condition))
    shapes.fake_tensor_cache.clear()  # whose sizes were found without it


def is_never_asserted(condition: sympy.Basic) -> bool:
    """Whether torch would assume this check on data, and leave it out of the graph.

    It writes no conversion between floats and integers, and takes a float's bound for a range, which only integers get.
    """
    is_bound = isinstance(condition, sympy.Le | sympy.Ge) and any(not own.is_integer for own in condition.free_symbols)
    return is_from_data(condition) and (is_bound or symbolic_shapes._has_uninterpretable_sympy_function(condition))


def at_general_sizes(tensor: Tensor, claim: sympy.Basic) -> bool | None:
    """What `claim` is wherever its sizes are at least 2, if they are sizes and that decides it."""
    found = shortcuts.at_general_sizes(claim, tensor.fake_mode.shape_env.var_to_range)  # type: ignore[attr-defined]
    return bool(found) if found in (sympy.true, sympy.false) else None


def operators_at_general_sizes(values: Any) -> contextlib.AbstractContextManager[Any]:
    """For tracing a graph again. Its operators ask whether a size from the data is 0 or 1 only to take a shortcut."""
    if (fake := next(filter(is_fake, pytree.tree_leaves(values)), None)) is None or not fake.fake_mode.shape_env:
        return contextlib.nullcontext()
    return on_unknown_claim(fake, lambda claim: at_general_sizes(fake, claim))


def _composites_listed_once() -> contextlib.AbstractContextManager[Any]:
    """List the composite operators once for a trace. torch would list them all again for each namespace."""
    from torch._export import utils

    return mock.patch.object(utils, "_materialize_cpp_cia_ops", functools.cache(utils._materialize_cpp_cia_ops))


def _annotations_cached() -> contextlib.AbstractContextManager[Any]:
    """torch evaluates `Callable[...]` for each of the thousands of kernels that it overrides. `typing` caches that."""
    return mock.patch.object(torch._ops, "Callable", typing.Callable)


def redecomposed(program: ExportedProgram, table: dict[Any, Callable[..., Any]]) -> ExportedProgram:
    """`run_decompositions`, with no assumption that a size is at least 2."""
    fakes = [node.meta.get("val") for node in program.graph.nodes]
    # torch would trace its own check of the inputs too, whose `min` and `max` settle on the example's side.
    unchecked = mock.patch.object(program, "module", functools.partial(program.module, check_guards=False))
    with (
        general_sizes(),
        operators_at_general_sizes(fakes),
        _composites_listed_once(),
        _annotations_cached(),
        unchecked,
    ):
        return program.run_decompositions(table)


def value_range(least: int, most: int | None) -> ValueRanges:
    return ValueRanges(least, int_oo if most is None else most)


def computed(expression: sympy.Basic, numbers: dict[sympy.Symbol, Any]) -> Any:
    """An expression's value for these numbers, which may be symbolic themselves."""
    return sympy_interp(SizeArithmetic, numbers, expression)


def divisions_in(expression: sympy.Basic) -> list[tuple[sympy.Expr, sympy.Expr]]:
    """The dividend and the divisor of each quotient and remainder."""
    return [division.args for division in expression.atoms(FloorDiv, Mod, PythonMod)]


def remainder_of(condition: sympy.Basic) -> tuple[sympy.Expr, sympy.Expr] | None:
    """`a` and `b`, of `a % b == 0`."""
    if isinstance(condition, sympy.Eq) and isinstance(condition.lhs, Mod | PythonMod) and condition.rhs == 0:
        return condition.lhs.args
    return None


class DimSpec(NamedTuple):
    """A `Dim`: `scale * root + offset`, between two bounds."""

    kind: str  # "static", "auto" or "dynamic"
    least: int | None
    most: int | None
    root: str | None = None
    scale: int = 1
    offset: int = 0


def dim_spec(dim: Any) -> DimSpec | None:
    from torch.export.dynamic_shapes import Dim, _DerivedDim, _DimHint, _StaticDim

    if isinstance(dim, _DimHint):
        return DimSpec(dim.type.name.lower(), dim.min, dim.max)
    if not isinstance(dim, Dim):
        return None
    if isinstance(dim, _StaticDim):
        return DimSpec("static", None, None)
    least, most = int(dim.min), None if dim.max is int_oo else int(dim.max)
    if isinstance(dim, _DerivedDim):
        return DimSpec("dynamic", least, most, dim.root.__name__, dim.fn(1) - dim.fn(0), dim.fn(0))
    return DimSpec("dynamic", least, most, dim.__name__)


def collected_shape(collection: torch.export.ShapesCollection, tensor: Tensor) -> Any:
    return collection._shapes.get(id(tensor))


def additional_calls(inputs: torch.export.AdditionalInputs) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
    return [(args, kwargs or {}) for args, kwargs in inputs._examples]


def fake_kernel(operator: torch._ops.OpOverload, kernel: Callable[..., Any]) -> None:
    """Give a fake to a composite operator, for the traces that keep it whole. Others still see its parts."""
    operator.python_key_table[FakeTensorMode] = lambda mode, *args, **kwargs: kernel(*args, **kwargs)
    operator._dispatch_cache.clear()


def expression_of(size: Any) -> Any:
    """A size as a sympy expression in its simplest known form, or as an int."""
    if isinstance(size, torch.SymInt | torch.SymBool | torch.SymFloat):
        expression = size.node.expr
        return int(expression) if expression.is_Integer else expression
    return size


def symbolic_size(mode: FakeTensorMode, size: int | sympy.Expr) -> Any:
    """The inverse of `expression_of`."""
    assert mode.shape_env is not None
    return mode.shape_env.create_symintnode(size, hint=None) if isinstance(size, sympy.Expr) else size


def new_size(mode: FakeTensorMode) -> sympy.Symbol:
    """A size that depends on the data, which no node of a trace binds."""
    assert mode.shape_env is not None
    with mode.shape_env.ignore_fresh_unbacked_symbols():
        size = mode.shape_env.create_unbacked_symint()
    symbolic_shapes._constrain_range_for_size(size)
    return expression_of(size)


def is_from_data(size: int | sympy.Basic) -> bool:
    """Whether an expression holds a symbol that was read from a tensor's values."""
    return any(re.fullmatch(r"(u|zuf)\d+", symbol.name) for symbol in getattr(size, "free_symbols", ()))


def rename_size(mode: FakeTensorMode, symbol: sympy.Symbol, name: sympy.Symbol) -> bool:
    """Call a size from the data `name` in all of `mode`'s values, unless it has been given another name already."""
    shapes: Any = mode.shape_env
    if symbol in shapes.replacements or (name := shapes.replace(name)).has(symbol):
        return False
    shapes._eliminate_unbacked(symbol, name)
    return True


def hint_of(size: Any) -> Any:
    """What a size was in the example, unless it depends on the data."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def fake_mode_of(values: Any) -> Any:
    return next(value.fake_mode for value in pytree.tree_leaves(values) if isinstance(value, FakeTensor))


def _forked_shapes(shapes: symbolic_shapes.ShapeEnv) -> symbolic_shapes.ShapeEnv:
    """The same symbols and facts, in containers of its own."""
    fork, edited = copy.copy(shapes), (list, symbolic_shapes.ValueRangesSLoc)
    for name, held in vars(shapes).items():
        if isinstance(held, dict | list | MutableSet):
            vars(fork)[name] = own = held.copy()  # type: ignore[union-attr]
            if isinstance(own, dict):
                dict.update(own, {key: copy.copy(entry) for key, entry in own.items() if isinstance(entry, edited)})
    fork.fake_tensor_cache.clear()
    fork.pending_fresh_unbacked_symbols.clear()
    return fork


class FakeCopier:
    """Copies fake tensors and symbolic numbers into a new fake mode, which starts out knowing what `mode` knows.

    Tracing writes guards, replacements and new symbols into a fake mode, and memos onto its tensors.
    """

    def __init__(self, mode: FakeTensorMode) -> None:
        self._shapes: Any = mode.shape_env and _forked_shapes(mode.shape_env)
        self._mode = FakeTensorMode(
            allow_fallback_kernels=mode.allow_fallback_kernels,
            allow_non_fake_inputs=mode.allow_non_fake_inputs,
            shape_env=self._shapes,
            static_shapes=mode.static_shapes,
            export=mode.fake_tensor_converter.export,
        )
        self._mode.allow_scalar_outputs = mode.allow_scalar_outputs
        self._numbers: dict[tuple[type, sympy.Basic], Any] = {}
        self._storages: dict[tuple[int, torch.dtype], Tensor] = {}

    def __call__(self, found: Any) -> Any:
        if isinstance(found, torch.SymInt | torch.SymFloat | torch.SymBool):
            if (key := (type(found), found.node._expr)) not in self._numbers:
                self._numbers[key] = type(found)(found.node.with_shape_env(self._shapes))
            return self._numbers[key]
        if isinstance(found, FakeTensor) and found.layout == torch.strided:
            return self._tensor(found)
        return type(found)(map(self, found)) if type(found) in (tuple, list, immutable_list) else found

    def _tensor(self, fake: FakeTensor) -> FakeTensor:
        storage, device = fake.untyped_storage(), fake.device
        sizes, strides, offset = self((tuple(fake.shape), fake.stride(), fake.storage_offset()))
        with no_dispatch(), self._shapes.suppress_guards() if self._shapes else contextlib.nullcontext():
            if (key := (storage._cdata, fake.dtype)) not in self._storages:
                elements = self(storage.nbytes()) // fake.dtype.itemsize
                self._storages[key] = torch.empty(elements, dtype=fake.dtype, device="meta")
            meta = self._storages[key].as_strided(sizes, strides, offset).detach().requires_grad_(fake.requires_grad)
        return FakeTensor(self._mode, meta, device, constant=fake.constant)


@contextlib.contextmanager
def computing_fakes(mode: FakeTensorMode) -> Iterator[None]:
    """Run operators on `mode`'s tensors as a trace does, but make no guard, and leave errors to the caller."""
    from torch._dispatch.python import enable_python_dispatcher

    assert mode.shape_env is not None
    log = logging.getLogger(FakeTensorMode.__module__)
    uncached = disable_fake_tensor_cache(mode)  # with symbolic sizes, the cache costs more to fill than it saves
    with mode, uncached, enable_python_dispatcher(), general_sizes(), mode.shape_env.suppress_guards():
        was_disabled, log.disabled = log.disabled, True
        try:
            yield
        finally:
            log.disabled = was_disabled


def for_general_sizes(mode: FakeTensorMode, sizes: Collection[Any] = ()) -> contextlib.AbstractContextManager[Any]:
    """Answer questions about sizes as for any that are at least 2, and make no guard. Any other is a RuntimeError.

    `sizes` may name expressions that are sizes too, such as the `n - 2` results of a convolution.
    """
    assert mode.shape_env is not None
    ranges = mode.shape_env.var_to_range

    def answer(claim: sympy.Basic, hint: Any = None, *args: Any, fallback_value: Any = None, **kwargs: Any) -> Any:
        if (found := shortcuts.at_general_sizes(claim, ranges)) is not None:
            return found
        for size in sizes:
            # sympy multiplies out, so a size of `n // 2 + 1` shows only as its `n // 2`.
            offset, rest = sympy.sympify(size).as_coeff_Add()
            if not isinstance(size, int | sympy.Symbol) and claim.has(rest):
                named = claim.xreplace({rest: (name := sympy.Dummy(integer=True)) - offset})
                if (found := shortcuts.at_general_sizes(named, {**ranges, name: value_range(0, None)})) is not None:
                    return found
        if fallback_value is None:
            raise RuntimeError(f"{claim} depends on the batch")
        return fallback_value

    return mock.patch.object(mode.shape_env, "evaluate_expr", answer)


def outside_the_trace() -> contextlib.AbstractContextManager[Any]:
    """Operators then run on real tensors, and are not recorded."""
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


def below_autograd() -> contextlib.AbstractContextManager[Any]:
    """A dispatch mode then sees composite operators whole."""
    return torch._C._AutoDispatchBelowADInplaceOrView()  # type: ignore[attr-defined]


def composite_of(target: torch._ops.OpOverload) -> Callable[..., Any] | None:
    """The function that eager runs for an operator that is defined by others, and has no CPU kernel of its own."""
    keys, has = torch._C.DispatchKey, torch._C._dispatch_has_kernel_for_dispatch_key
    if not torch._C._dispatch_has_kernel(target.name()) or has(target.name(), keys.CPU):
        return None
    return target.decompose if has(target.name(), keys.CompositeImplicitAutograd) else None


def registered_decomposition(target: torch._ops.OpOverload) -> Callable[..., Any] | None:
    """The decomposition that torch's compilers use for an operator that has kernels."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(target)


def traced_numpy() -> Any:
    """torch's version of NumPy, whose arrays hold tensors."""
    import torch._numpy

    return torch._numpy


def is_fake(tensor: Any) -> bool:
    return isinstance(tensor, FakeTensor)


def without_guards(program: ExportedProgram) -> ExportedProgram:
    """Drop the trace's incidental assumptions, such as that a batch is not 1. Export has judged them."""
    program._guards_code = []
    return program


def deserialize_program(model: bytes, weights: dict[str, Tensor]) -> ExportedProgram:
    """A saved graph around weights that we read ourselves, since torch.export.load copies and may unpickle."""
    from torch._export.serde import schema, serialize

    found = serialize._bytes_to_dataclass(schema.ExportedProgram, model)
    with general_sizes():
        program = serialize.ExportedProgramDeserializer().deserialize(found, weights, {}, b"")
    # torch also gives a size such as `3*batch` a range, and its next trace takes that for a symbol.
    fake = next((node.meta["val"] for node in program.graph.nodes if is_fake(node.meta.get("val"))), None)
    ranges = {} if fake is None else fake.fake_mode.shape_env.var_to_range
    for size in [size for size in ranges if not size.is_Symbol]:
        del ranges[size]
    return program


def saved_tensors(config: bytes) -> Iterator[tuple[str, str, torch.dtype, list[int], list[int], int, torch.device]]:
    """Name, record, dtype, sizes, strides, storage offset and device of each weight in a .pt2's configuration."""
    from torch._export.serde import schema, serialize

    for name, payload in serialize._dict_to_dataclass(schema.PayloadConfig, json.loads(config)).config.items():
        if payload.use_pickle:
            raise ValueError(f"weight {name!r} is pickled")
        meta = payload.tensor_meta
        sizes, strides = [size.as_int for size in meta.sizes], [stride.as_int for stride in meta.strides]
        dtype, device = serialize.deserialize_scalar_type(meta.dtype), serialize.deserialize_device(meta.device)
        yield name, payload.path_name, dtype, sizes, strides, meta.storage_offset.as_int, device


def tensor_metadata(tensor: Tensor) -> dict[str, Any]:
    """How a .pt2's configuration describes a contiguous copy of `tensor`."""
    from torch._export.serde import serialize

    meta = serialize.serialize_tensor_meta(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    meta.device = serialize.Device(type=tensor.device.type, index=tensor.device.index)
    return json.loads(serialize._to_json_bytes(meta))


def stock_decomposition(target: Any) -> Callable[..., Any] | None:
    """torch's own definition of an operator in simpler ones."""
    if not isinstance(target, torch._ops.OpOverload):
        return None
    return target.decompose if target._can_decompose() else registered_decomposition(target)


def traced_call(
    function: Callable[..., Any], fakes: Sequence[Any], like: Any
) -> tuple[torch.fx.GraphModule, list[sympy.Basic]]:
    """A functional graph of `function` on dense tensors like `fakes`, and its guards that are no shortcuts.

    The fake mode is that of `fakes` or `like`.
    """
    from torch._dispatch.python import enable_python_dispatcher
    from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
    from torch.fx.experimental.proxy_tensor import make_fx

    mode = fake_mode_of([fakes, like])
    guards = mode.shape_env.guards
    before = len(guards)
    general = operators_at_general_sizes([fakes, like])
    with mode, enable_python_dispatcher(), general_sizes(), general, torch.no_grad():
        dense = [fake.new_empty(fake.shape) if is_fake(fake) else fake for fake in fakes]
        module = make_fx(function)(*dense)
        if any(isinstance(n.target, torch._ops.OpOverload) and n.target._schema.is_mutable for n in module.graph.nodes):
            module = make_fx(dispatch_functionalize(function, FunctionalTensorMode()))(*dense)
    ranges, sizes = mode.shape_env.var_to_range, sizes_in([fakes, like])
    return module, [guard.expr for guard in guards[before:] if not shortcuts.is_shortcut(guard.expr, ranges, sizes)]
