"""A batch's lengths are scanned once, also where their check has to stay beside the lookup."""

import pytest
from batches import ROWS, Requests, assert_same
from kernels import compiled, launches, on_kernels  # noqa: F401
from models import Apply, bag_collection, randomized
from torchrec import KeyedJaggedTensor

import recexport

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("on_kernels")]


def test_hashed_ids_need_no_second_scan():
    def forward(self, dense, kjt):
        return self.sparse(KeyedJaggedTensor(kjt.keys(), kjt.values() % ROWS, lengths=kjt.lengths())).values()

    model, requests = randomized(Apply(forward, sparse=bag_collection())), Requests(rows=10**6)
    fast = compiled(recexport.export(model, requests.example()))
    assert launches(fast)[0].count("scan") == 1
    assert_same(fast(*requests.draw(7)).cpu(), model(*requests.draw(7)))
