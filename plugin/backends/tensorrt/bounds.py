"""The sizes for which an engine is built."""

from collections.abc import Sequence
from dataclasses import dataclass

import sympy
import torch
from torch import Tensor, fx

from recexport.backends.base import Settings
from recexport.backends.split.sizes import BATCH, Sizes, span_of, symbols_in
from recexport.ir.graph import Graph
from recexport.ir.nodes import shape_of
from recexport.ops.errors import ExportError, InputError

DEFAULT_MAX_BATCH = 4096


class Unbounded(ExportError):
    pass


@dataclass(frozen=True)
class Bound:
    """The range of one dimension of a dense stage's input."""

    input: int
    dim: int
    size: sympy.Expr  # as the stage's graph spells it
    least: int
    most: int
    limit: str  # the settings that `most` comes from, as the user would write them
    what: str


def _most(symbol: sympy.Symbol, sizes: Sizes, settings: Settings) -> int:
    kind, (_, declared) = sizes.kinds[symbol], sizes.range_of(symbol)
    if given := [bound for bound in (getattr(settings, kind), declared) if bound is not None]:
        return min(given)
    if kind == BATCH:
        return DEFAULT_MAX_BATCH
    raise Unbounded(
        "a padded length varies, and a TensorRT engine needs a bound on it",
        hint="pass max_length, or pad to a fixed length",
    )


def bounds_of(stage: Graph, sources: Sequence[fx.Node], sizes: Sizes, settings: Settings) -> list[Bound]:
    """A bound for each varying dimension of a stage's inputs, which stand for `sources` in the whole graph."""
    bounds = []
    for index, (whole, own) in enumerate(zip(sources, stage.inputs)):
        for dim, (size, own_size) in enumerate(zip(shape_of(whole), shape_of(own))):
            if symbols := sorted(symbols_in(size), key=str):
                most = {symbol: _most(symbol, sizes, settings) for symbol in symbols}
                least = {symbol: min(sizes.range_of(symbol)[0], most[symbol]) for symbol in symbols}
                limit = " and ".join(f"{sizes.kinds[symbol]}={most[symbol]}" for symbol in symbols)
                what = "the batch size" if sizes.kinds.get(size) == BATCH else f"dimension {dim} of {whole.name}"
                bounds.append(Bound(index, dim, own_size, *span_of(size, least, most), limit, what))
    return bounds


def fits_an_engine(bounds: Sequence[Bound], inputs: Sequence[Tensor]) -> bool:
    """Whether an engine can take these inputs, which it cannot if one is empty. Raises for a size over its bound."""
    fits = True
    for bound in bounds:
        size = inputs[bound.input].shape[bound.dim]
        if size > bound.most:
            raise InputError(f"{bound.what} is {size}, but the program was compiled with {bound.limit}")
        fits = fits and size > 0
    return fits


def extremes(bounds: Sequence[Bound], shape: Sequence[int | torch.SymInt]) -> tuple[list[int], list[int]]:
    """The least and the most of a shape that is computed from the stage's inputs."""
    known = [bound for bound in bounds if getattr(bound.size, "is_Symbol", False)]
    least = {bound.size: max(bound.least, 1) for bound in known}
    most = {bound.size: bound.most for bound in known}
    spans = [span_of(size, least, most) for size in shape]
    return [low for low, _ in spans], [high for _, high in spans]
