"""Operators on whole tensors, for what no region takes: exact integers, and steps that mix samples.

A program uses them all if it then needs nothing of torch, and else only those that torch would run slowly.
"""

from recexport.backends.native.lower.tensors import (  # noqa: F401
    arithmetic,
    indexing,
    jagged,
    numbers,
    reductions,
    selection,
    shapes,
)
