"""Which operators multiply matrices."""

from collections.abc import Container

import torch
from torch import fx

from recexport.ir.nodes import arguments, aten_name, dtype_of, is_call, rank_of, shape_of

PRODUCTS = {
    *("linear", "matmul", "mm", "bmm", "mv", "addmm", "addmv", "addbmm", "baddbmm", "einsum", "tensordot", "bilinear"),
    *("convolution", "conv1d", "conv2d", "conv3d"),
}
# These hold products among other work.
_LAYERS = {"scaled_dot_product_attention", "_native_multi_head_attention", "_transformer_encoder_layer_fwd"}
_LAYERS |= {"gru", "lstm", "rnn_tanh", "rnn_relu", "mkldnn_rnn_layer", "dot"}


def is_matmul(node: fx.Node) -> bool:
    return aten_name(node) in PRODUCTS or aten_name(node) in _LAYERS


def is_plain_layer(node: fx.Node, constants: Container[fx.Node]) -> bool:
    """Whether it is a float32 `linear` of an input that varies, with a constant matrix and, if any, bias vector."""
    if not is_call(node, torch.ops.aten.linear.default) or node in constants or dtype_of(node) != torch.float32:
        return False
    _, weight, bias = arguments(node).values()
    is_bias_plain = not bias or (bias in constants and shape_of(bias) == shape_of(weight)[:1])
    return weight in constants and rank_of(weight) == 2 and is_bias_plain
