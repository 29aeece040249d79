"""Work that no result needs is not done: a user's for each candidate, an expert's at zero, and keys for few queries."""

import math

import pytest
import torch
from natively import Function, natively
from ranker_spellings import ROWS, WIDTH, Experts, OneUser, check
from torch import nn
from torch.nn import functional
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from work import layer_calls, products_of

import recexport

pytestmark = [pytest.mark.exhaustive, pytest.mark.one_stack]


def compiled(model, *example):
    fast = natively(program := recexport.export(model.eval(), example))
    assert "In torch" not in fast.explain()
    return program, fast


def assert_like(fast, model, *batch):
    torch.testing.assert_close(fast(*batch), model(*batch), rtol=1e-3, atol=2e-4, equal_nan=True)


@pytest.mark.parametrize(
    "spelling",
    [
        (OneUser, "expand", "padded", "sdpa", "ids"),
        (OneUser, "broadcast", "two_way_history", "finite", "counted"),
        (OneUser, "index", "tril", "multihead", "vectors", True),
        (OneUser, "interleave", "buffer", "gated", "ids", False, True),
        (OneUser, "repeat", "positions", "einsum", "query", True),
        (OneUser, "tile", "padded_queries", "added", "ids"),
        (Experts, "scattered", "modules", "sum"),
        (Experts, "masked", "einsum", "matmul", (3,)),
        (Experts, "one_hot", "one_layer", "gathered"),
        (Experts, "switch", "bmm", "loop"),
    ],
    ids=lambda spelling: "-".join(map(str, spelling[1:])),
)
def test_generated_rankers(spelling):
    check(*spelling)


def request(candidates, history=(0, 0, 3, 9, 4, 7)):
    return torch.tensor([history]), torch.randint(1, ROWS, (candidates,))


def last_token(attend):
    def forward(self, history, candidates):
        ids = torch.cat([history.expand(candidates.shape[0], -1), candidates[:, None]], 1)
        x = self.items(ids)
        for _ in range(2):
            query, key, values = self.qkv(x).chunk(3, 2)
            x = x + attend(self, query @ key.mT / 6, ids).softmax(2) @ values
        return x

    return Function(forward, items=nn.Embedding(ROWS, WIDTH), qkv=nn.Linear(WIDTH, 3 * WIDTH), mask=CAUSAL.float())


CAUSAL = torch.ones(7, 7, dtype=torch.bool).tril()
SEES_THE_CANDIDATE = {
    "no_mask": lambda self, scores, ids: scores,
    "one_ahead": lambda self, scores, ids: scores.masked_fill(~torch.ones(7, 7).tril(1).bool(), -math.inf),
    "weak": lambda self, scores, ids: scores - 3 * ~CAUSAL,
    "outweighed": lambda self, scores, ids: scores - 1e4 * ~CAUSAL,
}


@pytest.mark.parametrize("name", SEES_THE_CANDIDATE)
def test_a_history_that_sees_the_candidate_is_computed_for_each(name):
    _, fast = compiled(model := last_token(SEES_THE_CANDIDATE[name]), *request(4))
    assert_like(fast, model, *request(9))
    assert ("could outweigh its mask" in fast.explain()) == (name == "outweighed")


def padded(scores, ids):
    return scores.masked_fill(~(CAUSAL & (ids > 0)[:, None]), -1e9)


# What becomes of a padded position, which sees the candidate since all of its keys are masked.
AFTER_PADDING = {
    "returned": lambda self, x, ids: x,
    "averaged": lambda self, x, ids: x.mean(1),
    "scanned": lambda self, x, ids: self.out(x.cumsum(1))[:, -2],
    "recurrent": lambda self, x, ids: self.gru(x)[0][:, -2],
    "unmasked": lambda self, x, ids: (x @ x.mT / 32).masked_fill(~CAUSAL, -math.inf).softmax(2) @ self.out(x),
    "masked_otherwise": lambda self, x, ids: padded(x @ x.mT / 32, ids != 3).softmax(2) @ self.out(x),
    "of_another_sample": lambda self, x, ids: self.out(x.flip(0)),
}


@pytest.mark.parametrize("name", AFTER_PADDING)
def test_padding_that_sees_the_candidate_is_computed_where_it_counts(name):
    def forward(self, history, candidates):
        ids = torch.cat([history.expand(candidates.shape[0], -1), candidates[:, None]], 1)
        query, key, values = self.qkv(self.items(ids)).chunk(3, 2)
        return AFTER_PADDING[name](self, self.out(padded(query @ key.mT / 6, ids).softmax(2) @ values), ids)

    layers = {"qkv": nn.Linear(8, 24), "out": nn.Linear(8, 8), "gru": nn.GRU(8, 8, batch_first=True)}
    _, fast = compiled(model := Function(forward, items=nn.Embedding(ROWS, 8), **layers), *request(4))
    for history in (request(1)[0], torch.zeros(1, 6, dtype=torch.long)):
        assert_like(fast, model, history, torch.tensor([5, 0, 3, 8, 0]))


@pytest.mark.parametrize(("dtype", "low"), [(torch.float32, -1e9), (torch.float16, -math.inf), (torch.int64, -(10**9))])
def test_a_request_or_an_update_may_hide_a_position_from_itself(dtype, low):
    def forward(self, history, candidates, padding):
        x = self.items(torch.cat([history.expand(candidates.shape[0], -1), candidates[:, None]], 1))
        query, key, values = self.qkv(x).chunk(3, 2)
        scores = (query @ key.mT / 6).masked_fill(~CAUSAL, -1e9) + padding[:, None] + self.bias
        return self.out(scores.softmax(2) @ values)

    layers = {"items": nn.Embedding(ROWS, 8), "qkv": nn.Linear(8, 24), "out": nn.Linear(8, 8)}
    model, nothing = Function(forward, bias=torch.zeros(7, 7), **layers), torch.zeros(1, 7, dtype=dtype)
    _, fast = compiled(model, *request(4), nothing)
    assert "share_prefixes x" in fast.explain()
    assert_like(fast, model, *request(9), nothing.masked_fill(torch.arange(7) < 2, low))
    fast.update(weights={"bias": model.bias.fill_diagonal_(-1e9)})
    assert_like(fast, model, *request(9), nothing)


@pytest.mark.parametrize("rows", [lambda x, n: x[:n], lambda x, n: x[-n:]], ids=["first", "last"])
def test_positions_and_a_mask_may_be_cut_to_a_length_from_the_data(rows):
    def forward(self, history, candidates):
        ids = torch.cat([history[history > 0].expand(candidates.shape[0], -1), candidates[:, None]], 1)
        x = self.items(ids) + rows(self.positions, length := ids.shape[1])
        query, key, values = self.qkv(x).chunk(3, 2)
        return self.out((query @ key.mT / 6 + self.future[:length, :length]).softmax(2) @ values)

    layers = {"items": nn.Embedding(ROWS, 8), "qkv": nn.Linear(8, 24), "out": nn.Linear(8, 8)}
    future = nn.Transformer.generate_square_subsequent_mask(6)
    program, fast = compiled(
        model := Function(forward, positions=torch.randn(6, 8), future=future, **layers), *request(4)
    )
    for history in ((0, 0, 0, 0, 0, 0), (0, 1, 2, 3, 4, 5)):
        assert_like(fast, model, *request(9, history))
    assert products_of(program, request(9)) == (4 + 9) * 8 * (24 + 8)
    with pytest.raises(recexport.InputError, match=r"self\.positions"):
        program.compile()(*request(9, (1, 2, 3, 4, 5, 6)))


def test_an_update_of_a_causal_mask_takes_effect():
    model = last_token(lambda self, scores, ids: (scores + self.bias).masked_fill(self.mask == 0, -math.inf))
    model.bias = nn.Parameter(torch.randn(7, 7))
    program, fast = compiled(model, *request(4))
    assert products_of(program, request(9)) == 2 * (6 + 9) * 3 * WIDTH**2
    assert list(fast._executable._plan.fixed_weights) == ["mask"]
    model.mask.fill_(1)
    fast.update(weights={"mask": model.mask})
    assert_like(fast, model, *request(9))


def test_a_recurrent_layer_goes_on_from_the_historys_state():
    def forward(self, history, candidates):
        ids = functional.pad(history, (0, 1)).repeat(candidates.shape[0], 1)
        ids[:, -1] = candidates
        steps, (_, cell) = self.lstm(self.items(ids))
        return steps, cell

    model = Function(forward, items=nn.Embedding(ROWS, 8), lstm=nn.LSTM(8, 8, batch_first=True))
    program, fast = compiled(model, *request(4))
    assert_like(fast, model, *request(9))
    assert [call.rows for call in layer_calls(program, request(9))[0]] == [6, 9]


def test_each_of_several_users_is_computed_once():
    def forward(self, histories, candidates):
        x = torch.cat([histories.repeat_interleave(5, 0), candidates.flatten(0, 1)[:, None]], 1)
        query, key, values = (each[:, None] for each in self.qkv(x).chunk(3, 2))
        return self.out(functional.scaled_dot_product_attention(query, key, values, is_causal=True))[:, 0, -2:]

    model = Function(forward, qkv=nn.Linear(8, 24), out=nn.Linear(8, 8))
    program, fast = compiled(model, torch.randn(2, 10, 8), torch.randn(2, 5, 8))
    assert_like(fast, model, *(batch := (torch.randn(3, 10, 8), torch.randn(3, 5, 8))))
    assert max(call.rows for call in layer_calls(program, batch)[0]) == 3 * 10


def of_users(lengths, candidates):
    """A variable batch, in which the users take turns."""
    keys, inverse = ["history", "candidate"], torch.arange(candidates)
    return KeyedJaggedTensor(
        keys,
        values=torch.randint(ROWS, (sum(lengths) + candidates,)),
        lengths=torch.tensor([*lengths, *[1] * candidates]),
        stride_per_key_per_rank=[[len(lengths)], [candidates]],
        inverse_indices=(keys, torch.stack([inverse % len(lengths), inverse])),
    )


def attended(self, x, real):
    allowed = CAUSAL & functional.pad(real, (0, 1), value=True)[:, None]
    return functional.scaled_dot_product_attention(x, x, x, allowed)


ENCODERS = {
    "attention": attended,
    "gru": lambda self, x, _: self.gru(x)[0],
    "lstm": lambda self, x, _: self.lstm(x.transpose(0, 1))[0].transpose(0, 1),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_a_variable_batch_encodes_each_user_once(name):
    def forward(self, kjt):
        history, candidate = map(self.rows(kjt).get, ("history", "candidate"))
        x = torch.cat([history.to_padded_dense(6), candidate.to_padded_dense(1)], 1)
        return self.out(ENCODERS[name](self, x, torch.arange(6) < history.lengths()[:, None]))

    rows = EmbeddingCollection([EmbeddingConfig(ROWS, 8, "table", feature_names=["history", "candidate"])])
    model = Function(forward, rows=rows, gru=nn.GRU(8, 8, batch_first=True), lstm=nn.LSTM(8, 8), out=nn.Linear(8, 8))
    program, fast = compiled(model, of_users([3, 5], 8))
    batch = of_users([6, 0, 2], 30)
    torch.testing.assert_close(fast(batch), model(recexport.expand_vbe(batch)), rtol=1e-3, atol=2e-4)
    assert max(call.rows for call in layer_calls(program, (batch,))[0]) == 30


def stacked(self, x):
    return torch.stack([expert(x) for expert in self.experts], -2)


def chained(self, x, domain):
    found = x
    for at, expert in enumerate(self.experts):
        found = torch.where(domain[:, None] == at, expert(x), found)
    return found


def flattened(self, x, domain):
    x, domain = torch.stack([x, -x], 1).reshape(-1, 32), domain.repeat_interleave(2)
    return (stacked(self, x) * functional.one_hot(domain, 3)[..., None]).sum(1)


# Each with the rows of an expert that a sample needs.
BY_DOMAIN = {
    "indexed": (1, lambda self, x, domain: stacked(self, x)[torch.arange(x.shape[0]), domain - 3]),
    "taken": (1, lambda self, x, domain: stacked(self, x).take_along_dim(domain[:, None, None], 1)),
    "chained": (1, chained),
    "flattened": (2, flattened),
    "one_score": (1, lambda self, x, d: sum(e(x).relu().sum(1) * (d == at) for at, e in enumerate(self.experts))),
    "chosen_weights": (1, lambda self, x, domain: torch.bmm(x[:, None], self.weights[domain - 3])),
    "two_chosen": (2, lambda self, x, _: torch.einsum("bd,bkhd->bhk", x, self.weights[x[:, :3].topk(2).indices])),
    "on_the_left": (2, lambda self, x, domain: self.weights[domain] @ torch.stack([x, -x], 2)),
    "each_for_all": (3, lambda self, x, domain: stacked(self, x)[torch.arange(x.shape[0])[:, None], domain]),
}


@pytest.mark.parametrize("name", BY_DOMAIN)
def test_only_a_samples_own_expert_runs(name):
    (rows, forward), experts = BY_DOMAIN[name], nn.ModuleList(nn.Linear(32, 32) for _ in range(3))
    model = Function(forward, experts=experts, weights=torch.randn(3, 32, 32))
    x, domain = torch.randn(9, 32), torch.arange(9) % 3
    program, fast = compiled(model, x[:4], domain[:4])
    assert_like(fast, model, x, domain)
    assert products_of(program, (x, domain)) == 9 * rows * 32 * 32


def filled(history, candidates):
    ids = history.new_zeros(candidates.shape[0], 7)
    ids[:, :6], ids[:, 6] = history, candidates
    return ids


@pytest.mark.parametrize(
    "join", [filled, lambda h, c: torch.cat([h.expand(c.shape[0], -1), c[:, None]], 1)[:, 1:]], ids=["filled", "window"]
)
def test_a_sequence_may_be_written_or_cut_to_size(join):
    model = Function(
        lambda self, *batch: self.a(self.items(join(*batch))), items=nn.Embedding(ROWS, 8), a=nn.Linear(8, 8)
    )
    program, fast = compiled(model, *request(4))
    assert_like(fast, model, *request(9))
    assert products_of(program, request(9)) <= (6 + 9) * 8 * 8


def test_nan_in_an_expert_that_was_not_chosen_still_shows():
    def forward(self, x, scenario):
        return self.a(x) * (scenario == 0)[:, None] + self.b(x[:, :32]) * (scenario == 1)[:, None]

    model, x, scenario = (
        Function(forward, a=nn.Linear(33, 32), b=nn.Linear(32, 32)),
        torch.randn(6, 33),
        torch.arange(6),
    )
    program, fast = compiled(model, x, scenario)
    assert products_of(program, (x, scenario)) == (33 + 32) * 32
    x[1, 32], x[4, 0] = math.nan, math.inf
    assert_like(fast, model, x, scenario)


@pytest.mark.parametrize("inputs", [lambda x, n: x / n, lambda x, n: (x + n).log1p(), lambda x, n: (x + n) ** 0.75])
def test_nan_from_a_requests_features_shows_under_a_gate(inputs):
    model = Function(lambda self, x, n, kept: self.a(inputs(x, n)) * kept[:, None], a=nn.Linear(32, 32))
    x, kept = torch.rand(4, 32), torch.tensor([True, False, False, True])
    program, fast = compiled(model, x, torch.ones(1, 1), kept)
    assert products_of(program, (x, torch.ones(1, 1), kept)) == 2 * 32 * 32
    x[1, 0] = -2
    assert_like(fast, model, x, torch.zeros(1, 1), kept)


@pytest.mark.parametrize("spelling", ["multihead", "chunks"])
def test_few_queries_project_no_keys(spelling):
    def multihead(self, x, mask):
        return self.attend(x[:, :2], x, x, key_padding_mask=mask)[0]

    def chunks(self, x, mask):
        key, values = (torch.stack(each.chunk(2, 2), 1) for each in self.both(x).chunk(2, 2))
        return functional.scaled_dot_product_attention(x[:, :2, None, :16], key, values, ~mask[:, None, None])

    layers = {"attend": nn.MultiheadAttention(32, 2, batch_first=True), "both": nn.Linear(32, 64)}
    nn.init.normal_(layers["attend"].in_proj_bias)
    model = Function({"multihead": multihead, "chunks": chunks}[spelling], **layers)
    x, mask = torch.randn(5, 40, 32), torch.arange(40) >= torch.tensor([[1], [40], [7], [20], [3]])
    program, fast = compiled(model, x[:3], mask[:3])
    assert_like(fast, model, x, mask)
    assert max(call.rows for call in layer_calls(program, (x, mask))[0]) <= 5 * 2 * 2


@pytest.mark.parametrize("width", [32, 512], ids=["in_place", "on_tokens"])
def test_a_layer_under_a_mask_of_floats_skips_its_zeros(width):
    ffn = nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Linear(width, 32))
    model = Function(lambda self, x, mask: ((x + self.ffn(x)) * mask[..., None]).sum(1), ffn=ffn)
    x, mask = torch.randn(4, 20, 32), (torch.rand(4, 20) < 0.3) * torch.rand(4, 20)
    program, fast = compiled(model, x, mask)
    assert_like(fast, model, x, mask)
    assert products_of(program, (x, mask)) == int(mask.count_nonzero()) * 2 * 32 * width


STACKED = {
    "einsum": lambda x, w: torch.einsum("btd,tdk->btk", x, w),
    "transposed": lambda x, w: torch.einsum("bdt,tdk->bkt", x.mT, w),
    "shared_input": lambda x, w: torch.einsum("bd,tdk->btk", x[:, 0], w),
    "experts_of_tokens": lambda x, w: torch.einsum("btd,tdek->btek", x, w.unflatten(2, (2, 5))),
    "baddbmm": lambda x, w: torch.baddbmm(w[:, :1], x.transpose(0, 1), w),
    "on_the_left": lambda x, w: w.mT @ x[..., None],
    "summed": lambda x, w: (x[..., None] * w).sum(2),
    "feed_forward": lambda x, w: torch.einsum("btk,tdk->btd", torch.einsum("btd,tdk->btk", x, w).sigmoid(), w),
}


@pytest.mark.parametrize("precision", ["fp32", "int16"])
def test_weights_for_each_token_are_linear_layers(precision):
    model = Function(lambda self, x: [each(x, self.w) for each in STACKED.values()], w=torch.randn(9, 13, 10) / 4)
    fast = natively(recexport.export(model, (torch.randn(3, 9, 13),)), precision=precision)
    calls = "".join(line for line in fast.explain().splitlines() if "native call" in line or "whole tensors" in line)
    assert "linear" in calls and not [name for name in ("matmul", "attention", "sum_product") if name in calls]
    for x in (torch.randn(size, 9, 13) for size in (1, 2, 55)):
        torch.testing.assert_close(fast(x), model(x), rtol=0, atol=1e-5 if precision == "fp32" else 1e-3)
    assert torch.allclose(fast(x)[0], model(x)[0], rtol=0, atol=1e-5) == (precision == "fp32")
