"""Whose code a frame runs."""

import enum
import functools
import itertools
import os
import sysconfig
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from recexport.capture.diagnosis import is_root
from recexport.ir.source import is_library, is_machinery

# These read the clock and keep state for their own records, and give neither to their caller.
_LOGGERS = (
    *("logging", "warnings", "_py_warnings", "absl", "loguru", "structlog", "rich", "tqdm", "wandb", "mlflow"),
    *("tensorboard", "tensorboardX", "prometheus_client", "opentelemetry", "statsd", "datadog", "ddtrace"),
    *("sentry_sdk", "IPython", "ipykernel", "_pytest"),
)
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_COMPILER = tuple(os.path.join(torch.__path__[0], name) for name in ("_dynamo", "_higher_order_ops"))
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


class Owner(enum.Enum):
    USER = enum.auto()  # the model, and any package that we do not know
    PYTHON = enum.auto()  # the standard library and NumPy, which act for their caller
    LOGGER = enum.auto()
    TRACER = enum.auto()  # torch, TorchRec and recexport


def package_of(file: str) -> str | None:
    """The installed package that holds a file."""
    inside = next((file.rpartition(folder)[2] for folder in _INSTALLED if folder in file), None)
    return inside and inside.partition(os.sep)[0].removesuffix(".py")


@functools.cache
def owner_of(file: str) -> Owner:
    package = package_of(file)
    is_standard = package is None and file.startswith((_STANDARD, "<frozen"))
    if is_standard:
        package = file.removeprefix(_STANDARD).partition(os.sep)[0].removesuffix(".py")
    if package in _LOGGERS:
        return Owner.LOGGER
    if is_standard or package == "numpy":
        return Owner.PYTHON
    return Owner.TRACER if is_machinery(file) or is_library(file) else Owner.USER


def file_of(code: CodeType, namespace: dict[str, Any]) -> str:
    """The methods that `dataclass` writes count as their class's file, and those of `namedtuple` as Python's."""
    if code.co_filename != "<string>":
        return code.co_filename
    is_namedtuple = str(namespace.get("__name__")).startswith("namedtuple_")
    return "<frozen collections>" if is_namedtuple else namespace.get("__file__") or "<string>"


def acting_for(frame: FrameType) -> tuple[FrameType, Owner]:
    """The innermost frame from `frame` outwards that is not the standard library's or NumPy's, and its owner."""
    while (owner := owner_of(file_of(frame.f_code, frame.f_globals))) is Owner.PYTHON and frame.f_back:
        frame = frame.f_back
    return frame, owner


Stack = list[tuple[FrameType, int]]  # frames with their lines, from the outside in


def stack_at(frame: FrameType) -> Stack:
    return list(traceback.walk_stack(frame))[::-1]


def is_part_of_the_call(frame: FrameType) -> bool:
    """Not so the code of an `import`, which runs once, or what Dynamo writes and runs for a branch of torch.cond."""
    callers = [each.f_code.co_filename for each in itertools.takewhile(lambda at: not is_root(at), _outwards(frame))]
    is_dynamos = callers[0] == "<string>" and "".join(callers[1:2]).startswith(_COMPILER)
    return not is_dynamos and not any(file.startswith("<frozen importlib") for file in callers)


def _outwards(frame: FrameType) -> Iterator[FrameType]:
    return (each for each, _ in traceback.walk_stack(frame))
