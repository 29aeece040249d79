"""The requests of `predict`: each way to write one gives the same arrays, and a bad one names its column and sample."""

import dataclasses
import decimal
import io
import json
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from batches import ROWS, Requests, columns_of, kjt_of
from models import MODELS, bag_collection, pooled, randomized
from pyarrow import parquet
from torch import nn
from torchrec import JaggedTensor, KeyedTensor

import recexport
from recexport.batch.columns import ColumnReader

DENSE = [[0.5, 0, 0, 0, 0, 1], [0, 0, -1, 0, 0, 0], [2, 2, 2, 2, 2, 2]]
BAGS = {"user": [[7], [8], [9]], "item": [[1, 2], [], [3, 4, 5]], "tags": [[], [], []]}
GOOD = {"dense": DENSE, **BAGS}


@pytest.fixture(scope="module")
def program():
    return MODELS["dlrm"].export(MODELS["dlrm"].build())


def through_parquet(table):
    parquet.write_table(table, file := io.BytesIO())
    return parquet.read_table(file)


def arrow(kind):
    return pa.table(GOOD | {"item": pa.array(BAGS["item"], kind)})


SPELLINGS = {
    "lists": lambda: GOOD,
    "tuples": lambda: {name: tuple(map(tuple, column)) for name, column in GOOD.items()},
    "extra columns": lambda: {"label": ["x"], 3: None, "item.weights": 0, **GOOD},
    "one id each": lambda: GOOD | {"user": [7, 8, 9]},
    "all single": lambda: GOOD | {"user": range(7, 10)},
    "ids beside lists": lambda: GOOD | {"user": [7, [8], np.int32(9)]},
    "null lists": lambda: GOOD | {"item": [[1, 2], None, [3, 4, 5]], "tags": [None] * 3},
    "whole floats": lambda: GOOD | {"user": np.array([7.0, 8, 9], np.float32), "item": [[1.0, 2], [], [3, 4, 5.0]]},
    "matrices": lambda: (
        GOOD | {"dense": np.array(DENSE), "user": np.array([[7], [8], [9]], np.uint64), "tags": np.empty((3, 0))}
    ),
    "strided": lambda: GOOD | {"dense": np.asfortranarray(DENSE, np.float32), "user": np.array([9, 8, 7], ">i2")[::-1]},
    "arrays in lists": lambda: {name: list(map(np.array, column)) for name, column in GOOD.items()},
    "tensors": lambda: (
        GOOD | {"dense": torch.tensor(DENSE, requires_grad=True), "item": list(map(torch.tensor, BAGS["item"]))}
    ),
    "arrow": lambda: pa.table(GOOD),
    "record batch": lambda: pa.record_batch(GOOD),
    "large lists": lambda: arrow(pa.large_list(pa.uint16())),
    "list views": lambda: arrow(pa.list_view(pa.int32())),
    "fixed lists": lambda: GOOD | {"dense": pa.array(DENSE, pa.list_(pa.float32(), 6)), "tags": pa.nulls(3)},
    "arrow tensors": lambda: GOOD | {"dense": pa.FixedShapeTensorArray.from_numpy_ndarray(np.array(DENSE))},
    "arrow nulls": lambda: pa.table(GOOD | {"item": [[1, 2], None, [3, 4, 5]]}),
    "a null over ids": lambda: (
        GOOD | {"item": pa.ListArray.from_arrays([0, 2, 3, 6], [1, 2, 9, 3, 4, 5], mask=pa.array([False, True, False]))}
    ),
    "dictionary": lambda: GOOD | {"user": pa.array([7, 8, 9]).dictionary_encode()},
    "slices and chunks": lambda: pa.concat_tables([pa.table(GOOD).slice(0, 1), pa.table(GOOD).slice(1)]),
    "a slice": lambda: pa.table({name: column[::-1] + column for name, column in GOOD.items()}).slice(3),
    "pandas": lambda: pd.DataFrame(GOOD, index=[5, 3, 9]),
    "pandas from parquet": lambda: through_parquet(pa.table(GOOD | {"item": [[1, 2], None, [3, 4, 5]]})).to_pandas(),
    "pandas on arrow": lambda: pa.table(GOOD).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas after a merge": lambda: pd.DataFrame(GOOD | {"item": [[1, 2], np.nan, [3, 4, 5]], "user": [7.0, 8.0, 9.0]}),
    "pandas from json": lambda: pd.read_json(io.StringIO(json.dumps(GOOD | {"tags": [None] * 3}))),
    "nested tensor": lambda: (
        GOOD | {"item": torch.nested.nested_tensor_from_jagged(torch.arange(1, 6), torch.tensor([0, 2, 2, 5]))}
    ),
    "series in cells": lambda: GOOD | {"item": [pd.Series([1, 2]), [], pa.array([3, 4, 5])]},
    "nullable": lambda: pd.DataFrame(GOOD | {"user": pd.array([7, 8, 9], "Int32"), "tags": [pd.NA] * 3}),
    "categorical": lambda: pd.DataFrame(GOOD | {"user": pd.Categorical([7, 8, 9])}),
    "qualified": lambda: {"dense_features": DENSE, **{f"sparse_features.{key}": bags for key, bags in BAGS.items()}},
    "flat": lambda: {
        "dense_features": DENSE,
        "sparse_features_values": np.array([7, 8, 9, 1, 2, 3, 4, 5], np.int32),
        "sparse_features_lengths": [1, 1, 1, 2, 0, 3, 0, 0, 0],
    },
}


def renamed(request):
    """DLRM calls its dense argument `dense_features`."""
    if isinstance(request, dict):
        return {"dense_features" if name == "dense" else name: column for name, column in request.items()}
    names = [
        "dense_features" if name == "dense" else name for name in getattr(request, "column_names", None) or request
    ]
    return request.set_axis(names, axis=1) if isinstance(request, pd.DataFrame) else request.rename_columns(names)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_the_same_arrays(program, name):
    arrays = ColumnReader(program.schema)(renamed(SPELLINGS[name]()))
    for got, want in zip(arrays, program.flatten(torch.tensor(DENSE), kjt_of(BAGS)), strict=True):
        np.testing.assert_array_equal(got, want.numpy(), strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"item": [[1], [2]]}, "column 'item' has 2 samples, but column 'dense_features' has 3"),
        ({"item": [[1], [], [2, "3"]]}, "column 'item', sample 2: '3' is not an id"),
        ({"item": ["1", "", "3"]}, "column 'item', sample 0: '1' is not an id"),
        ({"item": [[1], b"\x02", []]}, "column 'item', sample 1: b'.x02' is not an id"),
        ({"item": np.array(["1", "2", "3"])}, "column 'item', sample 0: '1' is not an id"),
        ({"item": pa.array([[], ["2"], []])}, "column 'item', sample 1: '2' is not an id"),
        ({"tags": [[], [1, 2.5], []]}, "column 'tags', sample 1: 2.5 is not a whole number"),
        ({"tags": [[], [True], []]}, "column 'tags', sample 1: True is not an id"),
        ({"tags": [[], [decimal.Decimal("1.5")], []]}, "column 'tags', sample 1: Decimal.* is not an id"),
        ({"tags": [[], [], [[1]]]}, r"column 'tags', sample 2: \[1\] is not an id"),
        ({"tags": np.ones((3, 1, 1), int)}, r"column 'tags', sample 0: \[1\] is not an id"),
        ({"tags": [[], [1, None], []]}, "column 'tags', sample 1: null is not an id"),
        ({"tags": pa.array([[], [], [1, None]])}, "column 'tags', sample 2: null is not"),
        ({"user": [1, None, 3]}, "column 'user', sample 1: null is not an id"),
        ({"user": pd.Series([1, None, 3])}, "column 'user', sample 1: nan is null"),
        ({"user": pd.Series([1, 2, None], dtype="Int64")}, "column 'user', sample 2: n"),
        ({"user": np.ma.array([1, 2, 3], mask=[0, 1, 0])}, "column 'user', sample 1: null is not an id"),
        ({"user": np.array([1, 2**24, 3], np.float32)}, "sample 1: .* is too large to be exact in float32"),
        ({"user": [1, 2, float("inf")]}, "column 'user', sample 2: inf is too large"),
        ({"user": [1, 2**63, 3]}, "column 'user', sample 1: a number of 64 bits does not fit int64"),
        ({"user": np.array([1, 2**63, 3], np.uint64)}, "column 'user', sample 1: .* does not fit int64"),
        ({"user": np.array([1, 2, 3], "m8[ns]")}, "column 'user', sample 0: .* is not an id"),
        ({"user": torch.ones(3).to_sparse()}, "column 'user' must be a list or an array"),
        ({"user": 7}, "column 'user' must be a list or an array"),
        ({"user": "789"}, "column 'user' must be a list or an array"),
        ({"item": [[1], [], [2, ROWS]]}, f"column 'item', sample 2: id {ROWS} is outside its table"),
        ({"tags": [[-1], [], []]}, "column 'tags', sample 0: id -1 is outside its table"),
        (
            {"dense": [*DENSE[:2], [1.0]]},
            "column 'dense_features', sample 2: a row has 1 entries, but the model takes 6",
        ),
        ({"dense": pa.array([DENSE[0], None, DENSE[0]])}, "column 'dense_features', sample 1: a row has 0 entries"),
        ({"dense": np.zeros((3, 5), np.float32)}, "column 'dense_features', sample 0: a row has 5 entries"),
        ({"dense": [*DENSE[:2], [None] * 6]}, "column 'dense_features', sample 2: null is not a number"),
        ({"dense": [*DENSE[:2], ["1"] * 6]}, "column 'dense_features', sample 2: '1' is not a number"),
        ({"dense": [*DENSE[:2], [1e300] * 6]}, "column 'dense_features', sample 2: 1e.300 does not fit float32"),
        (dict.fromkeys(GOOD, ()), "at least 1"),
    ],
)
def test_a_bad_column(program, change, message):
    with pytest.raises(recexport.InputError, match=message):
        program.predict(renamed(GOOD | change))


def test_a_bad_request(program):
    with pytest.raises(recexport.InputError, match=r"column 'item' is missing from the request, which has \['items'\]"):
        program.predict({"dense_features": DENSE, "user": [1, 2, 3], "items": [1, 2, 3], "tags": [1, 2, 3]})
    with pytest.raises(recexport.InputError, match="column 'sparse_features_lengths' is missing"):
        program.predict({"dense_features": DENSE, "sparse_features_values": [1]})
    with pytest.raises(recexport.InputError, match="not a list"):
        program.predict([GOOD])
    with pytest.raises(recexport.InputError, match="several columns named 'user'"):
        program.predict(renamed(pa.table(GOOD).append_column("user", [[1, 2, 3]])))


def test_arrow_ids_never_become_python_objects(program):
    ids = pa.ListArray.from_arrays(np.arange(4) * 300_000, np.arange(900_000) + 1000)
    read, request = ColumnReader(program.schema), renamed(pa.table(GOOD | {"item": ids}))
    read(request)
    tracemalloc.start()
    values = read(request)[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert values.size == 900_003 and peak < 1.2 * values.nbytes


def test_weights_go_with_their_ids():
    model, requests = randomized(pooled(bag_collection(weighted=True))), Requests(weighted=True)
    program, batch = recexport.export(model, requests.example()), requests.draw(4, seed=3)
    columns = columns_of(*batch)
    for request in (columns, pa.table(columns)):
        np.testing.assert_allclose(program.predict(request)["output"], model(*batch).detach(), atol=1e-6)
    with pytest.raises(recexport.InputError, match=r"column 'item.weights', sample 3: there are 9 weights for . ids"):
        program.predict(columns | {"item.weights": [*columns["item.weights"][:3], [1.0] * 9]})
    single = {"user": [[], [1]], "user.weights": [None, 2.0], "item": [None] * 2, "item.weights": np.full(2, np.nan)}
    got = program.predict(single | {"tags": [[], []], "tags.weights": [None] * 2, "dense": DENSE[:2]})["output"]
    np.testing.assert_allclose(
        got[:, :8], [np.zeros(8), 2 * model.sparse.embedding_bags["user_table"].weight[1].detach()]
    )
    del columns["tags.weights"]
    with pytest.raises(recexport.InputError, match=r"column 'tags\.weights' is missing"):
        program.predict(columns)


def test_ids_that_offsets_cut_have_positions():
    program = recexport.export(nn.EmbeddingBag(ROWS, 2), (torch.arange(5), torch.tensor([0, 1, 3])))
    with pytest.raises(recexport.InputError, match="column 'input', position 3: id 99"):
        program.predict({"input": [1, 2, 3, 99], "offsets": [0, 3]})


def test_an_id_that_does_not_fit_is_refused_or_skipped():
    model, example = randomized(pooled(bag_collection())), Requests(dtype=torch.int32).example()
    wrapping = GOOD | {"item": [[1, 2**32 + 1, 2], [2**70], [3, 4, 5]]}
    with pytest.raises(recexport.InputError, match="column 'item', sample 0: 4294967297 does not fit int32"):
        recexport.export(model, example).predict(GOOD | {"item": [[2**32 + 1], [], []]})
    skipping = recexport.export(model, example, on_bad_id="skip")
    np.testing.assert_array_equal(skipping.predict(wrapping)["output"], skipping.predict(GOOD)["output"])


@dataclasses.dataclass
class Batch:
    user: object
    item: object
    history: JaggedTensor
    pooled: KeyedTensor
    fields: dict


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = bag_collection(keys=["id", "age"]), bag_collection(keys=["id"])
        self.table = nn.Embedding(ROWS, 2)

    def forward(self, batch, Scale):
        scores = self.users(batch.user)["id"] @ self.items(batch.item)["id"].t() * Scale
        rest = (
            batch.history.to_padded_dense(2),
            batch.pooled["b"],
            self.table(batch.fields["Site"]),
            batch.fields["price"],
        )
        return {"scores": scores, "rest": rest}


def test_the_names_of_nested_arguments():
    def batch(users, items):
        history = JaggedTensor(torch.arange(users * 2.0), lengths=torch.full((users,), 2))
        fields = {"Site": torch.arange(users), "price": torch.ones(users, 1)}
        kept = KeyedTensor(["a", "b"], [1, 2], torch.arange(users * 3.0).view(users, 3))
        user = kjt_of({"id": [[1]] * users, "age": [[2]] * users, "unread": [[]] * users})
        return Batch(user, kjt_of({"id": [[at] for at in range(items)]}), history, kept, fields), torch.tensor(2.0)

    program = recexport.export(model := randomized(Towers()), batch(4, 5))
    request = {"user.id": [1, 1], "age": [2, 2], "batch.item.id": [0, 1, 2], "history": [[0, 1], [2, 3]], "Scale": 2}
    request |= {"a": [0, 3], "b": [[1, 2], [4, 5]], "Site": [0, 1], "price": [1, 1]}
    want = model(*batch(2, 3))
    got = program.predict(request)
    assert list(got) == [port["name"] for port in program.schema["outputs"]]
    torch.testing.assert_close(list(map(torch.from_numpy, got.values())), [want["scores"], *want["rest"]])
    with pytest.raises(recexport.InputError, match="column 'Site', sample 1: id 99 is outside"):
        program.predict(request | {"Site": [0, 99]})
    request["id"] = request.pop("user.id")
    with pytest.raises(recexport.InputError, match=r"column 'user\.id' is missing"):
        program.predict(request)
