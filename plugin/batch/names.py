"""Users' keys and messages, in forms that generated code can hold. Nothing here imports torch."""

import builtins
import keyword
import re
from collections.abc import Iterable

_RESERVED = {*keyword.kwlist, *dir(builtins), "self", "torch", "inf", "nan", "math", "operator", "device", "pytree"}


def joined(path: Iterable[object]) -> str:
    return "_".join(map(str, path))


def in_ascii(text: str) -> str:
    """Each other character becomes its code point: é is `_u00e9_`."""
    return "".join(each if each.isascii() else f"_u{ord(each):04x}_" for each in text)


def identifier(path: Iterable[object]) -> str:
    """A name that is safe in Python, C++ and ONNX."""
    name = re.sub(r"[^a-z0-9]+", "_", in_ascii(joined(path)).lower()).strip("_")
    return name if name[:1].isalpha() and name not in _RESERVED else f"x_{name}".rstrip("_")


def quotable(message: str) -> str:
    """A message that stays text between double quotes in C++ or TorchScript, with no escapes."""
    return "".join(each if each.isprintable() else " " for each in message).replace('"', "'").replace("\\", "/")
