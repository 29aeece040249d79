"""Changes to private parts of Inductor, so that its code holds at every size and on every GPU.

Left alone, it writes for sizes like its hints, and for the GPU's number. tests/backends/aoti/ has a case for each.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch import fx
from torch.utils._sympy.functions import Max, Min

from recexport.backends.split.internals import guards_in, without_guards
from recexport.backports import inductor_backports
from recexport.internals import fake_mode_of, general_sizes, operators_at_general_sizes, sizes_in
from recexport.ops.errors import ExportError
from recexport.ops.shortcuts import is_shortcut

_MOST_GRID_ROWS = 65535  # CUDA's limit on the second and third dimensions of a grid
OPTIONS = {
    # It fuses two reductions only under guards that the batch is large.
    "triton.mix_order_reduction": False,
    # A third dimension of a grid leaves the second no way past that limit.
    "triton.max_tiles": 2,
}


def _fits_int32(size: sympy.Expr) -> bool:
    """By the sizes' ranges. Inductor goes by their hints where they have no upper bound."""
    from torch._inductor.virtualized import V

    return V.graph.sizevars.statically_known_true(size <= torch.iinfo(torch.int32).max)


def _least(sizevars: Any, left: Any, right: Any) -> Any:
    """Inductor would take the one whose hint is less, and so clamp a slice to a length that the batch may lack."""
    left, right = (sizevars.remove_precomputed_replacements(sympy.sympify(size)) for size in (left, right))
    if sizevars.statically_known_leq(left, right):
        return left
    return right if sizevars.statically_known_leq(right, left) else Min(left, right)


def _greatest(sizevars: Any, left: Any, right: Any) -> Any:
    least = _least(sizevars, left, right)
    return right if least == left else left if least == right else Max(left, right)


def _either_way(shapes: Any, choose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For a choice between ways that are all right at any size."""
    with shapes.suppress_guards():
        return choose(*args, **kwargs)


def _grid(generate: Callable[..., None], grid: Any, *args: Any, **kwargs: Any) -> None:
    """torch 2.11 divides by the grid's depth, and an empty batch would end the process."""
    generate(grid, *args, **kwargs)
    if grid.mode == "cpp":
        grid.y_grid = f"({grid.z_grid} == 0 ? 0 : {grid.y_grid})"


def _scan_splits(count: Callable[..., tuple[Any, int]], **scan: Any) -> tuple[Any, int]:
    """A scan that is split has a row of its grid for each of its own, and the hint for those may be small."""
    from torch._inductor.virtualized import V

    hint, splits = count(**scan)
    fits = V.graph.sizevars.statically_known_leq(sympy.Mul(*scan["pointwise_ranges"]), _MOST_GRID_ROWS)
    return hint, splits if fits else 1


def _device(spell: Callable[..., str], wrapper: Any, device: torch.device) -> str:
    """The GPU that the library was opened on, where an operator takes a device."""
    kind, index = spell(wrapper, device).split(", ")
    return f"{kind}, {'this->device_idx_' if device.type == 'cuda' else index}"


def _around(owner: Any, name: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Make a function go through `wrapper`, which takes it first."""
    method = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: wrapper(method, *args, **kwargs))


@contextlib.contextmanager
def _patched(shapes: Any) -> Iterator[None]:
    from torch._inductor import ir
    from torch._inductor.codegen import cpp, cpp_wrapper_cpu, simd, triton_utils
    from torch._inductor.runtime.triton_heuristics import Grid2DWithYZOverflow
    from torch._inductor.sizevars import SizeVarAllocator

    either_way = functools.partial(_either_way, shapes)
    with (
        mock.patch.object(simd, "expr_fits_within_32bit", _fits_int32),  # the indices in Inductor's kernels
        mock.patch.object(triton_utils, "expr_fits_within_32bit", _fits_int32),  # the arguments of ours
        mock.patch.multiple(SizeVarAllocator, evaluate_min=_least, evaluate_max=_greatest),
        _around(cpp.CppKernel, "need_use_acc_helper", either_way),  # whether to sum in chunks
        _around(torch._C, "_select_conv_backend", either_way),  # which the library leaves to ATen on each call
        _around(Grid2DWithYZOverflow, "generate", _grid),
        _around(ir.Scan, "num_splits", _scan_splits),
        _around(cpp_wrapper_cpu.CppWrapperCpu, "codegen_device", _device),
    ):
        yield


@contextlib.contextmanager
def for_any_size(module: fx.GraphModule) -> Iterator[Callable[[], list[sympy.Basic]]]:
    """For compiling `module`. Gives a function that lists the guards which the code has come to need all the same."""
    values = [node.meta.get("val") for node in module.graph.nodes]
    mode = fake_mode_of(values)
    shapes, known, sizes = mode.shape_env, len(guards_in(mode)), sizes_in(values)
    ranges = dict(shapes.var_to_range)

    @functools.cache
    def is_needless(guard: sympy.Basic) -> bool:
        own = [size for size in sizes if not isinstance(size, int) and size.free_symbols <= guard.free_symbols]
        return is_shortcut(guard, ranges, own)

    def needed() -> list[sympy.Basic]:
        guards = guards_in(mode)[known:]
        for guard in guards:
            # With a size fixed at its hint, hardly a batch would run the code.
            if isinstance(guard, sympy.Eq) and guard.lhs.is_Atom and guard.rhs.is_Atom:
                raise ExportError(f"Inductor's code holds only while {guard}", hint="use another back end")
        return guards

    with (
        general_sizes(),
        without_guards(values, is_needless),
        operators_at_general_sizes(values),
        inductor_backports(),
        _patched(shapes),
    ):
        yield needed
