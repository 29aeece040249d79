"""Huge pages under the tables. A random row otherwise misses the TLB as well as the cache."""

import ctypes
import sys
from collections.abc import Iterable

from torch import Tensor

_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25  # Linux 6.1 and later
_WORTH_IT = 8 << 20


def use_huge_pages(tables: Iterable[Tensor]) -> None:
    """Ask Linux to move these tensors' memory onto huge pages. Their addresses and contents stay as they are.

    It may decline, which does no harm.
    """
    # Only memory that torch allocated: for a mapped file, this would read all of it.
    own = [table for table in tables if table.is_cpu and table.untyped_storage().resizable()]
    spans = [(table.data_ptr(), table.data_ptr() + table.nbytes) for table in own]
    if sys.platform != "linux" or sum(end - start for start, end in spans) < _WORTH_IT:
        return
    # Small tables lie side by side, so a page counts if tables fill most of it.
    filled: dict[int, int] = {}
    for start, end in set(spans):
        for page in range(start - start % _HUGE_PAGE, end, _HUGE_PAGE):
            filled[page] = filled.get(page, 0) + min(end, page + _HUGE_PAGE) - max(start, page)
    advise = ctypes.CDLL(None).madvise
    for page, size in filled.items():
        if size > _HUGE_PAGE // 2:
            advise(ctypes.c_void_p(page), ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE)
