"""The two errors that recexport raises, and its warning."""


class InputError(ValueError):
    """A batch that the program refuses. The caller's tensors are untouched, and the next call works."""


class ExportError(RuntimeError):
    """A model that cannot be captured or lowered, or a file that cannot be opened."""

    def __init__(self, what: str, *, where: str | None = None, hint: str | None = None) -> None:
        lines = [what, where and f"  Where: {where}", hint and f"  Hint: {hint}"]
        super().__init__("\n".join(line for line in lines if line))
        self._parts = (what, where, hint)

    @property
    def _where(self) -> str | None:
        return self._parts[1]

    def located(self, where: str | None) -> "ExportError":
        """This error with a place, unless it has one."""
        what, own, hint = self._parts
        return type(self)(what, where=own or where, hint=hint)


class SelfCheckWarning(RuntimeWarning):
    """The self-check has found a fault in recexport. The results are right, but may come more slowly."""
