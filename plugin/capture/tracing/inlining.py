"""Making Dynamo trace our replacements where it meets the stock functions. Its private variable classes are used here.

TorchRec itself is not patched, so the guards that Dynamo puts on it still hold once a frame is compiled.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import convert_frame, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch.utils._pytree import tree_leaves

import recexport.capture.tracing.scope  # noqa: F401
from recexport.batch.jagged import bags_of
from recexport.capture.tracing.inputs import checked_bags
from recexport.capture.tracing.substitution import STATIC, SUBSTITUTIONS, is_capturing, is_exporting, patched
from recexport.internals import hint_of
from recexport.ops.errors import ExportError, InputError

Variable = variables.VariableTracker
Args = list[Variable]
Kwargs = dict[str, Variable]
Proceed = Callable[..., Variable]  # the method that a hook stands in for

_REPLACEMENTS = {id(entry.stock): entry for entry in SUBSTITUTIONS}
_TENSOR_METHODS = {entry.name: entry.replacement for entry in SUBSTITUTIONS if entry.owner is Tensor}


class _Refusal(BaseException):
    """Carries one of our errors past Dynamo, which would report an Exception as its own fault or as a graph break."""


def _inline(tx: Any, function: Any, args: Args, kwargs: Kwargs) -> Variable:
    source = AttrSource(tx.import_source(function.__module__), function.__name__)
    return variables.UserFunctionVariable(function, source=source).call_function(tx, list(args), kwargs)


def _known_value(variable: Variable) -> Any:
    """What a variable holds now, with the guards that keep it so."""
    variable = variable.realize()
    if isinstance(variable, variables.TensorVariable):
        return variable.get_real_value()
    if isinstance(variable, variables.SymNodeVariable):
        return variable.evaluate_expr()
    if isinstance(variable, variables.UserDefinedObjectVariable) and isinstance(variable.value, nn.Module):
        if variable.source is not None:
            install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
        return variable.value
    return variable.as_python_constant()


def _guard_ones(tensor: variables.TensorVariable, args: Args, kwargs: Kwargs) -> None:
    """Guard on whether each squeezed size is 1. Without that, `squeeze` never takes a symbolic size for 1."""
    shape = tensor.as_proxy().node.meta["example_value"].shape
    dims = tree_leaves([_known_value(given) for given in (*args, *kwargs.values())]) or range(len(shape))
    for dim in dims:
        if -len(shape) <= dim < len(shape) and hint_of(shape[dim]) is not None:
            bool(shape[dim] == 1)


class Inliner:
    """The state of one trace."""

    def __init__(self) -> None:
        self.met_torchrec = False
        self._bags: dict[object, Variable] = {}

    def function(
        self, proceed: Proceed, function: variables.UserFunctionVariable, tx: Any, args: Args, kwargs: Kwargs
    ) -> Variable:
        if function.fn in STATIC:
            try:
                result = function.fn(*map(_known_value, args))
            except (InputError, ExportError) as error:
                raise _Refusal(error) from None
            # Dynamo's own way makes a tensor an attribute of the graph.
            if not isinstance(result, Tensor):
                return variables.ConstantVariable.create(result)
        elif function.fn is bags_of and not is_exporting():
            self.met_torchrec = True
            if (kjt := args[0].realize()).source is not None and not tx.output.side_effects.is_modified(kjt):
                return self._checked_once(tx, kjt)
        elif (entry := _REPLACEMENTS.get(id(function.fn))) and (entry.in_export or not is_exporting()):
            return _inline(tx, entry.replacement, [*function.self_args(), *args], kwargs)
        return proceed(function, tx, args, kwargs)

    def _checked_once(self, tx: Any, kjt: Variable) -> Variable:
        key = (tx.output.current_tracer, kjt.source)
        if key not in self._bags:
            self._bags[key] = _inline(tx, checked_bags, [kjt], {})
        return self._bags[key]

    def call(self, proceed: Proceed, tx: Any, callee: Variable, args: Args, kwargs: Kwargs) -> Variable:
        """Intercept calls of torch's functions, which Dynamo would put in the graph whole, and of our errors."""
        found = callee.realize()
        if isinstance(found, variables.TorchInGraphFunctionVariable) and id(found.value) in _REPLACEMENTS:
            return tx.push(_inline(tx, _REPLACEMENTS[id(found.value)].replacement, args, kwargs))
        if isinstance(found, variables.TorchInGraphFunctionVariable) and found.value is torch.squeeze and args:
            return tx.push(args[0].call_method(tx, "squeeze", list(args[1:]), kwargs))
        is_ours = tx.f_globals.get("__name__", "").startswith("recexport.")
        if (
            is_ours
            and isinstance(found, variables.UserDefinedClassVariable)
            and found.value in (InputError, ExportError)
        ):
            keywords = {name: _known_value(entry) for name, entry in kwargs.items()}
            raise _Refusal(found.value(*map(_known_value, args), **keywords))
        return proceed(tx, callee, args, kwargs)

    def tensor_method(
        self, proceed: Proceed, tensor: variables.TensorVariable, tx: Any, name: str, args: Args, kwargs: Kwargs
    ) -> Variable:
        if name in _TENSOR_METHODS:
            return _inline(tx, _TENSOR_METHODS[name], [tensor, *args], kwargs)
        if name == "squeeze" and not is_exporting():
            _guard_ones(tensor, args, kwargs)
        return proceed(tensor, tx, name, args, kwargs)


def _around(owner: type, name: str, hook: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    proceed = getattr(owner, name)

    def method(self: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
        # Dynamo passes the last two, `args` and `kwargs`, either way.
        rest = (*args, *(kwargs[name] for name in ("name", "args", "kwargs") if name in kwargs))
        return hook(proceed, self, first, *rest) if is_capturing() else proceed(self, first, *args, **kwargs)

    return patched(owner, name, method)


@contextlib.contextmanager
def replacements_inlined() -> Iterator[Inliner]:
    """Make Dynamo's traces in this thread inline our replacements. The thread must be `using` options."""
    inliner = Inliner()
    with (
        convert_frame.compile_lock,
        _around(variables.UserFunctionVariable, "call_function", inliner.function),
        _around(InstructionTranslatorBase, "call_function", inliner.call),
        _around(variables.TensorVariable, "call_method", inliner.tensor_method),
    ):
        try:
            yield inliner
        except _Refusal as refusal:
            raise refusal.args[0].with_traceback(None) from None
