"""`verify`: what it catches, what it must not take for a fault, and what it leaves alone."""

import copy

import pytest
import torch
from batches import KEYS, ROWS, WIDTH, Requests, assert_same, kjt_of
from models import DIM, MODELS, VBE, Apply, bag_collection, pooled, quantized, randomized, sequence_collection
from torch import nn
from torchrec import JaggedTensor, KeyedJaggedTensor
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import recexport
from recexport.backends.base import Settings
from recexport.verification.synthetic import Generator, call_of, plain_example

EXAMPLE = Requests().example()


@pytest.fixture(scope="module")
def dlrm():
    model = MODELS["dlrm"].build()
    return model, recexport.export(model, EXAMPLE)


def statuses(report):
    return {batch.name: batch.status for batch in report.batches}


def verified(model, example, **options):
    report = recexport.verify(recexport.export(model, example, **options), model, example)
    assert report, report
    return report


class Posing:
    """`function` with a program's schema, as if compiled with these settings."""

    def __init__(self, program, function, **settings):
        self._schema, self._settings, self.function = program._schema, Settings(**settings), function

    def __call__(self, *args):
        return self.function(*args)


def test_a_program_matches_fresh_compiled_and_loaded(dlrm, tmp_path):
    model, program = dlrm
    program.save(tmp_path / "model.pt2")
    for made in (program, program.compile(), recexport.load(tmp_path / "model.pt2")):
        report = recexport.verify(made, model, EXAMPLE)
        assert report and set(statuses(report).values()) == {"matches"}, report
        assert report.first_difference is None and report.largest_error < 1e-2 and not report.notes


def test_the_edges_are_what_their_names_say(dlrm):
    model, program = dlrm
    batches = {batch.name: batch.args for batch in recexport.verify(program, model, EXAMPLE).batches}
    kjts = {name: kjt for name, (_, kjt) in batches.items()}
    spread = kjts["the same total, spread differently"]
    assert len(spread.values()) == len(EXAMPLE[1].values())
    assert spread.length_per_key() != Requests().example()[1].length_per_key()
    assert batches["batch of 1"][0].shape == (1, WIDTH) and kjts["batch of 1"].stride() == 1
    assert [bool(count) for count in kjts["empty features (odd ones)"].length_per_key()] == [False, True, False]
    assert [bool(count) for count in kjts["empty features (even ones)"].length_per_key()] == [True, False, True]
    assert len(kjts["no ids"].values()) == 0 and len(kjts["one id"].values()) == 1
    assert kjts["long bags"].lengths().min() > 20
    assert set(kjts["large batch"].values().tolist()) == set(range(ROWS))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_it_catches_a_stock_trace_with_baked_lengths():
    model = randomized(pooled(bag_collection()))

    class Flat(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, dense, values, lengths):
            return self.model(dense, KeyedJaggedTensor(list(KEYS), values, lengths=lengths))

    dense, kjt = EXAMPLE
    traced = torch.jit.trace(Flat(), (dense, kjt.values(), kjt.lengths()), check_trace=False)

    def program(dense, kjt):
        return traced(dense, kjt.values(), kjt.lengths())

    report = recexport.verify(program, model, EXAMPLE)
    assert not report
    assert statuses(report)["the example"] == "matches"
    spread = next(batch for batch in report.batches if batch.name == "the same total, spread differently")
    assert spread.status == "differs"
    assert report.first_difference.name in str(report).splitlines()[0]


FAULTS = {
    "batch of 1": lambda scores, kjt: scores.squeeze(0),
    "no ids": lambda scores, kjt: scores + 0 / torch.tensor(float(len(kjt.values()))),
    "long bags": lambda scores, kjt: scores * (1 + 0.01 * (kjt.lengths().max() > 16)),
    "large batch": lambda scores, kjt: scores + torch.zeros(64, 1)[torch.arange(len(scores))],
}


@pytest.mark.parametrize("edge", FAULTS)
def test_it_names_the_first_batch_that_differs_and_hands_it_over(dlrm, edge):
    model, program = dlrm

    def faulty(dense, kjt):
        return FAULTS[edge](program(dense, kjt), kjt)

    report = recexport.verify(faulty, model, EXAMPLE)
    assert not report and report.first_difference.name == edge and report.first_difference.reason
    with pytest.raises((AssertionError, IndexError)):
        assert_same(faulty(*report.first_difference.args), model(*report.first_difference.args))


def test_the_tolerance_follows_the_precision_and_the_error_is_reported(dlrm):
    model, program = dlrm

    def rounded(*args):
        return program(*args).bfloat16().float()

    report = recexport.verify(Posing(program, rounded, precision="bf16"), model, EXAMPLE)
    with torch.no_grad():
        largest = max(float((rounded(*batch.args) - model(*batch.args)).abs().max()) for batch in report.batches)
    assert report and report.largest_error == pytest.approx(largest, rel=0.01)
    assert not recexport.verify(Posing(program, rounded), model, EXAMPLE)
    assert recexport.verify(rounded, model, EXAMPLE, tolerance=0.01)
    assert not recexport.verify(Posing(program, lambda *args: 2 * program(*args), precision="int8"), model, EXAMPLE)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_a_narrow_precision_passes(dlrm, precision):
    model, program = dlrm
    report = recexport.verify(program.compile(precision=precision), model, EXAMPLE)
    assert report and report.tolerance > 0.01, report


def test_small_scores_are_judged_by_their_own_scale_even_beside_a_mask():
    def scores(dense, factor=1.0):
        return torch.cat([dense * 1e-6 * factor, torch.full_like(dense, -1e9)], 1)

    assert recexport.verify(lambda dense: scores(dense, 1 + 1e-6), scores, EXAMPLE[:1])
    assert not recexport.verify(lambda dense: scores(dense, 1.01), scores, EXAMPLE[:1])


def test_results_are_compared_by_name_and_integers_exactly():
    def model(dense):
        return {"rows": len(dense), "hash": (dense > 0).long() + 2**60, "nan": dense * torch.nan}

    assert recexport.verify(lambda dense: dict(reversed(model(dense).items())), model, EXAMPLE[:1])
    for wrong in ({"rows": 5}, {"hash": torch.full((5, WIDTH), 2**60)}, {"nan": EXAMPLE[0]}, {"more": EXAMPLE[0]}):
        assert not recexport.verify(lambda dense, wrong=wrong: model(dense) | wrong, model, EXAMPLE[:1])


def test_batches_keep_within_a_compiled_programs_bounds(dlrm):
    model, program = dlrm
    report = recexport.verify(Posing(program, program, max_batch=6, max_length=9), model, EXAMPLE)
    assert max(len(batch.args[0]) for batch in report.batches) == 6
    assert max(int(batch.args[1].lengths().max()) for batch in report.batches) == 9


def sequence_values(collection):
    def forward(self, dense, kjt):
        return [(found.values(), found.lengths()) for found in self.sparse(kjt).values()]

    return Apply(forward, sparse=collection)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: quantized(pooled(bag_collection())), {}),
        (lambda: quantized(sequence_values(sequence_collection())), {}),
        (lambda: randomized(sequence_values(sequence_collection())), {"expand_sequences": True}),
    ],
    ids=["quantized bags", "quantized sequences", "expanded sequences"],
)
def test_a_variable_batch_is_judged_by_its_meaning_where_eager_misreads_it(make, options):
    report = verified(make(), VBE.example(), **options)
    assert "skipped" not in statuses(report).values()
    strides = {batch.name: batch.args[1].stride_per_key() for batch in report.batches}
    assert strides["one row for each key"] == [1, 1, 1] and strides["a row for each sample"] == [6, 6, 6]
    assert len(set(strides["other strides"])) > 1


def test_it_catches_a_program_that_ignores_inverse_indices():
    model = randomized(pooled(bag_collection()))
    assert not recexport.verify(lambda dense, kjt: model(dense, recexport.pad_vbe(kjt)), model, VBE.example())


def test_ids_without_a_range_are_the_examples():
    def hashed(self, dense, kjt):
        return self.sparse(KeyedJaggedTensor(kjt.keys(), kjt.values() % ROWS, lengths=kjt.lengths())).values()

    example = Requests(rows=10**12).example()
    report = verified(randomized(Apply(hashed, sparse=bag_collection())), example)
    for key in KEYS:
        drawn = {id for batch in report.batches for id in batch.args[1][key].values().tolist()}
        assert drawn == set(example[1][key].values().tolist())
    assert "range is unknown" in report.notes[0]


@pytest.mark.parametrize("batch", [1, 3])
def test_a_feature_with_one_id_per_sample_keeps_it_and_the_others_vary(batch):
    def forward(self, dense, kjt):
        found = self.sparse(kjt)
        return self.dense(dense) * found["user"].values() + found["item"].to_padded_dense(3).sum(1)

    model = randomized(Apply(forward, sparse=sequence_collection(), dense=nn.Linear(WIDTH, DIM)))
    report = verified(model, (torch.randn(batch, WIDTH), kjt_of({key: [[3]] * batch for key in KEYS})))
    assert report.notes == ["'user' had only bags of exactly 1, as in the example: the model refuses others."]
    assert {"long bags", "no ids", "batch of 1"} <= {name for name, was in statuses(report).items() if was == "matches"}


def test_features_keep_equal_lengths_only_where_the_model_needs_that():
    def forward(self, dense, kjt):
        found = self.sparse(kjt)
        return torch.cat([found["user"].values(), found["tags"].values()], 1), found["item"].values()

    model = randomized(Apply(forward, sparse=sequence_collection()))
    report = recexport.verify(model, model, (EXAMPLE[0][:2], kjt_of({key: [[1], [2, 3]] for key in KEYS})))
    assert report and "skipped" not in statuses(report).values(), report
    assert "'tags' had only the lengths of 'user'" in report.notes[0]
    assert any(not torch.equal(*(b.args[1][key].lengths() for key in ("user", "item"))) for b in report.batches)


def test_bags_keep_within_position_weights_and_the_report_says_what_was_skipped():
    weights = PositionWeightedModuleCollection(dict.fromkeys(KEYS, 5))
    model = randomized(pooled(FeatureProcessedEmbeddingBagCollection(bag_collection(weighted=True), weights)))
    report = verified(model, EXAMPLE)
    assert [name for name, status in statuses(report).items() if status == "skipped"] == ["long bags"]
    assert "(1 skipped)" in str(report) and "no bag longer than the example's" in str(report)


def test_a_report_of_nothing_but_the_example_is_false():
    def picky(dense):
        assert torch.equal(dense, EXAMPLE[0]), "not my batch"
        return dense

    report = recexport.verify(picky, picky, EXAMPLE[:1])
    assert not report and report.first_difference is None
    assert "Nothing is known" in str(report) and "not my batch" in str(report)
    with pytest.raises(ValueError, match="does not run on the example"):
        recexport.verify(picky, picky, (EXAMPLE[0] + 1,))


def test_plain_ids_and_offsets_are_never_drawn_apart():
    model, example = nn.EmbeddingBag(ROWS, DIM), (torch.tensor([1, 2, 3, 4, 5]), torch.tensor([0, 2, 2]))
    report = recexport.verify(model, model, example)
    assert all(torch.equal(batch.args[1], example[1]) for batch in report.batches if batch.args)
    assert "nothing says how offsets changes" in str(report)


def test_keywords_jagged_tensors_and_padded_ids():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(ROWS, DIM)

        def forward(self, ids, *, history, scale):
            return self.table(ids).sum(1) * scale + history.to_padded_dense(2).sum(1)

    history = JaggedTensor(torch.randn(3, DIM), lengths=torch.tensor([1, 2]))
    model, args, kwargs = Model(), (torch.tensor([[1, 2], [3, 4]]),), {"history": history, "scale": 2}
    report = recexport.verify(recexport.export(model, args, kwargs), model, args, kwargs)
    assert report and "skipped" not in statuses(report).values(), report
    assert report.batches[-1].args[0].max() == ROWS - 1


def test_the_model_the_example_and_the_random_state_are_left_as_they_were():
    def forward(self, dense, kjt):
        return self.norm(dense.mul_(2)), self.sparse(kjt).values()

    model = quantized(Apply(forward, sparse=bag_collection(), norm=nn.BatchNorm1d(WIDTH)))
    model.norm.train()
    dense, kjt = Requests().example()
    before = copy.deepcopy(model.norm.state_dict()), dense.clone(), torch.get_rng_state()
    attributes = [set(vars(module)) for module in model.modules()]
    assert recexport.verify(model, model, (dense, kjt))
    torch.testing.assert_close((model.norm.state_dict(), dense, torch.get_rng_state()), before, rtol=0, atol=0)
    assert kjt.length_per_key_or_none() is None and attributes == [set(vars(module)) for module in model.modules()]
    # A quantized collection keeps the key order of its first call, which is still to come.
    assert_same(model.sparse(kjt.permute([2, 0, 1])), recexport.export(model.sparse, (kjt,))(kjt))


@pytest.mark.parametrize("name", ["deepfm", "vbe_dlrm"])
def test_a_schema_alone_gives_valid_batches(name):
    model = MODELS[name].build()
    program = MODELS[name].export(model)
    generator = Generator(program._schema.inputs, program._schema.sizes, plain_example(program._schema, 4, 2))
    for recipe in generator.edges():
        flat = generator.draw(recipe)
        args, kwargs = call_of(program._schema, flat)
        torch.testing.assert_close(program.flatten(*args, **kwargs), tuple(flat))
        assert_same(program(*args, **kwargs), model(*args, **kwargs), rtol=1e-3, atol=1e-3)


def test_a_padded_length_and_the_batch_vary_within_their_bounds():
    class Model(nn.Module):
        def forward(self, history, user):
            return history.sum(1) + user

    model, example = Model(), (torch.randn(4, 6, DIM), torch.randn(1, DIM))
    dims = {0: torch.export.Dim("batch", max=20), 1: torch.export.Dim("length", min=3, max=9)}
    report = verified(model, example, dynamic_shapes={"history": dims})
    batches, lengths, _ = zip(*(batch.args[0].shape for batch in report.batches))
    assert (min(batches), max(batches)) == (1, 20) and len(set(lengths)) > 1 and min(lengths) >= 3
    assert all(batch.args[1].shape == (1, DIM) for batch in report.batches)


def test_two_towers_keep_the_ratio_of_their_batches():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.sparse = bag_collection()

        def forward(self, users, items):
            users, items = self.sparse(users).values(), self.sparse(items).values()
            return (users.repeat_interleave(3, 0) * items).sum(1)

    report = verified(randomized(Model()), (Requests().draw(2)[1], Requests().draw(6)[1]))
    assert "skipped" not in statuses(report).values()


def test_a_complex_result_is_compared_in_both_parts_and_within_rounding():
    model = Apply(lambda self, dense, kjt: torch.fft.rfft(dense))
    program = recexport.export(model, EXAMPLE)
    assert recexport.verify(Posing(program, lambda *batch: model(*batch) * (1 + 1e-6)), model, EXAMPLE)
    assert not recexport.verify(Posing(program, lambda *batch: model(*batch).conj()), model, EXAMPLE)
