"""A size as the key of a dict, a set or an `lru_cache`, for which torch's symbolic sizes have no hash.

Hashing one fixes it, as `range(size)` does. That costs nothing where the size is the same for every valid batch and the
trace only cannot tell yet, as with the -1 of `x.view(batch, -1, 16)`. A size that must vary is refused.
"""

import sys

import torch

from recexport.capture.python.frames import Owner, acting_for, package_of
from recexport.capture.python.handlers import is_in_a_try
from recexport.capture.tracing.substitution import stock, substitutes_in_export

_stock_hash = stock(torch.SymInt.__hash__)
_HASH = "_recexport_hash"


@substitutes_in_export(torch.SymInt, "__hash__")
def hash_of_size(size: torch.SymInt) -> int:
    """Code that relies on the TypeError still gets it: torch's own, and a library that catches it, as einops does."""
    frame, owner = acting_for(sys._getframe(2))  # frame 1 is the substitution's
    if owner is Owner.USER and not (package_of(frame.f_code.co_filename) and is_in_a_try(frame)):
        vars(size)[_HASH] = hash(int(size))  # kept for the code that takes the key out of the cache again
    return vars(size)[_HASH] if _HASH in vars(size) else _stock_hash(size)
