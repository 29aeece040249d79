"""Sizes that the model relates are inferred, go into the schema, and are checked on each call of each artifact."""

import json

import pytest
import torch
from batches import KEYS, ROWS, Requests
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen
from models import bag_collection, dlrm
from routes import Forward, check_routes, package, shapes_of
from torch import nn, randn
from torchrec import JaggedTensor, KeyedJaggedTensor

import recexport

pytestmark = pytest.mark.exhaustive


def bags(count, longest=3):
    lengths = torch.randint(longest + 1, (count,))
    return torch.randint(ROWS, (int(lengths.sum()),)), lengths


def flat_request(samples, longest=3):
    return *bags(len(KEYS) * samples, longest), randn(samples, 6)


def served():
    return Forward(
        lambda self, ids, lengths, x: self.model(x, KeyedJaggedTensor(KEYS, ids, lengths=lengths)), model=dlrm()
    )


@pytest.mark.parametrize(("samples", "longest"), [(4, 3), (1, 2), (2, 0)], ids=["usual", "one sample", "no ids"])
def test_a_batch_that_is_built_from_flat_ids_and_lengths(samples, longest, tmp_path):
    ids, lengths, dense = flat_request(3)
    refused = [(ids, torch.cat([lengths, lengths[:1] * 0]), dense), (ids, lengths, dense[:2])]
    requests = [flat_request(1), flat_request(7), flat_request(2, 0)]
    program = check_routes(served(), flat_request(samples, longest), requests, tmp_path, refused)
    assert shapes_of(program) == [["args_0_size"], ["3*batch"], ["batch", "6"]]


def joins_the_features(self, *given):
    return self.bags(KeyedJaggedTensor(KEYS, torch.cat(given[::2]), lengths=torch.cat(given[1::2]))).values()


def joins_jagged_tensors(self, *given):
    parts = {key: JaggedTensor(ids, lengths=lengths) for key, ids, lengths in zip(KEYS, given[::2], given[1::2])}
    return self.bags(KeyedJaggedTensor.from_jt_dict(parts)).values()


@pytest.mark.parametrize("function", [joins_the_features, joins_jagged_tensors])
def test_a_batch_that_is_built_from_a_tensor_for_each_feature(function, tmp_path):
    def request(samples, longest=3):
        return tuple(tensor for _ in KEYS for tensor in bags(samples, longest))

    refused = [(*bags(1), *bags(2), *bags(3))]
    model = Forward(function, bags=bag_collection())
    check_routes(model, request(4), [request(1), request(5), request(2, 0)], tmp_path, refused)


@pytest.mark.parametrize("samples", [1, 4])
def test_a_bare_tbe(samples, tmp_path):
    specs = [(key, ROWS, 8, SparseType.FP32, EmbeddingLocation.HOST) for key in KEYS]
    tbe = IntNBitTableBatchedEmbeddingBagsCodegen(specs, device="cpu", output_dtype=SparseType.FP32)
    tbe.initialize_weights()
    for table, _ in tbe.split_embedding_weights():
        table.view(torch.float32).normal_()

    def request(samples, longest=3):
        ids, lengths = bags(len(KEYS) * samples, longest)
        return ids.int(), nn.functional.pad(lengths.cumsum(0), (1, 0)).int()

    ids, offsets = request(2)
    refused = [(ids, torch.cat([offsets, offsets[-1:]]))]
    program = check_routes(tbe, request(samples), [request(1), request(6), request(3, 0)], tmp_path, refused)
    assert shapes_of(program)[1] == ["3*batch+1"]


def test_one_id_for_each_key_and_sample(tmp_path):
    def request(samples):
        ids, lengths = torch.randint(ROWS, (3 * samples,)), torch.ones(3 * samples, dtype=torch.int64)
        return randn(samples, 2), KeyedJaggedTensor(KEYS, ids, lengths=lengths)

    model = Forward(lambda self, x, kjt: torch.cat([x, kjt.values().view(len(KEYS), -1).t().float()], 1))
    program = check_routes(model, request(2), [request(1), request(5)], tmp_path)
    with pytest.raises(recexport.InputError, match="must be 12 to fit"):
        program(randn(4, 2), KeyedJaggedTensor(KEYS, torch.tensor([1]), lengths=torch.eye(12)[0].long()))


PER_USER = {
    "view": lambda self, users, items: (items.view(len(users), -1, 4) @ users[..., None]).squeeze(2),
    "floor division": lambda self, users, items: (
        users.repeat_interleave(items.size(0) // users.size(0), 0) * items
    ).sum(1),
    "unflatten": lambda self, users, items: items.unflatten(0, (users.size(0), -1)).amax(1) + users,
    "remainder": lambda self, users, items: (
        torch._check(items.size(0) % users.size(0) == 0) or items.sum(0) + users.sum(0)
    ),
}


@pytest.mark.parametrize(
    ("name", "users", "each"),
    [
        *((name, 3, 4) for name in PER_USER),
        ("view", 1, 5),
        ("view", 1, 1),
        ("unflatten", 1, 1),
        ("floor division", 3, 1),
    ],
)
def test_as_many_candidates_for_each_user(name, users, each, tmp_path):
    def request(users, each):
        return randn(users, 4), randn(users * each, 4)

    requests = [request(1, 1), request(1, 6), request(5, 1), request(2, 7)]
    program = check_routes(
        Forward(PER_USER[name]), request(users, each), requests, tmp_path, [(randn(2, 4), randn(5, 4))]
    )
    assert len(json.loads(program._schema.dumps())["derived"]) == 1
    report = recexport.verify(program, Forward(PER_USER[name]), request(3, 4))
    assert report and all(batch.status == "matches" for batch in report.batches)


def test_a_size_that_is_the_product_of_two_others(tmp_path):
    def request(samples, steps):
        return torch.rand(samples, steps), randn(samples * steps)

    model = Forward(lambda self, mask, flat: (flat.view(mask.size(0), -1) * mask).sum(1))
    dims = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}, None)
    refused = [(torch.rand(2, 3), randn(8))]
    check_routes(model, request(3, 4), [request(1, 1), request(2, 5)], tmp_path, refused, dynamic_shapes=dims)


def test_a_size_that_is_the_sum_of_two_others(tmp_path):
    def request(old, new):
        return randn(old), randn(new), randn(old + new)

    model = Forward(lambda self, old, new, weights: torch.cat([old, new]) * weights)
    check_routes(model, request(3, 4), [request(1, 1), request(6, 2)], tmp_path, [(randn(2), randn(2), randn(5))])


def test_a_batch_of_two_halves(tmp_path):
    model = Forward(lambda self, x: torch.sub(*x.chunk(2)))
    check_routes(model, (randn(6),), [(randn(2),), (randn(10),)], tmp_path, [(randn(5),)])


def best_five(self, scores):
    return scores.topk(5).values


def asserts_at_most_20(self, scores):
    assert scores.size(0) <= 20
    return scores.flip(0)


def raises_under_five(self, scores):
    if scores.size(0) < 5 or scores.size(0) > 20:
        raise ValueError("from 5 to 20")
    return scores.flip(0)


def has_20_positions(self, scores):
    return scores + torch.arange(20)[: scores.size(0)]


@pytest.mark.parametrize(
    ("function", "bounds"),
    [(best_five, [5, None]), (asserts_at_most_20, [1, 20]), (raises_under_five, [5, 20]), (has_20_positions, [1, 20])],
)
def test_a_bound_goes_into_the_schema_with_its_line(function, bounds, tmp_path):
    least, most = bounds
    refused = [(randn(size),) for size in (least - 1, *([most + 1] if most else []))]
    program = check_routes(Forward(function), (randn(8),), [(randn(least),), (randn(most or 99),)], tmp_path, refused)
    assert program._schema.sizes == {"batch": bounds}
    with pytest.raises(recexport.InputError, match=f"Where: .*{__file__}"):
        program(*refused[-1])


def test_one_size_may_bound_another(tmp_path):
    model = Forward(lambda self, scores, slots: scores.topk(slots.size(0)).values * slots)
    requests, refused = [(randn(2), randn(2)), (randn(30), randn(9))], [(randn(3), randn(4))]
    check_routes(model, (randn(8), randn(3)), requests, tmp_path, refused)


BROADCASTS = {
    "expand": lambda self, user, items: torch.cat([user.expand_as(items), items], 1),
    "product": lambda self, user, items: (self.tower(user) * items).sum(1),
    "items first": lambda self, user, items: (items + user).relu(),
    "repeat": lambda self, user, items: torch.cat([user.repeat(items.size(0), 1), items], 1),
}


@pytest.mark.parametrize("name", BROADCASTS)
def test_an_example_of_one_sample_ties_no_row_that_is_broadcast(name, tmp_path):
    requests = [(randn(1, 4), randn(6, 4)), *[(randn(3, 4), randn(3, 4))] * (name != "repeat")]
    model = Forward(BROADCASTS[name], tower=nn.Linear(4, 4))
    check_routes(model, (randn(1, 4), randn(1, 4)), requests, tmp_path, [(randn(2, 4), randn(3, 4))])


def test_an_example_of_one_sample_still_ties_what_the_model_does():
    program = recexport.export(dlrm(), Requests().draw(1))
    assert shapes_of(program)[::2] == [["batch", "6"], ["3", "batch"]]
    assert "cond" not in program.explain()


def test_a_size_that_is_read_from_a_file_is_a_name_and_nothing_else():
    schema = recexport.export(Forward(lambda self, a, b: a.topk(b.size(0))[0]), (randn(8), randn(3)))._schema
    schema.conditions[0].relation = "or print() or"
    with pytest.raises(KeyError):
        recexport.runtime.requests.Reader(schema)


@pytest.mark.slow
def test_a_package_checks_the_relations(tmp_path):
    def function(self, items, users, offsets):
        return items.view(users.size(0), -1, 4).sum(1) + offsets.diff().view(3, -1).sum(0)[:, None] + users

    def request(users, each, spare=0):
        return randn(users * each + spare, 4), randn(users, 4), randn(3 * users + 1)

    refused = [request(2, 3, 1), (*request(2, 3)[:2], randn(8))]
    check_routes(Forward(function), request(2, 3), [request(1, 1), request(5, 2)], tmp_path, refused, package)
