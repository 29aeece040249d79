"""One call of a torch operator through ONNX Runtime, against eager."""

import itertools
import math

import onnx_ir
import onnxruntime
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from recexport.backends.onnx.builder import Builder
from recexport.backends.onnx.save import assembled
from recexport.backends.onnx.translator import translate
from recexport.ir.nodes import dtype_of, shape_of

TOLERANCES = {torch.float16: (4e-3, 2e-3), torch.float32: (1e-4, 2e-5), torch.float64: (1e-9, 1e-10)}
FLOATS = [0.0, 1.0, -1.0, 0.5, 1e-12, -1e-12, 1e-4, 19.0, -19.0, 80.0, -80.0, 1e4, -1e4, math.inf, -math.inf, math.nan]
INTEGERS = [0, 1, -1, 7, -7, 2**31, -(2**31) - 5, 2**32 + 3, 2**53 + 1, -(2**53) - 1, 2**62 + 1, -(2**62) - 3]


def session_of(function, tensors):
    """`function` of `tensors`, translated as `save_onnx` would, but without the cost of an export."""
    module = make_fx(function, tracing_mode="fake", pre_dispatch=True, _allow_non_fake_inputs=True)(*tensors)
    for node in module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
        module.graph.erase_node(node)  # as an export does
    op = Builder()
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


def as_function(operator, sample):
    """A function of the sample's tensors that returns a list of tensors, and those tensors."""
    leaves, spec = pytree.tree_flatten(
        (sample.input, sample.args, sample.kwargs), is_leaf=lambda x: type(x) is torch.Size
    )
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors))
        first, args, kwargs = pytree.tree_unflatten([given.get(at, leaf) for at, leaf in enumerate(leaves)], spec)
        return [x for x in pytree.tree_leaves(operator(first, *args, **kwargs)) if isinstance(x, torch.Tensor)]

    return function, [leaves[at].detach().clone(memory_format=torch.contiguous_format) for at in places]


def drawn(like, numbers):
    pool = torch.tensor(numbers, dtype=torch.float64 if like.is_floating_point() else torch.int64)
    return pool[torch.randint(len(numbers), like.shape)].to(like.dtype)


def variants(tensors, dtype, count):
    """The sample, and then with its first `count` tensors tied, and extreme."""
    yield "plain", tensors
    extremes = FLOATS if dtype.is_floating_point else INTEGERS
    for name, numbers in (("tied", [1, 1, 2, -1]), ("extreme", extremes)):
        yield name, [drawn(x, numbers) if at < count and x.dtype == dtype else x for at, x in enumerate(tensors)]


def assert_same_results(found, wanted, about=""):
    for at, (got, want) in enumerate(zip(found, wanted, strict=True)):
        relative, absolute = TOLERANCES.get(want.dtype, (0, 0))
        torch.testing.assert_close(
            got, want, rtol=relative, atol=absolute, equal_nan=True, msg=f"{about}, result {at}: ".__add__
        )


def spread(samples, most):
    samples = list(itertools.islice(samples, 60))
    return samples[:: max(1, math.ceil(len(samples) / most))]
