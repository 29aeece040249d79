"""Models at the edge of what the passes and the kernels assume."""

import pytest
import torch
from batches import KEYS, WIDTH, Requests, assert_same
from models import DIM, Apply, Case, bag_collection, each_way, randomized, sequence_collection
from torch import nn
from torch.nn import functional as F
from torchrec import KeyedJaggedTensor

import recexport


def candidates_folded_into_the_batch(self, dense, kjt):
    vectors = self.layer(dense).view(-1, 2, 2)
    return (vectors @ vectors.transpose(1, 2))[:, [0, 0], [0, 1]]


def hashed_after_reading_lengths(self, dense, kjt):
    counts = kjt["item"].lengths().clamp(min=1)[:, None]
    hashed = KeyedJaggedTensor(kjt.keys(), kjt.values() * 7 % 30, lengths=kjt.lengths())
    return self.sequences(hashed)["item"].to_padded_dense(4).sum(1) / counts


def index_clamped_below(self, dense, kjt):
    picked = torch.cat([self.layer.bias[None]] * 2).index_select(0, dense[:, 0].sign().long().clamp(min=0))
    return self.sequences(kjt)["item"].to_padded_dense(4).sum(1) + picked


FORWARDS = {
    "folded": candidates_folded_into_the_batch,
    "hashed": hashed_after_reading_lengths,
    "clamped": index_clamped_below,
    "strided": lambda self, dense, kjt: self.layer(dense).view(-1, 2, 4).transpose(1, 2).as_strided((2, 2), (1, 2)),
    "constant_product": lambda self, dense, kjt: dense * (self.layer.weight * self.layer.weight).sum(0),
    "only_a_fill": lambda self, dense, kjt: self.layer(torch.ones_like(dense)),
    "gather": lambda self, dense, kjt: self.bags(kjt)["user"].gather(1, dense.argmax(1, True)),
    "in_batch": lambda self, dense, kjt: (self.layer(dense) @ self.bags(kjt)["item"].T).softmax(1).diagonal(),
    "boolean_rows": lambda self, dense, kjt: self.layer(dense[dense[:, 0] > 0]).sum(0),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_compiled_agrees_with_eager(name):
    parts = {"layer": nn.Linear(WIDTH, DIM), "bags": bag_collection(), "sequences": sequence_collection()}
    case = Case(lambda: Apply(FORWARDS[name], **parts))
    case.check(case.export(model := case.build()).compile(), model, atol=1e-4)


def test_half_precision_normalisations_keep_their_wide_sums():
    model = randomized(
        Apply(lambda self, dense, kjt: (F.normalize(dense * 200), self.norm(dense)), norm=nn.BatchNorm1d(WIDTH))
    )
    dense, kjt = Requests().example()
    assert_same(recexport.export(model, (dense.half(), kjt)).compile()(dense.half(), kjt), model(dense.half(), kjt))


class UserAndCandidates(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.item = bag_collection(keys=KEYS[:1]), bag_collection(keys=KEYS[1:2])

    def forward(self, user, items):
        return (self.user(user).values() * self.item(items).values()).sum(1)


def test_one_user_is_broadcast_over_the_candidates():
    def request(users, items):
        return Requests(KEYS[:1]).draw(users)[1], Requests(KEYS[1:2]).draw(items)[1]

    model = UserAndCandidates()
    for program in each_way(recexport.export(model, request(1, 5))):
        assert_same(program(*request(1, 9)), model(*request(1, 9)).detach())
        with pytest.raises(recexport.InputError, match="dimension 1 must be 1"):
            program(*request(2, 2))


def test_new_rows_reach_a_lookup_at_constant_ids():
    model = Apply(
        lambda self, dense, kjt: dense[:, None] + self.positions(torch.arange(4)), positions=nn.Embedding(4, WIDTH)
    )
    fast, (dense, kjt) = recexport.export(model, Requests().example()).compile(), Requests().draw(3)
    for number in (1.0, 2.0):
        fast.update(rows={"positions": (torch.tensor([0]), torch.full((1, WIDTH), number))})
        assert_same(fast(dense, kjt)[:, 0], dense + number)
