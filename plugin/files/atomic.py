"""Writing a file so that a failure leaves the old one whole."""

import contextlib
import errno
import os
import secrets
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

PathLike = str | os.PathLike[str]

_confirmations: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("confirmations", default=())


def _sync_folder(folder: Path) -> None:
    """Make a new name survive a power cut, where the file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def confirmed_by(confirm: Callable[[], None]) -> Iterator[None]:
    """Have each `replacing` inside call `confirm` once its draft is written. If that raises, the old file stays."""
    token = _confirmations.set((*_confirmations.get(), confirm))
    try:
        yield
    finally:
        _confirmations.reset(token)


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A path to write, which takes the place of `path` only once it is whole and on the disk."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{secrets.token_hex(6)}.{target.name[-40:]}")
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", str(target.parent))
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "Not a regular file", str(target))
    try:
        yield draft
        for confirm in _confirmations.get():
            confirm()
        with open(draft, "rb") as file:
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode & 0o777)
        os.replace(draft, target)
        _sync_folder(target.parent)
    finally:
        draft.unlink(missing_ok=True)
