"""Every ordinary batch agrees with the model, and every bad one is refused, by each kind of program."""

import collections
import functools
import json
import tempfile
from dataclasses import dataclass

import pytest
import torch
from batches import KEYS, ROWS, WIDTH, Requests, assert_same, kjt_of
from models import DIM, VBE, Apply, bag_collection, dlrm, each_way, pooled, quantized, randomized, sequence_collection
from torch import nn
from torch.export import Dim
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

import recexport
from recexport import InputError
from recexport.ops import checks

BAGS = {"user": [[1], [2, 3]], "item": [[4, 5, 6], [7]], "tags": [[], [8]]}
DENSE = torch.linspace(-1, 1, 2 * WIDTH).view(2, WIDTH)
INVERSE = {"tags": [1, 0], "item": [0, 0], "user": [1, 1]}


def first_rows(self, dense, kjt):
    return self.sparse(kjt)["user"].to_padded_dense(1)


MAKERS = {
    "dlrm": (lambda: randomized(dlrm()), Requests()),
    "quantized_int32": (lambda: quantized(dlrm()), Requests(dtype=torch.int32)),
    "sequences": (lambda: Apply(first_rows, sparse=sequence_collection()), Requests()),
    "weighted": (lambda: pooled(bag_collection(weighted=True)), Requests(weighted=True)),
    "vbe": (lambda: randomized(dlrm()), VBE),
}
UNWEIGHTED = ["dlrm", "quantized_int32", "sequences", "vbe"]


@functools.cache
def served(name):
    """The model, and its exported, portable, compiled and loaded programs."""
    make, requests = MAKERS[name]
    programs = each_way(recexport.export(model := make(), requests.example()))
    with tempfile.TemporaryDirectory() as folder:
        programs[-1].save(f"{folder}/model.pt2")
        return model, (*programs, recexport.load(f"{folder}/model.pt2"))


def altered(kjt, **fields):
    given = {"keys": kjt.keys(), "values": kjt.values(), "lengths": kjt.lengths(), "weights": kjt.weights_or_none()}
    if kjt.variable_stride_per_key():
        given |= {"stride_per_key_per_rank": kjt.stride_per_key_per_rank(), "inverse_indices": kjt.inverse_indices()}
    return KeyedJaggedTensor(**given | fields)


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def with_caches(kjt):
    kjt.to_dict(), kjt.offsets(), kjt.sync()
    return kjt


ORDINARY = {
    "reordered": lambda: kjt_of(dict(reversed(BAGS.items()))),
    "extra_key": lambda: kjt_of({"other": [[10**6], []], **BAGS}),
    "offsets": lambda: altered(kjt_of(BAGS), lengths=None, offsets=kjt_of(BAGS).offsets()),
    "caches": lambda: with_caches(kjt_of(BAGS)),
    "int32": lambda: kjt_of(BAGS, dtype=torch.int32),
    "int32_lengths": lambda: altered(kjt_of(BAGS), lengths=kjt_of(BAGS).lengths().int()),
    "strided": lambda: altered(kjt := kjt_of(BAGS), values=strided(kjt.values()), lengths=strided(kjt.lengths())),
}


@pytest.mark.parametrize("name", UNWEIGHTED)
def test_ordinary_batches_agree(name):
    model, programs = served(name)
    want = model(DENSE, kjt_of(BAGS))
    for program in programs:
        for make in ORDINARY.values():
            assert_same(program(DENSE.t().contiguous().t(), make()), want)


def test_a_variable_batch_in_another_key_order():
    model, programs = served("vbe")
    for program in programs:
        reordered = kjt_of({"other": [[0]], **dict(reversed(BAGS.items()))}, inverse=INVERSE)
        assert_same(program(DENSE, reordered), model(DENSE, kjt_of(BAGS, inverse=INVERSE)))


def test_arguments_by_keyword():
    model, programs = served("dlrm")
    for program in programs:
        assert_same(program(sparse_features=kjt_of(BAGS), dense_features=DENSE), model(DENSE, kjt_of(BAGS)))
        with pytest.raises(InputError, match=r"takes the arguments \(dense_features, sparse_features\)"):
            program(DENSE, kjt=kjt_of(BAGS))


def test_a_key_that_nothing_reads_may_be_absent():
    model = randomized(dlrm())
    for program in each_way(recexport.export(model, Requests(keys=("spare", *KEYS)).example())):
        assert_same(program(DENSE, kjt_of(BAGS)), model(DENSE, kjt_of(BAGS)))


def test_any_text_is_a_feature_name(tmp_path):
    keys = ("a.b", "a/b", "a b", "A_B", '"); abort(); //\n', "名前")
    tables = [
        EmbeddingBagConfig(ROWS, DIM, name=f"table '{index}' é", feature_names=[key]) for index, key in enumerate(keys)
    ]
    model, requests = (
        Apply(lambda self, dense, kjt: self.sparse(kjt).to_dict(), sparse=EmbeddingBagCollection(tables)),
        Requests(keys),
    )
    for program in each_way(recexport.export(model, requests.example())):
        program.save(tmp_path / "model.pt2")
        assert_same(recexport.load(tmp_path / "model.pt2")(*requests.draw(7)), model(*requests.draw(7)))


def refused(name, dense, kjt, message):
    model, programs = served(name)
    good = MAKERS[name][1].example()
    for program in programs:
        before = [kjt.values().clone(), kjt.lengths().clone()]
        with pytest.raises(InputError, match=message):
            program(dense, kjt)
        assert_same([kjt.values(), kjt.lengths()], before)
        assert_same(program(*good), model(*good))


@pytest.mark.parametrize("name", UNWEIGHTED)
@pytest.mark.parametrize("id", [-1, ROWS, 2**32, 2**32 + 1, -(2**63)])
def test_an_id_outside_its_table(name, id):
    """Here the sequence model reads neither that feature nor that position, and the VBE one not that bag."""
    bad = kjt_of({**BAGS, "item": [[4, 5, 6], [id]]}, inverse=INVERSE if name == "vbe" else None)
    refused(name, DENSE, bad, f"feature 'item': id {id} at position 3")


@pytest.mark.parametrize("name", ["dlrm", "sequences", "vbe"])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"lengths": torch.tensor([1, 2, 5, -1, 0, 1])}, "feature 'item': length -1 at row 1"),
        ({"lengths": torch.tensor([1, 2, 2**62, 2**62, 2**62, 2**62 + 5])}, f"feature 'item': length {2**62} at row 0"),
        ({"lengths": torch.tensor([1, 2, 3, 1, 0, 0])}, "add up to 7, but there are 8 ids"),
        ({"lengths": torch.tensor([1, 2, 3, 1, 1])}, "5 lengths, which its 3 keys cannot share"),
        ({"lengths": None, "offsets": torch.tensor([1, 2, 4, 7, 8, 8, 9])}, "offsets start at 1"),
        ({"keys": ["user", "items", "tags"]}, "feature 'item' is missing"),
        ({"keys": ["user", "user", "item"]}, "feature 'user' is a duplicate key"),
        ({"values": torch.arange(8) + 0.5}, r"'item', 'tags'\) must be int64, not float32 \(it starts with 0.5"),
        ({"weights": torch.ones(8)}, "has weights, but the program was exported without"),
    ],
)
def test_a_malformed_batch(name, fields, message):
    refused(name, DENSE, altered(kjt_of(BAGS), **fields), message)


def test_weights_that_are_missing_or_too_few():
    refused("weighted", DENSE, kjt_of(BAGS), "has no weights")
    refused("weighted", DENSE, altered(kjt_of(BAGS), weights=torch.ones(7)), r"weights has shape \[7\] for 8 values")


@pytest.mark.parametrize("index", [-1, 2, 2**32])
def test_an_inverse_index_out_of_range(index):
    bad = kjt_of(BAGS, inverse={**INVERSE, "item": [0, index]})
    refused("vbe", DENSE, bad, f"feature 'item': inverse index {index} at position 1")


def test_strides_that_do_not_fit_the_lengths():
    bad = altered(kjt_of(BAGS, inverse=INVERSE), stride_per_key_per_rank=[[2], [2], [3]])
    refused("vbe", DENSE, bad, "strides add up to 7, but there are 6 lengths")
    refused("dlrm", DENSE, kjt_of(BAGS, inverse=INVERSE), "is a variable batch")


@pytest.mark.parametrize(
    ("dense", "message"),
    [
        (DENSE[:1], r"\(batch\) must be 1 to fit dense_features"),
        (DENSE[:, 1:], f"dimension 1 must be {WIDTH}"),
        (DENSE[0], "must have 2 dimensions"),
        (DENSE.double(), "must be float32"),
        (DENSE.numpy(), "must be a tensor"),
    ],
)
def test_dense_features_that_do_not_fit(dense, message):
    refused("dlrm", dense, kjt_of(BAGS), message)


def test_a_batch_without_samples():
    refused("dlrm", DENSE[:0], kjt_of(dict.fromkeys(KEYS, ())), "batch at least 1")


def test_a_count_that_the_model_relies_on():
    model = Apply(
        lambda self, dense, kjt: torch.cat([dense, self.sparse(kjt)["user"].values()], 1), sparse=sequence_collection()
    )
    for program in each_way(recexport.export(model, (DENSE, kjt_of({**BAGS, "user": [[1], [2]]})))):
        uneven = kjt_of({**BAGS, "user": [[], [2, 3]]})
        assert_same(program(DENSE, uneven), model(DENSE, uneven))
        with pytest.raises(InputError, match="does not fit the model's shapes"):
            program(DENSE, kjt_of(BAGS))


def test_a_small_request_cannot_ask_for_a_huge_result():
    side = int(checks.MAX_ELEMENTS**0.5) + 1
    repeated = kjt_of({key: [[0] * side] for key in KEYS}, inverse={key: [0] * side for key in KEYS})
    one_long = kjt_of({key: [[0] * side] + [[]] * side for key in KEYS})
    for function, requests, huge in [
        (lambda self, dense, kjt: recexport.expand_vbe(kjt).values(), VBE, repeated),
        (lambda self, dense, kjt: kjt["item"].to_padded_dense(), Requests(), one_long),
    ]:
        for program in each_way(recexport.export(Apply(function), requests.example())):
            with pytest.raises(InputError, match="elements"):
                program(DENSE, huge)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_skipping_treats_a_bad_id_as_absent(dtype):
    def both(self, dense, kjt):
        return self.bags(kjt), self.sequences(kjt), self.sequences(kjt)["item"].to_padded_dense(2)

    model = Apply(both, bags=bag_collection(pooling=PoolingType.MEAN), sequences=sequence_collection())
    bad = kjt_of({"user": [[1, -1], [2, 3]], "item": [[2**32 + 1, 4, 5, 6], [7, ROWS]], "tags": [[ROWS], [8]]})
    for program in each_way(recexport.export(model, Requests(dtype=dtype).example(), on_bad_id="skip")):
        assert_same(program(DENSE, bad), model(DENSE, kjt_of(BAGS, dtype=dtype)))


def test_an_id_is_checked_after_the_model_has_hashed_it():
    def hashed(self, dense, kjt):
        return self.sparse(altered(kjt, values=kjt.values() % (ROWS + 1))).values()

    model = Apply(hashed, sparse=bag_collection())
    for program in each_way(recexport.export(model, Requests().example())):
        large = kjt_of({**BAGS, "user": [[31 * 10**9], [-31]]})
        assert_same(program(DENSE, large), model(DENSE, large))
        with pytest.raises(InputError, match="outside"):
            program(DENSE, kjt_of({**BAGS, "user": [[61], [0]]}))


@dataclass
class Request:
    dense: torch.Tensor
    sparse: dict


@dataclass
class Scores:
    logit: torch.Tensor
    pair: tuple
    note: str = "fixed"


Pair = collections.namedtuple("Pair", "pooled history")


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = dlrm()

    def forward(self, request, history, *, scale, mode="plain"):
        kjt = request.sparse["a.b"]
        logit = self.model(request.dense, kjt) * scale
        return Scores(logit, Pair(self.model.sparse_arch.embedding_bag_collection(kjt), history.to_padded_dense(2)))


def test_structured_arguments_and_results(tmp_path, monkeypatch):
    def call(batch):
        dense, kjt = Requests().draw(batch)
        return (Request(dense, {"a.b": kjt}), kjt["item"]), {"scale": torch.tensor(2.0), "mode": "plain"}

    model = randomized(Structured())
    program, (args, kwargs) = recexport.export(model, *call(1)), call(9)
    program.compile().save(tmp_path / "model.pt2")
    for made in (program, recexport.load(tmp_path / "model.pt2")):
        got, want = made(*args, **kwargs), model(*args, **kwargs)
        assert (type(got), type(got.pair), got.note) == (Scores, Pair, "fixed")
        assert_same([got.logit, got.pair], [want.logit, want.pair])
        with pytest.raises(InputError, match="mode was 'plain' at export"):
            made(*args, **kwargs | {"mode": "other"})
    monkeypatch.delitem(globals(), "Scores")
    assert list(recexport.load(tmp_path / "model.pt2")(*args, **kwargs)) == ["logit", "pair", "note"]


def test_dynamic_shapes_overrides_which_sizes_vary():
    model, ids = nn.EmbeddingBag(ROWS, DIM), torch.randint(ROWS, (4, 3))
    with pytest.raises(InputError, match="dimension 1 must be 3"):
        recexport.export(model, (ids,))(ids[:, :2])
    for program in each_way(
        recexport.export(model, (ids,), dynamic_shapes={"input": {0: Dim("b", max=50), 1: Dim.DYNAMIC}})
    ):
        assert_same(program(ids[:1, :2]), model(ids[:1, :2]))
        with pytest.raises(InputError, match="from 1 to 50"):
            program(ids.repeat(20, 1))


def test_the_schema_says_how_to_build_a_request(tmp_path):
    served("vbe")[1][1].save(tmp_path / "model.pt2")
    extra = {"recexport.json": ""}
    torch.export.load(tmp_path / "model.pt2", extra_files=extra)
    _, values, _, _, inverse = json.loads(extra["recexport.json"])["inputs"]
    assert (values["keys"], values["id_limits"]) == (list(KEYS), dict.fromkeys(KEYS, ROWS))
    assert (inverse["role"], inverse["shape"]) == ("inverse", [3, {"name": "batch", "scale": 1, "offset": 0}])
