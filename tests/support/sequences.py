"""Sequence models, put together from the ways in which people pad, mask and read out."""

import math

import torch
from models import randomized
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor

DIM, HEADS, ROWS = 12, 2, 30


class Padded:
    """A batch of padded sequences: `keep` is [samples, width], and `last` has each sample's last position."""

    def __init__(self, x, keep, last=None):
        self.x, self.keep, self.width = x, keep, x.shape[1]
        self.lengths = keep.sum(1)
        self.last = (self.lengths - 1).clamp(min=0) if last is None else last
        self.places = torch.arange(self.width)
        self.distance = self.places[:, None] - self.places
        self.causal = torch.ones(self.width, self.width, dtype=torch.bool).tril()


def _of_the_collection(model, kjt, width, pad):
    seen = model.collection(kjt)["seen"]
    if width is None:
        width = seen.lengths().max().item()
        torch._check(width > 0)
    return Padded(pad(seen, width), torch.arange(width) < seen.lengths()[:, None])


def _by_fbgemm(seen, width):
    return torch.ops.fbgemm.jagged_to_padded_dense(seen.values().tanh(), [seen.offsets()], [width])


# Each takes the model, the ids as a matrix that is padded on the right, and the same as a KeyedJaggedTensor.
PADDINGS = {
    "constant": lambda m, ids, kjt: _of_the_collection(m, kjt, ids.shape[1], lambda x, n: x.to_padded_dense(n)),
    "longest": lambda m, ids, kjt: _of_the_collection(m, kjt, None, lambda x, n: x.to_padded_dense(n)),
    "fbgemm": lambda m, ids, kjt: _of_the_collection(m, kjt, ids.shape[1], _by_fbgemm),
    "fbgemm_longest": lambda m, ids, kjt: _of_the_collection(m, kjt, None, _by_fbgemm),
    "right": lambda m, ids, kjt: Padded(m.table(ids) + m.positions(torch.arange(ids.shape[1])), ids != 0),
    "left": lambda m, ids, kjt: Padded(
        m.table(ids.flip(1)), ids.flip(1) > 0, torch.full_like(ids[:, 0], ids.shape[1] - 1)
    ),
}


def _heads(m, x):
    return m.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind(0)


def _attend(weigh):
    def layer(m, s, x):
        query, key, value = _heads(m, x)
        mixed = weigh(m, s, query @ key.transpose(2, 3) / math.sqrt(DIM)) @ value
        return m.norm(x + m.out(mixed.transpose(1, 2).flatten(2)))

    return layer


def _sdpa(options):
    def layer(m, s, x):
        return x + m.out(F.scaled_dot_product_attention(*_heads(m, x), **options(s)).transpose(1, 2).flatten(2))

    return layer


def _heads_in_the_batch(m, s, x):
    query, key, value = (torch.cat(part.chunk(HEADS, 2)) for part in m.qkv(x).chunk(3, 2))
    scores = torch.bmm(query, key.transpose(1, 2)).masked_fill(~s.keep.repeat(HEADS, 1)[:, None], -(2**32) + 1)
    return torch.cat(torch.bmm(scores.softmax(2), value).split(x.shape[0]), 2)


def _gated(m, s, x):
    gate, query, key, value = (part.unflatten(2, (HEADS, -1)) for part in F.silu(m.uvqk(m.norm(x))).chunk(4, 2))
    weights = F.silu(torch.einsum("bnhd,bmhd->bhnm", query, key)) / s.width * s.causal * s.keep[:, None, None]
    return x + m.out(m.norm(torch.einsum("bhnm,bmhd->bnhd", weights, value).flatten(2)) * gate.flatten(2))


def _time_buckets(m, s, scores):
    times = (s.keep.long() * 977 * (s.places + 1)).cumsum(1)
    buckets = ((times[:, :, None] - times[:, None]).abs().clamp(min=1).float().log() * 2).long().clamp(max=20)
    return (scores + m.bias[buckets].permute(0, 3, 1, 2)).relu() * s.causal


def _target_aware(m, s, scores):
    """The last two are candidates, which see the history and themselves."""
    ranks = s.places.minimum(s.lengths[:, None] - 2)
    return scores.sigmoid() * ((ranks[:, :, None] > ranks[:, None]) | torch.eye(s.width, dtype=torch.bool))[:, None]


def _packed(m, s, x):
    packed = rnn.pack_padded_sequence(x, s.lengths.clamp(min=1), batch_first=True, enforce_sorted=False)
    return rnn.pad_packed_sequence(m.gru(packed)[0], batch_first=True, total_length=s.width)[0]


def _keys(s):
    return s.keep[:, None, None]


ATTENTIONS = {
    "encoder": lambda m, s, x: m.encoder(x, src_key_padding_mask=~s.keep),
    "multihead": lambda m, s, x: x + m.multihead(x, x, x, key_padding_mask=~s.keep)[0],
    "multihead_causal": lambda m, s, x: m.multihead(m.norm(x), x, x, attn_mask=~s.causal)[0],
    "multihead_both": lambda m, s, x: m.multihead(x, x, x, ~s.keep, need_weights=False, attn_mask=~s.causal)[0],
    "sdpa_causal": _sdpa(lambda s: {"is_causal": True, "scale": 0.3}),
    "sdpa_window": _sdpa(lambda s: {"attn_mask": (s.distance.abs() < 3) & _keys(s)}),
    "filled": _attend(lambda m, s, scores: scores.masked_fill(~_keys(s), -1e9).softmax(-1)),
    "filled_causal": _attend(lambda m, s, scores: scores.masked_fill(~(_keys(s) & s.causal), -1e9).softmax(-1)),
    "added": _attend(lambda m, s, scores: (scores + (1.0 - _keys(s).float()) * -1e12).softmax(-1)),
    "added_lightly": _attend(lambda m, s, scores: (scores + torch.where(_keys(s), 0.0, -5.0)).softmax(-1)),
    "triangle": _attend(lambda m, s, scores: (scores + torch.full((s.width,) * 2, -math.inf).triu(1)).softmax(-1)),
    "mended": _attend(
        lambda m, s, scores: scores.masked_fill(~_keys(s), -math.inf).softmax(-1).masked_fill(~_keys(s), 0)
    ),
    "masked_after": _attend(lambda m, s, scores: (30 * (scores / 30).tanh()).softmax(-1) * s.causal),
    "relative": _attend(lambda m, s, scores: (scores + m.bias[s.distance.clamp(-10, 10)].permute(2, 0, 1)).softmax(-1)),
    "time_buckets": _attend(_time_buckets),
    "target_aware": _attend(_target_aware),
    "gated": _gated,
    "heads_in_the_batch": _heads_in_the_batch,
}
LAYERS = ATTENTIONS | {
    "gru": lambda m, s, x: m.gru(x)[0],
    "both_ways": lambda m, s, x: m.lstm(x.transpose(0, 1))[0].transpose(0, 1),
    "packed": _packed,
    "zeroed": lambda m, s, x: (x + m.out(F.gelu(m.norm(x)))) * s.keep[..., None],
    "filled_rows": lambda m, s, x: m.out(x).masked_fill(~s.keep[..., None], 0.5),
    "shifted": lambda m, s, x: x + F.pad(m.out(x), (0, 0, 1, 0))[:, :-1],
    "rms": lambda m, s, x: m.out(F.rms_norm(x, [DIM], m.norm.weight)),
    "normalized": lambda m, s, x: F.normalize(x + x.sum(1, keepdim=True) / 9, dim=2),
    "integers": lambda m, s, x: x + m.table((s.places * 2**40 // 7 + s.lengths[:, None]) % ROWS),
}


def _unpadded(m, s, x):
    return m.out(torch.ops.fbgemm.dense_to_jagged(x, [torch.ops.fbgemm.asynchronous_complete_cumsum(s.lengths)])[0])


READOUTS = {
    "last": lambda m, s, x: x[torch.arange(x.shape[0]), s.lengths - 1],
    "gathered": lambda m, s, x: x.gather(1, s.last.view(-1, 1, 1).expand(-1, -1, DIM)).squeeze(1),
    "flat": lambda m, s, x: x.flatten(0, 1)[torch.arange(x.shape[0]) * s.width + s.lengths - 1],
    "ends": lambda m, s, x: x[:, -1] + x[:, 0],
    "mean": lambda m, s, x: (x * s.keep[..., None]).sum(1) / s.lengths[:, None].clamp(min=1),
    "weighted": lambda m, s, x: torch.bmm((s.keep / (1 + s.lengths[:, None]))[:, None], x),
    "max": lambda m, s, x: x.masked_fill(~s.keep[..., None], -math.inf).amax(1),
    "selected": lambda m, s, x: m.out(x[s.keep]),
    "unpadded": _unpadded,
    "whole": lambda m, s, x: x,
}


class Sequences(nn.Module):
    def __init__(self, padding, layers, readout, width=20):
        super().__init__()
        self.parts = PADDINGS[padding], [LAYERS[name] for name in layers], READOUTS[readout]
        self.collection = EmbeddingCollection([EmbeddingConfig(ROWS, DIM, name="t", feature_names=["seen"])])
        self.table, self.positions = nn.Embedding(ROWS, DIM), nn.Embedding(width, DIM)
        self.qkv, self.uvqk, self.out = (nn.Linear(DIM, times * DIM) for times in (3, 4, 1))
        self.norm, self.bias = nn.LayerNorm(DIM), nn.Parameter(torch.randn(21, HEADS))
        self.encoder = nn.TransformerEncoderLayer(DIM, HEADS, 16, batch_first=True)
        self.multihead = nn.MultiheadAttention(DIM, HEADS, batch_first=True)
        self.gru, self.lstm = nn.GRU(DIM, DIM, batch_first=True), nn.LSTM(DIM, DIM // 2, bidirectional=True)
        self.width = width
        randomized(self).eval()

    def forward(self, ids, kjt):
        pad, layers, read_out = self.parts
        padded = pad(self, ids, kjt)
        x = padded.x
        for layer in layers:
            x = layer(self, padded, x)
        return read_out(self, padded, x)

    def batch(self, lengths):
        lengths = torch.tensor(lengths)
        values, ids = torch.randint(1, ROWS, (int(lengths.sum()),)), torch.zeros(len(lengths), self.width).long()
        for row, own in zip(ids, values.split(lengths.tolist())):
            row[: len(own)] = own[: self.width]
        return ids, KeyedJaggedTensor(["seen"], values, lengths=lengths)
