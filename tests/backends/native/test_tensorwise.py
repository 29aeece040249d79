"""The calls on whole tensors against torch: exact integers, views, indices, and steps that mix samples."""

import math
import re
from unittest import mock

import pytest
import torch
from batches import Requests
from natively import Function, assert_all_native, natively
from torch import nn
from torch.nn import functional as F

import recexport

pytestmark = pytest.mark.one_stack

EXTREMES = torch.tensor([0, 1, -1, 2**24 + 1, 2**31 - 1, -(2**31), 2**53 + 1, 2**63 - 1, -(2**63)])


def inputs(batch):
    """Any int64, small int32 that are never 0, floats with ties, and a mask."""
    wide = torch.where(
        torch.rand(batch, 6) < 0.5, EXTREMES[torch.randint(9, (batch, 6))], torch.randint(-9, 9, (batch, 6))
    )
    small = (torch.randint(1, 5, (batch, 6)) * (torch.randint(2, (batch, 6)) * 2 - 1)).int()
    return wide, small, torch.randint(-20, 20, (batch, 6, 4)) / 4, torch.rand(batch, 6) < 0.5


def rows(x):
    return torch.arange(x.shape[0])


def written(old, new):
    old = old.clone()
    old[:, -2], old[:, 1:3], old[0] = new[:, 0], new[:, 4:], 7
    return old


CASES = {
    "arithmetic": lambda a, b, x, m: (
        a + b,
        a - 3,
        3 - a,
        a * b,
        -a,
        a.abs(),
        torch.add(a, b, alpha=3),
        b * 2**30,
        a * m,
    ),
    "division": lambda a, b, x, m: (
        a // 7,
        a % b,
        b % -3,
        a.div(-3, rounding_mode="trunc"),
        b.div(b[:, :1], rounding_mode="floor"),
    ),
    "comparisons": lambda a, b, x, m: (
        a == 2**53,
        a != b,
        a < b,
        a <= 1,
        a > 2**24,
        a >= b[:, :1],
        b > 0.5,
        b < x[..., 0],
    ),
    "bits": lambda a, b, x, m: (
        a & b,
        a | 4,
        a ^ b,
        ~a,
        ~(a > 0),
        (a > 0) ^ m,
        a.logical_and(b),
        a.logical_not(),
        (a > 0) + m,
    ),
    "choices": lambda a, b, x, m: (
        a.clamp(-2, 2**40),
        a.maximum(b),
        a.where(m, b),
        a.masked_fill(m, 2.5),
        b.where(m, 0.5),
    ),
    "with floats": lambda a, b, x, m: (
        a.float(),
        a / b,
        b * 0.1,
        x[..., 0] * b,
        x.long(),
        x.int(),
        a.int(),
        a.bool(),
        b.double(),
    ),
    "views": lambda a, b, x, m: (
        a[:, 1],
        a[:, -4::2],
        a.t(),
        a.t().reshape(-1),
        a[0],
        a[-1:],
        a.view(2, -1)[1],
        a[:, None].expand(-1, 2, 6),
    ),
    "joins": lambda a, b, x, m: (
        torch.cat([a, b]),
        torch.stack([a, a + 1], 2),
        F.pad(a, (1, 2, 1, 0), value=7),
        torch.cat([x, x]),
    ),
    "writes": lambda a, b, x, m: (written(a, b), written(x, x + 1)),
    "sizes": lambda a, b, x, m: (
        rows(a),
        a + a.shape[0],
        torch.arange(2, 3 * a.shape[0] + 2, 3),
        a.new_full((a.shape[0], 2), 5),
        torch.ones_like(a),
    ),
    "sums": lambda a, b, x, m: (
        a.sum(),
        a.sum(0),
        b.sum(1, True),
        m.sum(0),
        a.amax(1),
        a.amin((0, 1)),
        b.max(),
        a.all(1),
        (a > 0).any(0),
    ),
    "running sums": lambda a, b, x, m: (
        a.cumsum(0),
        b.cumsum(1),
        m.cumsum(1),
        x.cumsum(0),
        x.cumsum(1),
        b.cumsum(0, dtype=torch.int32),
    ),
    "gathers": lambda a, b, x, m: (
        a.gather(1, b.long().abs()[:, :2]),
        x.gather(1, b.long().abs()[:, :1, None].expand(-1, 1, 4)),
        x.index_select(0, a[:, 0] % x.shape[0]),
        x.index_select(2, b[0] % 4),
    ),
    "indices": lambda a, b, x, m: (
        x[rows(x), b[:, 0]],
        x[rows(x)[:, None], :, b % 4],
        x[:, b[0]],
        torch.arange(10.0)[b],
        m[a[:, 0] % -a.shape[0]],
    ),
    "the best": lambda a, b, x, m: (*x.topk(3, 1), *x.topk(2, largest=False), *a.topk(6), *b.topk(1, 0)),
}


@pytest.mark.parametrize("name", CASES)
def test_operators(name):
    assert_all_native(Function(lambda self, *given: CASES[name](*given)), inputs, (1, 3, 300), rtol=0, atol=0)


@pytest.mark.parametrize("largest", [True, False])
def test_the_best_of_many_with_ties_and_nan(largest):
    def scores(batch):
        return (torch.randint(300, (batch, 5000)).float().masked_fill(torch.rand(batch, 5000) < 0.001, math.nan),)

    torch.set_num_threads(2)
    assert_all_native(
        Function(lambda self, x: (*x.topk(40, largest=largest), *x.topk(900, largest=largest))), scores, rtol=0, atol=0
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.uint8], ids=str)
def test_rows_long_enough_for_the_kernels_quick_paths(dtype):
    def forward(self, x, y):
        ordered = *x.sort(stable=True), *y.sort(stable=True, descending=True), *x.sort(), *y.sort(descending=True)
        extremes = *x.max(1), *y.min(1), x.amax(1), y.amin(0), *x.cummax(1), *x.topk(9), *x.topk(3, 1, False)
        searched = [torch.searchsorted(x[:, :size].contiguous(), y, right=size == 6) for size in (0, 1, 6, 139)]
        pointwise = x + y, x * y[0], x.minimum(y[:, :1]), x < y, x.mT.contiguous()[1:] - 3, (x > 1) ^ (y > 1)[0]
        divided = y.long().abs() % 7, y.long().abs() // (y.long().abs() % 5 + 1)
        return ordered, extremes, searched, pointwise, divided, y.sum(1), y.sum(), y.cumsum(1)

    def rows(batch):
        """Floats with ties, NaNs and both zeros in some rows, and whole numbers, whose sums are exact."""
        x, y = torch.randn(batch, 139) * 99, torch.randint(-99, 99, (batch, 139))
        x[::2], x[::3, 5::40] = (x[::2] / 99).round(), math.nan
        return (x if dtype.is_floating_point else x.nan_to_num().long()).to(dtype), y.to(dtype)

    assert_all_native(Function(forward), rows, (1, 70), rtol=0, atol=0)


def fields(self, x):
    columns = [table(x[:, at : at + 1].long()) for at, table in enumerate(self.tables)]
    last = torch.cat(columns, 1)[rows(x), (x[:, :3].long() != 0).sum(1) - 1]
    return self.head(last).topk(2).values.cumsum(0)


def fields_model():
    return Function(fields, tables=nn.ModuleList(nn.Embedding(30, 8) for _ in range(3)), head=nn.Linear(8, 5)).eval()


def test_ids_in_a_float_matrix_and_a_float_that_is_no_id():
    model, x = fields_model(), torch.randint(30, (4, 3)).float()
    assert_all_native(model, lambda batch: (torch.randint(30, (batch, 3)).float(),), atol=1e-4)
    fast = recexport.export(model, (x,)).compile()
    for bad in (math.nan, math.inf, 1e30, 30):
        with pytest.raises(recexport.InputError, match="is outside table"):
            fast(x.index_fill(1, torch.tensor(1), bad))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, a: a.gather(1, a), "index 2 is outside a dimension of 2"),
        (lambda self, a: a[:, a[0] * 3 - 5], "index -5 is outside"),
        (lambda self, a: a // a, "divide an integer by zero"),
        (lambda self, a: torch._assert_async((a < 2).all(), "too large") or a + 1, "too large"),
    ],
)
def test_a_bad_request_is_refused(function, message, tmp_path):
    recexport.export(Function(function), (torch.ones(3, 2).long(),)).compile().save(tmp_path / "model.pt2")
    served = recexport.Predictor(tmp_path / "model.pt2")
    with pytest.raises(recexport.InputError, match=message):
        served.predict({served.schema["inputs"][0]["name"]: [[0, 2]]})


def test_a_weight_that_is_indexed_is_read_in_place_and_replaced():
    model, ids = Function(lambda self, ids: self.bias[ids % 50], bias=torch.randn(50)), torch.arange(-40, 60)
    fast = natively(recexport.export(model, (ids,), share_weights=True))
    model.share_memory()
    torch.testing.assert_close(fast(ids), model(ids))
    fast.update(weights={"bias": torch.arange(50.0)})
    assert fast(ids).equal((ids % 50).float()) and "In torch" not in fast.explain()


def test_one_operator_without_a_kernel_leaves_them_all_to_torch():
    model, x = Function(lambda self, x: (x.long() + 1, torch.special.airy_ai(x))), torch.randn(4, 2) * 9
    fast = natively(recexport.export(model, (x,)))
    torch.testing.assert_close(fast(x), model(x))
    assert "In torch" in fast.explain() and "whole tensors" not in fast.explain()
    assert re.search(r"In torch.*airy_ai.*no kernel", fast.explain())


@pytest.mark.parametrize(
    "function",
    [
        lambda x, rows, ids: x.index_put([rows, ids], x.new_tensor(-math.inf)),
        lambda x, rows, ids: x.index_put([rows, ids], ids.float(), accumulate=True),
        lambda x, rows, ids: x.index_put([rows], x[ids % 2], accumulate=True),
    ],
)
def test_indices_whose_counts_the_trace_has_not_compared(function):
    def forward(self, x, kjt):
        return function(x, torch.repeat_interleave(kjt["item"].lengths()), kjt["item"].values() % x.shape[1])

    model = Function(forward)
    fast = natively(recexport.export(model, Requests().example()))
    assert "In torch" not in fast.explain()
    for batch in Requests().edges()[2:]:
        torch.testing.assert_close(fast(*batch), model(*batch))


def test_one_user_beside_many_candidates():
    def forward(self, user, history, candidates):
        pairs = candidates[:, None] * self.first(history)
        weights = self.score(pairs.relu()).squeeze(2).softmax(1)
        return self.second(self.first(user).tanh()) + weights @ history

    def inputs(count):
        return torch.randn(1, 8), torch.randn(count % 7 + 1, 8), torch.randn(count, 8)

    model = Function(forward, first=nn.Linear(8, 8), second=nn.Linear(8, 8), score=nn.Linear(8, 1))
    assert_all_native(model, inputs)


def test_both_sides_of_a_branch_are_native():
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.first(x).relu(), lambda x: self.second(x) * x.shape[0], [x]) + 1

    model = Function(forward, first=nn.Linear(3, 2), second=nn.Linear(3, 2))
    assert_all_native(model, lambda batch: (torch.rand(batch, 3) * (-1) ** batch,), batches=(1, 2, 51))


def test_bags_with_offsets():
    def inputs(batch):
        return torch.randint(9, (2 * batch + 1,)), torch.arange(batch) * 2

    assert_all_native(Function(lambda self, ids, starts: self.bag(ids, starts), bag=nn.EmbeddingBag(9, 4)), inputs)


def test_a_reshaped_result_is_computed_in_place_and_shares_no_memory():
    def forward(self, x):
        sums = x.cumsum(0)
        return sums.view(2, -1), sums, sums.view(3, -1), x.view(2, -1), sums.T.reshape(2, -1), sums[1:].view(2, -1)

    model = Function(forward)
    fast = natively(recexport.export(model, (torch.randn(4, 6),)))
    calls = [call["call"] for call in fast._executable._plan.fields["functions"][0]["calls"]]
    assert calls.count("reinterpret") >= 3, calls  # the three that move no element
    for x in (torch.randn(2, 6), torch.randn(70, 6)):
        torch.testing.assert_close(found := fast(x), model(x))
        assert len({each.data_ptr() for each in (x, *found)}) == 7


@pytest.mark.parametrize("in_torch", [False, True])
def test_explain_times_each_step(in_torch):
    def forward(self, x):
        found = self.wide(x).tanh().cumsum(0)
        return self.narrow(torch.special.airy_ai(found) if in_torch else found)

    model, x = Function(forward, wide=nn.Linear(8, 64), narrow=nn.Linear(64, 2)), torch.randn(9, 8)
    fast = recexport.export(model, (x,)).compile()
    with mock.patch("recexport.runtime.timing._LEAST_SHARE", 0):
        report, _, timing = fast.explain(x).partition("\nTime on this batch")
    assert report == fast.explain()
    assert {"linear [n, 64] in Linear (wide)", "outside the native steps"} <= {
        line.partition("%  ")[2] for line in timing.splitlines()
    }
    with pytest.raises(recexport.InputError):
        fast.explain(x[:, :3])
