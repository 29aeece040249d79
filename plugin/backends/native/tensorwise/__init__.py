"""Operators on whole tensors, for what no region takes: exact integers, and steps that mix samples.

A program uses them only if it then needs nothing of torch. ops/native/runtime/tensorwise.h has their calls.
"""

from recexport.backends.native.tensorwise import arithmetic, indexing, shapes  # noqa: F401
