"""The attention kernel: on the calls that the native engine plans, and in a GPU's stages."""

import pytest
import torch
from kernels import DEVICE, compiled, launches, on_kernels  # noqa: F401
from natively import Function
from sequences import ATTENTIONS, Sequences
from torch import fx

import recexport
from recexport.backends.native.fuse.stage import fuse
from recexport.ir.constants import constants
from recexport.ir.nodes import is_tensor, shape_of
from recexport.ops import fused
from recexport.ops.formulas import PairFormulas, applied

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("on_kernels")]
WIDTH = 40  # more than a block
BATCHES = [[3, 0, 40, 33], [43]]


def exported(*parts):
    model = Sequences(*parts, width=WIDTH)
    return model, recexport.export(model, model.batch([4, 2, 7]))


def check(run, model):
    for batch in map(model.batch, BATCHES):
        with torch.enable_grad():  # torch's fused encoder has other results for an empty history than its own modules
            want = model(*batch).detach()
        torch.testing.assert_close(run(*batch).cpu(), want, rtol=1e-3, atol=2e-4, equal_nan=True)


@pytest.mark.parametrize(("layer", "padding"), zip(ATTENTIONS, ["constant", "longest", "left"] * len(ATTENTIONS)))
def test_each_spelling_in_a_stage(layer, padding):
    model, program = exported(padding, [layer], "whole")
    fast = compiled(program)
    assert [name for stage in launches(fast) for name in stage].count("attention") == 1
    check(fast, model)


def test_the_nan_of_an_empty_history_is_followed_from_one_launch_to_the_next():
    model, program = exported("left", ["multihead", "filled_causal"], "whole")
    fast = compiled(program)
    assert [name for stage in launches(fast) for name in stage].count("attention") == 2
    check(fast, model)


@pytest.mark.parametrize(
    "parts",
    [
        ("constant", ["filled_causal"], "last"),
        ("left", ["encoder"], "mean"),
        ("fbgemm", ["gated"], "unpadded"),
        ("right", ["time_buckets"], "selected"),
    ],
    ids=lambda parts: parts[1][0],
)
def test_on_the_tokens_of_the_native_engine(parts):
    from recexport.backends.aoti.gpu.attention import as_kernel

    def launch(*given):
        on_device = fx.node.map_aggregate(given, lambda x: x.to(DEVICE) if torch.is_tensor(x) else x)
        return torch.ops.recexport_gpu.attention(*on_device).cpu()

    model, program = exported(*parts)
    fuse(graph := program._graph.copy(), {})
    (node,) = graph.calls(fused.attention)
    assert node.args[6] is not None  # only some places are queries
    as_kernel(node, "fp32")
    node.target = launch
    check(lambda *batch: graph.bound()(*program.flatten(*batch))[0], model)


def test_a_bias_by_timestamps_is_looked_up_in_the_kernel():
    def forward(self, x, times):
        buckets = (times[:, :, None] - times[:, None]).abs().clamp(min=1).log().long().clamp(0, 20)
        bias = self.bias.index_select(0, buckets.flatten()).view(buckets.shape)
        return torch.nn.functional.silu(x @ x.transpose(1, 2) + bias).tril() @ x

    model = Function(forward, bias=torch.randn(21))
    batch = torch.randn(2, WIDTH, 8), torch.randint(2**40, 2**40 + 10**6, (2, WIDTH))
    fast = compiled(recexport.export(model, batch))
    assert launches(fast) == [["attention"]]
    graph = fast._executable._executables[0]._executable.graph
    assert not [x for x in set(graph.nodes) - constants(graph) if is_tensor(x) and shape_of(x).count(WIDTH) > 1]
    torch.testing.assert_close(fast(*batch).cpu(), model(*batch), rtol=1e-3, atol=2e-4)


def attend(programs, tensors, query, key, values, softmax="none"):
    from recexport.ops.gpu.formulas import Form

    form = Form(PairFormulas(softmax, programs).dumps(), [[size > 1 for size in x.shape] for x in tensors], "tf32x3")
    query, key, values, *tensors = (x.to(DEVICE) for x in (query, key, values, *tensors))
    given = query, None, key, None, values, None, None, None, [1, len(query), len(key)], tensors, form.dumps()
    return torch.ops.recexport_gpu.attention(*given).cpu()


@pytest.mark.parametrize("domain", ["float32", "int64"])
def test_each_function_of_a_formula(domain):
    from recexport.ops.gpu.formulas import FUNCTIONS

    numbers = torch.tensor([-7, -6, -2, 1, 2, 3, 6, 9] if domain == "int64" else [-7, -2.5, -0.3, 0.1, 1, 1, 2.5, 30])
    pairs = [numbers.view(1, 1, 8, 1), numbers.view(1, 1, 1, 8), numbers.flip(0).view(1, 1, 1, 8)]
    eye = torch.eye(8)[:, None]
    for name, text in FUNCTIONS[domain].items():
        count = sum(f"{{{at}}}" in text for at in range(3))
        given = [x.abs() if name in ("log", "log2", "sqrt") else x for x in pairs[:count]]
        steps = [{"kind": "load", "operands": [], "tensor": at, "in": domain} for at in range(count)]
        steps.append({"kind": "function", "operands": list(range(count)), "function": name, "in": domain})
        if not (want := applied(name, *given)).is_floating_point():
            steps.append({"kind": "function", "operands": [count], "function": "cast", "in": "int64"})
        got = attend({"logits": {"instructions": steps}}, given, eye, eye, eye)[:, 0]
        # A GPU's exp(x) is 2 ** (x * log2(e)), and rounding that exponent moves exp(30) by 1.2e-6 of itself.
        leeway = {"rtol": 3e-6, "atol": 1e-5} if name == "exp" and DEVICE.type == "cuda" else {}
        torch.testing.assert_close(got, want.float()[0, 0].expand(8, 8).t(), msg=f"{name}: ".__add__, **leeway)


def test_a_block_that_is_masked_whole_is_not_read():
    keep, x = (torch.arange(96) // 32 != 1).view(1, 1, 96, 1), torch.randn(96, 1, 16)
    programs = {"keeps": {"instructions": [{"kind": "load", "operands": [], "tensor": 0, "in": "float32"}]}}
    got = attend(programs, [keep], x[:5], x, x.masked_fill(~keep[0, 0, :, None], torch.nan), "plain")
    kept = x[keep.flatten(), 0]
    torch.testing.assert_close(got[:, 0], (x[:5, 0] @ kept.t()).softmax(1) @ kept, rtol=1e-4, atol=1e-4)
