"""Export an unmodified TorchRec model to a fast artifact that is right on every batch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recexport.batch.vbe import expand_vbe, pad_vbe
    from recexport.capture.modules.tbe.forward import TBEWithLengths
    from recexport.capture.tracing.stock import dynamic_shapes, enabled
    from recexport.decomps import decompositions
    from recexport.exporting import export
    from recexport.ops.errors import ExportError, InputError
    from recexport.runtime.loading import load
    from recexport.runtime.predictor import Predictor
    from recexport.runtime.program import Program
    from recexport.verifying import verify

__all__ = [
    "ExportError",
    "InputError",
    "Predictor",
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

# Names resolve on first use, so that the command line and `Predictor` start without torch, and `load` without FBGEMM.
_MODULES = {
    "ExportError": "ops.errors",
    "InputError": "ops.errors",
    "Predictor": "runtime.predictor",
    "Program": "runtime.program",
    "TBEWithLengths": "capture.modules.tbe.forward",
    "decompositions": "decomps",
    "dynamic_shapes": "capture.tracing.stock",
    "enabled": "capture.tracing.stock",
    "expand_vbe": "batch.vbe",
    "export": "exporting",
    "load": "runtime.loading",
    "pad_vbe": "batch.vbe",
    "verify": "verifying",
}
_NEED_FBGEMM = ("batch.vbe", "capture.tracing.stock", "capture.modules.tbe.forward", "exporting")


def __getattr__(name: str) -> Any:
    if name in ("testing", "training"):
        return importlib.import_module(f"recexport.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'recexport' has no attribute {name!r}")
    if _MODULES[name] in _NEED_FBGEMM:
        importlib.import_module("recexport.ops.fbgemm.loading").require_fbgemm()
    globals()[name] = getattr(importlib.import_module(f"recexport.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
