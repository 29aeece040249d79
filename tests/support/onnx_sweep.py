"""One call of a torch operator through ONNX Runtime, against eager."""

import onnx_ir
import onnxruntime
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from recexport.backends.onnx.builder import OnnxOps
from recexport.backends.onnx.save import assembled
from recexport.backends.onnx.translator import translate
from recexport.ir.nodes import dtype_of, shape_of

TOLERANCES = {torch.float16: (4e-3, 2e-3), torch.float32: (1e-4, 2e-5), torch.float64: (1e-9, 1e-10)}


def session_of(function, tensors):
    """`function` of `tensors`, translated as `save_onnx` would, but without the cost of an export."""
    module = make_fx(function, tracing_mode="fake", pre_dispatch=True, _allow_non_fake_inputs=True)(*tensors)
    for node in module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
        module.graph.erase_node(node)  # as an export does
    op = OnnxOps()
    inputs = [op.input(dtype_of(node), shape_of(node)) for node in module.graph.find_nodes(op="placeholder")]
    for given in inputs:
        given.raw.shape = onnx_ir.Shape(given.shape)
    op.finish(translate(op, module, inputs))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(onnx_ir.to_proto(assembled(op, {})).SerializeToString(), options)

    def run(*given):
        feed = {port.name: x.contiguous().numpy() for port, x in zip(session.get_inputs(), given, strict=True)}
        return [torch.from_numpy(array) for array in session.run(None, feed)]

    return run


def assert_same_results(found, wanted, about=""):
    for at, (got, want) in enumerate(zip(found, wanted, strict=True)):
        relative, absolute = TOLERANCES.get(want.dtype, (0, 0))
        torch.testing.assert_close(
            got, want, rtol=relative, atol=absolute, equal_nan=True, msg=f"{about}, result {at}: ".__add__
        )
