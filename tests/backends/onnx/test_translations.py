"""Spellings through `save_onnx`, with dynamic sizes, against eager: on empty, tied and extreme inputs."""

import math
from types import SimpleNamespace

import pytest
import torch
from artifacts import open_onnx
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import recexport

pytest.importorskip("onnxruntime")
pytest.importorskip("onnx_ir")

from onnx_sweep import assert_same_results
from opinfo import FLOATS, INTEGERS, drawn

pytestmark = [pytest.mark.exhaustive, pytest.mark.one_stack, pytest.mark.filterwarnings("ignore::UserWarning")]

attention = F.scaled_dot_product_attention
quantized = torch.ops.quantized


def inputs(batch, length, kind="plain"):
    """x: [batch, 6]; history: [batch, length, 8], of which `keep` is real; ids and rows: `lengths` for each sample."""
    torch.manual_seed(batch + length)
    lengths = torch.randint(length + 1, (batch,)) * (torch.arange(batch) != 1)
    made = {
        "x": torch.randn(batch, 6),
        "history": torch.randn(batch, length, 8),
        "keep": torch.arange(length) < lengths[:, None],
        "lengths": lengths,
        "ids": torch.randint(10, (int(lengths.sum()),)),
        "rows": torch.randn(int(lengths.sum()), 4),
        "big": drawn(torch.zeros(batch, 6, dtype=torch.int64), INTEGERS),
        "stamps": 1.7e9 + torch.rand(batch, dtype=torch.float64) * 1e3,
    }
    numbers = {"tied": [1.0, 1.0, -2.0, 0.0], "extreme": FLOATS}.get(kind)
    return made | ({name: drawn(made[name], numbers) for name in ("x", "rows")} if numbers else {})


class Spellings(nn.Module):
    def __init__(self, functions):
        super().__init__()
        torch.manual_seed(0)
        self.functions = functions
        self.linear, self.norm, self.batch_norm = nn.Linear(8, 3), nn.LayerNorm(8), nn.BatchNorm1d(6)
        self.gru = nn.GRU(8, 5, 2, batch_first=True, bidirectional=True)
        self.lstm, self.rnn = (
            nn.LSTM(8, 5, batch_first=True),
            nn.RNN(8, 5, nonlinearity="relu", bias=False, batch_first=True),
        )
        self.cell, self.conv = nn.GRUCell(6, 5), nn.Conv1d(8, 4, 3, padding=1)
        self.heads = nn.MultiheadAttention(8, 2, batch_first=True)
        self.register_buffer("table", torch.randn(10, 8))
        self.register_buffer("edges", torch.linspace(-2, 2, 41))
        self.register_buffer("int8", quantized.embedding_bag_byte_prepack(self.table))

    def forward(self, given):
        t = SimpleNamespace(**given, m=self, offsets=F.pad(given["lengths"].cumsum(0), (1, 0)))
        torch._check(t.ids.shape[0] == t.rows.shape[0])
        return [function(t) for function in self.functions]


def heads(x):
    return x.unflatten(2, (2, 4)).transpose(1, 2)


def written(x, index, values, accumulate=False):
    return x.index_put(index, torch.as_tensor(values), accumulate)


def assigned(t):
    x = t.history.clone()
    x[:, :, 1:3] = 0
    x[:, :, ::3] += 1
    x[..., -1] = t.keep
    x[~t.keep] = -1.0
    return x


def picked(table, ids):
    return table.index_select(0, ids)


def int8_bags(t, offsets, **options):
    return quantized.embedding_bag_byte_rowwise_offsets(t.m.int8, t.ids, offsets, **options)


def bags(mode, table=lambda t: t.m.table, **options):
    return lambda t: F.embedding_bag(t.ids, table(t), t.offsets[:-1], mode=mode, **options)


FAMILIES = {
    "types": [
        lambda t: (t.x.clamp(1e-6, 1), t.x.clamp(min=0), t.big.clamp(-0.5, 3), t.big.clamp(max=2**40)),
        lambda t: (t.stamps - 1700000050.25, t.stamps % 86400, t.stamps > 1700000500.5, t.stamps // 3600),
        lambda t: (
            torch.where(t.stamps > 0, t.stamps, 0.1),
            torch.full_like(t.stamps, 0.1),
            t.stamps.clamp(max=1.7e9 + 0.1),
        ),
        lambda t: (t.keep + t.keep, t.keep * t.keep, t.keep + 1, t.keep * 0.5, 1 - t.keep.byte(), t.keep > False),
        lambda t: (t.keep.sum(1), t.keep.cumsum(1), torch.maximum(t.keep, ~t.keep), t.keep.float().mean(1)),
        lambda t: (t.lengths.int() + t.lengths, t.lengths / 3, t.lengths**2, 2**t.lengths, t.lengths.log1p()),
        lambda t: (t.x * t.stamps[0], t.x + t.stamps[:, None], t.lengths.short() * 20000, t.lengths.byte() - 3),
        lambda t: (t.x.half() * 3 + 1, t.x.half().sigmoid(), t.x.bfloat16().exp().float(), t.x.half() > 0.3),
        lambda t: (t.x / t.x.shape[0], t.lengths * t.x.shape[0] ** 0.5, t.lengths % (t.ids.shape[0] + 1)),
        lambda t: (torch.cat([t.lengths, t.ids.int(), t.rows[:, 0]]), torch.stack([t.lengths, t.lengths > 0])),
    ],
    # Each of these is wrong or fails once ONNX Runtime has optimized its plain translation.
    "optimizer": [
        lambda t: (
            (t.x.double().relu() + 1e-300).log(),
            (t.stamps.abs() * 1.00000001).frac(),
            t.stamps.abs() / 1.00000001 % 1,
        ),
        lambda t: ((t.stamps * 1000).long().int(), t.x.double().relu().clamp(0.1, 0.7), t.x.half().float()),
        lambda t: (t.x.sign() * 48).softmax(1).log().round(),
    ],
    "integers": [
        lambda t: (t.big // -7, t.big % -7, t.big.fmod(977), t.big.div(-977, rounding_mode="trunc"), t.big == 2**53),
        lambda t: (t.big * 6364136223846793005 % 1000003, t.big >> 33, t.big << 9, t.big.int(), t.big**3),
        lambda t: (t.big.sum(), t.big.sum(1), t.big.cumsum(0), t.big.prod(1), t.big.amax(1), t.big.argmin(1)),
        lambda t: (t.big.sort(stable=True), t.big.abs(), t.big.sign(), t.big.relu(), t.big.minimum(t.big.flip(1))),
        lambda t: (t.big.double(), t.big @ t.big.t(), torch.isin(t.big, t.big[:, 0]), t.big.cummax(0)),
    ],
    "logarithms": [
        lambda t: (t.x.sigmoid().log(), F.softplus(t.x).log(), (-F.logsigmoid(t.x)).log(), F.silu(t.x).abs().log()),
        lambda t: (t.x.log1p() / t.x, t.x.expm1() / t.x, t.x.tanh() / t.x, F.elu(t.x) / t.x, t.x.logit(1e-6)),
        lambda t: (t.x.log_softmax(1), t.x.logsumexp(1), t.x.double().softmax(1).log(), t.x.logcumsumexp(1)),
        lambda t: ((2.0 ** (t.lengths + 20)).log2().floor(), (10.0**t.lengths).double().log10().floor()),
        lambda t: (t.x // 0.1, t.x % -3, t.x.round(), t.x.nan_to_num(), F.normalize(t.x), F.mish(t.x)),
    ],
    "reductions": [
        lambda t: (t.rows.sum(0), t.rows.mean(0), t.rows.prod(0), t.rows.var(0), t.rows.norm(dim=0), t.ids.sum()),
        lambda t: (t.rows.logsumexp(0), (t.rows > 0).all(0), (t.rows > 0).any(), t.rows.softmax(0), t.rows.cumprod(0)),
        lambda t: (t.history.sum(1), t.history.mean((1, 2)), t.history.sum(-1, keepdim=True), t.keep.any(-1)),
        lambda t: (t.x.max(1), t.x.min(1), t.x.argmax(), t.x.amax(0), t.x.max(), t.x.median(1)[0], t.x.cummin(1)),
        lambda t: (t.x.topk(3)[0], t.x.sort(dim=0, descending=True, stable=True), t.rows.sort(dim=0, stable=True)),
        lambda t: (t.ids.unique(return_inverse=True, return_counts=True), t.ids.unique_consecutive(return_counts=True)),
    ],
    "attention": [
        lambda t: attention(t.history, t.history, t.history, t.keep[:, None]),
        lambda t: attention(*[heads(t.history)] * 3, torch.where(t.keep, 0.0, -math.inf)[:, None, None], scale=0.3),
        lambda t: attention(*[heads(t.history)] * 3, is_causal=True),
        lambda t: attention(t.m.table, t.m.table, t.m.table, t.m.table[:, :1] > 0),
        lambda t: attention(t.history.sum(1, keepdim=True), t.history, t.history, t.keep[:, None]),
        lambda t: attention(heads(t.history), *[heads(t.history)[:, :1]] * 2, enable_gqa=True),
        lambda t: attention(*[heads(t.history)[:, None]] * 3, t.keep[:, None, None, None]),
        lambda t: t.history.sum(2).masked_fill(~t.keep, -math.inf).softmax(1).nan_to_num(),
        lambda t: t.history.sum(2).masked_fill(~t.keep, torch.finfo().min).softmax(1),
    ],
    "products": [
        lambda t: (
            t.m.linear(t.history).relu(),
            t.m.norm(t.history),
            t.m.batch_norm(t.x),
            F.gelu(t.m.linear(t.history)),
        ),
        lambda t: (t.history.mT @ t.history / 3, t.history @ t.m.table[0], t.keep.float()[:, None] @ t.history),
        lambda t: (t.ids.float() @ t.ids.float(), t.history.mT @ t.keep.float()[..., None] + 1),
        lambda t: (
            torch.einsum("bld,bl->bd", t.history, t.keep.float()),
            torch.einsum("bld,kd->blk", t.history, t.m.table),
        ),
        lambda t: (
            F.rms_norm(t.history, [8]),
            F.cosine_similarity(t.history, t.m.table[0], -1),
            t.m.norm(t.history + 1),
        ),
        lambda t: (torch.cdist(t.history, t.m.table, 1), F.bilinear(t.history, t.history, t.m.table[None, :8])),
    ],
    "indexing": [
        lambda t: (t.m.table[t.ids - 5], t.m.table[t.ids, -t.ids % 8], t.history[t.keep], t.history[:, :, [0, -1]]),
        lambda t: (
            t.x[:, [0, 1]][torch.arange(t.x.shape[0]), t.lengths % 2],
            t.keep.nonzero(),
            t.x.masked_select(t.x > 0),
        ),
        lambda t: (
            t.x.new_zeros(10, 4).index_add(0, t.ids, t.rows),
            written(t.x.new_ones(10, 4), (t.ids,), t.rows, True),
        ),
        lambda t: [
            t.x.new_ones(10, 4).scatter_reduce(0, t.ids[:, None].expand(-1, 4), t.rows, how, include_self=own)
            for how in ("sum", "mean", "amax", "amin")
            for own in (True, False)
        ],
        lambda t: (assigned(t), written(torch.zeros_like(t.history), (t.keep,), t.history[t.keep] * 2)),
        lambda t: (F.one_hot(t.ids, 10), torch.bincount(t.ids, minlength=3), t.x.gather(1, t.big % 6)),
        lambda t: (
            t.x.repeat_interleave(t.lengths, 0),
            t.rows.repeat_interleave(2, 0),
            torch.repeat_interleave(t.lengths),
        ),
        lambda t: (torch.bucketize(t.rows, t.m.edges), torch.bucketize(t.x, t.m.edges[::10].clone(), right=True)),
        lambda t: torch.searchsorted(t.offsets, torch.arange(t.ids.shape[0]), right=True),
    ],
    "shapes": [
        lambda t: (t.history.flatten(1), t.history.flatten(0, 1), t.history.flip(1), t.history.roll(1, 1)),
        lambda t: (t.history.repeat(2, 1, 1), t.x[:, None].expand(-1, t.keep.shape[1], -1), t.history.unbind(2)),
        lambda t: (
            F.pad(t.history, (1, -2, 2, 0), value=3),
            t.history.chunk(3, 2),
            (t.history @ t.history.mT).tril(-1),
        ),
        lambda t: ((t.history @ t.history.mT).diagonal(0, 1, 2), torch.eye(t.ids.shape[0]), t.x.unfold(1, 3, 2)),
        lambda t: (torch.arange(t.ids.shape[0], 0, -1), torch.arange(t.ids.shape[0]) * 0.1, t.offsets.diff()),
    ],
    "segments": [
        *(
            lambda t, how=how: torch.segment_reduce(t.rows, how, lengths=t.lengths)
            for how in ("sum", "mean", "max", "min")
        ),
        lambda t: torch.segment_reduce(t.rows[:, 0], "max", offsets=t.offsets, initial=0),
        lambda t: torch.segment_reduce(t.rows, "mean", offsets=t.offsets, initial=0),
        *(bags(mode) for mode in ("sum", "mean", "max")),
        *(bags(mode, padding_idx=3) for mode in ("mean", "max")),
        *(bags(mode, lambda t: torch.cat([t.m.table, t.history.sum(1)])) for mode in ("sum", "mean", "max")),
        lambda t: (int8_bags(t, t.offsets[:-1]), int8_bags(t, t.offsets, include_last_offset=True)),
        lambda t: int8_bags(t, t.offsets[:-1], per_sample_weights=t.ids / 3),
    ],
    "fixed_length": [
        lambda t: (F.max_pool1d(t.m.conv(t.history.mT), 2, ceil_mode=True), F.adaptive_max_pool1d(t.history.mT, 1)),
        lambda t: (t.m.gru(t.history), t.m.lstm(t.history), t.m.rnn(t.history), t.m.cell(t.x.nan_to_num(0, 0, 0))),
    ],
    "sequences": [
        lambda t: t.m.heads(t.history * 2, t.history, t.history, key_padding_mask=~t.keep, need_weights=False)[0],
        lambda t: (t.m.conv(t.history.mT), F.conv1d(t.history.mT, t.m.table.t()[None, :, :4], padding="same")),
        lambda t: (F.avg_pool1d(t.history.mT, 3, 1, 1), F.group_norm(t.history.mT, 2), t.history.max(1)),
        lambda t: torch.cond(t.lengths.sum() > 3, lambda x: x.sin(), lambda x: x * 2, (t.x,)),
    ],
}


# Export fixes the length of recurrent and pooling layers, and torch refuses some other layers a length of 0.
LENGTHS = {"fixed_length": (7, 7), "sequences": (1, 99)}


def assert_file_agrees(functions, folder, lengths=(0, 99)):
    model, example = Spellings(functions).eval(), inputs(5, 7)
    padded = {0: Dim.AUTO, 1: Dim.AUTO if lengths[0] < lengths[1] else Dim.STATIC}
    dynamic = {name: padded if name in ("history", "keep") else {0: Dim.AUTO} for name in example}
    program = recexport.export(model, (example,), dynamic_shapes=(dynamic,))
    program.save_onnx(folder / "model.onnx")
    run, _ = open_onnx(folder / "model.onnx")
    for size, length, *kind in [(1, 1), (2, 0), (1, 0), (3, 2), (9, 5), (9, 5, "tied"), (40, 4, "extreme")]:
        given = inputs(size, min(max(length, lengths[0]), lengths[1]), *kind)
        with torch.no_grad():
            assert_same_results(run(*program.flatten(given)), tree_leaves(model(given)))


@pytest.mark.parametrize("family", FAMILIES)
def test_spellings_agree_with_eager(family, tmp_path):
    assert_file_agrees(FAMILIES[family], tmp_path, LENGTHS.get(family, (0, 99)))


@pytest.mark.parametrize(
    ("function", "fault", "message"),
    [
        (lambda t: t.m.table[t.ids, t.ids], {"ids": 8}, "an index is out of range"),
        (lambda t: t.x.new_zeros(10, 4).index_add(0, t.ids, t.rows), {"ids": -1}, "an index is negative"),
        (lambda t: F.one_hot(t.ids, 10), {"ids": 10}, "outside one_hot's range"),
        (lambda t: torch.segment_reduce(t.rows, "sum", lengths=t.lengths), {"lengths": 0}, "lengths do not add up"),
        (lambda t: t.x.repeat_interleave(t.lengths, 0), {"lengths": -1}, "Non-zero status code"),
        (lambda t: torch.cond(t.x.sum() < 1e9, picked, picked, (t.m.table, t.ids)), {"ids": -1}, "negative"),
    ],
)
def test_what_eager_refuses_fails_the_run(function, fault, message, tmp_path):
    model, given = Spellings([function]).eval(), inputs(5, 7)
    given["ids"] %= 8
    program = recexport.export(model, (given,))
    program.save_onnx(tmp_path / "model.onnx")
    run, _ = open_onnx(tmp_path / "model.onnx")
    assert_same_results(run(*program.flatten(given)), model(given))
    bad = given | {name: torch.full_like(given[name], number) for name, number in fault.items()}
    with pytest.raises(Exception, match=message):
        run(*program.flatten(bad))


def test_a_graph_that_onnx_runtime_cannot_load_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("recexport.backends.onnx.builder._FLOAT32_ONLY", set())
    program = recexport.export(Spellings([lambda t: t.stamps.atan()]).eval(), (inputs(5, 7),))
    with pytest.raises(recexport.ExportError, match=r"could not load.*Atan"):
        program.save_onnx(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
