"""torch's own samples of each operator through ONNX Runtime against eager, as they are and with other values."""

import functools

import pytest
import torch

pytest.importorskip("onnxruntime")
pytest.importorskip("onnx_ir")

from onnx_sweep import assert_same_results, session_of
from opinfo import as_function, spread, variants

pytestmark = [pytest.mark.exhaustive, pytest.mark.one_stack, pytest.mark.filterwarnings("ignore::UserWarning")]

SAMPLES = {torch.float32: 4, torch.int64: 2, torch.bool: 1, torch.float64: 1, torch.float16: 1}
OPERATORS = """
    add sub rsub mul div.no_rounding_mode div.trunc_rounding div.floor_rounding floor_divide remainder fmod pow neg abs
    sign signbit maximum minimum fmax fmin clamp clamp_min floor ceil round round.decimals_3 trunc frac lerp addcmul
    eq ne lt le gt ge isnan isinf isfinite isclose where masked_fill nan_to_num heaviside hypot atan2
    logical_and logical_xor logical_not bitwise_or bitwise_not bitwise_left_shift bitwise_right_shift
    exp exp2 expm1 log log2 log10 log1p logit logaddexp xlogy sqrt rsqrt reciprocal sigmoid tanh sin cos tan asin acos
    atan sinh cosh asinh acosh atanh erf erfc
    relu relu6 leaky_relu prelu elu selu gelu silu mish glu softplus logsigmoid softsign hardtanh hardswish
    sum nansum mean prod var std amax amin aminmax argmax argmin max.reduction_with_dim min.reduction_no_dim all any
    count_nonzero logsumexp linalg.vector_norm cumsum cumprod cummax cummin logcumsumexp softmax log_softmax
    sort topk kthvalue median bucketize searchsorted isin
    matmul addmm baddbmm addbmm mv dot einsum tensordot outer linear bilinear cdist cosine_similarity normalize
    layer_norm rms_norm group_norm batch_norm conv1d conv_transpose1d avg_pool1d adaptive_avg_pool1d
    __getitem__ index_select gather take take_along_dim index_put index_add index_copy index_fill index_reduce.amax
    scatter scatter_add scatter_reduce.sum scatter_reduce.prod scatter_reduce.mean scatter_reduce.amin
    slice_scatter select_scatter diagonal_scatter masked_scatter nonzero_static
    reshape flatten unflatten squeeze unsqueeze permute transpose movedim expand repeat tile cat stack slice select
    split chunk unbind flip roll pad.constant pad.replicate tril triu diagonal diag_embed unfold diff
    arange linspace eye full_like new_ones triu_indices
""".split()  # noqa: SIM905
# ONNX Runtime has no kernel for these, so they are refused.
REFUSED = {
    torch.float64: {"asin", "acos", "atan", "atan2", "erf", "erfc", "gelu", "conv1d", "conv_transpose1d"},
    torch.int64: {"conv1d", "conv_transpose1d", "avg_pool1d"},
}
ROUNDED_MIDWAY = {"addbmm", "bilinear"}  # in float16, at other steps than eager's
ANY_INDEX_AMONG_EQUALS = {"sort", "topk", "kthvalue", "median"}
# Their inputs must be in order, or the order of a sum with infinities and cancellation decides the result.
ONLY_AS_GIVEN = {"searchsorted", "bilinear", "cdist"}


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name.removeprefix("nn.functional."): info for info in op_db}


@pytest.mark.parametrize("name", OPERATORS)
def test_samples_agree_with_eager(name):
    info, compared = operators()[name], 0
    for dtype, count in SAMPLES.items():
        if dtype not in info.supported_dtypes("cpu") or (dtype == torch.float16 and name in ROUNDED_MIDWAY):
            continue
        torch.manual_seed(0)
        for sample in spread(info, dtype, count):
            function, tensors = as_function(info.op, sample)
            if name in REFUSED.get(dtype, ()):
                with pytest.raises(RuntimeError, match=f"ONNX cannot express {name}"):
                    session_of(function, tensors)
                continue
            run, kept = session_of(function, tensors), 1 if name in ANY_INDEX_AMONG_EQUALS else None
            varied = 0 if name in ONLY_AS_GIVEN else 2 if "Binary" in type(info).__name__ else 1
            for kind, given in variants(tensors, dtype, varied):
                try:
                    with torch.backends.mkldnn.flags(False, allow_tf32=None):  # its gelu of infinity may be NaN
                        wanted = function(*(tensor.clone() for tensor in given))
                except RuntimeError:  # such as a division by zero
                    assert kind != "plain"
                    continue
                assert_same_results(run(*given)[:kept], wanted[:kept], f"{kind} {sample.summary()}")
                compared += 1
    assert compared
