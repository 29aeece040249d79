"""torch's operators in ONNX's, each as eager computes it: in its type, and on empty, tied and extreme inputs."""

from recexport.backends.onnx.operators import (  # noqa: F401
    arithmetic,
    creation,
    elementary,
    indexing,
    layers,
    numbers,
    ordering,
    reductions,
    segments,
    shapes,
)
from recexport.backends.onnx.operators.registry import DECOMPOSITIONS, TRANSLATIONS

__all__ = ["DECOMPOSITIONS", "TRANSLATIONS"]
