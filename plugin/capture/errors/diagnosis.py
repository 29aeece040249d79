"""Why a model cannot be captured, in terms of the user's code."""

import contextlib
import itertools
import re
import traceback
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch import nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from recexport.ir.source import is_library, is_machinery
from recexport.ops.errors import ExportError

_COMPILE = 'use torch.compile(model, backend="recexport")'
_READS_DATA = re.compile(r"\.numpy\(\)|torch._numpy|data pointer|not allocated|unhashable type: non-nested SymInt")
_UNUSUAL_TENSOR = re.compile(
    r"(?i)(?:\b|aten\W+_?(?:to_)?)(sparse|nested)(?:_?tensor|_coo|_csr|cpu|meta| tensor| layout|_\w*mm|\.)"
)
UNUSUAL_TENSOR_HINT = (
    "use plain tensors: index_add over the indices and values of a sparse one, and padding with a mask for a nested "
    f"one; or {_COMPILE}"
)


class ModelRaised(ExportError):
    """The model, or an operator, raises on tensors of these sizes. Any other ExportError is a limit of tracing."""


class Code(NamedTuple):
    """A function's globals, and the names that it uses."""

    namespace: dict[str, Any]
    names: tuple[str, ...]

    @staticmethod
    def of(frame: FrameType) -> "Code":
        return Code(frame.f_globals, frame.f_code.co_names)


def module_place(module: nn.Module, path: str | None) -> str:
    """How an error names a module."""
    return f"{type(module).__name__} ({path or 'the model'})"


def paths_of(model: object) -> dict[nn.Module, str]:
    return {module: path for path, module in model.named_modules()} if isinstance(model, nn.Module) else {}


def is_root(frame: FrameType) -> bool:
    """Whether it is the frame from which a trace calls the model."""
    return frame.f_code.co_name == "call_model" and is_machinery(frame.f_code.co_filename)


def users_frame(frames: Sequence[FrameType]) -> FrameType | None:
    """The innermost frame of the user's own code, or else of a library's. `frames` go from the inside out."""
    inside = itertools.takewhile(lambda frame: not is_root(frame), frames)
    theirs = [frame for frame in inside if not is_machinery(frame.f_code.co_filename)]
    own = [frame for frame in theirs if not is_library(frame.f_code.co_filename)]
    return next(iter(own or theirs), None)


def _self_of(frame: FrameType) -> object:
    """The frame's `self`, if it is safe to read.

    Python 3.12 writes a watched frame's `f_locals` back by name, which would mix up two variables that share a name.
    """
    code = frame.f_code
    is_shadowed = not set(code.co_freevars).isdisjoint((*code.co_varnames, *code.co_cellvars))  # by a comprehension
    return None if is_shadowed else frame.f_locals.get("self")


def locate(frames: Iterable[tuple[FrameType, int]], paths: dict[nn.Module, str]) -> str | None:
    """The module, file and line of the user's innermost frame, for an error. `frames` go from the outside in."""
    inside = list(frames)
    roots = [index for index, (frame, _) in enumerate(inside) if is_root(frame)]
    inside = inside[roots[-1] + 1 :] if roots else []
    theirs = [index for index, (frame, _) in enumerate(inside) if not is_machinery(frame.f_code.co_filename)]
    own = [index for index in theirs if not is_library(inside[index][0].f_code.co_filename)]
    selves = [_self_of(frame) for frame, _ in inside]
    modules = [found for found in selves[: (own or theirs or [len(inside)])[-1] + 1] if isinstance(found, nn.Module)]
    module = module_place(modules[-1], paths.get(modules[-1])) if modules else None
    if not theirs:
        return module
    line = traceback.StackSummary.extract([inside[(own or theirs)[-1]]])[0]
    return f"{module or line.name}, {line.filename}:{line.lineno}: {line.line or ''}".removesuffix(": ")


def code_that_converted(error: ExportError) -> Code | None:
    """The model's code in which tracing failed, if it may have given a tensor or a size to Python or to NumPy."""
    cause = error.__context__
    while isinstance(cause, ExportError):
        cause = cause.__context__
    if cause is None or not (isinstance(cause, TypeError) or _READS_DATA.search(str(cause))):
        return None
    frame = users_frame([frame for frame, _ in traceback.walk_tb(cause.__traceback__)][::-1])
    return frame and Code.of(frame)


def is_limit_of_tracing(error: Exception) -> bool:
    """Whether only a tensor without values, or a size that varies, can cause this error."""
    is_tracers = type(error).__module__.startswith(("torch._subclasses", "torch._dynamo", "torch.fx"))
    return is_tracers or isinstance(error, ExportError) or bool(_READS_DATA.search(str(error)))


def _first_sentence(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [""])[0][:300]


@contextlib.contextmanager
def explained(paths: dict[nn.Module, str]) -> Iterator[None]:
    """Turn whatever tracing raises into an ExportError. The original stays as its `__context__`."""
    try:
        yield
    except Exception as error:
        where, said = locate(traceback.walk_tb(error.__traceback__), paths), _first_sentence(error)
        operator = re.search(
            r"\b(?!aten|e\.g|torch\.)(\w+(?:::|\.)\w+)(?:\.default)?", said.removeprefix("There was no fake impl")
        )
        if isinstance(error, ExportError):
            raise error.located(where) from None
        if found := re.search(_UNUSUAL_TENSOR, said):
            what = f"the model computes with a {found[1].lower()} tensor, which a program cannot hold"
            raise ExportError(what, where=where, hint=UNUSUAL_TENSOR_HINT) from None
        if isinstance(error, GuardOnDataDependentSymNode) or "data-dependent" in said:
            raise ExportError(
                "the model's Python code depends on data: it branches on, loops over or converts a tensor's value, "
                "or a size that comes from one, so a trace would hold for the example alone",
                where=where,
                hint="use torch.where, torch.cond or a mask, or state a fact about such a size with torch._check; "
                f"or {_COMPILE}, which runs such a line in Python",
            ) from None
        if "is mutated in the forward" in said:
            raise ExportError(
                "each call would change a tensor that the model's code holds outside its buffers",
                where=where,
                hint="pass the state in as an argument and return the new one, or move the update out of forward",
            ) from None
        if operator and re.search(r"fake impl|Meta kernel|'Meta' backend|data pointer|not allocated", str(error)):
            raise ExportError(
                f"the operator {operator[1]} is unknown to recexport, and has no fake kernel to trace with",
                where=where,
                hint="write it with torch's operators, or give it a fake with torch.library.register_fake",
            ) from None
        if _READS_DATA.search(str(error)):
            raise ExportError(
                "the model's Python code reads a tensor's values or a size that varies, as NumPy does, "
                "so a trace would hold for the example alone",
                where=where,
                hint=f"compute this with torch's operators, or {_COMPILE}",
            ) from None
        hint = "check that the model runs on the example as it is"
        raise ModelRaised(f"tracing failed with {type(error).__name__}: {said}", where=where, hint=hint) from None
