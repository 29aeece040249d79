"""A program keeps the weights that it was exported with, however its model changes afterwards."""

import pytest
import torch
from batches import Requests, assert_same
from models import dlrm, randomized

import recexport

BATCH = Requests().draw(40, seed=1)


def step(model):
    with torch.enable_grad():
        model.requires_grad_()(*BATCH).sum().backward()
    torch.optim.SGD(model.parameters(), 1).step()


CHANGES = {
    "optimizer": step,
    "load_state_dict": lambda model: model.load_state_dict(randomized(dlrm()).state_dict()),
    "data": lambda model: [each.data.add_(1) for each in model.parameters()],
    "numpy": lambda model: [each.detach().numpy().fill(1) for each in model.parameters()],
}


def test_training_on_changes_no_program(tmp_path):
    program = recexport.export(model := randomized(dlrm()), Requests().example())
    made, before = [program, program.compile(), program.portable()], model(*BATCH).detach()
    for name, change in CHANGES.items():
        last = model(*BATCH)
        change(model)
        assert not torch.equal(model(*BATCH), last), name
        for each in made:
            assert_same(each(*BATCH), before)
    made[1].save(tmp_path / "model.pt2")
    for each in (program.compile(), recexport.load(tmp_path / "model.pt2")):
        assert_same(each(*BATCH), before)


@pytest.mark.parametrize("shares", [False, True])
def test_weights_are_shared_only_on_request(shares):
    program = recexport.export(model := torch.nn.Embedding(9, 4), (torch.arange(3),), share_weights=shares)
    assert (program.compile()._graph.weights["weight"].data_ptr() == model.weight.data_ptr()) == shares
