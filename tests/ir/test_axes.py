"""Each row of the table of axes, against eager."""

import operator

import pytest
import torch
from torch import fx
from torch.utils._pytree import tree_leaves

import recexport
from recexport.ir.axes.equations import rule_from
from recexport.ir.axes.table import TABLE, rule_of
from recexport.ir.nodes import arguments, value
from recexport.ops import fused

aten, ops = torch.ops.aten, torch.ops.recexport
generator = torch.Generator().manual_seed(0)


def floats(*shape):
    return torch.randn(shape, generator=generator, dtype=torch.float64)


def ids(*shape):
    """Each is a valid index of any dimension here."""
    return torch.randint(2, shape, generator=generator)


def mask(*shape):
    return ids(*shape).bool()


def recurrent(gates, hx, batch_first):
    weights = [floats(gates * 2, 5), floats(gates * 2, 2)]
    return floats(3, 3, 5), hx, weights, False, 1, 0.0, False, False, batch_first


def row_lookup():
    program = recexport.export(torch.nn.Embedding(2, 4), (ids(3, 5),))
    (call,) = program._graph.calls(ops.row_lookup.default)
    return [floats(2, 4).float()], arguments(call)["layout"], ids(3, 5)


# Sizes repeat on purpose, so that a label on the wrong dimension still fits.
X, OFFSETS = floats(3, 3, 4), torch.tensor([0, 2, 2, 5])
ALONG = aten.softmax.int, aten._safe_softmax.default, aten.log_softmax.int, aten.argsort.default
ALONG += tuple(each.default for each in (aten.cumsum, aten.cumprod, aten.cummax, aten.cummin, aten.logcumsumexp))
ALONG += aten.sort.default, aten.max.dim, aten.min.dim, aten.argmax.default, aten.argmin.default, aten.prod.dim_int
REDUCING = aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default, aten.logsumexp.default
UNARY = aten._to_copy, aten.alias, aten.clone, aten.detach, aten.zeros_like, aten.ones_like, aten.gelu, aten.silu
UNARY += aten.leaky_relu, aten.hardtanh, aten.square, aten.tril, aten.triu, aten.frexp
SDPA = aten.scaled_dot_product_attention.default
# An operator, its arguments, and perhaps its keywords.
CALLS = [
    *((getattr(each, each.overloads()[0]), (X,)) for each in UNARY),
    *((each, (X, dim)) for each in ALONG for dim in (0, -2)),
    *((each, (X, dims, keepdim)) for each in REDUCING for dims, keepdim in (([1], False), ([-1, 0], True))),
    *((each, (X, 1, False)) for each in (aten._softmax.default, aten._log_softmax.default)),
    *((each, (X, [1])) for each in (aten.var.correction, aten.std.dim, aten.flip.default)),
    *((each, (mask(3, 3, 4), 1)) for each in (aten.any.dim, aten.all.dim)),
    *((each, (mask(3, 3, 4), [0, 2])) for each in (aten.any.dims, aten.all.dims)),
    *((each, (mask(3, 1), mask(3))) for each in (aten.__and__.Tensor, aten.__or__.Tensor)),
    *((each, ([3, 3],)) for each in (aten.zeros.default, aten.ones.default)),
    *((each, (X, [3, 3])) for each in (aten.new_zeros.default, aten.new_ones.default)),
    *((each, (X, [3, 1, 12])) for each in (aten.view.default, aten._unsafe_view.default)),
    (aten.full.default, ([3, 3], 2.0)),
    (aten.new_full.default, (X, [3, 3], 2.0)),
    (aten.full_like.default, (X, 2.0)),
    (aten.add.Tensor, (X, floats(3, 1))),
    (aten.rsub.Scalar, (X, 1)),
    (aten._prelu_kernel.default, (X, floats(1, 3, 1))),
    (aten.where.Scalar, (mask(3, 3), 1.0, 2.0)),
    (aten.where.ScalarOther, (mask(3, 1), X, 2.0)),
    (aten.where.ScalarSelf, (mask(3, 1), 1.0, X)),
    (aten.masked_fill.Scalar, (X, mask(3, 1), 2.0)),
    (aten.masked_fill.Tensor, (X, mask(3, 1), floats())),
    (aten.reshape.default, (floats(3, 2, 3, 2), [3, 3, 2, 2])),
    (aten.unsqueeze.default, (X, 1)),
    (aten.squeeze.dim, (floats(3, 1, 3), 1)),
    (aten.squeeze.dims, (floats(3, 1, 3), [1])),
    (aten.permute.default, (floats(3, 3, 3), [1, -1, 0])),
    (aten.transpose.int, (X, 0, 1)),
    (aten.expand.default, (floats(3, 1), [3, 3, 3])),
    (aten.select.int, (X, 1, 2)),
    (aten.slice.Tensor, (X, -2, 1)),
    (aten.unfold.default, (X, -2, 2, 1)),
    (aten.cat.default, ([X, floats(3, 2, 4)], 1)),
    (aten.slice_scatter.default, (X, floats(3, 2, 4), 1, 1)),
    (ops.pad_by_offsets.default, (floats(5, 3), OFFSETS, 3, 0.0)),
    (ops.unpad_by_offsets.default, (X, OFFSETS, 5)),
    (aten.index.Tensor, (X, [ids(3, 3)])),
    (aten.index.Tensor, (floats(3, 3, 3, 3), [None, ids(3, 1), ids(3)])),
    (aten.index.Tensor, (floats(3, 3, 3, 3), [None, ids(3), None, ids(3)])),
    (aten.index.Tensor, (floats(3, 3, 3, 3), [None, torch.eye(3).bool()])),
    (aten.index.Tensor, (floats(3, 3, 3, 3), [None, torch.ones(3).bool(), None, ids(3)])),
    (aten.index_select.default, (X, 1, ids(3))),
    (aten.gather.default, (X, 1, ids(3, 3, 4))),
    (aten.gather.default, (X, 1, ids(3, 3, 1))),
    (aten.scatter.value, (X, 2, ids(1, 3, 2), 5.0)),
    (aten.scatter_add.default, (X, 1, ids(3, 3, 4), floats(3, 3, 4))),
    (aten.scatter_reduce.two, (X, 1, ids(3, 2, 4), floats(4, 3, 4), "amax")),
    (aten.bucketize.Tensor, (floats(3, 3), floats(3).sort().values)),
    (aten.one_hot.default, (ids(3, 3), 3)),
    (ops.row_lookup.default, row_lookup),
    (aten.linalg_vector_norm.default, (X, 2, [1])),
    (aten.topk.default, (X, 3, 1)),
    (aten.diff.default, (X, 1, 1, floats(3, 1, 4))),
    (aten.matmul.default, (floats(3, 1, 3, 3), floats(3, 3, 3))),
    (aten.bmm.default, (floats(3, 3, 3), floats(3, 3, 3))),
    (aten._cdist_forward.default, (floats(3, 1, 3, 3), floats(3, 3, 3), 2.0, None)),
    (aten.linear.default, (X, floats(3, 4), floats(3))),
    (aten.linear.default, (X, floats(3, 4), floats(3, 3))),
    (aten.layer_norm.default, (X, [3, 4], floats(3, 4))),
    (SDPA, (floats(3, 3, 3), floats(3, 3, 3), floats(3, 3, 3), floats(3, 3))),
    (SDPA, (floats(3, 3, 3), floats(3, 3, 3), floats(3, 3, 3)), {"is_causal": True}),
    (SDPA, (floats(3, 4, 3, 3), floats(3, 2, 3, 3), floats(3, 2, 3, 3), floats(3, 3)), {"enable_gqa": True}),
    (aten.gru.input, recurrent(3, floats(1, 3, 2), True)),
    (aten.lstm.input, recurrent(4, [floats(1, 3, 2), floats(1, 3, 2)], False)),
    (fused.linear, (X, floats(3, 4), floats(3), floats(3, 1, 3), "relu", None)),
    (fused.linear, (X, floats(3, 4), None, floats(3), None, floats(3, 3))),
    (fused.linear, (X, floats(3, 2, 4), floats(3, 2), None, "silu", None)),
    (fused.grouped_linear, (X, floats(3, 2, 4))),
    (fused.dot_pairs, (X, ids(3), ids(3))),
    (fused.sum_product, (X, floats(3, 1), [1], False)),
    (fused.largest, (X, 3, 1)),
    (fused.first_sorted, (X, 3, 1, True, True)),
    (fused.retrieval, (floats(3, 3), floats(3, 3), floats(3), 3)),
]


def results_of(target, args, kwargs=None):
    """The nodes of a call's results, in a graph whose values are real tensors."""
    graph = fx.Graph()

    def holding(node, held):
        node.meta["val"] = held
        return node

    given = fx.node.map_aggregate(args, lambda x: holding(graph.placeholder("x"), x) if torch.is_tensor(x) else x)
    call = holding(graph.call_function(target, given, kwargs), found := target(*args, **kwargs or {}))
    if torch.is_tensor(found):
        return [call]
    return [holding(graph.call_function(operator.getitem, (call, at)), each) for at, each in enumerate(found)]


def result_with(rule, changed):
    """The rule's result, with other values for some operands."""
    node = rule.result.node
    call, index = node.args if node.target is operator.getitem else (node, 0)
    args, kwargs = fx.node.map_arg((call.args, call.kwargs), lambda each: changed.get(each, value(each)))
    return tree_leaves(call.target(*args, **kwargs))[index].clone()


def changed_at(x, dim, index):
    x = x.clone()
    part = x.select(dim, index)
    part.copy_(part + 1 + floats(*part.shape) if x.is_floating_point() else part == 0)
    return x


def check(rule):
    want = value(rule.result.node)
    for label in {each.labels[dim] for each in rule.operands for dim in range(len(each.labels)) if each.is_named(dim)}:
        dims = {each.node: each.dim_of(label) for each in rule.operands if label in each.labels}
        dims = {x: dim for x, dim in dims.items() if value(x).shape[dim] > 1}
        # Shuffling a mapped dimension shuffles the result, and shuffling a reduced one leaves it as it is.
        shuffled, place = {x: value(x).roll(1, dim) for x, dim in dims.items()}, rule.result.dim_of(label)
        torch.testing.assert_close(result_with(rule, shuffled), want if place is None else want.roll(1, place))
        for x, dim in dims.items() if place is not None else ():
            for index in range(want.shape[place]):
                found = result_with(rule, {x: changed_at(value(x), dim, index)})
                found.select(place, index).copy_(want.select(place, index))
                torch.testing.assert_close(found, want)
    for dim, label in enumerate(rule.result.labels):
        if rule.result.is_named(dim) and not any(label in each.labels for each in rule.operands):
            torch.testing.assert_close(want, want.roll(1, dim))
    if rule.moved:
        copied = torch.cat([value(each.node).flatten() for each in rule.moved])
        assert torch.isin(want[want != 0], copied).all()


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0].__name__)
def test_a_row_holds_in_eager(call):
    target, args, *kwargs = call
    rules = [rule_of(node) for node in results_of(target, args() if callable(args) else args, *kwargs)]
    for rule in rules if target in TABLE or hasattr(target, "tags") else filter(None, rules):
        assert any(map(rule.result.is_named, range(len(rule.result.labels))))
        check(rule)


def test_each_row_is_checked():
    checked = {each for target, *_ in CALLS for each in (target, getattr(target, "overloadpacket", None))}
    assert set(TABLE) - checked == set()


@pytest.mark.parametrize(
    ("target", "args", "equation"),
    [
        (aten.softmax.int, (X, 1), "self[...] -> [...]"),
        (aten.tril.default, (X,), "self[...] -> [...]"),
        (aten.transpose.int, (X, 0, 1), "self[...] -> [...]"),
        (aten.argmax.default, (X, 1), "self[..., dim=k] -> [...]"),
        (aten.cumsum.default, (X, 1), "self[..., dim=move] -> [..., dim=move]"),
        (aten.cumsum.default, (X, 1), "self[..., dim=mix] -> [..., dim=i]"),
    ],
)
def test_a_wrong_row_is_noticed(target, args, equation):
    (node,) = results_of(target, args)
    with pytest.raises(AssertionError):
        check(rule_from(equation, arguments(node), node))


@pytest.mark.parametrize(
    "call",
    [
        (aten.roll.default, (X, [1], [0])),
        (aten.rand_like.default, (X,)),
        (aten.max.default, (X,)),
        (aten.sum.dim_IntList, (floats(), [0])),
        (aten.matmul.default, (X, floats(4))),
        (aten.matmul.default, (floats(3), X)),
        (aten.linear.default, (X, floats(4))),
        (aten.one_hot.default, (ids(3),)),
        (SDPA, (X, X, X, None, 0.5)),
        (fused.regrouped, (X,)),
    ],
    ids=lambda call: call[0].__name__,
)
def test_a_call_that_no_row_fits_has_no_rule(call):
    assert [rule_of(node) for node in results_of(*call)] == [None]
