"""An update never leaves a cache stale that the model filled before export, and other constants do not hinder it."""

import functools
import types

import pytest
import torch
from torch import nn
from torch.nn.functional import normalize

import recexport

IDS = torch.tensor([3, 0, 19, 7])


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.out, self.unused_head = nn.Embedding(20, 8), nn.Linear(8, 1), nn.Linear(8, 3)

    def prepare(self):
        self(IDS)

    def forward(self, ids):
        return self.out(self.rows(ids))


class OnFirstUse(Base):
    final = None

    def rows(self, ids):
        if self.final is None:
            self.final = normalize(self.table.weight)
        return self.final[ids]


class AlsoRead(Base):
    is_stale = True

    def propagate(self):
        layers = [self.table.weight]
        layers.append(layers[-1].roll(1, 0))
        return sum(layers)

    def rows(self, ids):
        if self.is_stale:
            mixed = self.propagate()
            self.final, self.is_stale = mixed.to(self.out.weight.dtype), False
        return self.final[ids] * self.table(ids)


class InADict(Base):
    def __init__(self):
        super().__init__()
        self.memo = {}

    def rows(self, ids):
        if "rows" not in self.memo:
            self.memo["rows"] = self.table.weight * 2
        return self.memo["rows"][ids] + self.table(ids)


class Property(Base):
    @functools.cached_property
    def final(self):
        return self.table.weight.tanh()

    def rows(self, ids):
        return self.final[ids] + self.table(ids)


class Refreshed(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("index", torch.zeros(20, 8), persistent=False)

    def prepare(self):
        self.index.copy_(self.table.weight * 3)

    def rows(self, ids):
        return self.index[ids]


class ByAScript(Refreshed):
    def prepare(self):
        next(self.buffers()).copy_(self.table.weight * 3)


class Neighbours(Base):
    def prepare(self):
        self.held = types.SimpleNamespace(nearest=(self.table.weight @ self.table.weight.T).argmin(1))

    def rows(self, ids):
        return self.table(self.held.nearest[ids])


class Number(Base):
    def __init__(self):
        super().__init__()
        self.log_scale, self.loss = nn.Parameter(torch.randn(())), 0.0

    def prepare(self):
        self.scale = self.log_scale.exp().item()

    def training_step(self, ids):
        self.loss = self.unused_head(self.table(ids)).sum().item()

    def rows(self, ids):
        return self.table(ids) * self.scale


class Constants(Base):
    """A table of positions from the constructor, and a mask and a ramp from the first call."""

    def __init__(self):
        super().__init__()
        self.register_buffer("waves", torch.arange(240.0).view(30, 8).sin(), persistent=False)
        self.mask = None

    def rows(self, ids):
        if self.mask is None:
            self.mask = torch.ones(20, 8, device=self.table.weight.device).tril()
            self.ramp = torch.arange(20)
        return (self.table(self.ramp[ids]) + self.waves[ids]) * self.mask[ids] * torch.tensor([0.3] * 8)


class Moved(Base):
    def __init__(self):
        super().__init__()
        self.ramp = torch.linspace(2, 3, 160).view(20, 8)
        self.other = self.ramp.sqrt()

    def rows(self, ids):
        rows = self.table(ids)
        self.ramp = self.ramp.to(ids.device)
        self.other = self.other.type_as(rows).contiguous()
        return rows + self.ramp[ids] + self.other[ids]


class Positions(Base):
    """Tables that methods build from their arguments."""

    def prepare(self):
        self.extend(20, 8)

    def extend(self, length, dim):
        self.waves = (torch.arange(length)[:, None] / 100 ** (torch.arange(dim) / dim)).sin()

    def set_slopes(self, length):
        self.slopes = torch.arange(length)[:, None] * -0.3

    def __init__(self):
        super().__init__()
        self.set_slopes(20)
        self.noise = torch.empty(20, 8)
        nn.init.normal_(self.noise, generator=torch.Generator().manual_seed(0))
        del self.unused_head

    def rows(self, ids):
        return self.table(ids) + self.waves[ids] + self.slopes[ids] + self.noise[ids]


class Statistics(Base):
    """A number that `forward` does not read, and one that no tensor decides."""

    def prepare(self):
        self.log()
        self.scale = self.out.in_features**-0.5

    def log(self):
        self.norm = self.table.weight.norm().item()

    def rows(self, ids):
        return self.table(ids) * self.scale


class Indexed(Base):
    def __init__(self):
        super().__init__()
        self.items = None
        del self.unused_head

    def forward(self, ids):
        return self.table(ids) @ self.items.T


class WithASetter(Indexed):
    def index(this, vectors):
        this.items = vectors.contiguous()


class Allocated(Indexed):
    def __init__(self):
        super().__init__()
        self.items = torch.zeros(20, 8)


class Frozen(Base):
    def prepare(self):
        self.norm = self.table.weight.norm().item()

    def rows(self, ids):
        return self.table(ids) / self.norm


def prepared(kind):
    with torch.no_grad():
        (model := kind().eval()).prepare()
    return model


def both(model, tmp_path):
    (fast := recexport.export(model, (IDS,)).compile()).save(tmp_path / "model.pt2")
    return fast, recexport.Predictor(tmp_path / "model.pt2")


def assert_serves(served, model):
    got = served.predict({"ids": IDS.numpy()})["output"]
    torch.testing.assert_close(torch.from_numpy(got), model(IDS))


@pytest.mark.parametrize("kind", [OnFirstUse, AlsoRead, InADict, Property, Refreshed, ByAScript, Neighbours])
def test_a_cache_is_not_left_stale(kind, tmp_path):
    old, new = prepared(kind), prepared(kind)
    fast, predictor = both(old, tmp_path)
    for served in (fast, predictor):
        with pytest.raises(recexport.InputError, match="would go stale"):
            served.update(weights=new.state_dict())
        with pytest.raises(recexport.InputError, match=r"computed from 'table\.weight' before export"):
            served.update(weights={"table.weight": new.table.weight, "out.bias": new.out.bias})
        with pytest.raises(recexport.InputError, match=r"would go stale|no table"):
            served.update(rows={"table": ([1], torch.ones(1, 8))})
        old.out.reset_parameters()  # which the cache does not depend on
        served.update(weights=old.state_dict())
        assert_serves(served, old)
    for served in (fast, predictor):
        served.update(weights=new.state_dict() | recexport.export(new, (IDS,)).weights())
        assert_serves(served, new)
        with pytest.raises(recexport.InputError, match="would go stale"):
            served.update(weights=old.state_dict())


def test_a_cached_number_is_not_left_stale(tmp_path):
    old, new = prepared(Number), prepared(Number)
    for served in both(old, tmp_path):
        with pytest.raises(recexport.InputError, match="'scale' may have been computed from 'log_scale'"):
            served.update(weights=new.state_dict())
        served.update(weights=new.state_dict() | {"log_scale": old.log_scale})


@pytest.mark.parametrize(
    ("kind", "fill"),
    [
        (Indexed, lambda model, rows: setattr(model, "items", normalize(rows[1:]))),
        (WithASetter, lambda model, rows: model.index(normalize(rows[:5]))),
        (Allocated, lambda model, rows: model.items.copy_(rows * 2)),
    ],
)
def test_a_cache_from_outside_must_be_passed_too(kind, fill, tmp_path):
    old, new = kind().eval(), kind().eval()
    for model in (old, new):
        fill(model, model.table.weight.detach())
    for served in both(old, tmp_path):
        with pytest.raises(recexport.InputError, match="'items' may have been computed from"):
            served.update(weights=new.state_dict())
        served.update(weights=new.state_dict() | {"items": new.items})
        assert_serves(served, new)
        new.table.reset_parameters()
        served.update(weights=new.state_dict() | {"items": new.items})  # unchanged
        assert_serves(served, new)


def test_a_number_from_a_weight_that_is_also_read_is_not_left_stale(tmp_path):
    old, new = prepared(Frozen), prepared(Frozen)
    for served in both(old, tmp_path):
        with pytest.raises(recexport.InputError, match=r"'norm' may have been computed from 'table\.weight'"):
            served.update(weights=new.state_dict())
        old.out.reset_parameters()
        served.update(weights=old.state_dict())
        assert_serves(served, old)


@pytest.mark.parametrize("kind", [Constants, Moved, Positions, Statistics])
def test_constants_and_an_unused_head_are_no_obstacle(kind, tmp_path):
    for served in both(prepared(kind), tmp_path):
        served.update(weights=(new := prepared(kind)).state_dict())
        assert_serves(served, new)
