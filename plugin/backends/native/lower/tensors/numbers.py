"""Numbers that are read from tensors or rounded from floats, and tensors of random numbers."""

import math

import torch
from torch import fx

from recexport.backends.native.lower.tensors.writer import NoKernel, Strided, Writer, computes, size_of
from recexport.backends.native.plan import calls
from recexport.internals import expression_of
from recexport.ir.nodes import ITEMS, argument, dtype_of, shape_of, value

aten = torch.ops.aten


@computes(*ITEMS, math.trunc, math.floor, math.ceil, round, torch.sym_int, torch.sym_ite)
def number(writer: Writer, node: fx.Node) -> list[Strided]:
    """Later shapes take this number from its node. sympy reorders the floats in it, which can change how it rounds."""
    writer.learn(expression_of(value(node)), writer.number(node))
    return []


@computes(aten.rand.default, aten.randint.default)
def uniform(writer: Writer, node: fx.Node) -> Strided:
    high = argument(node, "high")
    if dtype_of(node) not in ((torch.float32, torch.float64) if high is None else (torch.int64,)):
        raise NoKernel(f"it draws {dtype_of(node)}")
    below = None if high is None else writer.size(size_of(high))
    return writer.call(calls.Random, dtype_of(node), shape_of(node), below)
