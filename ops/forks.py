"""Locks that survive fork(). A child has only the thread that forked, so nobody would release the others' locks."""

import os
import threading
import weakref
from typing import Protocol


class HasLocks(Protocol):
    def _new_locks(self) -> None: ...


_owners: "weakref.WeakSet[HasLocks]" = weakref.WeakSet()


def lock_that_fork_waits_for() -> "threading.RLock":
    """A lock for the whole process, around work that a child must not see half done. Never hold two of these."""
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def give_locks(owner: HasLocks) -> None:
    """Call `owner._new_locks()` now, and again in the child after each fork."""
    owner._new_locks()
    _owners.add(owner)


def _renew() -> None:
    for owner in _owners:
        owner._new_locks()


os.register_at_fork(after_in_child=_renew)
