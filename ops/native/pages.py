"""Huge pages under the tables. A random row otherwise misses the TLB as well as the cache."""

import ctypes
import sys
from collections.abc import Iterable

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14
_MADV_COLLAPSE = 25  # Linux 6.1 and later
_WORTH_IT = 8 << 20


def _advise(start: int, size: int, advice: int) -> None:
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)


def empty_on_huge_pages(size: int, device: torch.device) -> Tensor:
    """Allocate bytes on huge pages from the start, so that `use_huge_pages` need not move them later."""
    memory = torch.empty(size, dtype=torch.uint8, device=device)
    if sys.platform == "linux" and memory.is_cpu and size >= _WORTH_IT:
        skipped = -memory.data_ptr() % _HUGE_PAGE
        _advise(memory.data_ptr() + skipped, (size - skipped) // _HUGE_PAGE * _HUGE_PAGE, _MADV_HUGEPAGE)
    return memory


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
    for page, size in filled.items():
        if size > _HUGE_PAGE // 2:
            _advise(page, _HUGE_PAGE, _MADV_COLLAPSE)
