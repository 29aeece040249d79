"""torch's operators on the native engine, against eager on its OpInfo samples: as they are, tied, and extreme."""

import functools
import json

import torch
from opinfo import as_function, spread, variants
from torch.fx.experimental.proxy_tensor import make_fx

from recexport.backends.native.fuse.stage import fuse
from recexport.backends.native.lower import branches  # noqa: F401
from recexport.backends.native.lower.segments import write_segment
from recexport.backends.native.plan.constants import Constants
from recexport.backends.native.plan.function import Function
from recexport.backends.native.plan.tables import Tables
from recexport.backends.native.schedule.order import schedule_whole
from recexport.ir.graph import Graph
from recexport.ops.native.library import Handle
from recexport.ops.native.tensors import caller

HEADING = "## torch's operators on the native engine\n"
INTRODUCTION = f"""{HEADING}
The measure is torch 2.14's list of Core ATen operators, without those that serve gradients or only ask for a size.
Some of torch's own OpInfo samples of each are compiled, in float32, int64, int32 and bool. Each that is wholly native
is compared with eager: as it is, with ties, and with extreme values. The others run in torch, as `explain()` says.
Most of those have no elements or no dimensions, or take an option that has no kernel.
"""
TYPES = (torch.float32, torch.int64, torch.int32, torch.bool)
SAMPLES_PER_TYPE = {torch.float32: 8, torch.int64: 4, torch.int32: 2, torch.bool: 2}
# Where OpInfo has another name for an operator.
SAMPLED_AS = {
    "_adaptive_avg_pool2d": "nn.functional.adaptive_avg_pool2d",
    "_adaptive_avg_pool3d": "nn.functional.adaptive_avg_pool3d",
    "_cdist_forward": "cdist",
    "_fft_c2r": "fft.irfft",
    "_fft_r2c": "fft.rfft",
    "_log_softmax": "log_softmax",
    "_native_batch_norm_legit_no_training": "nn.functional.batch_norm",
    "_pdist_forward": "nn.functional.pdist",
    "_softmax": "softmax",
    "_to_copy": "long",
    "alias": "positive",
    "col2im": None,
    "convolution": "nn.functional.conv1d",
    "index": "__getitem__",
    "native_group_norm": "nn.functional.group_norm",
    "native_layer_norm": "nn.functional.layer_norm",
    "max_pool2d_with_indices": "nn.functional.max_pool2d",
    "max_pool3d_with_indices": "nn.functional.max_pool3d",
    **dict.fromkeys(("reflection_pad1d", "reflection_pad2d", "reflection_pad3d"), None),
    **dict.fromkeys(("replication_pad2d", "replication_pad3d"), None),
    "upsample_bilinear2d": "nn.functional.upsample_bilinear",
    "upsample_nearest2d": "nn.functional.upsample_nearest",
}
# Their results are random or undefined, or they change a tensor in place.
NO_ORACLE = (
    "rand",
    "randn",
    "randperm",
    "native_dropout",
    "empty",
    "empty_strided",
    "resize_",
    "_native_batch_norm_legit",
)
TESTED_ELSEWHERE = """
    embedding _embedding_bag _local_scalar_dense copy bilinear cosine_similarity gru_cell lstm_cell max_pool1d one_hot
    pairwise_distance rms_norm rnn_relu_cell rnn_tanh_cell
""".split()  # noqa: SIM905
# The engine takes these too.
BEYOND_THE_CORE = """
    all argsort bucketize clamp_max clamp_min cumprod diff floor_divide index_add index_copy index_fill masked_fill
    bitwise_left_shift bitwise_right_shift matmul new_full new_zeros repeat_interleave reshape rsub searchsorted
    std take_along_dim transpose tril triu nn.functional.conv2d nn.functional.silu
    nn.functional.softplus nn.functional.normalize nn.functional.scaled_dot_product_attention
    isin unfold
""".split()  # noqa: SIM905
# Sums of extreme values cancel, so their order shows.
_SUMS = """
    sum mean var std addmm bmm mm matmul prod cumprod scatter_add scatter_reduce index_add index_put convolution cdist
    native_layer_norm native_group_norm _native_batch_norm_legit_no_training _log_softmax avg_pool1d avg_pool2d
    adaptive_avg_pool1d _adaptive_avg_pool2d conv2d normalize scaled_dot_product_attention
""".split()  # noqa: SIM905


@functools.cache
def core_operators():
    names = (
        name.removeprefix("aten::").partition(".")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    )
    found = {
        name
        for name, _, overload in names
        if torch.Tag.core in getattr(getattr(torch.ops.aten, name), overload or "default").tags
    }
    return sorted(name for name in found if not name.endswith("_backward") and not name.startswith("sym_"))


@functools.cache
def _operator_infos():
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def _infos_of(name):
    wanted = SAMPLED_AS.get(name, name)
    return [each for each in _operator_infos() if wanted and each.name in (wanted, f"nn.functional.{wanted}")]


def _compiled(function, tensors):
    """A run for each way that the engine has: with regions, and on whole tensors alone. None if it cannot be tried."""
    traced = make_fx(lambda spare, *given: tuple(function(*given)), tracing_mode="fake", _allow_non_fake_inputs=True)
    graph, runs = Graph(traced(torch.zeros(1), *tensors), {}), {}
    if any(
        node.op == "get_attr" or getattr(node.target, "__name__", "").partition(".")[0].endswith("_")
        for node in graph.nodes
    ):
        return None  # an export has neither
    graph.prune()
    fuse(graph, {})
    for not_in_regions in ({}, dict.fromkeys(graph.nodes, "the test wants whole-tensor calls")):
        if (schedule := schedule_whole(graph, not_in_regions)).obstacles:
            continue
        constants = Constants({})
        written = Function(graph.inputs, constants, Tables(constants))
        write_segment(written, *schedule.segments)
        fields = written.fields(graph.results)
        plan = json.dumps(
            {"version": 1, "weights": [], "tables": [], "constants": constants.records, "functions": [fields]}
        )
        runs[plan] = caller(
            Handle.of_plan(plan.encode(), bytes(constants.literals), "", [], None), 0, fields["outputs"]
        )
    return [functools.partial(run, torch.zeros(1)) for run in runs.values()]


def _compare(name, run, function, tensors, dtype, about):
    is_a_sum = name.rpartition(".")[2] in _SUMS
    for kind, given in variants(tensors, dtype, 1):
        # torch ends the process on the least integer over -1.
        if kind == "extreme" and (
            (is_a_sum and dtype == torch.float32) or (dtype == torch.int32 and name in ("div", "fmod"))
        ):
            continue
        # Beyond a size, torch's sort leaves ties in no particular order.
        if (kind != "plain" or dtype != torch.float32) and name.endswith("sort") and tensors[0].numel() > 1000:
            continue
        try:
            # With AVX-512, oneDNN's gelu overflows on the largest floats, and gives NaN for infinity.
            with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
                want = function(*given)
        except (RuntimeError, IndexError):
            continue
        tolerance = 1e-4 if is_a_sum else 2e-6
        message = f"{kind} {about}: ".__add__
        torch.testing.assert_close(run(*given), want, rtol=tolerance, atol=tolerance, equal_nan=True, msg=message)


def checked(name):
    """Compares each sample that is native. Returns how many were, and how many there were."""
    native = tried = 0
    for info in _infos_of(name):
        for dtype in (each for each in TYPES if each in info.dtypes):
            torch.manual_seed(0)
            for sample in spread(info, dtype, SAMPLES_PER_TYPE[dtype]):
                function, tensors = as_function(info, sample)
                try:
                    runs = _compiled(function, tensors)
                except torch._subclasses.fake_tensor.DynamicOutputShapeException:
                    continue
                if runs is None:
                    continue
                for run in runs:
                    _compare(name, run, function, tensors, dtype, sample.summary())
                native, tried = native + bool(runs), tried + 1
    return native, tried


def names():
    return [name for name in core_operators() if name not in (*NO_ORACLE, *TESTED_ELSEWHERE)] + BEYOND_THE_CORE


def group_of(native, tried):
    return "In torch" if not native else "Every sample" if native == tried else "Some samples"


def entry(name, native, tried):
    return f"`{name}`" + (f" ({native} of {tried})" if 0 < native < tried else "")


def section():
    found = {name: checked(name) for name in names()}

    def table(chosen):
        groups = {title: [] for title in ("Every sample", "Some samples", "In torch")}
        for name in chosen:
            groups[group_of(*found[name])].append(entry(name, *found[name]))
        rows = [f"| {title} | {len(own)} | {', '.join(own)} |" for title, own in groups.items() if own]
        return "\n".join(["| Native | Count | Operators |", "| --- | --- | --- |", *rows, ""])

    def listed(chosen):
        return ", ".join(f"`{name}`" for name in chosen)

    return "\n".join(
        [
            INTRODUCTION,
            table(name for name in found if name not in BEYOND_THE_CORE),
            f"Also native, and tested in models: {listed(TESTED_ELSEWHERE)}. "
            f"In torch, and with no oracle: {listed(NO_ORACLE)}.\n",
            "Of the other operators, these are checked in the same way:\n",
            table(BEYOND_THE_CORE),
        ]
    )
