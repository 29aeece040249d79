"""The figures that `verify` gives for a user's own batches."""

import math

import pytest
import torch
from routes import Forward
from torch import nn, randn, tensor
from torch.utils.data import DataLoader
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.inference.modules import quantize_inference_model

import recexport
import recexport.testing
import recexport.training
from recexport.verification.accuracy import spread_errors
from recexport.verification.comparison import Output
from recexport.verification.ranking import survivals

NAN, INF = math.nan, math.inf


def batches_of(*pairs):
    return [[Output("scores", *(torch.as_tensor(side) for side in pair))] for pair in pairs]


@pytest.mark.parametrize(
    ("pairs", "error"),
    [
        ([([100.5], [101.0]), ([103.5], [103.0])], 0.5),
        ([([1.5, 2.5, -1e9, NAN, -INF], [1.0, 3.0, -1e9, NAN, -INF])], 0.5),
        ([([5e4, 7e4 + 2], [5e4, 7e4])], 2**0.5 / 1e4),  # as large as a fill
        ([([NAN, 2.0], [1.0, 2.0])], INF),
        ([([1.0, 2.0], [-INF, 2.0])], INF),
        ([([0.1] * 3, [0.1] * 3)], 0),
        ([([0.1, 0.1, 0.2], [0.1] * 3)], INF),
        ([([1, 2], [3, 4])], None),
    ],
)
def test_the_error_is_a_share_of_the_spread(pairs, error):
    assert spread_errors(batches_of(*pairs)).get("scores") == pytest.approx(error)


WANT, GOT = tensor([3.0, 9, 1, 8, 2, 0, 4, 5, 6]), tensor([3.0, 9, 1, 0, 2, 0, 4, 5, 6])


@pytest.mark.parametrize(
    ("got", "want", "shares", "ranked"),
    [
        (GOT, WANT, [0.5], "along the batch"),
        (GOT[:, None], WANT[:, None], [0.5], "along the batch"),
        (torch.stack([GOT, WANT, WANT], 1), torch.stack([WANT] * 3, 1), [0.5, 1, 1], "for each of 3 columns"),
        (torch.stack([GOT, WANT]), torch.stack([WANT] * 2), [0.5, 1], "along dimension 1"),
        (GOT.view(1, 9, 1), WANT.view(1, 9, 1), [0.5], "along dimension 1"),
        ([5.0, 0, 0, 2], [5.0, 1, 1, 1], [1], ""),
        ([0.0, 2, 2, 0], [5.0, 1, 1, 1], [0.5], ""),  # two ties do not stand for the best
        ([1.0, 1, 1, 1], [0.0, 1, 3, 2], [0], ""),
        ([NAN, 1, 2, 0], [3.0, 1, 2, 0], [0.5], ""),
        ([1.0, 2, -1e9, -INF], [2.0, 1, -1e9, -INF], [], "no list is longer than 2"),
        (GOT.sort().values[None], WANT.sort().values[None], [], "in order already"),
        ([[2, 1, 7], [3, 5, 4], [-1, -1, 0]], [[1, 2, 3], [3, 4, 5], [6, -1, 0]], [1, 0.5, 0.5], "first ids"),
        ([4, 9, 8], [8, 4, 9], [0.5], "first ids"),
        ([4, 4, 8], [4, 4, 9], [1, 1, 0], "each id alone"),
    ],
)
def test_each_kind_of_output_is_ranked_its_own_way(got, want, shares, ranked):
    found = survivals(batches_of((got, want)), 2, lambda output: iter(()))["scores"]
    assert ranked in str(found) and (found.lists, found.worst) == (len(shares), min(shares, default=None))
    assert not shares or found.mean == pytest.approx(sum(shares) / len(shares))


@pytest.mark.parametrize(("chosen", "share"), [([0, 1, 2], 1), ([0, 4, 3], 1), ([1, 2, 3], 2 / 3), ([0, 1, 5], 2 / 3)])
def test_ids_of_tied_scores_are_no_loss(chosen, share):
    def model(x):
        return 7 * (x.new_ones(len(x), 1) * tensor([5.5, 1.5, 1.5, 1.5, 1.5, 0.5])).topk(3).indices

    report = recexport.verify(lambda x: 7 * tensor(chosen).expand(len(x), 3), model, (randn(1),), batches=[randn(2)])
    assert report.top_k["output"].mean == pytest.approx(share)


def ranker():
    bags = EmbeddingBagCollection([EmbeddingBagConfig(500, 16, name, feature_names=[name]) for name in "ab"])
    return Forward(lambda self, kjt: self.top(self.bags(kjt).values()), bags=bags, top=nn.Linear(32, 1))


def candidates(count, keys="ab"):
    return KeyedJaggedTensor(list(keys), torch.randint(500, [2 * count]), lengths=torch.ones(2 * count).long())


@torch.no_grad()
def test_int2_tables_lose_part_of_a_top_20():
    model, example, batches = ranker(), (candidates(2),), [candidates(200) for _ in range(4)]
    program = recexport.training.export(model, example, quantize=torch.quint2x4)
    report = recexport.verify(program, model, example, batches=iter(batches))
    got, want = (torch.cat(list(map(function, batches)), 1).T for function in (program, model))
    kept = [len({*ours.topk(20)[1].tolist()} & {*theirs.topk(20)[1].tolist()}) / 20 for ours, theirs in zip(got, want)]
    assert report and report.largest_error < 1e-5 and 0.5 < sum(kept) / 4 < 0.9
    assert (report.top_k["output"].mean, report.top_k["output"].worst) == pytest.approx((sum(kept) / 4, min(kept)))
    assert report.errors == {"output": pytest.approx((got - want).square().mean().sqrt() / want.std(correction=0))}
    assert f"{sum(kept) / 4:.1%} of the top 20 survives" in str(report) and "4 of yours" in str(report)
    with pytest.raises(AssertionError, match=r"exceeds max_error=0\.01 in 'output'"):
        recexport.testing.assert_matches(program, model, example, batches=batches, max_error=0.01)


def test_narrowed_layers_have_figures_too():
    model, batches = nn.Linear(64, 64).eval(), [{"input": randn(30, 64)}]
    program = recexport.export(model, (randn(2, 64),)).compile(precision="int8")
    report = recexport.verify(program, model, (randn(2, 64),), batches=batches, top_k=5, max_error=0.05)
    assert report and 1e-3 < report.errors["output"] < 0.05 and report.top_k["output"].lists == 30
    with pytest.raises(recexport.InputError, match=r"the program refuses batches\[1\]: .* must have 2 dimensions"):
        recexport.verify(program, model, (randn(2, 64),), batches=[*batches, randn(2, 3, 64)])


def test_a_quantized_model_reads_each_batch_in_its_own_key_order():
    model = ranker()
    quantized = quantize_inference_model(nn.Sequential(model.bags, Forward(lambda self, found: found["a"] * 2)))
    program, batches = recexport.export(quantized, (candidates(2),)), [candidates(3, "ba"), candidates(3)]
    assert recexport.verify(program, quantized, (candidates(2),), batches=batches, max_error=1e-4)


def weighted(x, weight):
    return x * weight


X = randn(6)


@pytest.mark.parametrize(
    "batches",
    [[(X, X)], [[X, X]], [((X,), {"weight": X})], [{"x": X, "weight": X}], DataLoader([*zip(X, X)], batch_size=4)],
)
def test_a_batch_may_come_in_several_forms(batches):
    report = recexport.verify(lambda x, weight: x * weight + 1, weighted, (X,), {"weight": X}, batches=batches)
    assert report.errors["output"] == pytest.approx(1 / X.square().std(correction=0))
    assert report.batches[-1].status == "differs" and "batches[0]" in str(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": []}, "batches is empty"),
        ({"batches": X}, "iterable of batches, not a Tensor"),
        ({"batches": candidates(1)}, "iterable of batches, not a KeyedJaggedTensor"),
        ({"batches": (X, X)}, r"batches\[0\] must be a tuple"),
        ({"batches": [(X, X), (X, X, X)]}, r"batches\[1\] has 3 arguments, but the example has 2"),
        ({"batches": [(X[:0], X[:0])]}, r"batches\[0\] holds no samples"),
        ({"batches": [(X, X[:4])]}, r"the model does not run on batches\[0\]"),
        ({"batches": [(X, X.to_sparse())]}, r"batches\[0\] cannot be read"),
        ({"batches": [(X, X)], "top_k": 0}, "top_k must be"),
        ({"batches": [(X, X)], "max_error": NAN}, "max_error must be"),
        ({"batches": [(X.long(), X.long())], "max_error": 0.1}, "the model has none"),
        ({"max_error": 0.1}, "needs batches"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        recexport.verify(weighted, weighted, (X, X), **options)


def test_a_result_whose_shape_the_rounding_changes_exceeds_any_error():
    model = Forward(lambda self, kjt: (found := self.bags(kjt).values())[found > 0.01], bags=ranker().bags)
    program = recexport.training.export(model, example := (candidates(2),), quantize=torch.quint2x4)
    report = recexport.verify(program, model, example, batches=[candidates(200)], max_error=1)
    assert not report and report.errors == {"output": INF} and "batches[0] has no figures" in str(report)
