"""Operators with no kernel, as torch code over those that have one. Each module has one family.

An operator needs a definition here only if torch has no decomposition of it, or one that is slow, reads strides or
asks about sizes. `registry.defines` says how to write one.
"""

import importlib
import pkgutil

from recexport.backends.native.fuse.definitions.registry import LAST_RESORTS, own_definitions

__all__ = ["LAST_RESORTS", "own_definitions"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
