"""Snapshots of ONNX graphs: how a layer, a lookup, a check and a branch are written."""

import collections

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from routes import Forward
from torch import nn

import recexport

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnx_ir")


def lines_of(graph, names, counts):
    """A line for each node, whose result is named after its operator. Constants are written where they are used."""
    for held in graph.initializer:
        array = onnx.numpy_helper.to_array(held)
        is_literal = array.ndim == 0 or (array.dtype.kind != "f" and array.size <= 4)
        names[held.name] = str(array.tolist()) if is_literal else f"{array.dtype}{list(array.shape)}"
    for node in graph.node:
        given = [names.get(name, name) for name in node.input]
        bodies = [each for each in node.attribute if each.type == each.GRAPH]
        given += [
            f"{each.name}={onnx.helper.get_attribute_value(each)}" for each in node.attribute if each not in bodies
        ]
        for name in node.output:
            counts[node.op_type] += 1
            names[name] = f"{node.op_type.lower()}{counts[node.op_type]}"
        yield f"{', '.join(map(names.get, node.output))} = {node.op_type}({', '.join(given)})"
        for body in bodies:
            yield f"  {body.name}:"
            yield from (f"    {line}" for line in lines_of(body.g, names, counts))
    yield f"return {', '.join(names.get(output.name, output.name) for output in graph.output)}"


def drop_checks(graph):
    """Remove the last node, which ties the result to the checks, and then all that only it reads."""
    graph.output[0].name = graph.node.pop().input[0]
    needed = {graph.output[0].name}
    for node in reversed(list(graph.node)):
        needed.update(node.input) if needed.intersection(node.output) else graph.node.remove(node)


@pytest.fixture
def written(tmp_path):
    def text(model, *example, with_checks=False):
        recexport.export(model, example).save_onnx(tmp_path / "model.onnx")
        graph = onnx.load(tmp_path / "model.onnx").graph
        if not with_checks:
            drop_checks(graph)
        return "\n".join(lines_of(graph, {}, collections.Counter()))

    return text


def test_linear_layers(written):
    model = nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 1), nn.Sigmoid())
    assert_expected_inline(
        written(model, torch.randn(2, 4)),
        """\
gemm1 = Gemm(x_input, float32[3, 4], float32[3], transB=1)
relu1 = Relu(gemm1)
gemm2 = Gemm(relu1, float32[1, 3], float32[1], transB=1)
neg1 = Neg(gemm2)
exp1 = Exp(neg1)
add1 = Add(exp1, 1.0)
reciprocal1 = Reciprocal(add1)
return reciprocal1""",
    )


def test_a_lookup_checks_its_ids(written):
    assert_expected_inline(
        written(nn.Embedding(9, 4), torch.tensor([1, 2]), with_checks=True),
        """\
shape1 = Shape(x_input, start=0, end=1)
greaterorequal1 = GreaterOrEqual(shape1, 1)
greaterorequal2 = GreaterOrEqual(x_input, 0)
less1 = Less(x_input, 9)
and1 = And(greaterorequal2, less1)
cast1 = Cast(and1, to=2)
reducemin1 = ReduceMin(cast1, [0], keepdims=0)
cast2 = Cast(reducemin1, to=9)
cast3 = Cast(and1, to=7)
mul1 = Mul(x_input, cast3)
reducemin2 = ReduceMin(mul1, keepdims=0)
greaterorequal3 = GreaterOrEqual(reducemin2, 0)
gather1 = Gather(float32[9, 4], mul1, axis=0)
where1 = Where(greaterorequal1, [0], [1])
gather2 = Gather([1], where1)
where2 = Where(cast2, [0], [1])
gather3 = Gather(gather2, where2)
where3 = Where(greaterorequal3, [0], [1])
gather4 = Gather(gather3, where3)
max1 = Max(where1, where2, where3)
add1 = Add(max1, 1)
reshape1 = Reshape(gather4, add1)
expand1 = Expand(gather1, reshape1)
return expand1""",
    )


def test_a_norm(written):
    assert_expected_inline(
        written(nn.LayerNorm(4), torch.randn(2, 4)),
        """\
layernormalization1 = LayerNormalization(x_input, float32[4], float32[4], axis=1, epsilon=9.999999747378752e-06)
return layernormalization1""",
    )


def test_attention(written):
    model = Forward(lambda self, x: F.scaled_dot_product_attention(x, x, x, is_causal=True))
    assert_expected_inline(
        written(model, torch.randn(2, 1, 3, 4)),
        """\
transpose1 = Transpose(args_0, perm=[0, 1, 3, 2])
matmul1 = MatMul(args_0, transpose1)
max1 = Max(4.0, 1.0)
sqrt1 = Sqrt(max1)
div1 = Div(matmul1, sqrt1)
expand1 = Expand(-inf, [3, 3])
trilu1 = Trilu(expand1, 1)
add1 = Add(div1, trilu1)
softmax1 = Softmax(add1, axis=3)
matmul2 = MatMul(softmax1, args_0)
return matmul2""",
    )


def test_an_assertion_of_the_model(written):
    def forward(self, x):
        torch._assert_async((x > 0).all(), "positive")
        return x.log()

    assert_expected_inline(
        written(Forward(forward), torch.ones(2, 4), with_checks=True),
        """\
shape1 = Shape(args_0, start=0, end=1)
greaterorequal1 = GreaterOrEqual(shape1, 1)
greater1 = Greater(args_0, 0.0)
cast1 = Cast(greater1, to=2)
reducemin1 = ReduceMin(cast1, [0, 1], keepdims=0)
cast2 = Cast(reducemin1, to=9)
log1 = Log(args_0)
where1 = Where(greaterorequal1, [0], [1])
gather1 = Gather([1], where1)
where2 = Where(cast2, [0], [1])
gather2 = Gather(gather1, where2)
max1 = Max(where1, where2)
add1 = Add(max1, 1)
reshape1 = Reshape(gather2, add1)
expand1 = Expand(log1, reshape1)
return expand1""",
    )


def test_a_branch(written):
    model = Forward(lambda self, x: torch.cond(x.sum() > 0, torch.neg, torch.exp, (x,)))
    assert_expected_inline(
        written(model, torch.ones(2, 4)),
        """\
reducesum1 = ReduceSum(args_0, [0, 1], keepdims=0)
greater1 = Greater(reducesum1, 0.0)
if1 = If(greater1)
  then_branch:
    neg1 = Neg(args_0)
    identity1 = Identity(neg1)
    return identity1
  else_branch:
    exp1 = Exp(args_0)
    identity2 = Identity(exp1)
    return identity2
return if1""",
    )
