"""What `verify` must let a right program do: serve one user, round its tables, and break near ties its own way."""

import pytest
import torch
from routes import Forward
from torch import nn, randn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, JaggedTensor, KeyedJaggedTensor

import recexport
import recexport.training
from recexport.cli.artifacts import open_artifact


def bags():
    return EmbeddingBagCollection([EmbeddingBagConfig(30, 8, name, feature_names=[name]) for name in "ab"]).eval()


ONE_USER = KeyedJaggedTensor(["a", "b"], torch.tensor([1, 2, 3]), lengths=torch.tensor([1, 2]))


@pytest.mark.parametrize(
    ("function", "user"),
    [
        (lambda self, user, items: items @ self.sparse(user).values().view(16), ONE_USER),
        (lambda self, user, items: items * user.values().sum(), JaggedTensor(randn(3), lengths=torch.tensor([3]))),
    ],
)
def test_one_user_stays_one_while_the_candidates_vary(function, user):
    model, example = Forward(function, sparse=bags()), (user, randn(20, 16))
    report = recexport.verify(recexport.export(model, example), model, example)
    assert report, report
    assert len({len(batch.args[1]) for batch in report.batches if batch.status == "matches"}) > 3


@pytest.mark.parametrize(
    "quantize",
    [
        {"a": torch.quint2x4, "b": torch.float16},
        *(pytest.param(dtype, marks=pytest.mark.exhaustive) for dtype in (torch.int8, torch.quint4x2)),
    ],
)
def test_quantized_tables_are_held_to_the_tolerance_of_fp32(quantize):
    model = bags()
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    program = recexport.training.export(model, (ONE_USER,), quantize=quantize)
    report = recexport.verify(program, model, (ONE_USER,))
    assert report and report.tolerance == 1e-4 and "'a', 'b' were rounded" in report.notes[0], report
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    program.update(tables={"a": model.embedding_bags["a"].weight * 1.01})  # less than the rounding, but for int8
    assert not recexport.verify(program, model, (ONE_USER,))


@pytest.mark.exhaustive
def test_a_file_of_another_runtime_says_how_its_tables_are_rounded(tmp_path):
    model = bags()
    recexport.training.export(model, (ONE_USER,), quantize=torch.quint4x2).save_onnx(tmp_path / "model.onnx")
    assert recexport.verify(open_artifact(str(tmp_path / "model.onnx")), model, (ONE_USER,))


GENERATOR = torch.Generator().manual_seed(0)
ITEMS = randn(4, 3, generator=GENERATOR).repeat(3, 1)  # so each score comes three times
IDS, VECTORS, QUERIES = torch.arange(100, 112), randn(12, 2, generator=GENERATOR), randn(4, 3, generator=GENERATOR)


def scores_of(queries, error=0.0):
    return queries @ ITEMS.T + error * torch.tensor([3.0, 1, 2, 0, 0, 5, 1, 4, 5, 2, 7, 1])


def indices_and_more(scores):
    values, indices = scores.topk(4)
    return values, indices, VECTORS[indices], VECTORS[indices].sum(1)


SELECTIONS = {
    "indices and what they gather": indices_and_more,
    "ids alone": lambda scores: IDS[scores.topk(5).indices],
    "a sum of what is chosen": lambda scores: VECTORS[scores.topk(4).indices].sum(1),
    "a sliced sort": lambda scores: scores.argsort(dim=1, descending=True, stable=True)[:, :4],
    "a reversed sort": lambda scores: scores.argsort().flip(1),
    "along the first dimension": lambda scores: scores.T.topk(2, 0, largest=False).indices,
    "argmax": lambda scores: (scores.argmax(1), VECTORS[scores.argmax(1, keepdim=True)]),
    "min": lambda scores: VECTORS[scores.min(1).indices],
    "argmax of all": lambda scores: scores.argmax(),
}


def verified(select, program):
    return recexport.verify(program, lambda queries: select(scores_of(queries)), (QUERIES,))


@pytest.mark.parametrize("name", SELECTIONS)
def test_indices_may_differ_only_where_scores_are_within_rounding(name):
    select = SELECTIONS[name]
    report = verified(select, lambda queries: select(scores_of(queries, 1e-6)))
    assert report and "but for near ties" in str(report), report
    assert not verified(select, lambda queries: select(scores_of(queries, 3.0)))


def test_of_thousands_of_equal_scores_a_program_may_take_the_first():
    def zeros(queries):
        return queries.new_zeros(len(queries), 5000)

    def first(queries):
        return 7 * zeros(queries).argsort(dim=1, stable=True)[:, :10]

    assert recexport.verify(first, lambda queries: 7 * zeros(queries).topk(10).indices, (QUERIES,))


def test_a_tie_excuses_no_other_fault():
    def gathers_by_others(queries):
        return *indices_and_more(scores_of(queries, 1e-6))[:2], *indices_and_more(scores_of(queries))[2:]

    def repeats_the_best(queries):
        return IDS[scores_of(queries).topk(5).indices[:, [0, 0, 0, 3, 4]]]

    def first_above_0(scores):
        return (scores > 0).float().argmax(1)

    assert not verified(indices_and_more, gathers_by_others)
    assert not verified(SELECTIONS["ids alone"], repeats_the_best)
    assert not verified(first_above_0, lambda queries: first_above_0(scores_of(queries)) + 4)


def test_a_value_at_a_quantizers_step_may_round_either_way():
    layer = nn.Linear(3, 1).requires_grad_(False)
    layer.weight.zero_(), layer.bias.fill_(0.5)

    def quantized(error):
        return lambda x: (layer(x) + error).round() + x

    assert recexport.verify(quantized(1e-7), quantized(0), (QUERIES,))
    assert not recexport.verify(quantized(0), quantized(1e-3), (QUERIES,))


def test_scores_that_are_inputs_have_no_near_ties():
    model, times = Forward(lambda self, x: x.argsort(dim=1)), 1.7e9 + 100 * torch.rand(4, 9, dtype=torch.float64)
    assert recexport.verify(model, model, (times,))
    assert not recexport.verify(lambda x: model(x.float()), model, (times,))


def test_a_lazily_conjugated_result_is_compared():
    model = Forward(lambda self, x: torch.fft.ifft(x))
    assert recexport.verify(model, model, (x := torch.randn(3, 6, 7),))
    assert not recexport.verify(lambda x: model(x).conj(), model, (x,))
