"""torch's own samples of each operator that runs on whole tensors, against eager: as they are, tied, and extreme."""

import functools
import json

import pytest
import torch
from opinfo import as_function, spread, variants
from torch.fx.experimental.proxy_tensor import make_fx

from recexport.backends.native.constants import Constants
from recexport.backends.native.function import Function
from recexport.backends.native.tables import Tables
from recexport.backends.native.tensorwise.writer import NoKernel, Writer
from recexport.ops.native.library import Handle
from recexport.ops.native.tensors import caller

NAMES = """
    abs add all amax amin any bitwise_and bitwise_not bitwise_or bitwise_xor cat clamp clamp_max clamp_min
    constant_pad_nd cumsum div eq expand fill floor_divide full_like gather ge gt index_select le logical_and
    logical_not logical_or logical_xor lt masked_fill maximum minimum mul ne neg new_full new_zeros permute remainder
    reshape rsub select select_scatter slice slice_scatter sub sum topk transpose unsqueeze where __getitem__ long bool
""".split()  # noqa: SIM905


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def on_the_library(function, tensors):
    code = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*tensors).graph
    constants, inputs = Constants({}, None), code.find_nodes(op="placeholder")
    written = Function(inputs, constants, Tables(constants))
    writer = Writer(written, ())
    for node in code.nodes:
        if node.op not in ("placeholder", "output"):
            writer.add(node)
    fields = written.fields(code.output_node().args[0])
    plan = {"version": 1, "weights": [], "tables": [], "constants": constants.records, "functions": [fields]}
    handle = Handle.of_plan(json.dumps(plan).encode(), bytes(constants.literals), "", [], None)
    return caller(handle, 0, fields["outputs"])


@pytest.mark.parametrize("name", NAMES)
def test_operator(name):
    compared = 0
    for operator in (each for each in operators() if each.name == name):
        for dtype in sorted({torch.int64, torch.int32, torch.bool, torch.float32} & set(operator.dtypes), key=str):
            for sample in spread(operator.sample_inputs("cpu", dtype), 12):
                function, tensors = as_function(operator, sample)
                try:
                    run = on_the_library(function, tensors)
                except NoKernel:
                    continue
                for kind, given in variants(tensors, dtype, 1):
                    if kind == "extreme" and name == "div" and dtype == torch.int32:
                        continue  # torch ends the process on the least integer over -1
                    try:
                        want = function(*given)
                    except RuntimeError:
                        continue
                    about = f"{kind} {sample.summary()}: ".__add__
                    torch.testing.assert_close(run(*given), want, rtol=1e-6, atol=1e-6, equal_nan=True, msg=about)
                    compared += 1
    assert compared
