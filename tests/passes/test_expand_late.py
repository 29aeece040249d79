"""Work on one user's features is done once, for any operator whose row in the table of axes keeps samples apart."""

import pytest
import torch
from batches import Requests, kjt_of
from models import DIM, Apply, bag_collection, randomized
from natively import natively
from torch import nn

import recexport

ONE_USER = (
    torch.zeros(4, 6),
    kjt_of({"user": [[1, 2]], "item": [[3], [4], [], [5]]}, inverse={"user": [0] * 4, "item": [0, 1, 2, 3]}),
)
ONCE = {
    "cumsum": lambda x: x.cumsum(1),
    "flip": lambda x: x.flip(1),
    "gather": lambda x: x.gather(1, (x > 0).long()),
}
FOR_EACH = {"several_results": lambda x: x.sort(1).values, "across_samples": lambda x: x.cumsum(0)}


@pytest.mark.parametrize("name", ONCE | FOR_EACH)
def test_a_layer_after_an_operator_on_the_users_rows(name):
    def forward(self, dense, kjt):
        found = self.sparse(kjt)
        return self.layer((ONCE | FOR_EACH)[name](found["user"])) * found["item"]

    model = randomized(Apply(forward, sparse=bag_collection(keys=("user", "item")), layer=nn.Linear(DIM, DIM)))
    fast = natively(recexport.export(model, ONE_USER))
    assert ("expand_late x" in fast.explain()) == (name in ONCE)
    for batch in ONE_USER, Requests(keys=("user", "item"), vbe=True).draw(9):
        torch.testing.assert_close(fast(*batch), model(*batch).detach())
