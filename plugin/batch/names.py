"""Names for tensors, from their paths among a call's arguments or results. Nothing here imports torch."""

import builtins
import keyword
import re
from collections.abc import Iterable

_RESERVED = {*keyword.kwlist, *dir(builtins), "self", "torch", "inf", "nan", "math", "operator", "device", "pytree"}


def joined(path: Iterable[object]) -> str:
    return "_".join(map(str, path))


def identifier(path: Iterable[object]) -> str:
    """A name that is safe in Python, C++ and ONNX. A character outside ASCII becomes its code point: é is `u00e9`."""
    text = "".join(each if each.isascii() else f"_u{ord(each):04x}_" for each in joined(path))
    name = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")
    return name if name[:1].isalpha() and name not in _RESERVED else f"x_{name}".rstrip("_")
