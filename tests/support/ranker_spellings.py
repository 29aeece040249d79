"""Generated rankers: one user with many candidates, and mixtures of experts, each in many spellings.

`python tests/support/ranker_spellings.py 0 300` compares those seeds with eager, and checks that no work is wasted.
"""

import functools
import math
import random
import sys

import torch
from natively import natively
from torch import nn
from torch.nn import functional
from work import layer_calls, products_of

import recexport

ROWS, WIDTH, LENGTH, HEADS, EXPERTS = 50, 32, 12, 2, 6

REPEATS = {
    "expand": lambda x, n: x.expand(n, *x.shape[1:]),
    "repeat": lambda x, n: x.repeat(n, *[1] * (x.dim() - 1)),
    "interleave": lambda x, n: x.repeat_interleave(n, 0),
    "tile": lambda x, n: torch.tile(x, (n, *[1] * (x.dim() - 1))),
    "broadcast": lambda x, n: x + x.new_zeros(n, *[1] * (x.dim() - 1)),
    "index": lambda x, n: x[torch.zeros(n, dtype=torch.long)],
}


def _causal(size):
    return torch.ones(size, size, dtype=torch.bool).tril()


def _two_way_history(model, real, size):
    return (torch.arange(size)[:, None] == size - 1) | (torch.arange(size) < size - 1)


# Each gives the pairs that may attend, from the model, the [batch, size] mask of real items, and the size.
MASKS = {
    "tril": lambda model, real, size: _causal(size),
    "positions": lambda model, real, size: torch.arange(size)[None] <= torch.arange(size)[:, None],
    "buffer": lambda model, real, size: model.causal[:size, :size] > 0,
    "padded": lambda model, real, size: _causal(size) & real[:, None, None] | torch.eye(size, dtype=torch.bool),
    "padded_queries": lambda model, real, size: _causal(size) & real[:, None, None],
    "two_way_history": _two_way_history,
}


def _scores(q, k):
    return q @ k.transpose(-1, -2) / 4


def _multihead(layer, x, allowed):
    blocked = ~allowed if allowed.dim() == 2 else ~allowed.expand(-1, HEADS, -1, -1).flatten(0, 1)
    return layer.multihead(x, x, x, attn_mask=blocked, need_weights=layer.needs_weights)[0]


def _by_heads(attend):
    def attention(layer, x, allowed):
        q, k, v = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in layer.qkv(x).chunk(3, 2))
        return attend(q, k, v, allowed).transpose(1, 2).flatten(2)

    return attention


ATTENTIONS = {
    "sdpa": _by_heads(functional.scaled_dot_product_attention),
    "is_causal": _by_heads(lambda q, k, v, _: functional.scaled_dot_product_attention(q, k, v, is_causal=True)),
    "infinite": _by_heads(lambda q, k, v, m: _scores(q, k).masked_fill(~m, -math.inf).softmax(-1) @ v),
    "finite": _by_heads(lambda q, k, v, m: _scores(q, k).masked_fill(~m, -1e9).softmax(-1) @ v),
    "added": _by_heads(lambda q, k, v, m: (_scores(q, k) + (1 - m.float()) * torch.finfo().min).softmax(-1) @ v),
    "gated": _by_heads(lambda q, k, v, m: (functional.silu(_scores(q, k)) * m) @ v / LENGTH),
    "einsum": _by_heads(
        lambda q, k, v, m: torch.einsum(
            "bhqk,bhkd->bhqd", torch.where(m, torch.einsum("bhqd,bhkd->bhqk", q, k), -math.inf).softmax(3), v
        )
    ),
    "multihead": _multihead,
}


class Block(nn.Module):
    def __init__(self, attention, needs_weights):
        super().__init__()
        self.attend, self.needs_weights, self.norm = ATTENTIONS[attention], needs_weights, nn.LayerNorm(WIDTH)
        self.qkv, self.multihead = nn.Linear(WIDTH, 3 * WIDTH), nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.ffn = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU())

    def forward(self, x, allowed):
        x = x + self.attend(self, self.norm(x), allowed)
        return x + self.ffn(x)


class OneUser(nn.Module):
    """The candidate is the last token of the history, or else a query on it."""

    def __init__(self, repeat, mask, attention, joins, needs_weights=False, varies=False):
        super().__init__()
        self.repeat, self.mask, self.joins, self.varies = REPEATS[repeat], MASKS[mask], joins, varies
        self.items, self.positions = nn.Embedding(ROWS, WIDTH), nn.Embedding(2 * LENGTH, WIDTH)
        self.blocks = nn.ModuleList(Block(attention, needs_weights) for _ in range(2))
        self.register_buffer("causal", _causal(2 * LENGTH).float())

    def batch(self, size):
        length = {1: 1, 2: 0, 7: 3}.get(size, LENGTH) if self.varies and self.joins != "query" else LENGTH
        history = torch.randint(1, ROWS, (1, length)) * (torch.arange(length) >= size * 5 % (length + 1))
        candidates = torch.randint(1, ROWS, (size,)) * (torch.arange(size) < 9)  # the later ones are padding too
        return history * (size != 11), candidates

    @property
    def dynamic_shapes(self):
        free = torch.export.Dim.DYNAMIC
        return ({1: free}, {0: free}) if self.varies else None

    def forward(self, history, candidates):
        history = self.repeat(history, candidates.shape[0])
        ids = history if self.joins == "query" else torch.cat([history, candidates[:, None]], 1)
        x, target = self.items(ids), self.items(candidates)[:, None]
        if self.joins == "vectors":
            x = torch.cat([self.items(history), target], 1)
        x = x + self.positions((ids > 0).cumsum(1) if self.joins == "counted" else torch.arange(ids.shape[1]))
        for block in self.blocks:
            x = block(x, self.mask(self, ids > 0, ids.shape[1]))
        if self.joins != "query":
            return x[:, -1]
        return self.blocks[0].multihead(target, x, x, need_weights=self.blocks[0].needs_weights)[0]

    def is_economical(self, program):
        """A further candidate costs about what one position does."""
        few, many = (products_of(program, self.batch(size)) for size in (4, 8))
        return (many - few) / 4 <= 10 * WIDTH**2


def _scattered(logits):
    best = logits.topk(2)
    return torch.zeros_like(logits).scatter(-1, best.indices, best.values.softmax(-1))


def _thresholded(logits):
    kept = logits.softmax(-1) * (logits >= logits.topk(2).values[..., -1:])
    return kept / kept.sum(-1, keepdim=True)


def _one_hot(logits):
    shares, chosen = logits.softmax(-1).topk(2)
    return (functional.one_hot(chosen, EXPERTS) * shares[..., None]).sum(-2)


GATES = {
    "scattered": _scattered,
    "thresholded": _thresholded,
    "one_hot": _one_hot,
    "masked": lambda x: x.masked_fill(x < x.topk(2).values.amin(-1, keepdim=True), -math.inf).softmax(-1),
    "switch": lambda x: x.softmax(-1) * (x.argmax(-1, keepdim=True) == torch.arange(EXPERTS)),
}


def _in_a_row(model, x):
    hidden = model.wide(x).relu().unflatten(-1, (EXPERTS, -1))
    return (hidden[..., None, :] @ model.down).squeeze(-2)


# Each gives [..., experts, width].
STACKS = {
    "modules": lambda model, x: torch.stack([expert(x) for expert in model.experts], -2),
    "joined": lambda model, x: torch.cat([expert(x)[..., None, :] for expert in model.experts], -2),
    "first": lambda model, x: torch.stack([expert(x) for expert in model.experts]).movedim(0, -2),
    "einsum": lambda model, x: torch.einsum(
        "...eh,ehd->...ed", functional.gelu(torch.einsum("...d,edh->...eh", x, model.up) + model.bias), model.down
    ),
    "bmm": lambda model, x: (
        torch.bmm(torch.bmm(x.reshape(1, -1, WIDTH).expand(EXPERTS, -1, -1), model.up).relu(), model.down)
        .transpose(0, 1)
        .reshape(*x.shape[:-1], EXPERTS, WIDTH)
    ),
    "one_layer": _in_a_row,
}


def _gathered(model, x, logits, _):
    shares, chosen = logits.softmax(-1).topk(2)
    picked = model.stack(model, x).gather(-2, chosen[..., None].expand(*chosen.shape, WIDTH))
    return (picked * shares[..., None]).sum(-2)


MIXES = {
    "sum": lambda model, x, _, gate: (model.stack(model, x) * gate[..., None]).sum(-2),
    "einsum": lambda model, x, _, gate: torch.einsum("...e,...ed->...d", gate, model.stack(model, x)),
    "matmul": lambda model, x, _, gate: (gate[..., None, :] @ model.stack(model, x)).squeeze(-2),
    "loop": lambda model, x, _, gate: sum(gate[..., e, None] * expert(x) for e, expert in enumerate(model.experts)),
    "gathered": _gathered,
}


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return self.out(functional.silu(self.a(x)) * self.b(x))


class Experts(nn.Module):
    """Every expert is computed, and a gate keeps one or two, for each sample or for each of its tokens."""

    dynamic_shapes = None

    def __init__(self, gate, stack, mix, tokens=()):
        super().__init__()
        self.gate, self.stack, self.mix, self.tokens = GATES[gate], STACKS[stack], MIXES[mix], tokens
        self.router, self.wide = nn.Linear(WIDTH, EXPERTS), nn.Linear(WIDTH, EXPERTS * WIDTH)
        self.experts = nn.ModuleList(Gated() for _ in range(EXPERTS))
        self.up, self.down = (nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 5) for _ in range(2))
        self.bias = nn.Parameter(torch.randn(EXPERTS, WIDTH))

    def batch(self, size):
        return (torch.randn(size, *self.tokens, WIDTH),)

    def forward(self, x):
        return self.mix(self, x, logits := self.router(x), self.gate(logits))

    def is_economical(self, program):
        """No row costs more than two experts and the router do."""
        return 0 < products_of(program, self.batch(5)) <= 5 * math.prod(self.tokens) * WIDTH * (6 * WIDTH + EXPERTS)


assert_close = functools.partial(torch.testing.assert_close, rtol=1e-3, atol=2e-4, equal_nan=True)


def check(kind, *spelling):
    torch.manual_seed(0)
    model = kind(*spelling).eval()
    program = recexport.export(model, model.batch(5), dynamic_shapes=model.dynamic_shapes)
    fast = natively(program)
    assert "In torch" not in fast.explain(), fast.explain()
    for batch in map(model.batch, (1, 2, 7, 11, 31)):
        assert_close(fast(*batch), want := model(*batch).detach())
    assert_close(layer_calls(program, batch)[1][0], want)
    assert model.is_economical(program), fast.explain()


def spelling_of(seed):
    pick = random.Random(seed).choice
    if seed % 2:
        return Experts, *(pick(list(each)) for each in (GATES, STACKS, MIXES)), pick([(), (3,)])
    repeat, mask, attention = (pick(list(each)) for each in (REPEATS, MASKS, ATTENTIONS))
    joins, varies = pick(["ids", "vectors", "counted", "query"]), seed % 8 == 0 and mask != "two_way_history"
    return OneUser, repeat, mask, attention, joins, pick([False, True]), varies


if __name__ == "__main__":
    torch.set_num_threads(1)
    failed = 0
    for seed in range(*map(int, sys.argv[1:])):
        try:
            check(*spelling_of(seed))
        except Exception as error:
            failed += 1
            print(seed, *spelling_of(seed)[1:], type(error).__name__, str(error).partition("\n")[0][:150], flush=True)
    sys.exit(failed and f"{failed} failed")
