"""Families of spellings of one computation. Each member must be right, and reach the same graph as the first."""

import itertools
import operator

import pytest
import torch
import torch.nn.functional as F
from batches import Requests, assert_same
from models import DIM, Apply, randomized, sequence_collection
from natively import Function, natively
from torch import nn

import recexport
from recexport.ir.constants import constants
from recexport.ir.nodes import arguments, shape_of
from recexport.passes.pipeline import optimized

pytestmark = pytest.mark.exhaustive
L, D, K = 5, 4, 3
ROWS, COLUMNS = torch.triu_indices(L, L, 1)
aten = torch.ops.aten


def inputs(batch):
    generator = torch.Generator().manual_seed(batch)
    lengths = torch.randint(L + 2, (batch,), generator=generator)
    lengths[-1] = 0
    return torch.randn(batch, D, generator=generator), torch.randn(batch, L, D, generator=generator), lengths


def model_of(spelling):
    torch.manual_seed(0)
    weights = {"w": torch.randn(K, D), "b": torch.randn(K), "v": torch.randn(D), "i": ROWS, "j": COLUMNS}
    return Function(spelling, wide=nn.Linear(4 * D, K), score=nn.Linear(D, 1), **weights).eval()


def structure(graph):
    """The results as trees. Constants count by their values, and the operands of a sum or a product in any order."""
    fixed, values, trees = constants(graph), {}, {}
    for node in graph.nodes:
        if node in fixed:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.get)
            values[node] = (
                graph.weights[node.meta["weight"]] if node.op == "placeholder" else node.target(*args, **kwargs)
            )
            trees[node] = f"{list(shape_of(node))}={[round(n, 4) for n in values[node].flatten()[:6].tolist()]}"
        elif node.op == "placeholder":
            trees[node] = node.name
        elif node.op == "call_function":
            given = list(map(str, torch.fx.node.map_arg(list(arguments(node).values()), trees.get)))
            given[:2] = (
                sorted(given[:2]) if node.target in (aten.add.Tensor, aten.mul.Tensor, operator.mul) else given[:2]
            )
            trees[node] = f"{node.target.__name__}({', '.join(given)})".replace("'", "")
    return [trees[result] for result in graph.results]


def live(n):
    return torch.arange(L) < n[:, None]


def attention(self, wide, h):
    return self.wide(torch.cat([wide, h, wide - h, wide * h], -1))


def convolved(self, wide, h):
    return F.conv1d(torch.cat([wide, h, wide - h, wide * h], 1), self.wide.weight[..., None], self.wide.bias)


def heads(x):
    return x.view(-1, L, 2, D // 2)


FAMILIES = {
    "broadcast": [
        lambda m, q, h, n: attention(m, q[:, None].expand_as(h), h),
        lambda m, q, h, n: attention(m, q.unsqueeze(1).repeat(1, L, 1), h),
        lambda m, q, h, n: attention(m, q.repeat(1, L).view(-1, L, D), h),
        lambda m, q, h, n: attention(m, q.view(-1, 1, D).tile(1, L, 1), h),
        lambda m, q, h, n: attention(m, q[:, None, :].broadcast_to(h.shape).contiguous(), h),
        lambda m, q, h, n: attention(m, q.repeat_interleave(L, 0).reshape(h.shape), h),
        lambda m, q, h, n: attention(m, torch.stack([q] * L, 1), h),
        lambda m, q, h, n: convolved(m, q[..., None].expand(-1, -1, L), h.mT).mT,
        lambda m, q, h, n: attention(m, q[:, None] * torch.ones_like(h), h),
        lambda m, q, h, n: attention(m, q[:, None] + torch.zeros(L, 1), h),
        lambda m, q, h, n: attention(m, q.expand(L, -1, -1).transpose(0, 1), h),
    ],
    "linear layer": [
        lambda m, q, h, n: F.linear(h, m.w, m.b).relu(),
        lambda m, q, h, n: (h @ m.w.t() + m.b).clamp(min=0),
        lambda m, q, h, n: F.relu(m.b + torch.einsum("bld,kd->blk", h, m.w)),
        lambda m, q, h, n: F.relu(torch.einsum("kd,bld->blk", m.w, h) + m.b[None, None]),
        lambda m, q, h, n: torch.relu(torch.tensordot(h, m.w, ([2], [1])) + m.b),
        lambda m, q, h, n: torch.addmm(m.b, h.reshape(-1, D), m.w.T).relu().view(-1, L, K),
        lambda m, q, h, n: ((m.w @ h[..., None]).squeeze(-1) + m.b).relu(),
        lambda m, q, h, n: F.conv1d(h.transpose(1, 2), m.w[..., None], m.b).relu().transpose(1, 2),
        lambda m, q, h, n: F.threshold(torch.bmm(h, m.w.T.expand(h.shape[0], D, K)) + m.b, 0, 0),
        lambda m, q, h, n: torch.maximum((h[:, :, None] * m.w).sum(-1) + m.b, torch.zeros(1)),
        lambda m, q, h, n: torch.inner(h, m.w).add(m.b).relu(),
    ],
    "weighted sum": [
        lambda m, q, h, n: (h.amax(2).tanh()[..., None] * h).sum(1),
        lambda m, q, h, n: torch.bmm(h.amax(2).tanh()[:, None], h).squeeze(1),
        lambda m, q, h, n: torch.einsum("bl,bld->bd", h.max(2).values.tanh(), h),
        lambda m, q, h, n: torch.einsum("bld,bl->bd", h, h.amax(-1).tanh()),
        lambda m, q, h, n: (h.mT @ h.amax(2, keepdim=True).tanh())[..., 0],
    ],
    "scores": [
        lambda m, q, h, n: (h * q[:, None]).sum(-1),
        lambda m, q, h, n: torch.einsum("bd,bld->bl", q, h),
        lambda m, q, h, n: (h @ q.unsqueeze(2)).squeeze(2),
        lambda m, q, h, n: torch.matmul(q.unsqueeze(1), h.permute(0, 2, 1)).flatten(1),
        lambda m, q, h, n: torch.linalg.vecdot(h, q[:, None].expand_as(h)),
    ],
    "dot product": [
        lambda m, q, h, n: (q * h[:, 0]).sum(1),
        lambda m, q, h, n: torch.einsum("bd,bd->b", q, h.unbind(1)[0]),
        lambda m, q, h, n: torch.bmm(q[:, None], h.select(1, -L)[..., None]).view(-1),
        lambda m, q, h, n: (q * h.narrow(1, 0, 1).squeeze(1)).sum(-1, keepdim=True)[:, 0],
    ],
    "heads": [
        lambda m, q, h, n: heads(h).transpose(1, 2) @ heads(h.tanh()).permute(0, 2, 3, 1),
        lambda m, q, h, n: torch.einsum("bihd,bjhd->bhij", heads(h), heads(h.tanh())),
        lambda m, q, h, n: torch.bmm(
            heads(h).transpose(1, 2).reshape(-1, L, 2), heads(h.tanh()).permute(0, 2, 3, 1).reshape(-1, 2, L)
        ).view(-1, 2, L, L),
    ],
    "dot interaction": [
        lambda m, q, h, n: torch.bmm(h, h.transpose(1, 2))[:, m.i, m.j],
        lambda m, q, h, n: torch.einsum("bid,bjd->bij", h, h).flatten(1)[:, m.i * L + m.j],
        lambda m, q, h, n: (h @ h.mT).reshape(-1, L * L).index_select(1, m.i * L + m.j),
        lambda m, q, h, n: (h @ h.mT).flatten(1).gather(1, (m.i * L + m.j).expand(h.shape[0], -1)),
        lambda m, q, h, n: (h[:, m.i] * h[:, m.j]).sum(-1),
        lambda m, q, h, n: (h @ h.mT).permute(1, 2, 0)[m.i, m.j].t(),
    ],
    "masked softmax": [
        lambda m, q, h, n: m.score(h).masked_fill(~live(n)[..., None], -1e9).softmax(1),
        lambda m, q, h, n: (
            m.score(h).squeeze(-1).masked_fill(torch.arange(L)[None] >= n[:, None], -1e9).softmax(-1)[..., None]
        ),
        lambda m, q, h, n: torch.where(n.view(-1, 1, 1) > torch.arange(L).view(1, L, 1), m.score(h), -1e9).softmax(1),
        lambda m, q, h, n: (
            F.softmax(torch.where(live(n)[:, None], (s := m.score(h).mT), torch.ones_like(s) * -1e9), 2).mT
        ),
        lambda m, q, h, n: m.score(h).masked_fill(live(n).float().unsqueeze(2) == 0, -1e9).softmax(1),
        lambda m, q, h, n: m.score(h).masked_fill((1 - live(n).long()).bool()[..., None], -1e9).softmax(1),
    ],
    "additive mask": [
        lambda m, q, h, n: (m.score(h) + torch.where(live(n), 0.0, -1e9)[..., None]).softmax(1),
        lambda m, q, h, n: (m.score(h) + (1 - live(n).float()[..., None]) * -1e9).softmax(1),
        lambda m, q, h, n: (m.score(h) + torch.zeros(n.shape[0], L).masked_fill(~live(n), -1e9)[..., None]).softmax(1),
        lambda m, q, h, n: (m.score(h) - 1e9 * (~live(n))[..., None]).softmax(1),
    ],
    "times a mask": [
        lambda m, q, h, n: m.score(h).sigmoid() * live(n)[..., None],
        lambda m, q, h, n: live(n).unsqueeze(-1).to(h.dtype) * m.score(h).sigmoid(),
        lambda m, q, h, n: m.score(h).sigmoid() * (1 - (n[:, None] <= torch.arange(L)).float())[:, :, None],
    ],
    "stacking": [
        lambda m, q, h, n: torch.stack([q, q.tanh()], 1),
        lambda m, q, h, n: torch.cat([q, q.tanh()], 1).view(-1, 2, D),
        lambda m, q, h, n: torch.concat([q[:, None], q.tanh().unsqueeze(1)], -2),
        lambda m, q, h, n: torch.hstack([q, q.tanh()]).unflatten(1, (2, D)),
    ],
    "parts joined again": [
        lambda m, q, h, n: h.exp(),
        lambda m, q, h, n: torch.cat(h.chunk(2, -1), -1).exp(),
        lambda m, q, h, n: torch.cat(h.split([2, 3], 1), 1).exp(),
        lambda m, q, h, n: torch.stack(h.unbind(1), 1).exp(),
        lambda m, q, h, n: F.dropout(h.movedim(1, 2).flatten(1), 0.5, False).exp().view(-1, D, L).swapaxes(1, 2),
    ],
}
PASSES = {
    "broadcast": "split_linear x1",
    "dot interaction": "dot_triangle x1",
    "weighted sum": "sum_products x",
    **dict.fromkeys(("masked softmax", "additive mask", "times a mask"), "skip_padding x1"),
}


def checked_structure(model, make_batch, wanted_pass):
    program = recexport.export(model, make_batch(6))
    graph, _ = optimized(program._graph, {})
    fast = natively(program)
    assert wanted_pass in fast.explain()
    with torch.no_grad():
        for batch in map(make_batch, (1, 7)):
            assert_same(graph.bound()(*program.flatten(*batch))[0], model(*batch))
            assert_same(fast(*batch), model(*batch))
    assert structure(optimized(graph, {})[0]) == structure(graph)
    return structure(graph), fast.explain()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_reaches_one_graph(name):
    first, *others = (checked_structure(model_of(each), inputs, PASSES.get(name, ""))[0] for each in FAMILIES[name])
    assert {number: found for number, found in enumerate(others, 1) if found != first} == {}, first


def offsets_by_hand(lengths):
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


PADDINGS = [
    lambda jt: jt.to_padded_dense(L),
    lambda jt: torch.ops.fbgemm.jagged_to_padded_dense(jt.values(), [jt.offsets()], [L], 0.0),
    lambda jt: torch.ops.fbgemm.jagged_2d_to_dense(jt.values(), offsets_by_hand(jt.lengths()), L),
    lambda jt: torch.ops.fbgemm.jagged_2d_to_dense(
        jt.values(), torch.ops.fbgemm.asynchronous_complete_cumsum(jt.lengths()), L
    ),
    lambda jt: torch.ops.fbgemm.pack_segments(jt.values(), jt.offsets().diff(), L),
]


def test_every_padding_operator_reaches_one_graph():
    def found(pad):
        torch.manual_seed(0)
        model = randomized(
            Apply(
                lambda self, dense, kjt: self.top(pad(self.sparse(kjt)["user"])),
                sparse=sequence_collection(),
                top=nn.Linear(DIM, 2),
            )
        )
        return checked_structure(model, Requests().draw, "fuse_padding x")

    first, *others = map(found, PADDINGS)
    assert "padded_lookup" in first[0][0]
    assert [each[0] for each in others] == [first[0]] * len(others)
    assert not any("In torch" in each[1] for each in (first, *others))


def test_a_loop_over_pairs_of_fields_is_a_dot_interaction():
    def forward(m, q, h, n):
        firsts, seconds = zip(*itertools.combinations([h[:, at : at + 1].tanh() for at in range(L)], 2))
        return (torch.cat(firsts, 1) * torch.cat(seconds, 1)).sum(2)

    fast = natively(recexport.export(model := model_of(forward), inputs(3)))
    assert "dot_triangle x1" in fast.explain()
    torch.testing.assert_close(fast(*inputs(7)), model(*inputs(7)))
