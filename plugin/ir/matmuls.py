"""Which operators multiply matrices."""

from torch import fx

from recexport.ir.nodes import aten_name

PRODUCTS = {
    *("linear", "matmul", "mm", "bmm", "mv", "addmm", "addmv", "addbmm", "baddbmm", "einsum", "tensordot", "bilinear"),
    *("convolution", "conv1d", "conv2d", "conv3d"),
}
# These hold products among other work.
_LAYERS = {"scaled_dot_product_attention", "_native_multi_head_attention", "_transformer_encoder_layer_fwd"}
_LAYERS |= {"gru", "lstm", "rnn_tanh", "rnn_relu", "mkldnn_rnn_layer", "dot"}


def is_matmul(node: fx.Node) -> bool:
    return aten_name(node) in PRODUCTS or aten_name(node) in _LAYERS
