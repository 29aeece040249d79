"""Export an unmodified TorchRec model to a fast artifact that is right on every batch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recexport.batch.vbe import expand_vbe, pad_vbe
    from recexport.capture.stock import dynamic_shapes, enabled
    from recexport.capture.tbe import TBEWithLengths
    from recexport.decomps import decompositions
    from recexport.exporting import export
    from recexport.loading import load
    from recexport.ops.errors import ExportError, InputError
    from recexport.program import Program
    from recexport.verification import verify

__all__ = [
    "ExportError",
    "InputError",
    "Program",
    "TBEWithLengths",
    "decompositions",
    "dynamic_shapes",
    "enabled",
    "expand_vbe",
    "export",
    "load",
    "pad_vbe",
    "verify",
]

# Names resolve on first use, so that the command line starts without torch and `load` without FBGEMM.
_HOMES = {
    "ExportError": "ops.errors",
    "InputError": "ops.errors",
    "Program": "program",
    "TBEWithLengths": "capture.tbe",
    "decompositions": "decomps",
    "dynamic_shapes": "capture.stock",
    "enabled": "capture.stock",
    "expand_vbe": "batch.vbe",
    "export": "exporting",
    "load": "loading",
    "pad_vbe": "batch.vbe",
    "verify": "verification",
}
_NEED_FBGEMM = ("batch.vbe", "capture.stock", "capture.tbe", "exporting")


def __getattr__(name: str) -> Any:
    if name in ("testing", "training"):
        return importlib.import_module(f"recexport.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'recexport' has no attribute {name!r}")
    if _HOMES[name] in _NEED_FBGEMM:
        importlib.import_module("recexport.ops.fbgemm.loading").require_fbgemm()
    globals()[name] = getattr(importlib.import_module(f"recexport.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
