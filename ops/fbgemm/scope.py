"""The scope in which FBGEMM's operators trace with right shapes, types and devices."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from recexport.ops.fbgemm import overrides
from recexport.ops.fbgemm.fakes import FAKES

_lock = threading.Lock()
_undo = contextlib.ExitStack()
_scopes = 0


def _corrections() -> Iterator[contextlib.AbstractContextManager[None]]:
    fbgemm = torch.ops.fbgemm
    if not hasattr(fbgemm, "jagged_index_select"):  # FBGEMM is not loaded, so nothing can call it
        return
    for name, fake in FAKES.items():
        if hasattr(fbgemm, name):
            yield overrides.fake_replaced(getattr(fbgemm, name).default, fake)
            yield overrides.kept_whole(getattr(fbgemm, name).default)
    for packet in (fbgemm.jagged_index_select, fbgemm.jagged_index_select_2d_forward_v2):
        yield overrides.symbolic_hint_dropped(packet.default, "num_dense_output_rows")
    yield overrides.decomposed_early(fbgemm.bounds_check_indices.default)
    if torch.__version__ < "2.13":  # TorchRec reads the table of zero_collision_hash that way
        yield overrides.data_traced()


@contextlib.contextmanager
def corrected_fakes() -> Iterator[None]:
    """Trace and decompose FBGEMM's operators in here, once it is loaded. Eager results do not change.

    Scopes may nest, or overlap in several threads: the last one to end puts FBGEMM's own fakes back.
    """
    global _scopes, _undo
    with _lock:
        if not _scopes:
            with contextlib.ExitStack() as entered:
                for correction in _corrections():
                    entered.enter_context(correction)
                _undo = entered.pop_all()
        _scopes += 1
    try:
        yield
    finally:
        with _lock:
            _scopes -= 1
            if not _scopes:
                _undo.close()
