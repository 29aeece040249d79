"""Python that reads the model's own tensors exports, and `update` never leaves what it read stale."""

import numpy as np
import pytest
import torch
from batches import assert_same
from routes import Forward
from torch import nn, randn, tensor

import recexport


def holding(function, held, kind="buffer"):
    model = Forward(function, scale=nn.Parameter(tensor(2.0)), layers=nn.ModuleList([nn.ReLU(), nn.Tanh()]))
    if kind == "buffer":
        model.register_buffer("held", held.clone())
    else:
        model.held = nn.Parameter(held.clone(), requires_grad=False) if kind == "parameter" else held.clone()
    return model


def by_column(self, x):
    return torch.stack([x[:, at] if flag else -x[:, at] for at, flag in enumerate(self.held)], 1)


def through_a_view(self, x):
    flags = torch.zeros(3)
    flags[1] = self.held[0]
    return x if flags.sum() > 0 else -x


def cached_on_first_use(self, x):
    self.flags = self.flags if "flags" in vars(self) else self.held > 0
    self.last = x if self.flags[0] else -x
    return self.last


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        *((by_column, kind) for kind in ("attribute", "parameter")),
        (through_a_view, "buffer"),
        slow(lambda self, x: x if (self.held.type_as(x) * x.new_ones(3)).sum() > 2 else -x, "buffer"),
        slow(cached_on_first_use, "buffer"),
        slow(lambda self, x: [self.layers[at](x) for at in self.held.tolist()], "buffer"),
        slow(lambda self, x: [x[:, at] for at in self.held.nonzero()[:, 0]], "buffer"),
        slow(lambda self, x: sum(x * at for at in range(self.held.sum().item() + 1)), "parameter"),
        slow(lambda self, x: x * {2: 5.0}[int(self.held.sum())], "buffer"),
        slow(lambda self, x: x if self.held.float().mean().item() > 0.7 else -x, "buffer"),
        slow(lambda self, x: x if np.all(self.held.numpy()) or 7 in self.held else -x, "buffer"),
    ],
)
def test_a_read_of_a_constant_exports(function, kind):
    model = holding(function, tensor([1, 0, 1]), kind)
    program = recexport.export(model, (randn(4, 3),))
    assert_same(program(x := randn(7, 3)), model(x))


@pytest.mark.parametrize("is_computed_with", [False, True])
def test_an_update_may_change_anything_but_what_was_read(is_computed_with, tmp_path):
    def function(self, x):
        assert self.scale > 0
        x = x * self.scale.item() if self.held[0] > 0 else x
        return x + self.held if is_computed_with else x

    model, x = holding(function, tensor([1.0, 0, 1])), randn(5, 3)
    recexport.export(model, (x,)).save(tmp_path / "model.pt2")
    program = recexport.load(tmp_path / "model.pt2")
    model.scale.data.fill_(3)
    program.update(weights=model.state_dict())
    assert_same(program(x), model(x))
    with pytest.raises(recexport.InputError, match=r"test_constant_reads.py:\d+.* from 'held'.*export again"):
        program.update(weights=model.state_dict() | {"held": -model.held})
    assert_same(program(x), model(x))


def test_a_tensor_that_torch_reads_without_a_trace_cannot_go_stale():
    model = holding(lambda self, x: x * self.held + self.held.tolist()[0], tensor([1.0, 2, 3]), "attribute")
    with pytest.raises(recexport.InputError, match="would go stale"):
        recexport.export(model, (randn(4, 3),)).update(weights={"held": torch.zeros(3)})


def written_from_an_input(self, x):
    flags = torch.zeros(3)
    flags[0] = x.sum()
    return x if flags.sum() < 100 else -x


def replaced(self, x):
    self.held = self.held + 1
    return x if self.held < 100 else -x


def added_to_afterwards(self, x):
    x = x if self.held < 100 else -x
    self.held += 1
    return x


def given_other_data(self, x):
    x = x if self.held < 100 else -x
    self.held.data = self.held + 1
    return x


def made_in_the_first_call(self, x):
    self.steps = self.steps.add_(1) if "steps" in vars(self) else torch.zeros(())
    return x if self.steps < 100 else -x


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (written_from_an_input, "buffer", "depends on data"),
        (lambda self, x: x if torch.rand(()) < 0.999 else -x, "buffer", "depends on data"),
        (replaced, "buffer", "leaves state"),
        slow(replaced, "attribute", "leaves state"),
        slow(made_in_the_first_call, "buffer", "leaves state"),
        slow(added_to_afterwards, "buffer", "each call would change"),
        slow(given_other_data, "buffer", "each call would change"),
    ],
)
def test_what_is_not_constant_is_still_refused(function, kind, message):
    model = holding(function, tensor(0), kind)
    with pytest.raises(recexport.ExportError, match=message):
        recexport.export(model, (randn(4, 3),))
    assert model.held == 0


class CachesAFlag(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.bias, self.is_open = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3)), None
        self.is_used = tensor([True, False])

    def forward(self, x):
        if self.is_open is None:
            self.is_open = self.gate.detach() > 0
        return (x * self.gate if self.is_open[0] and self.is_used[0] else x) + self.bias


def test_what_a_read_was_cached_from_cannot_change():
    model, x = CachesAFlag(), randn(4, 3)
    model(x)
    program = recexport.export(model, (x,))
    model.bias.data.add_(1)
    program.update(weights=model.state_dict())
    assert_same(program(x), model(x))
    with pytest.raises(recexport.InputError, match=r"the value read in .* from 'gate'"):
        program.update(weights={"gate": -model.gate})
