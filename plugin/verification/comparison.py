"""How far one result is from another, and whether rounding explains that."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recexport.batch.tree import Leaf, Path, Tree, describe

TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "int16": 1e-2, "bf16": 5e-2, "int8": 1e-1, "auto": 1e-1}
NARROW = {torch.float16: "fp16", torch.bfloat16: "bf16"}
# Numbers from here up are taken for a mask's fill, which says nothing about the scale of the scores beside it.
_FILL = 1e4


def coarsest(*precisions: str) -> str:
    return max(("fp32", *precisions), key=TOLERANCES.__getitem__)


def precision_on_a_gpu(with_cudnn: bool = False) -> str:
    """What torch's flags now make of fp32 there. cuDNN, for convolutions and recurrent layers, has TF32 by default."""
    cudnn: Any = torch.backends.cudnn
    libraries = [torch.backends.cuda.matmul, *([cudnn.conv, cudnn.rnn] if with_cudnn else [])]
    return "tf32" if any(library.fp32_precision == "tf32" for library in libraries) else "fp32"


class Mismatch(Exception):
    """Two results that cannot be compared number by number."""


def first_line(error: Exception) -> str:
    """An error's message in one line. TorchScript puts it last, after a traceback."""
    lines = str(error).strip().splitlines() or [""]
    return (lines[-1] if "TorchScript" in lines[0] else f"{type(error).__name__}: {lines[0]}")[:200]


def scale_of(tensor: Tensor) -> float:
    """Its root mean square, without a mask's fill."""
    sizes = tensor.double().abs()
    sizes = sizes[sizes < _FILL]
    return float(sizes.square().mean().sqrt()) if sizes.numel() else 0.0


@dataclass
class Output:
    """One tensor of a result: what the program gave, and what it should have."""

    name: str
    got: Tensor
    want: Tensor

    def errors(self) -> Tensor:
        if not self.want.is_floating_point() and not self.got.is_floating_point():
            # Hashes differ by less than a double can tell.
            return (self.got.double() - self.want.double()).abs().maximum((self.got != self.want).double())
        got, want = self.got.double(), self.want.double()
        agreed = (got == want) | (got.isnan() & want.isnan())
        return (got - want).abs().nan_to_num(math.inf, math.inf).masked_fill(agreed, 0)

    def largest_error(self) -> float:
        return float(self.errors().max()) if self.want.numel() else 0.0

    def tolerance(self, precision: str) -> float:
        return max(TOLERANCES[precision], TOLERANCES[NARROW.get(self.want.dtype, precision)])

    def _is_plainly_close(self, tolerance: float) -> bool:
        """A stricter test than `difference`, which takes a fraction of its time."""
        if not self.want.is_floating_point() or not self.got.is_floating_point() or not self.want.numel():
            return False
        sizes = self.want.abs()
        return bool((self.got - self.want).abs_().max() <= tolerance * sizes.mul_(sizes < _FILL).mean())

    def excess(self, tolerance: float, usual_scale: float = 0.0) -> Tensor:
        """By how much each element is too far off. Rounding errors follow a sum's terms, and not its result."""
        sizes = self.want.double().abs().nan_to_num(0, 0) + max(scale_of(self.want), usual_scale)
        return self.errors() - tolerance * sizes * self.want.is_floating_point()

    def difference(self, tolerance: float, usual_scale: float = 0.0) -> str | None:
        """The worst element, if it is too far off."""
        if self._is_plainly_close(tolerance) or not ((excess := self.excess(tolerance, usual_scale)) > 0).any():
            return None
        return self.worst(excess)

    def worst(self, excess: Tensor) -> str:
        at = tuple(int(index) for index in torch.unravel_index(excess.argmax(), excess.shape)) if excess.dim() else ()
        got, want = (f"{n:.6g}" if isinstance(n, float) else n for n in (self.got[at].item(), self.want[at].item()))
        return f"{self.name}{list(at) or ''} is {got}, not {want}"


def usual_scales(batches: Sequence[Sequence[Output]]) -> dict[str, float]:
    """Each output's scale over all batches, since the one score of a batch of 1 may be near zero by chance."""
    scales: dict[str, list[float]] = {}
    for output in (output for outputs in batches for output in outputs):
        scales.setdefault(output.name, []).append(scale_of(output.want))
    return {name: statistics.median(found) for name, found in scales.items()}


def _constants(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, object]]:
    if tree.kind == "constant" and tree.detail is not None:
        yield path, tree.detail
    for name, child in zip(tree.names, tree.children):
        yield from _constants(child, (*path, name))


def flattened(result: object) -> list[Leaf]:
    """A copy of a result's tensors and numbers, which no later call can overwrite."""
    leaves: list[Leaf] = []
    for path, constant in _constants(describe(result, leaves)):
        is_text = isinstance(constant, str)
        leaves.append(Leaf(path, torch.tensor(0 if is_text else constant), keys=(str(constant),) if is_text else ()))
    # TorchRec drops a batch's inverse indices wherever it rearranges one.
    return [leaf._replace(tensor=leaf.tensor.detach().cpu().clone()) for leaf in leaves if leaf.role != "inverse"]


def _as_real(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() and tensor.itemsize == 1:  # torch has no arithmetic in float8
        return tensor.bfloat16()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def paired(got: list[Leaf], want: list[Leaf]) -> list[Output]:
    """Pair two results' tensors by name, or in order if the names differ, as when an artifact returns a flat tuple."""
    if len(got) != len(want):
        raise Mismatch(f"the program returns {len(got)} tensors, not {len(want)}")
    by_path = {leaf.path: leaf for leaf in got}
    if by_path.keys() == {leaf.path for leaf in want}:
        got = [by_path[leaf.path] for leaf in want]
    outputs = []
    for ours, theirs in zip(got, want):
        name = ".".join(map(str, ("output", *theirs.path)))
        if ours.keys and ours.keys != theirs.keys:
            raise Mismatch(f"{name} has {', '.join(ours.keys)}, not {', '.join(theirs.keys)}")
        if theirs.tensor.dim() < ours.tensor.dim() and theirs.tensor.squeeze().shape == ours.tensor.squeeze().shape:
            # The model's final squeeze() dropped a batch of 1.
            theirs = theirs._replace(tensor=theirs.tensor.view_as(ours.tensor))
        if ours.tensor.shape != theirs.tensor.shape:
            raise Mismatch(f"{name} has shape {list(ours.tensor.shape)}, not {list(theirs.tensor.shape)}")
        outputs.append(Output(name, *map(_as_real, (ours.tensor, theirs.tensor))))
    return outputs
