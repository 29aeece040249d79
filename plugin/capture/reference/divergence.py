"""Which of a model's modules is the first to give something that its graph does not compute."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from recexport.batch.tree import Leaf, describe, rebuild
from recexport.ops.errors import ExportError
from recexport.verification.comparison import Mismatch, Output, paired
from recexport.verification.reference import Reference

_TRACED_WHOLE = ("torchrec.modules", "torchrec.quant", "torchrec.distributed", "torch.nn.modules.transformer")
Watched = Callable[[], contextlib.AbstractContextManager[object]]
# It calls the model inside the given context, and returns the result.
Call = Callable[[Watched], list[Leaf]]


class _Result(NamedTuple):
    """One tensor that one call of a module has returned."""

    path: str
    module: nn.Module
    tensor: Tensor


def _traced_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The submodules, but for those inside TorchRec's collections and torch's attention, which are traced whole."""
    for name, child in module.named_children():
        yield (own := f"{path}.{name}".lstrip(".")), child
        if not any(kind.__module__.startswith(_TRACED_WHOLE) for kind in type(child).mro()):
            yield from _traced_modules(child, own)


@contextlib.contextmanager
def _results_of_modules(model: nn.Module, results: list[_Result], spoiled: int | None = None) -> Iterator[None]:
    """Append the float tensors that modules return, in order. The one of number `spoiled` is replaced by others."""

    def record(path: str, module: nn.Module, args: object, result: object) -> object:
        leaves: list[Leaf] = []
        try:
            tree = describe(result, leaves)
        except ExportError:  # an object of the model's own
            return None
        tensors, first = [leaf.tensor for leaf in leaves], len(results)
        for at, tensor in enumerate(tensors):
            if tensor.is_floating_point():
                tensors[at] = tensor * -2 + 1 if len(results) == spoiled else tensor
                results.append(_Result(path, module, tensor.clone()))
        return rebuild(tree, iter(tensors)) if spoiled in range(first, len(results)) else None

    with contextlib.ExitStack() as undo:
        for path, module in _traced_modules(model):
            undo.enter_context(module.register_forward_hook(functools.partial(record, path)))
        yield


def _values_in(reference: Reference, inputs: Sequence[Tensor]) -> list[Tensor]:
    interpreter = fx.Interpreter(reference.graph.module, garbage_collect_values=False)
    interpreter.run(*reference.graph.held(), *inputs)
    values = pytree.tree_leaves(list(interpreter.env.values()))
    return [each for each in values if isinstance(each, Tensor) and each.is_floating_point()]


def _is_among(tensor: Tensor, values: list[Tensor], precision: str) -> bool:
    outputs = (Output("", each.flatten(), tensor.flatten()) for each in values if each.numel() == tensor.numel())
    return any(output.difference(output.tolerance(precision)) is None for output in outputs)


def _is_read(model: nn.Module, call: Call, number: int, plain: list[Leaf]) -> bool:
    """Whether the model's result depends on this result of a module. A graph holds none that it does not need."""
    try:
        spoiled = call(lambda: _results_of_modules(model, [], number))
        return any(not torch.equal(each.got.nan_to_num(), each.want.nan_to_num()) for each in paired(spoiled, plain))
    except (Mismatch, RuntimeError, AssertionError):
        return True


def first_differing_module(model: nn.Module, call: Call, reference: Reference, inputs: Sequence[Tensor]) -> str | None:
    """The class and the path of that module. It is the model itself if all its submodules agree with the graph."""
    if not isinstance(model, nn.Module):
        return None
    results: list[_Result] = []
    plain, values = call(lambda: _results_of_modules(model, results)), _values_in(reference, inputs)
    for number, (path, module, tensor) in enumerate(results):
        if not _is_among(tensor, values, reference.precision) and _is_read(model, call, number, plain):
            return f"{type(module).__name__} ({path})"
    return f"{type(model).__name__} (the model)"
