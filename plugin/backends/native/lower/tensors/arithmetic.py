"""Pointwise operators in any real type, and assertions."""

import torch
from torch import fx

from recexport.backends.native.lower.tensors.writer import NoKernel, Strided, Writer, compute_type, computes
from recexport.ir.formulas import DEFINITIONS, Formula, domain_of, formula_of, function_in
from recexport.ir.nodes import dtype_of, is_tensor, operand, rank_of, shape_of
from recexport.ir.source import where_line
from recexport.ops.checks import BAD_BATCH

aten = torch.ops.aten

# torch keeps a lone factor or divisor of 16-bit floats in float32, where it rounds any other operand.
_SCALINGS = ("mul", "div", "trunc_div", "floor_div", "prelu")


def _operand(writer: Writer, given: object, domain: torch.dtype, scales: bool) -> Strided:
    """The kernel reads it in the compute type, so it is first rounded or wrapped to a narrower `domain`."""
    wide = compute_type(domain)
    if scales and domain.is_floating_point and not (is_tensor(given) and rank_of(given)):
        domain = wide
    if (view := writer.view(given, domain)).dtype.is_complex:
        raise NoKernel(f"it reads {view.dtype}")
    return view if domain == wide or view.dtype == torch.bool else writer.cast(view, domain)


def _evaluate(writer: Writer, formula: Formula, domain: torch.dtype, node: fx.Node, dtype: torch.dtype) -> Strided:
    """Only the result is rounded to `dtype`, as in one of torch's kernels."""
    function, within = formula.function, domain
    if domain == torch.bool and (of_floats := function_in(domain, function)):  # which is quicker than int64
        function, within = of_floats, torch.float32
    views = [
        _evaluate(writer, each, domain, node, domain if domain == torch.bool else compute_type(domain))
        if isinstance(each, Formula)
        else _operand(writer, each, domain, scales=at == 1 and function in _SCALINGS)
        for at, each in enumerate(formula.operands)
    ]
    if function == "trunc_div" and domain.is_floating_point and domain.itemsize < 4 and views[1].shape:
        function, views = "trunc", [writer.map("div", domain, domain, shape_of(node), *views)]  # rounded, as in torch
    return writer.map(function, within, dtype, shape_of(node), *views)


@computes(*filter(callable, DEFINITIONS))
def pointwise(writer: Writer, node: fx.Node) -> Strided:
    formula, domain, dtype = formula_of(node), domain_of(node), dtype_of(node)
    if not isinstance(formula, Formula):
        return writer.cast(writer.view(formula, domain), dtype).expanded(shape_of(node))
    is_float8 = dtype.is_floating_point and dtype.itemsize == 1  # which `cast` may saturate
    return writer.cast(_evaluate(writer, formula, domain, node, torch.float32 if is_float8 else dtype), dtype)


@computes(aten.frexp.Tensor)
def frexp(writer: Writer, node: fx.Node) -> list[Strided]:
    x = writer.view(operand(node))
    parts = ("mantissa", x.dtype), ("exponent", torch.int32)
    return [writer.map(function, x.dtype, dtype, x.shape, x) for function, dtype in parts]


@computes(aten._assert_async.msg)
def require(writer: Writer, node: fx.Node) -> list[Strided]:
    said = str(node.args[1]).partition("\n")[0]
    message = (
        said.removeprefix(BAD_BATCH) if said.startswith(BAD_BATCH) else f"the batch fails a check of the model: {said}"
    )
    source = writer.value(writer.cast(writer.view(operand(node)), torch.bool))
    writer.function.require(source, message + where_line(node))
    return []
