"""Lookups in tables that the lookup kernels do not read, such as those of float64, as gathers and scatters."""

import torch

from recexport.backends.native.fuse.definitions.registry import defines, last_resort
from recexport.backends.native.plan.tables import why_not_native
from recexport.decomps.registry import TABLE
from recexport.ops.lookup import LOOKUPS
from recexport.ops.tables.layout import parse

for _target in LOOKUPS:
    if _target is torch.ops.recexport.sequence_lookup.default:  # it has a call, and so no last resort
        defines(_target, when=lambda storage, layout, *_: why_not_native(parse(layout)))(TABLE[_target])
    else:
        last_resort(_target)(TABLE[_target])
