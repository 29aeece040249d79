"""Requests that run as one call get what they would alone: the same bits, or the same refusal."""

import json
import zipfile

import numpy as np
import pytest
import torch
from batches import KEYS, ROWS, WIDTH, Requests, kjt_of
from merging import assert_as_alone, flat_request
from models import MODELS, PLANS, Apply, bag_collection, pooled, randomized, sequence_collection
from natively import Function, natively
from torch import nn
from torchrec import KeyedJaggedTensor

import recexport

pytestmark = pytest.mark.one_stack

SIZES = (1, 2, 1, 3, 1, 7, 1, 1, 5, 1, 13, 1)


@pytest.fixture
def served(tmp_path):
    def serve(model, example, precision="fp32", **options):
        program = recexport.export(randomized(model), example, **options)
        natively(program, precision=precision).save(tmp_path / "model.pt2")
        return program, recexport.Predictor(tmp_path / "model.pt2", threads=1)

    return serve


def assert_merged(program, predictor, draw, merges=True):
    requests = [flat_request(program, *draw(size, seed)) for seed, size in enumerate(SIZES)]
    assert all(isinstance(predictor.predict(request), dict) for request in requests)
    for count in (2, 3, len(requests)):
        assert assert_as_alone(predictor, requests[:count], threads=2) == [count if merges else 1] * count


@pytest.mark.parametrize("name", PLANS)
def test_the_test_models(served, name):
    case = PLANS[name]
    program, predictor = served(case.build(), case.requests.example(), **case.options)
    assert_merged(program, predictor, case.requests.draw, merges=name in MODELS or name == "on_tokens")


def floats(size, seed):
    return (torch.randn(size, 4, WIDTH, generator=torch.Generator().manual_seed(seed)),)


INDEPENDENT = {
    "samples second": lambda self, x: torch.stack([x.sum(1), x.amax(1)]),
    "several rows each": lambda self, x: x.flatten(0, 1).relu(),
    "heads folded in": lambda self, x: (x.view(-1, 2, WIDTH) @ x.view(-1, 2, WIDTH).mT).view(x.shape[0], -1),
    "time first": lambda self, x: self.lstm(x.transpose(0, 1))[1][0][0],
    "own row numbers": lambda self, x: x[torch.arange(x.shape[0]), x.sum(2).argmax(1)],
    "sorted": lambda self, x: x.gather(1, x.argsort(1)).cumsum(2).topk(2).values,
    "a table": lambda self, x: self.table[x.argmax(2)] + x.new_ones(x.shape[0], 1, 1),
}
DEPENDENT = {
    "centred": lambda self, x: x - x.mean(0),
    "softmax over samples": lambda self, x: x.softmax(0),
    "by the count": lambda self, x: x / x.shape[0],
    "filled with the count": lambda self, x: x + x.new_full((x.shape[0], 1, 1), x.shape[0]),
    "by position": lambda self, x: x + torch.arange(x.shape[0])[:, None, None],
    "by rank": lambda self, x: x.argsort(0),
    "running sum": lambda self, x: x.cumsum(0),
    "reversed": lambda self, x: x.flip(0),
    "the first": lambda self, x: x - x[:1],
    "chosen by the request": lambda self, x: x[x[:, 0, 0].abs().clamp(max=0.5).long()],
    "in-batch scores": lambda self, x: (x[:, 0] @ x[:, 1].T).amax(1),
    "viewed the other way": lambda self, x: x.reshape(4, -1, WIDTH).sum(0),
    "stacked": lambda self, x: torch.cat([x, -x]),
    "samples as time": lambda self, x: self.lstm(x)[0],
    "the largest of all": lambda self, x: x / x.abs().max(),
    "one result": lambda self, x: x.sum(0),
}


@pytest.mark.parametrize("name", INDEPENDENT | DEPENDENT)
def test_only_independent_samples_are_merged(served, name):
    function = (INDEPENDENT | DEPENDENT)[name]
    model = Function(function, lstm=nn.LSTM(WIDTH, 3), table=torch.randn(WIDTH, 3))
    assert_merged(*served(model, floats(5, 0)), floats, merges=name in INDEPENDENT)


def test_the_plan_says_why_not(served, tmp_path):
    served(Function(lambda self, x: x.softmax(0)), floats(5, 0))
    with zipfile.ZipFile(tmp_path / "model.pt2") as file:
        why = json.loads(file.read("model/recexport/native/plan.json"))["alone"]
    assert why.startswith("softmax may mix samples")


def bags(size, seed):
    kjt = Requests(keys=("item",)).draw(size, seed)[1]
    return kjt.values(), kjt.lengths(), kjt.offsets()


def one_id_each(size, seed):
    ids = torch.randint(ROWS, (3 * size,), generator=torch.Generator().manual_seed(seed))
    return torch.randn(size, WIDTH), KeyedJaggedTensor(list(KEYS), ids, lengths=torch.ones_like(ids))


def as_many_of_each(size, seed):
    rows = [bag.tolist() for bag in Requests().draw(size, seed)[1]["item"].to_dense()]
    return torch.randn(size, WIDTH), kjt_of(
        {"user": [[seed]] * size, "item": rows, "tags": [row[::-1] for row in rows]}
    )


def _two_sequences(self, dense, kjt):
    found = self.sparse(kjt)
    rows = found["item"].values() * found["tags"].values()
    return torch.ops.fbgemm.jagged_to_padded_dense(rows, [found["item"].offsets()], [4]).sum(1)


def _candidate(self, dense, kjt):
    return torch.cat([self.sparse(kjt)["user"].values(), dense], 1)


def _by_key(self, dense, kjt):
    item = kjt["item"]
    return self.bags(item.values(), item.offsets()[:-1]) + self.table(kjt["tags"].to_padded_dense(4)).sum(1)


def _offsets_by_hand(self, ids, lengths):
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return self.bags(ids, lengths.cumsum(0) - lengths) * (offsets[1:] - offsets[:-1])[:, None]


JAGGED = {
    "a key's own ids": (
        lambda: Apply(_by_key, bags=nn.EmbeddingBag(ROWS, 4), table=nn.Embedding(ROWS, 4)),
        Requests().draw,
    ),
    "offsets by hand": (lambda: Function(_offsets_by_hand, bags=nn.EmbeddingBag(ROWS, 4)), lambda *at: bags(*at)[:2]),
    "weights": (lambda: pooled(bag_collection(weighted=True)), Requests(weighted=True).draw),
    "weights of a variable batch": (
        lambda: pooled(bag_collection(weighted=True)),
        Requests(weighted=True, vbe=True).draw,
    ),
    "offsets": (lambda: nn.EmbeddingBag(ROWS, 4), lambda *at: (bags(*at)[0], bags(*at)[2][:-1])),
    "offsets with their end": (
        lambda: nn.EmbeddingBag(ROWS, 4, include_last_offset=True),
        lambda *at: (bags(*at)[0], bags(*at)[2]),
    ),
    "a matrix of ids": (lambda: nn.EmbeddingBag(ROWS, 4), lambda *at: (one_id_each(*at)[1].values().view(-1, 3),)),
    "ids time first": (
        lambda: Function(
            lambda self, ids: self.gru(self.table(ids.T))[0][-1], table=nn.Embedding(ROWS, 4), gru=nn.GRU(4, 2)
        ),
        lambda *at: (one_id_each(*at)[1].values().view(-1, 3),),
    ),
    "a batch made inside": (
        lambda: Function(
            lambda self, ids, lengths: self.sparse(KeyedJaggedTensor(list(KEYS), ids, lengths=lengths)).values(),
            sparse=bag_collection(),
        ),
        lambda *at: (Requests().draw(*at)[1].values(), Requests().draw(*at)[1].lengths()),
    ),
    "ids viewed by key": (
        lambda: Apply(
            lambda self, dense, kjt: self.table(kjt.values().view(3, -1))[1] + dense, table=nn.Embedding(ROWS, WIDTH)
        ),
        one_id_each,
    ),
    "two keys with as many ids": (lambda: Apply(_two_sequences, sparse=sequence_collection()), as_many_of_each),
    "one id of a key": (lambda: Apply(_candidate, sparse=sequence_collection()), as_many_of_each),
}


@pytest.mark.parametrize("name", JAGGED)
def test_jagged_inputs_are_merged_and_no_request_mends_another(served, name):
    make, draw = JAGGED[name]
    program, predictor = served(make(), draw(5, 0))
    assert_merged(program, predictor, draw)
    good = [flat_request(program, *draw(size, seed)) for seed, size in enumerate((3, 4, 6, 3))]
    for port, array in good[1].items():
        last = array.ndim - 1 if array.dtype.kind == "i" else 0
        longer, shorter = np.concatenate([array, array.take([0], last)], last), np.delete(good[2][port], -1, last)
        assert_as_alone(predictor, [good[0], good[1] | {port: longer}, good[2] | {port: shorter}, good[3]])
        for place in (0, -1) if array.dtype.kind == "i" else ():
            for step in (1, -1, ROWS):
                more, fewer = array.copy(), good[2][port].copy()
                more.flat[place] += step
                fewer.flat[place] -= step
                assert_as_alone(predictor, [good[0], good[1] | {port: more}, good[2] | {port: fewer}, good[3]])


@pytest.mark.parametrize("function", [_two_sequences, _candidate])
def test_counts_that_agree_only_in_sum_are_refused(served, function):
    program, predictor = served(Apply(function, sparse=sequence_collection()), as_many_of_each(5, 0))
    more = kjt_of({"user": [[1, 2], [3]], "item": [[1, 2], [3]], "tags": [[1], [3]]})
    fewer = kjt_of({"user": [[], [3], [4]], "item": [[1], [3], []], "tags": [[1, 2], [3], []]})
    requests = [flat_request(program, torch.ones(kjt.stride(), WIDTH), kjt) for kjt in (more, fewer)]
    for request in requests:
        with pytest.raises(recexport.InputError):
            predictor.predict(request)
    assert assert_as_alone(predictor, requests) == [1, 1]


def test_the_last_token_of_an_empty_history_is_a_neighbours(served):
    def last_token(self, dense, kjt):
        history = self.sparse(kjt)["item"]
        return history.values()[history.offsets()[1:] - 1]

    program, predictor = served(Apply(last_token, sparse=sequence_collection()), Requests().example())
    histories = [[1], [2]], [[], [3]]
    requests = [flat_request(program, torch.ones(2, WIDTH), kjt_of(dict.fromkeys(KEYS, each))) for each in histories]
    assert assert_as_alone(predictor, requests) == [1, 1]


def with_lengths(size, seed):
    kjt = Requests().draw(size, seed)[1]
    return kjt, kjt.lengths().view(3, -1).sum(0)


def with_as_many(size, seed):
    kjt, lengths = with_lengths(size, seed)
    return kjt, kjt_of({"user": [[1]] * size, "item": [[2] * n for n in lengths.tolist()], "tags": [[]] * size})


def padded(rows, offsets):
    return torch.ops.fbgemm.jagged_to_padded_dense(rows, [offsets], [4])


def _bounded_sum(self, x):
    torch._check(x.sum().item() <= 1000)
    return x * 2


def _leading_zeros(self, dense, kjt):
    history = self.sparse(kjt)["item"]
    return torch.cat([torch.zeros(history.values().shape[0], dtype=torch.int64), history.lengths().cumsum(0)])


def _tokens_beside_all_ids(self, kjt, other):
    history = self.sparse(other)["item"]
    return padded(history.values() * self.table(kjt.values()), history.offsets())


def offsets_of(lengths):
    return torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)


SUBTLE = {
    "lengths across keys": (lambda self, kjt, n: padded(self.table(kjt.values()).relu(), offsets_of(n)), with_lengths),
    "offsets across keys": (
        lambda self, kjt, offsets: padded(self.table(kjt.values()).relu(), offsets),
        lambda *at: (with_lengths(*at)[0], offsets_of(with_lengths(*at)[1])),
    ),
    "tokens beside all ids": (_tokens_beside_all_ids, with_as_many),
    "its own boundaries": (lambda self, x: torch.bucketize(x, x), lambda *at: (floats(*at)[0][:, 0, 0].sort().values,)),
    "a bound on a sum of any sign": (_bounded_sum, lambda *at: (bags(*at)[1] - 2,)),
    "leading zeros": (_leading_zeros, Requests().draw),
}


@pytest.mark.parametrize("name", SUBTLE)
def test_what_only_looks_independent_runs_one_by_one(served, name):
    function, draw = SUBTLE[name]
    model = Function(function, sparse=sequence_collection(), table=nn.Embedding(ROWS, 8))
    assert_merged(*served(model, draw(5, 0)), draw, merges=False)


def test_the_others_still_merge_beside_a_bad_id(served):
    program, predictor = served(MODELS["dlrm"].build(), Requests().example())
    requests = [flat_request(program, *one_id_each(1, seed)) for seed in range(16)]
    requests[0]["sparse_features_values"][1] = ROWS
    assert sorted(assert_as_alone(predictor, requests)) == [1, 1, 2, 2, *[4] * 4, *[8] * 8]


def test_a_bound_on_the_batch_holds_for_each_request(served):
    bounds = {"input": {0: torch.export.Dim("batch", min=2, max=8)}}
    _, predictor = served(nn.Linear(WIDTH, 2), floats(5, 0), dynamic_shapes=bounds)
    requests = [{"x_input": floats(size, 0)[0].numpy()} for size in (4, 4, 4, 4, 1, 9)]
    assert assert_as_alone(predictor, requests) == [2, 2, 2, 2, 1, 1]


@pytest.mark.parametrize("precision", ["fp32", "int16", "bf16", "int8"])
def test_a_row_rounds_alike_in_a_batch_of_any_size(served, precision):
    """The widths reach each kernel: deep slabs, rows of zeros, panels that end early, and dot products."""
    layers = [nn.Linear(*sizes) for sizes in ((1100, 600), (600, 300), (300, 40), (40, 19), (19, 2))]
    model = nn.Sequential(*(each for layer in layers for each in (layer, nn.ReLU())))[:-1]
    rows = torch.randn(100, 1100) * (torch.arange(100) % 3)[:, None]
    _, predictor = served(model, (rows[:4],), precision)
    whole = predictor.predict({"input": rows})["output"]
    for size in range(1, 20):
        np.testing.assert_array_equal(
            predictor.predict({"input": rows[size : 2 * size]})["output"], whole[size : 2 * size]
        )
