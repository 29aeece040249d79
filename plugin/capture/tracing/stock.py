"""Making TorchRec traceable for users who call torch.export.export or torch.jit.trace themselves."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree
from torchrec import KeyedJaggedTensor

from recexport.batch.jagged import bags_of, fields_of
from recexport.batch.tree import one_level
from recexport.capture.tracing.inlining import replacements_inlined
from recexport.capture.tracing.scope import plain_buffers, prepared_for_export, tracing
from recexport.capture.tracing.substitution import Options, is_capturing, keeps_views, patched, with_views
from recexport.capture.tracing.writes import writes_to_a_part
from recexport.internals import around_export, pytree_node_replaced

# TorchRec's own order, so that a program exported from an ordinary batch also runs outside `enabled`.
_FIELDS = ("_values", "_weights", "_lengths", "_offsets", "_stride_per_key_per_rank", "_inverse_indices")
_Context = list[str] | dict[str, list[str]]  # the keys, and those of any inverse indices


def _flatten(kjt: KeyedJaggedTensor) -> tuple[list[Tensor | None], _Context]:
    """Flatten as TorchRec does, but ignoring filled caches, and keeping the keys of the inverse indices."""
    keys, values, weights, lengths, _, strides, inverse = fields_of(kjt)
    if lengths is None:
        lengths = bags_of(kjt).lengths.reshape(-1)
    context = keys if inverse is None else {"keys": keys, "inverse_keys": inverse[0]}
    return [values, weights, lengths, None, strides, None if inverse is None else inverse[1]], context


def _unflatten(fields: Sequence[object], context: _Context) -> KeyedJaggedTensor:
    values, weights, lengths, _, strides, inverse = fields
    kjt = KeyedJaggedTensor(context if isinstance(context, list) else context["keys"], values, weights)
    # Set afterwards, since a pytree may hold things other than tensors.
    kjt._lengths, kjt._stride_per_key_per_rank = lengths, strides
    kjt._inverse_indices = None if isinstance(context, list) else (context["inverse_keys"], inverse)
    return kjt


def _exported(model: nn.Module, export: Callable[[], ExportedProgram]) -> ExportedProgram:
    with prepared_for_export(model), replacements_inlined():  # a strict export traces with Dynamo
        program = export()
    if not is_capturing() or keeps_views() or not writes_to_a_part(program.graph):
        return program
    with with_views():
        return _exported(model, export)


@contextlib.contextmanager
def _traces_with_plain_buffers() -> Iterator[None]:
    trace_module = torch.jit.trace_module

    def unwrapping(mod: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with plain_buffers(mod) if is_capturing() and isinstance(mod, nn.Module) else contextlib.nullcontext():
            return trace_module(mod, *args, **kwargs)

    owner = sys.modules[inspect.unwrap(trace_module).__module__]  # where torch.jit.trace looks it up
    wrapper = functools.wraps(trace_module)(unwrapping)
    with patched(owner, "trace_module", wrapper), patched(torch.jit, "trace_module", wrapper):
        yield


@contextlib.contextmanager
def enabled(*, expand_sequences: bool = False, on_bad_id: str = "raise") -> Iterator[None]:
    """Within this, in this thread, TorchRec traces symbolically. The keywords are those of `export`."""
    with (
        tracing(Options(expand_sequences, on_bad_id)),
        pytree_node_replaced(KeyedJaggedTensor, _FIELDS, _flatten, _unflatten),
        around_export(_exported),
        _traces_with_plain_buffers(),
    ):
        yield


def _dims(value: object) -> object:
    if isinstance(value, KeyedJaggedTensor):
        values, weights, lengths, _, strides, inverse = _flatten(value)[0]
        fixed: dict[int, object] | None = None if strides is None else {}
        return [_dims(values), _dims(weights), _dims(lengths), None, fixed, None if inverse is None else {1: Dim.AUTO}]
    if isinstance(value, Tensor):
        return {0: Dim.AUTO} if value.dim() else {}
    children, spec = one_level(value)
    if spec.is_leaf():
        return None
    dims = [_dims(child) for child in children]
    return pytree.tree_unflatten(dims, spec) if spec.type in pytree.BUILTIN_TYPES else dims


def dynamic_shapes(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> Any:
    """The `dynamic_shapes` of torch.export.export under `enabled`: batch size and id counts vary."""
    bound = inspect.signature(model.forward).bind(*args, **(kwargs or {}))
    return {name: _dims(value) for name, value in bound.arguments.items()}
