"""Which sizes may be 0 or 1 without a new graph. The private parts of Dynamo's shape environment are used here.

Dynamo specialises every size of 0 or 1. `backed_size_oblivious` specialises none, and so misreads a 1 that
broadcasts; it also still takes each size for positive, so that `if ids.numel() == 0` is never true. Here only the sizes
that count samples or ids stay symbolic at 0 and 1, and a question about them becomes a guard.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource, Source, TensorProperty, TensorPropertySource
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental import symbolic_shapes
from torch.utils._sympy.functions import FloorDiv

from recexport.capture.tracing.substitution import is_capturing, is_exporting, patched
from recexport.internals import expression_of, general_sizes, hint_of, sizes_may_be_0

_JAGGED_FIELD = r".*\._(values|weights|lengths|offsets|inverse_indices\[1\])(\._base)?$"


def _counts_samples_or_ids(source: Source, size: int, batch_is_one: bool) -> bool:
    if not isinstance(source, TensorPropertySource) or source.prop is not TensorProperty.SIZE:
        return False
    if field := re.match(_JAGGED_FIELD, source.base.name):
        return bool(field[2]) or source.idx == int(field[1].startswith("inverse"))
    return source.idx == 0 and (size != 1 or batch_is_one)


@contextlib.contextmanager
def batch_sizes_symbolic(batch_is_one: bool) -> Iterator[None]:
    """Keep counts of samples and ids symbolic at 0 and 1. With `batch_is_one`, a lone row counts as a sample."""
    create = symbolic_shapes.ShapeEnv.create_symbol

    def create_symbol(
        shapes: symbolic_shapes.ShapeEnv, val: int, source: Source, *args: Any, **kwargs: Any
    ) -> sympy.Expr:
        if is_capturing() and not is_exporting() and kwargs.get("do_not_specialize_zero_one"):
            if _counts_samples_or_ids(source, val, batch_is_one):
                with sizes_may_be_0():
                    return create(shapes, val, source, *args, **kwargs)
            kwargs["do_not_specialize_zero_one"] = not isinstance(source, TensorPropertySource)
        return create(shapes, val, source, *args, **kwargs)

    # A jagged tensor's sizes vary from the first call, whatever `dynamic` says.
    varying = f"{torch.compiler.config.dynamic_sources},{_JAGGED_FIELD}"
    with (
        general_sizes(),
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        torch.compiler.config.patch(dynamic_sources=varying),  # type: ignore[attr-defined]
        patched(symbolic_shapes.ShapeEnv, "create_symbol", create_symbol),
    ):
        yield


def _replace(shapes: symbolic_shapes.ShapeEnv, symbol: sympy.Symbol, by: sympy.Expr) -> None:
    shapes.replacements[symbol] = by
    if hasattr(shapes, "_replacements_version_counter"):
        shapes._replacements_version_counter += 1
    shapes._update_version_counter()


def name_batch_sizes(batches: Iterable[int | torch.SymInt]) -> None:
    """Once Dynamo has its guards, make each batch size one symbol, as it is after `export`.

    It was traced as `len(lengths) // keys`, and only a guard says that the dense features have as many rows.
    """
    symbolic: list[Any] = [batch for batch in batches if isinstance(batch, torch.SymInt)]
    for batch in symbolic:
        shapes, quotient = batch.node.shape_env, expression_of(batch)
        if isinstance(quotient, FloorDiv) and (quotient.base.as_coeff_Add()[1]).is_Symbol:
            offset, count = quotient.base.as_coeff_Add()
            source, varying = ConstantSource(f"batch_{count}"), symbolic_shapes.DimDynamic.DYNAMIC
            symbol = shapes.create_symbol(hint_of(batch), source, varying, do_not_specialize_zero_one=True)
            _replace(shapes, count, quotient.divisor * symbol - offset)
    for guard in symbolic[0].node.shape_env.guards if symbolic else ():
        condition = shapes.replace(guard.expr)
        if isinstance(condition, sympy.Eq) and condition.lhs.is_Symbol and condition.rhs.is_Symbol:
            _replace(shapes, condition.lhs, condition.rhs)


def guarded_to_one_value(size: torch.SymInt) -> dict[sympy.Symbol, int]:
    """The symbols of `size`'s trace that a guard fixes, as when Dynamo takes the dense features' batch for static."""
    shapes, fixed = size.node.shape_env, {}
    assert shapes is not None
    for condition in (shapes.replace(guard.expr) for guard in shapes.guards):
        if isinstance(condition, sympy.Eq) and len(condition.free_symbols) == 1:
            (symbol,) = condition.free_symbols
            offset, term = (condition.lhs - condition.rhs).as_coeff_Add()
            scale, rest = term.as_coeff_Mul()
            if rest == symbol and (number := -offset / scale).is_Integer:
                fixed[symbol] = int(number)
    return fixed
