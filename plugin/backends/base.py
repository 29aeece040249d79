"""What `compile` was asked for, and what a back end gives in return."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

DENSE_BACKENDS = ("auto", "native", "inductor", "tensorrt")
PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8")


@dataclass(frozen=True)
class Settings:
    """A compiled file holds these: add fields with defaults, and rename none."""

    device: str | None = None  # None: where the weights are
    dense: str = "auto"
    precision: str = "fp32"
    max_batch: int | None = None
    max_length: int | None = None
    portable: bool = False  # the graph holds only torch's operators, and so must the result
    validate: bool = True  # on a GPU, whether to wait for the verdict of the input checks

    def __post_init__(self) -> None:
        for name, given, known in (("dense", self.dense, DENSE_BACKENDS), ("precision", self.precision, PRECISIONS)):
            if given not in known:
                raise ValueError(f"{name} must be one of {', '.join(known)}, not {given!r}")
        for name, bound in (("max_batch", self.max_batch), ("max_length", self.max_length)):
            if bound is not None and bound < 1:
                raise ValueError(f"{name} must be at least 1, not {bound}")


class Executable(Protocol):
    """A compiled graph, apart from its weights."""

    def bind(self, weights: dict[str, Tensor]) -> Callable[..., Sequence[Tensor]]:
        """The function from flat inputs to flat outputs. Threads may share it, and earlier ones stay as they were.

        It reads tables in place. On a bad batch it raises InputError, or any RuntimeError: `blame` words that one.
        """

    def records(self) -> dict[str, bytes]:
        """What a file should hold so that loading it need not compile again."""

    def explain(self) -> list[str]:
        """What was fused, what runs where, and why."""
