"""The shapes that a capture starts from: the defaults, and `dynamic_shapes` in each of torch's forms."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import sympy
from torch import Tensor
from torch.export import AdditionalInputs, Dim, ShapesCollection

from recexport.batch.tree import Leaf, Tree
from recexport.capture.sizes.shapes import InputShapes, size_symbol
from recexport.capture.tracing.call import ModelCall
from recexport.internals import DimSpec, FloorDiv, Mod, additional_calls, collected_shape, dim_spec
from recexport.ir.size_rules import Bounds
from recexport.ops.errors import ExportError

Given = dict[int, dict[int, Any]]  # by input, and then by dimension
_HINT = 'give it as torch.export takes it, such as {"x": {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}}'
# The fields of TorchRec's pytree nodes, in their order there.
_FIELDS = {
    "keyed_jagged": ("values", "weights", "lengths", "offsets", "strides", "inverse"),
    "jagged": ("values", "weights", "lengths", "offsets"),
}


def batch_dim(leaf: Leaf) -> int | None:
    if leaf.role == "inverse" or (leaf.role == "lengths" and leaf.tensor.dim() == 2):
        return 1
    return 0 if leaf.tensor.dim() and (leaf.role == "tensor" or (leaf.role == "lengths" and not leaf.keys)) else None


def _wrong(where: str, why: str) -> ExportError:
    return ExportError(f"dynamic_shapes{where} {why}", hint=_HINT)


def _by_dimension(spec: object, tensor: Tensor, where: str) -> dict[int, Any]:
    dims = dict(enumerate(spec)) if isinstance(spec, list | tuple) else spec
    if not isinstance(dims, dict):
        raise _wrong(where, f"must be a dict or a tuple with an entry for each dimension, not {spec!r}")
    for dim, entry in dims.items():
        if not isinstance(dim, int) or not -tensor.dim() <= dim < tensor.dim():
            raise _wrong(where, f"names dimension {dim!r}, but the tensor has {tensor.dim()} dimensions")
        if not isinstance(entry, int | None) and dim_spec(entry) is None:
            raise _wrong(f"{where}[{dim}]", f"must be a Dim, a number or None, not {entry!r}")
        if isinstance(entry, int) and entry != tensor.shape[dim]:
            raise _wrong(f"{where}[{dim}]", f"is {entry}, but the example has {tensor.shape[dim]}")
    return {dim % tensor.dim(): entry for dim, entry in dims.items()}


def _by_child(spec: object, names: list[Any], where: str) -> dict[Any, Any]:
    if dataclasses.is_dataclass(spec):
        spec = vars(spec)
    if isinstance(spec, list | tuple):
        if len(spec) > len(names):
            raise _wrong(where, f"has {len(spec)} entries, for {names}")
        return dict(zip(names, spec))
    if not isinstance(spec, dict):
        raise _wrong(where, f"must be a dict or a tuple with entries for {names}, not {spec!r}")
    if unknown := [name for name in spec if name not in names]:
        raise _wrong(where, f"names {unknown[0]!r}, which is not among {names}")
    return spec


def _walk(spec: object, tree: Tree, inputs: Iterator[tuple[int, Leaf]], where: str) -> Iterator[tuple[int, Any]]:
    if tree.kind == "keyed_tensor" and isinstance(spec, list) and len(spec) == 1:
        spec = spec[0]
    if tree.kind in ("tensor", "keyed_tensor"):
        index, leaf = next(inputs)
        if spec is not None:
            yield index, _by_dimension(spec, leaf.tensor, where)
    elif tree.kind in _FIELDS:
        own = {} if spec is None else _by_child(spec, list(_FIELDS[tree.kind]), where)
        for role in tree.detail:
            index, leaf = next(inputs)
            if own.get(role) is not None:
                yield index, _by_dimension(own[role], leaf.tensor, f"{where}[{role!r}]")
    elif tree.kind in ("constant", "unread"):
        if getattr(dim_spec(spec), "kind", "static") != "static":
            raise ExportError(f"dynamic_shapes{where} is for a value that is no tensor", hint="pass it as a tensor")
    else:
        own = {} if spec is None else _by_child(spec, tree.names, where)
        for name, child in zip(tree.names, tree.children):
            yield from _walk(own.get(name), child, inputs, f"{where}[{name!r}]")


def _from_other_examples(call: ModelCall, others: AdditionalInputs) -> Given:
    given: Given = {}
    for args, kwargs in additional_calls(others):
        other = ModelCall(call.model, args, kwargs)
        if other.names != call.names:
            raise _wrong("", f"holds a call with the tensors {other.names}, but the example has {call.names}")
        for index, (leaf, more) in enumerate(zip(call.leaves, other.leaves)):
            for dim, (size, another) in enumerate(zip(leaf.tensor.shape, more.tensor.shape)):
                if size != another and leaf.role == "tensor":
                    given.setdefault(index, {0: Dim.AUTO})[dim] = Dim.DYNAMIC
    return given


def _from_collection(call: ModelCall, collection: ShapesCollection) -> Given:
    found = {index: collected_shape(collection, tensor) for index, tensor in enumerate(call.originals)}
    given = {at: _by_dimension(spec, call.originals[at], "") for at, spec in found.items() if spec is not None}
    if len({id(call.originals[index]) for index in given}) < len(collection):
        raise _wrong("", "holds a tensor that is not in the example")
    return given


def _given(call: ModelCall, spec: object) -> Given:
    if isinstance(spec, AdditionalInputs):
        return _from_other_examples(call, spec)
    if isinstance(spec, ShapesCollection):
        return _from_collection(call, spec)
    if isinstance(spec, dict | list | tuple):
        spec = call.by_name(spec)
    return dict(_walk(spec, call.tree, iter(enumerate(call.leaves)), ""))


def _with_dims(shapes: InputShapes, specs: list[tuple[sympy.Expr, DimSpec]]) -> InputShapes:
    """Assume what the user's `Dim`s say: their bounds, and that those of one name are one size."""
    roots: dict[str, sympy.Expr] = {}
    for size, spec in specs:
        facts = [size >= (spec.least or 0), *([] if spec.most is None else [size <= spec.most])]
        if spec.root in roots:
            facts.append(sympy.Eq(size, spec.scale * roots[spec.root] + spec.offset))
        elif spec.root is not None:
            roots[spec.root] = FloorDiv(size - spec.offset, spec.scale)
            facts.append(sympy.Eq(Mod(size + -spec.offset % spec.scale, spec.scale), 0))
        for fact in facts:
            if shapes.simplified(fact).xreplace(shapes.hints) != sympy.true:
                raise ExportError(f"dynamic_shapes requires {fact}, but in the example {size} is {shapes.hint(size)}")
            shapes = shapes.assuming(fact)
    return shapes


def first_shapes(call: ModelCall, dynamic_shapes: object) -> InputShapes:
    """By default each tensor's first dimension varies, and a jagged container's batch size and count of ids."""
    given = _given(call, dynamic_shapes)
    counts = [(leaf.role, leaf.tensor.shape[dim]) for leaf in call.leaves if (dim := batch_dim(leaf)) is not None]
    # One row beside a larger batch may be broadcast over it: a user, with many candidates.
    counts = [(role, size) for role, size in counts if size > 1] or [(role, size) for role, size in counts if size]
    samples = {size for role, size in counts if role != "tensor"} or {size for _, size in counts[:1]}
    dims, hints, specs = [], {}, []
    batches, must_vary, declared = set(), set(), set()
    for index, (name, leaf) in enumerate(zip(call.names, call.leaves)):
        shape: list[int | sympy.Expr] = list(leaf.tensor.shape)
        usual = {} if leaf.role == "strides" or not shape else {batch_dim(leaf) or 0: Dim.AUTO}
        own, per_unit = given.get(index, usual), 1
        if leaf.role == "lengths" and len(shape) == 2 and index in given:  # the user's lengths are flat
            own, per_unit = {1: own.get(0)}, leaf.tensor.shape[0]
        for dim, entry in sorted(own.items()):
            if (spec := dim_spec(entry)) is None or spec.kind == "static":
                continue
            size = leaf.tensor.shape[dim]
            shape[dim] = symbol = size_symbol(f"{name}.size({dim})")
            hints[symbol] = size
            specs.append((symbol * per_unit, spec))
            is_batch = dim == batch_dim(leaf) and size in samples
            counts_ids = leaf.role != "tensor" and dim != batch_dim(leaf)
            batches |= {symbol} if is_batch else set()
            declared |= {symbol} if spec.kind == "dynamic" else set()
            must_vary |= {symbol} if index not in given and (is_batch or counts_ids) else set()
        dims.append(tuple(shape))
    shapes = InputShapes(
        dims=tuple(dims),
        sizes={symbol: symbol for symbol in hints},
        hints=hints,
        bounds=dict.fromkeys(batches, Bounds(1)),
        batches=frozenset(batches),
        must_vary=frozenset(must_vary | declared),
        declared=frozenset(declared),
    )
    return _with_dims(shapes, [(size, spec) for size, spec in specs if spec.root or spec.least or spec.most])
