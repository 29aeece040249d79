"""The operators that an engine may hold, and for which types. A converter for any other may be wrong without a word.

tests/backends/tensorrt/test_networks.py evaluates the network that each of these becomes, in each of its types.
"""

import torch
from torch import fx
from torch.utils import _pytree as pytree

from recexport.batch.schema import dtype_name
from recexport.ir.nodes import is_tensor, rank_of, value

_FLOATS, _INTEGERS, _MASKS = ("float",), ("int32", "int64"), ("bool",)
_BY_TYPES = {
    _FLOATS + _INTEGERS + _MASKS: """
        _reshape_copy _to_copy cat constant_pad_nd diagonal expand flip gather index index_select permute repeat roll
        scatter.src select slice slice_scatter split split_with_sizes squeeze unsqueeze clone full
        add mul maximum minimum""",
    _FLOATS + _INTEGERS: """
        abs neg sign sub clamp floor_divide eq ne lt le gt ge amax amin max min argmax argmin topk sort""",
    (*_FLOATS, "int64"): "sum prod",
    (*_FLOATS, "int32", *_MASKS): "where",
    ("int64",): "arange",
    _MASKS: "any logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor bitwise_not",
    _FLOATS: """
        div pow floor ceil round trunc isnan isinf exp expm1 log log1p log2 log10 sqrt erf sin cos atan
        asinh relu leaky_relu elu gelu glu softplus sigmoid hardsigmoid tanh _softmax mean
        linear matmul mm bmm mv addmm convolution avg_pool2d max_pool2d
        native_layer_norm native_group_norm _native_batch_norm_legit_no_training""",
}
TYPES_OF = {name: types for types, names in _BY_TYPES.items() for name in names.split()}


def entry_of(node: fx.Node) -> tuple[str, str] | None:
    """The name of an operator on tensors as the table has it, and the type that it computes in."""
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.__name__.startswith("sym_"):
        return None
    name = node.target.__name__ if node.target.__name__ in TYPES_OF else node.target._opname
    operands = [value(each) for each in node.all_input_nodes if is_tensor(each)]
    is_by_result = name in ("where", "arange", "full") or not operands
    dtype = (pytree.tree_leaves(value(node)) if is_by_result else operands)[0].dtype
    return name, "float" if dtype.is_floating_point else dtype_name(dtype)


def why_not_exact(node: fx.Node) -> str | None:
    if (entry := entry_of(node)) is None:
        return None
    name, kind = entry
    if kind not in TYPES_OF.get(name, ()):
        return f"its converter is not known to be exact{f' in {kind}' * (name in TYPES_OF)}"
    is_bound = name in ("slice", "slice_scatter")
    if not is_bound and any(isinstance(each, int) and abs(each) >= 2**31 for each in node.args):
        return "its converter takes whole numbers as int32"
    return "its converter gives a scalar a dimension" if name == "clamp" and not rank_of(node) else None
