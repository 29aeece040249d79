"""A model and its example, from `module:function`."""

import functools
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from recexport.cli.console import CommandError, step
from recexport.ops.fbgemm.loading import require_fbgemm


class UserModel(NamedTuple):
    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _failure(what: str, error: Exception, file: str | None) -> CommandError:
    frames = traceback.extract_tb(error.__traceback__)
    places = [f" at {frame.filename}:{frame.lineno}" for frame in frames if frame.filename == file]
    said = str(error).strip().partition("\n")[0]
    return CommandError(f"{what} raised {type(error).__name__}{''.join(places[-1:])}: {said}")


def _import_file(file: Path) -> ModuleType:
    """Import by path, since the file's name may hold a dot, or be that of a module that is imported already."""
    spec: Any = importlib.util.spec_from_file_location(file.stem, file)
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(file.stem, module)
    spec.loader.exec_module(module)
    return module


def _function(text: str) -> tuple[Any, str | None]:
    """Import the named function, from the current folder as `python -m` would, or from its file's folder."""
    name, _, attribute = text.rpartition(":")
    if not name or not attribute:
        raise CommandError(f"the source must be module:function or file.py:function, not {text!r}")
    file = Path(name).resolve(strict=True) if name.endswith(".py") else None
    folder = str(file.parent) if file else os.getcwd()
    sys.path.insert(0, folder)
    require_fbgemm()  # or else the model's own import of TorchRec fails, and says less
    try:
        module = _import_file(file) if file else importlib.import_module(name)
    except Exception as error:
        if not file and isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise CommandError(f"there is no module {name!r} in {folder} or on Python's path") from error
        place = str(file) if file else os.path.join(folder, *name.split(".")) + ".py"
        raise _failure(f"importing {name}", error, place) from error
    try:
        return functools.reduce(getattr, attribute.split("."), module), module.__file__
    except AttributeError:
        raise CommandError(f"{module.__file__ or name} has no function {attribute!r}") from None


def build(text: str) -> UserModel:
    with step(f"Building {text}"):
        function, file = _function(text)
        try:
            made = function()
        except Exception as error:
            raise _failure(text, error, file) from error
    parts: Any = (*made, {}) if isinstance(made, tuple | list) and len(made) in (2, 3) else None
    if not parts or not callable(parts[0]) or not isinstance(parts[1], tuple | list) or not isinstance(parts[2], dict):
        raise CommandError(f"{text} must return (model, args) or (model, args, kwargs), where args is a tuple")
    return UserModel(parts[0], tuple(parts[1]), parts[2])
