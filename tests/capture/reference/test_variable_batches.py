"""What a model reads of a variable batch is what it would read of `expand_vbe`'s."""

import pytest
import torch
from batches import KEYS, ROWS, WIDTH, Requests, assert_same, kjt_of
from models import DIM, VBE, Apply, Case, TargetAttention, bag_collection, quantized, randomized, sequence_collection
from torch import nn
from torchrec import JaggedTensor, KeyedJaggedTensor
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import recexport
from recexport.capture.reference.variable_batches import corrected
from recexport.testing import snapshot

WEIGHTED = Requests(vbe=True, weighted=True)
exhaustive = pytest.mark.exhaustive


def model_of(function):
    parts = {"bags": bag_collection(), "sequences": sequence_collection(), "table": nn.Embedding(7, DIM)}
    return Apply(function, **parts)


def hashed(self, dense, kjt):
    return self.table(kjt["item"].to_padded_dense(2) * 31 % 7).sum(1) + self.bags(kjt)["user"]


def counted(self, dense, kjt):
    return kjt.lengths().view(len(KEYS), -1).t() * dense[:, :3]


def every_field(self, dense, kjt):
    item = kjt.to_dict()["item"]
    fields = kjt.values(), kjt.weights(), kjt.offsets(), item.values(), item.weights(), item.offsets()
    return self.bags(kjt), fields, kjt.stride(), kjt.length_per_key(), kjt["tags"].to_padded_dense_weights(3)


def rearranged(self, dense, kjt):
    moved = KeyedJaggedTensor.concat(kjt.permute([2, 0, 1]).split([1, 0, 2])[::-1])
    return self.bags(moved), moved.values(), moved["tags"].lengths()


def rebuilt(self, dense, kjt):
    return self.bags(KeyedJaggedTensor(kjt.keys(), kjt.values() * 7 % ROWS, lengths=kjt.lengths()))


def joined(self, dense, kjt):
    return self.bags(KeyedJaggedTensor.from_jt_dict({key: kjt[key] for key in KEYS}))


def by_offsets(self, dense, kjt):
    return nn.functional.embedding_bag(kjt["tags"].values() % 7, self.table.weight, kjt["tags"].offsets()[:-1])


def written(self, dense, kjt):
    kjt["item"].values().remainder_(5)
    return self.bags(kjt), kjt["user"].lengths()


def replaced(self, dense, kjt):
    kjt._values = kjt.values() % 5
    return self.bags(kjt), kjt["user"].lengths()


def without_parameters(self, dense, kjt):
    return kjt["tags"].lengths().float()


def beside_sequences(self, dense, kjt):
    found = self.sequences(kjt)["item"]
    tokens = JaggedTensor(found.values() + self.table(kjt["item"].values() % 7), lengths=found.lengths())
    return tokens.to_padded_dense(3).sum(1) * self.bags(kjt)["user"]


SOME = [hashed, counted, beside_sequences]
OTHERS = [every_field, rearranged, rebuilt, joined, by_offsets, written, replaced, without_parameters]


@pytest.mark.parametrize("expand_sequences", [False, pytest.param(True, marks=exhaustive)])
@pytest.mark.parametrize("function", [*SOME, *(pytest.param(each, marks=exhaustive) for each in OTHERS)])
def test_raw_fields_are_each_samples(function, expand_sequences):
    case = Case(lambda: model_of(function), WEIGHTED, {"expand_sequences": expand_sequences}, expand=True)
    program = case.export(model := case.build())
    for run in (program, program.compile()):
        case.check(run, model)
    assert recexport.verify(program, model, WEIGHTED.example())


def test_an_example_whose_inverse_indices_change_nothing():
    def batch(items):
        bags = {"user": [[5]], "item": [[1], [2], [3]], "tags": [[4]]}
        return torch.zeros(3), kjt_of(bags, inverse={"user": [0] * 3, "item": items, "tags": [0] * 3})

    model = model_of(lambda self, dense, kjt: self.table(kjt["item"].values()) * self.bags(kjt)["user"]).eval()
    dense, later = batch([2, 0, 0])
    assert_same(recexport.export(model, batch([0, 1, 2]))(dense, later), model(dense, recexport.expand_vbe(later)))


@exhaustive
def test_a_sequence_that_meets_the_samples_is_expanded():
    case = Case(TargetAttention, VBE, expand=True)
    case.check(case.export(model := case.build()), model)


def summed(jagged):
    return jagged.to_padded_dense(3).sum(1)


def multiplied(self, dense, kjt):
    found = self.sequences(kjt)
    return (summed(found["user"]) * summed(found["item"])).sum(1)


def concatenated(self, dense, kjt):
    return torch.cat([summed(each) for each in self.sequences(kjt).values()], 1)


def attended(self, dense, kjt):
    found = self.sequences(kjt.permute([2, 0, 1]))
    return found["user"].to_padded_dense(3) @ found["tags"].to_padded_dense(2).mT, found["item"].values()


def scaled_by_another_key(self, dense, kjt):
    return summed(self.sequences(kjt)["user"]) * kjt.split([1, 2])[1]["item"].lengths()[:, None]


def one_key_gathered(self, dense, kjt):
    found, (keys, inverse) = self.sequences(kjt), kjt.inverse_indices()
    return summed(found["user"])[inverse[keys.index("user")]] + summed(found["item"])


def pair_of(users, items, by_user, by_item):
    bags, inverse = {"user": users, "item": items, "tags": items}, {"user": by_user, "item": by_item, "tags": by_item}
    return torch.zeros(len(by_user), WIDTH), kjt_of(bags, inverse=inverse)


IN_STEP = pair_of([[1, 2], [3]], [[4], [5, 6]], [0, 1], [0, 1])
CROSSED = pair_of([[1, 2], [3]], [[4], [5, 6]], [0, 1, 1, 0], [1, 0, 1, 1])
ONE_USER = pair_of([[1, 2]], [[4], [5, 6], []], [0, 0, 0], [2, 0, 1])


@pytest.mark.parametrize(
    ("function", "example"),
    [
        (multiplied, IN_STEP),
        (multiplied, ONE_USER),
        (scaled_by_another_key, IN_STEP),
        pytest.param(concatenated, CROSSED, marks=exhaustive),
        pytest.param(concatenated, ONE_USER, marks=exhaustive),
        pytest.param(attended, IN_STEP, marks=exhaustive),
    ],
)
def test_keys_that_meet_row_by_row_are_expanded(function, example):
    model = randomized(model_of(function))
    program = recexport.export(model, example)
    for run in (program, program.compile()):
        assert_same(run(*CROSSED), model(CROSSED[0], recexport.expand_vbe(CROSSED[1])))
        Case(None, VBE, expand=True).check(run, model)


@exhaustive
def test_keys_that_meet_id_by_id_are_expanded():
    def by_id(self, dense, kjt):
        found = self.sequences(kjt)
        return found["user"].values() * found["item"].values()

    model, (dense, kjt) = randomized(model_of(by_id)), pair_of([[1], [2]], [[3], [4]], [0, 1, 1], [1, 0, 1])
    assert_same(recexport.export(model, (dense, kjt))(dense, kjt), model(dense, recexport.expand_vbe(kjt)))


@exhaustive
def test_a_key_that_meets_a_gathered_one_is_expanded():
    model = randomized(model_of(one_key_gathered))
    found = model.sequences(recexport.expand_vbe(CROSSED[1]))
    assert_same(recexport.export(model, IN_STEP)(*CROSSED), summed(found["user"]) + summed(found["item"]))


def key_by_key(self, dense, kjt):
    found, moved = self.sequences(kjt), self.sequences(kjt.permute([2, 0, 1]))
    return [(summed(found[key]) + summed(moved[key])) * kjt[key].lengths()[:, None] for key in KEYS]


def every_pair(self, dense, kjt):
    found = self.sequences(kjt)
    return summed(found["user"]) @ summed(found["item"]).t()


def both_gathered(self, dense, kjt):
    found, (keys, inverse) = self.sequences(kjt), kjt.inverse_indices()
    return summed(found["user"])[inverse[keys.index("user")]] * summed(found["item"])[inverse[keys.index("item")]]


@pytest.mark.parametrize("on_bad_id", ["raise", pytest.param("skip", marks=exhaustive)])
@pytest.mark.parametrize(
    "function", [key_by_key, *(pytest.param(each, marks=exhaustive) for each in (every_pair, both_gathered))]
)
def test_keys_that_do_not_meet_keep_their_own_bags(function, on_bad_id):
    model = randomized(model_of(function))
    program = recexport.export(model, IN_STEP, on_bad_id=on_bad_id)
    assert not program._schema.expand_sequences
    for batch in (CROSSED, ONE_USER):
        assert_same(program(*batch), model(*batch))


def own_bags(self, dense, kjt):
    return self.sequences(kjt)["item"].values() + self.table(kjt["item"].values() % 7), kjt["item"].lengths()


def gathered_by_the_model(self, dense, kjt):
    keys, inverse = kjt.inverse_indices()
    return self.table(kjt["user"].to_padded_dense(2) % 7).sum(1)[inverse[keys.index("user")]] * dense[:, :1]


def rebuilt_as_variable(self, dense, kjt):
    variable = {"stride_per_key_per_rank": kjt.stride_per_key_per_rank(), "inverse_indices": kjt.inverse_indices()}
    return self.bags(KeyedJaggedTensor(kjt.keys(), kjt.values() * 7 % ROWS, lengths=kjt.lengths(), **variable))


@pytest.mark.parametrize(
    ("function", "expand_sequences"),
    [
        (own_bags, False),
        (gathered_by_the_model, False),
        pytest.param(gathered_by_the_model, True, marks=exhaustive),
        pytest.param(rebuilt_as_variable, False, marks=exhaustive),
        pytest.param(rebuilt_as_variable, True, marks=exhaustive),
    ],
)
def test_a_model_that_was_written_for_variable_batches(function, expand_sequences):
    case = Case(lambda: model_of(function), VBE, {"expand_sequences": expand_sequences})
    program = case.export(model := case.build())
    case.check(program, model)
    assert program._schema.expand_sequences == expand_sequences
    assert recexport.verify(program, model, VBE.example())


def test_lookups_still_read_each_distinct_bag_once():
    def look_up(self, dense, kjt):
        return self.bags(KeyedJaggedTensor.concat(kjt.permute([2, 0, 1]).split([1, 2])))

    bags = FeatureProcessedEmbeddingBagCollection(bag_collection(True), PositionWeightedModuleCollection({"item": 20}))
    model = randomized(Apply(look_up, bags=bags))
    stored, expanded = (recexport.export(model, VBE.example(), expand_sequences=each) for each in (False, True))
    assert snapshot(expanded) == snapshot(stored)
    assert len(expanded._graph.nodes) == len(stored._graph.nodes)
    assert recexport.verify(stored, model, VBE.example())


class FromTensors(nn.Module):
    """Builds the variable batch itself."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, dense, values, lengths, strides, inverse):
        variable = {"stride_per_key_per_rank": strides, "inverse_indices": (sorted(KEYS), inverse)}
        return self.model(dense, KeyedJaggedTensor(list(KEYS), values, lengths=lengths, **variable))


def tensors_of(dense, kjt):
    return dense, kjt.values(), kjt.lengths(), torch.tensor(kjt.stride_per_key())[:, None], kjt.inverse_indices()[1]


@exhaustive
def test_a_variable_batch_that_the_model_builds():
    model, example = quantized(TargetAttention()), tensors_of(*VBE.example())
    shapes = {"strides": {}, "inverse": {1: torch.export.Dim.DYNAMIC}}
    program = recexport.export(FromTensors(model).eval(), example, expand_sequences=True, dynamic_shapes=shapes)
    Case(None, VBE, expand=True).check(lambda *request: program(*tensors_of(*request)), model)
    assert_same(corrected(FromTensors(model), program._schema.inputs, True)(*example), program(*example))


@exhaustive
def test_raw_bags_that_cannot_be_expanded_are_refused_beside_expanded_sequences():
    model = randomized(model_of(beside_sequences))
    with pytest.raises(recexport.ExportError, match=r"expand_vbe\(kjt\)"):
        recexport.export(FromTensors(model).eval(), tensors_of(*VBE.example()), expand_sequences=True)
    with pytest.raises(recexport.ExportError, match=r"expand_vbe\(kjt\)"):
        torch.compile(model, backend="recexport", options={"expand_sequences": True})(*VBE.example())
