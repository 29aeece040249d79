"""Each of our and FBGEMM's operators, written in ATen."""

import importlib
import sys
from typing import Any

import torch

from recexport.decomps import jagged, lookup, pooling, samples  # noqa: F401
from recexport.decomps.quantization import quantization_decompositions
from recexport.decomps.registry import TABLE, Decompositions

FBGEMM_MODULES = (
    "arithmetic",
    "bucketize",
    "columns",
    "devices",
    "offsets",
    "padding",
    "remapping",
    "select",
    "tbe",
    "unique",
)


def decompositions() -> Decompositions:
    """A table for `ExportedProgram.run_decompositions` that leaves only operators that ship with torch."""
    # No graph holds FBGEMM's operators unless it is loaded, and a saved program must lower without it.
    if sys.modules.get("fbgemm_gpu"):
        for name in FBGEMM_MODULES:
            importlib.import_module(f"recexport.decomps.fbgemm.{name}")
    return dict(TABLE)


def for_capture() -> Decompositions:
    """The table that rids a captured graph of FBGEMM's operators and of quantization's."""
    return {torch.ops.aten._to_copy.default: _cast_number} | quantization_decompositions() | _without_fbgemm()


def _cast_number(x: Any, **options: Any) -> Any:
    """Under `vmap`, as in flex_attention's `score * 2`, torch traces a cast of the Python number itself."""
    return NotImplemented if isinstance(x, torch.Tensor) else torch.scalar_tensor(x, dtype=options.get("dtype"))


def _without_fbgemm() -> Decompositions:
    """FBGEMM's padding becomes one of our operators."""
    table = {operator: function for operator, function in decompositions().items() if operator.namespace == "fbgemm"}
    if not table:
        return table
    from recexport.decomps.fbgemm.padding import AS_ONE_OPERATOR

    return {operator: AS_ONE_OPERATOR.get(function, function) for operator, function in table.items()}
