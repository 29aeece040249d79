"""Whose code a frame runs."""

import enum
import functools
import itertools
import os
import re
import sysconfig
import traceback
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from recexport.capture.errors.diagnosis import is_root
from recexport.ir.source import is_machinery

# These read the clock and keep state for themselves, and give neither to their caller.
_LOGGERS = (
    *("logging", "warnings", "_py_warnings", "absl", "loguru", "structlog", "rich", "tqdm", "wandb", "mlflow"),
    *("tensorboard", "tensorboardX", "prometheus_client", "opentelemetry", "statsd", "datadog", "ddtrace"),
    *("sentry_sdk", "IPython", "ipykernel", "_pytest"),
    *("threading", "queue", "concurrent"),  # for their timeouts
)
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_TORCHREC = tuple(
    os.path.dirname(str(spec.origin)) + os.sep for spec in map(find_spec, ("torchrec", "fbgemm_gpu")) if spec
)
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


class Owner(enum.Enum):
    USER = enum.auto()  # the model, and any package that we do not know
    PYTHON = enum.auto()  # the standard library and NumPy, which act for their caller
    LOGGER = enum.auto()
    TRACER = enum.auto()  # torch, TorchRec and recexport


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    """The top-level files and packages that `pip install --target` has put in a folder."""
    lines = (line for record in folder.glob("*.dist-info/RECORD") for line in record.read_bytes().splitlines())
    return {os.fsdecode(re.split(rb"[/,]", line)[0]) for line in lines}


@functools.cache
def package_of(file: str) -> str | None:
    """The installed package that holds a file."""
    if inside := next((file.rpartition(folder)[2] for folder in _INSTALLED if folder in file), None):
        return inside.partition(os.sep)[0].removesuffix(".py")
    path = Path(file)
    return next((part.stem for part in (path, *path.parents) if part.name in _installed_in(part.parent)), None)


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
    return Owner.TRACER if is_machinery(file) or file.startswith(_TORCHREC) else Owner.USER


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


def is_importing(frame: FrameType) -> bool:
    """Whether the model is in an `import`, whose code runs once and is no part of a call."""
    inside = itertools.takewhile(lambda each: not is_root(each), (each for each, _ in traceback.walk_stack(frame)))
    return any(each.f_code.co_filename.startswith("<frozen importlib") for each in inside)
