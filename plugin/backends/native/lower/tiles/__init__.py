"""Lowering the nodes of a region to steps on tiles of rows. Importing a module here registers its operators."""

from recexport.backends.native.lower.tiles import lookups, pointwise, products, reductions, shapes  # noqa: F401
