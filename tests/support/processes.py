"""Waiting for processes that are not the test's own children."""

import contextlib
import time

import psutil


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    return False


def survivors(pids, seconds=5):
    """The processes that still run after `seconds`. One that was killed takes a moment to end, even after its pipes
    have closed. `psutil.wait_procs` would also wait for init to reap it, which a container's init may never do."""
    deadline = time.monotonic() + seconds
    while (alive := list(filter(is_alive, pids))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return alive
