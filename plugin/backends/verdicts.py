"""The results of a stage's checks, which stay on its device until the call's last stage has been launched."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Expectation(NamedTuple):
    passing: int  # the value that says that it holds
    otherwise: str


_pending = contextvars.ContextVar[list[tuple[Tensor, Sequence[Expectation]]] | None]("pending", default=None)


def _read(verdicts: Sequence[tuple[Tensor, Sequence[Expectation]]]) -> None:
    tensors, checks = [verdict for verdict, _ in verdicts], (check for _, own in verdicts for check in own)
    joined = tensors[0] if len(tensors) == 1 else torch.cat(tensors)
    for check, found in zip(checks, joined.tolist()):  # the one wait for the device
        if found != check.passing:
            raise RuntimeError(check.otherwise)


def enforce(verdict: Tensor, checks: Sequence[Expectation]) -> None:
    """Raise for the first check that has failed: at the end of `read_together`, or else now."""
    if (pending := _pending.get()) is None:
        _read([(verdict, checks)])
    else:
        pending.append((verdict, checks))


@contextlib.contextmanager
def read_together() -> Iterator[None]:
    """Stages run on after a check has failed. They are safe whatever a batch holds."""
    pending: list[tuple[Tensor, Sequence[Expectation]]] = []
    token = _pending.set(pending)
    try:
        yield
    finally:
        _pending.reset(token)
    if pending:
        _read(pending)
