"""Why a model cannot be captured, in terms of the user's code."""

import contextlib
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType

import sympy
import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from recexport.ir.source import LIBRARIES, is_machinery
from recexport.ops.errors import ExportError


def locate(frames: Iterable[tuple[FrameType, int]], paths: dict[nn.Module, str]) -> str | None:
    """The innermost of `frames`, given from the outside in, that is the user's, with its module."""
    inside = list(frames)
    roots = [index for index, (frame, _) in enumerate(inside) if frame.f_code.co_name == "call_model"]
    inside = inside[roots[-1] + 1 :] if roots else []
    theirs = [index for index, (frame, _) in enumerate(inside) if not is_machinery(frame.f_code.co_filename)]
    own = [index for index in theirs if not any(part in inside[index][0].f_code.co_filename for part in LIBRARIES)]
    selves = [frame.f_locals.get("self") for frame, _ in inside]
    modules = [found for found in selves[: (own or theirs or [len(inside)])[-1] + 1] if isinstance(found, nn.Module)]
    module = f"{type(modules[-1]).__name__} ({paths.get(modules[-1]) or 'the model'})" if modules else None
    if not theirs:
        return module
    line = traceback.StackSummary.extract([inside[(own or theirs)[-1]]])[0]
    return f"{module or line.name}, {line.filename}:{line.lineno}: {line.line}"


@dataclass
class Guard:
    """A condition on sizes that the trace assumed."""

    condition: sympy.Basic
    where: str | None
    by_user: bool  # the model's own Python asked, not an operator choosing between two equal ways


def guard_here(condition: sympy.Basic, paths: dict[nn.Module, str]) -> Guard:
    frames = list(traceback.walk_stack(sys._getframe(1)))
    asking = (frame for frame, _ in frames if frame.f_code.co_name in ("__bool__", "__int__", "__index__", "__float__"))
    asker = next((frame.f_back for frame in asking if frame.f_code.co_filename == torch.__file__), None)
    by_user = asker is not None and not is_machinery(asker.f_code.co_filename)
    return Guard(condition, locate(reversed(frames), paths), by_user)


def _first_sentence(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [""])[0][:300]


@contextlib.contextmanager
def explained(paths: dict[nn.Module, str]) -> Iterator[None]:
    """Turn whatever tracing raises into an ExportError. The original stays as its `__context__`."""
    try:
        yield
    except Exception as error:
        where, said = locate(traceback.walk_tb(error.__traceback__), paths), _first_sentence(error)
        operator = re.search(r"\b(?!aten)(\w+(?:::|\.)\w+)(?:\.default)?", said.removeprefix("There was no fake impl"))
        if isinstance(error, ExportError):
            raise error.located(where) from None
        if isinstance(error, GuardOnDataDependentSymNode) or "data-dependent" in said:
            raise ExportError(
                "the model's Python code depends on data: it branches on, loops over or converts a tensor's value, "
                "or a size that comes from one, so a trace would hold for the example alone",
                where=where,
                hint="use torch.where, torch.cond or a mask; state a fact about such a size with torch._check",
            ) from None
        if operator and re.search(r"fake impl|Meta kernel|'Meta' backend|data pointer|not allocated", str(error)):
            raise ExportError(
                f"the operator {operator[1]} is unknown to recexport, and has no fake kernel to trace with",
                where=where,
                hint="write it with torch's operators, or give it a fake with torch.library.register_fake",
            ) from None
        hint = "check that the model runs on the example as it is"
        raise ExportError(f"tracing failed with {type(error).__name__}: {said}", where=where, hint=hint) from None
