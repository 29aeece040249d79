"""torch.compile's `options`, which are the keywords of `export` and of `compile`."""

import dataclasses
from typing import Any

import torch

from recexport.backends.base import Settings
from recexport.capture.tracing.substitution import Options

_OF_EXPORT = ("expand_sequences", "on_bad_id")
_OF_COMPILE = tuple(
    field.name for field in dataclasses.fields(Settings) if field.name not in ("portable", "layer_types")
)


def parse_options(options: dict[str, Any] | None = None, mode: str | None = None) -> tuple[Options, Settings]:
    given, known = dict(options or {}), (*_OF_EXPORT, *_OF_COMPILE)
    if mode is not None:
        raise ValueError(f"the recexport backend has no mode {mode!r}; its options are {', '.join(known)}")
    for name in given:
        if name not in known:
            hint = "; use dynamic=True or torch._dynamo.mark_dynamic" if name == "dynamic_shapes" else ""
            raise ValueError(f"unknown option {name!r}: the recexport backend takes {', '.join(known)}{hint}")
    if given.get("precision") == "auto":
        raise ValueError("precision='auto' needs calibration batches: use recexport.export(...).compile(...)")
    if given.get("device") is not None:
        given["device"] = str(torch.device(given["device"]))
    capture = {name: given.pop(name) for name in _OF_EXPORT if name in given}
    return Options(**capture, exporting=False), Settings(**given)
