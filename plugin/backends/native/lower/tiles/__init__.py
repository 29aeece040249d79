"""Each operator that the native engine takes, as steps of a plan. Importing a module here registers its own."""

from recexport.backends.native.lower.tiles import lookups, pointwise, products, reductions, shapes  # noqa: F401
