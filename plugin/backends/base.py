"""The interface of a back end: what it is asked to compile, and the class that it implements."""

import abc
import contextlib
import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypedDict

import torch
from torch import Tensor, fx

from recexport.backends.registry import BACKENDS
from recexport.backends.split.sizes import Sizes
from recexport.batch.schema import Schema
from recexport.files.archive import Pieces
from recexport.ir.graph import Graph
from recexport.ir.partition import Run
from recexport.ops.errors import ExportError
from recexport.passes.runner import PassStage

PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int16", "int8", "auto")
NATIVE_ONLY = ("int16", "int8", "auto")


class LayerTypes(TypedDict):
    """What `precision="auto"` has chosen."""

    max_error: float
    errors: dict[str, float]  # of each float output, on the calibration batches
    layers: dict[str, dict[str, Any]]  # by name, the fields that a layer's step gets


class Calibration(NamedTuple):
    batches: Sequence[Sequence[Tensor]]  # flat inputs
    errors_of: Callable[[Run], dict[str, float]]  # each float output's error on those, as a share of its spread
    max_error: float


@dataclass(frozen=True)
class Settings:
    """The arguments of `compile`. A compiled file holds them: add fields with defaults, and rename none."""

    device: str | None = None  # None: where the weights are
    dense: str = "auto"
    precision: str = "fp32"
    max_batch: int | None = None
    max_length: int | None = None
    portable: bool = False  # the graph holds only torch's operators, and so must the result
    validate: bool = True  # on a GPU, whether to wait for the results of the input checks
    left_out: Sequence[str] = ()  # the passes with which the self-check found wrong results
    layer_types: LayerTypes | None = None

    def __post_init__(self) -> None:
        for name, given, known in (
            ("dense", self.dense, ("auto", *BACKENDS)),
            ("precision", self.precision, PRECISIONS),
        ):
            if given not in known:
                raise ValueError(f"{name} must be one of {', '.join(known)}, not {given!r}")
        for name, bound in (("max_batch", self.max_batch), ("max_length", self.max_length)):
            if bound is not None and bound < 1:
                raise ValueError(f"{name} must be at least 1, not {bound}")


def refuse_native_precisions(precision: str) -> None:
    if precision in NATIVE_ONLY:
        raise ExportError(
            f"precision={precision!r} is for dense='native', on the CPU", hint="use 'fp16' or 'bf16' here"
        )


@dataclass(frozen=True)
class Stage:
    """Where a graph belongs in the program that it was cut from."""

    device: torch.device
    inputs: list[fx.Node]  # the nodes of the whole graph that its inputs stand for
    sizes: Sizes  # of the whole graph
    tables: set[str]  # the weights that lookups read


@dataclass(frozen=True)
class Job:
    """A graph to compile. A back end must leave it as it is."""

    graph: Graph
    schema: Schema  # of the whole program
    settings: Settings
    saved: dict[str, bytes] | None = None  # the `records` of the same compilation, when it comes from a file
    stage: Stage | None = None  # None for a whole program
    reads_requests: bool = False  # whether calls come straight from users, so that the schema describes them


@dataclass(frozen=True, slots=True)
class WholeRun:
    """A run that also takes a request as it is spelled, and checks it: see `ops.native.tensors.Spelled`.

    `as_spelled` raises InputError for any request that it does not take, even a good one.
    """

    run: Run
    as_spelled: Run

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.run(*inputs)


class Timed(NamedTuple):
    """A run for one thread, which times its own steps."""

    run: Run
    take: Callable[[], dict[str, float]]  # the seconds of each step since it was last called


class Executable(abc.ABC):
    """A graph that a back end has compiled, apart from its weights. A back end is a subclass, named in `registry.py`.

    Unless it takes the whole program, it is given the dense stages only, which hold no lookups.
    """

    device_types: ClassVar[tuple[str, ...]] = ("cpu", "cuda")  # the first is the default
    hint_without_gpu: ClassVar[str] = "use device='cpu'"
    reads_tables_in_place: bool = False  # whether a row that is overwritten takes effect with no new `bind`
    own_passes: ClassVar[Sequence[PassStage]] = ()  # the stages that it runs after those of every route

    @classmethod
    def missing_packages(cls) -> dict[str, str]:
        """What it needs that is not installed, each with how to install it."""
        return {}

    @classmethod
    def missing_tools(cls, device_type: str) -> dict[str, str]:
        """What this machine lacks to compile for that kind of device, each with the cure. A saved file needs none."""
        return {}

    @classmethod
    def unsupported(cls, device: torch.device) -> dict[str, str]:
        """Why what is installed cannot run on this GPU, each with what to install instead."""
        return {}

    @classmethod
    def takes_whole_program(cls, settings: Settings, devices: Sequence[torch.device]) -> bool:
        """Whether it compiles a program on these devices uncut, with its lookups and its checks."""
        return False

    @classmethod
    def why_not(cls, job: Job) -> str | None:
        """The reason for `dense="auto"` to give a stage to another back end, or None."""
        return None

    @classmethod
    @abc.abstractmethod
    def compile(cls, job: Job) -> "Executable": ...

    @abc.abstractmethod
    def bind(self, weights: dict[str, Tensor]) -> Run:
        """The function from flat inputs to flat outputs. Threads may share it, and earlier ones stay as they were.

        On a bad batch it raises InputError, or any RuntimeError, for which `blame` then finds the message.
        """

    def rebind(self, run: Run, weights: dict[str, Tensor], changed: Collection[str]) -> Run:
        """`bind`, for weights that are those of an earlier `run` but for the `changed` ones."""
        return self.bind(weights)

    def writing(self, run: Run) -> contextlib.AbstractContextManager[Mapping[str, Tensor]]:
        """Entered with no call in flight. Gives the copies of tables that `run` reads, which need new rows too."""
        return contextlib.nullcontext({})

    def timed(self, weights: dict[str, Tensor]) -> Timed | None:
        """None if it cannot see inside a call."""
        return None

    def choose_types(self, weights: dict[str, Tensor], calibration: Calibration) -> LayerTypes:
        """The `layer_types` for `precision="auto"`, which only the native engine takes."""
        raise NotImplementedError

    def records(self, weights: dict[str, Tensor]) -> dict[str, bytes]:
        """What a file with these weights should hold, so that loading it need not compile again."""
        return {}

    def package(self, weights: dict[str, Tensor], schema: Schema) -> dict[str, Pieces]:
        """The files of an AOTInductor package that torch loads alone, if the program can be one."""
        return {}

    def outline(self, weights: dict[str, Tensor]) -> str | None:
        """The text of `testing.snapshot`, which must be the same on every machine. None stands for the graph's."""
        return None

    def explain(self) -> list[str]:
        """What was fused, what runs where, and why."""
        return []


def backend_named(name: str) -> type[Executable]:
    return pkgutil.resolve_name(BACKENDS[name])
