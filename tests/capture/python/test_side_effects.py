"""What a forward does besides computing its result: writes to its batch, state, copies, and fields that it ignores."""

import collections
import dataclasses
import types

import numpy as np
import pytest
import torch
from batches import KEYS, Requests, assert_same
from models import Apply, bag_collection, each_way
from routes import Forward, check_routes, copied
from torch import nn, randn
from torchrec import KeyedJaggedTensor

import recexport


def clips_a_feature(kjt):
    kjt["item"].values().clamp_(max=9)
    return kjt


def hashes_by_dict(kjt):
    ids = kjt.to_dict()["tags"].values()
    ids %= 7
    return kjt


def masks_a_split(kjt):
    weights = kjt.split([1, 2])[1].weights()
    weights[weights > 0.5] = 0
    return kjt


def writes_under_a_part(kjt):
    first = kjt.split([3])[0].split([2, 1])[0]
    kjt.values().remainder_(5)
    return type(kjt).concat([first, kjt.permute([2])])


def writes_to_a_permuted_copy(kjt):
    kjt.permute([0, 1, 2]).values().zero_()
    return kjt


WRITES = [clips_a_feature, hashes_by_dict, masks_a_split, writes_under_a_part, writes_to_a_permuted_copy]


def writing(write):
    return Apply(lambda self, dense, kjt: self.bags(write(kjt)).values(), bags=bag_collection(weighted=True)).eval()


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_part_of_the_batch_reaches_the_whole(write, tmp_path):
    requests = Requests(weighted=True)
    check_routes(writing(write), requests.example(), list(requests.edges()), tmp_path)


@pytest.mark.parametrize("write", WRITES[:3])
@torch.no_grad()
def test_so_it_does_under_torchs_own_entry_points(write):
    def fields(request):
        return request[1].values(), request[1].weights(), request[1].lengths()

    model, requests = writing(write), Requests(weighted=True)
    with recexport.enabled():
        shapes = recexport.dynamic_shapes(model, requests.example())
        exported = torch.export.export(model, requests.example(), dynamic_shapes=shapes).module()
        flat = Forward(lambda self, *parts: self.model(None, KeyedJaggedTensor(KEYS, *parts)), model=model)
        traced = torch.jit.trace(flat, fields(requests.example()), check_trace=False)
    assert_same(traced(*fields(requests.draw(5))), model(*requests.draw(5)))
    torch.compiler.reset()
    for run in (exported, torch.compile(model, backend="recexport")):
        assert_same(run(*requests.draw(5)), model(*requests.draw(5)))


def remembers_a_user(self, x):
    self.held["user"] = self.held.get("user", x.sum(0))
    return x + self.held["user"]


def keeps_a_window(self, x):
    self.window.append(x.mean())
    return x - self.window[0]


def counts_in_an_object(self, x):
    self.clock.steps += 1
    return x / self.clock.steps


def warms_up(self, x):
    self.steps += 1
    return x if self.steps < 1000 else x.relu()


def alternates(self, x):
    self.is_odd = not getattr(self, "is_odd", False)
    return x if self.is_odd else -x


def stateful(function):
    clock = types.SimpleNamespace(steps=0)
    return Forward(function, held={}, window=collections.deque(maxlen=3), clock=clock, steps=0, layer=nn.Linear(4, 4))


@pytest.mark.parametrize("function", [remembers_a_user, keeps_a_window, counts_in_an_object, warms_up, alternates])
def test_state_that_a_later_call_reads_is_refused(function):
    model = stateful(function)
    with pytest.raises(recexport.ExportError, match=r"(?s)leaves state in the model's .*\.py:.*torch.compile"):
        recexport.export(model, (randn(3, 4),))
    assert (model.held, list(model.window), model.clock.steps, model.steps) == ({}, [], 0, 0)
    compiled, eager = torch.compile(model, backend="recexport"), stateful(function)
    for x in randn(3, 2, 4):
        assert_same(compiled(x), eager(x))


def caches_a_mask(self, x):
    if "mask" not in self.held:
        self.held["mask"] = torch.ones(4, 4).tril()
    return x @ self.held["mask"]


def caches_a_product_of_weights(self, x):
    if not hasattr(self, "squared"):
        self.squared = self.layer.weight @ self.layer.weight
    return x @ self.squared


def only_stores(self, x):
    self.steps += 1
    self.last = self.layer(x)
    self.window.append(self.last)
    return self.last.relu()


@pytest.mark.parametrize("function", [caches_a_mask, caches_a_product_of_weights, only_stores])
def test_a_cached_constant_and_a_stored_value_export(function):
    model, x = stateful(function), randn(5, 4)
    assert_same(recexport.export(model, (randn(3, 4),))(x), model(x))


def test_a_result_that_was_cloned_has_its_own_memory():
    def function(self, x):
        weight, hidden = self.layer.weight, x.relu()
        parts = weight.unbind()[1], nn.functional.dropout(weight, 0.5, False), x.split(2, 1)[1], hidden.chunk(2, 1)[0]
        return hidden, *(part.clone() for part in (*parts, hidden, hidden, weight.t()))

    model, x = stateful(function), randn(3, 4)
    for run in each_way(recexport.export(model, (x,))):
        memory = [tensor.untyped_storage().data_ptr() for tensor in (*run(x), x, model.layer.weight)]
        assert len(set(memory)) == len(memory)


class Span:
    name = "ranking"


@dataclasses.dataclass
class Request:
    x: torch.Tensor
    scale: int
    request_id: str
    titles: list
    span: object

    def moved(self):
        return Request(self.x.to("cpu"), self.scale, "", [], self.span)


@pytest.mark.parametrize("kind", ["dataclass", "dict"])
def test_a_field_that_is_never_read_may_hold_anything(kind, tmp_path):
    def request(*fields):
        return Request(*fields) if kind == "dataclass" else vars(Request(*fields))

    def function(self, given):
        return given.moved().x * given.scale if kind == "dataclass" else given["x"] * given.get("scale")

    recexport.export(Forward(function), (request(randn(2), 3, "a", ["b"], Span()),)).save(tmp_path / "model.pt2")
    program, x = recexport.load(tmp_path / "model.pt2"), randn(5)
    assert_same(program(request(x, 3, "other", ["c", "d"], np.zeros(2))), x * 3)
    assert_same(program({"x": x, "scale": 3}), x * 3)
    with pytest.raises(recexport.InputError, match="scale was 3 at export"):
        program(request(x, 4, "a", ["b"], Span()))


@pytest.mark.parametrize("read", [lambda span: len(span.name), bool, lambda span: span])
def test_an_object_that_is_read_is_refused(read):
    model = Forward(lambda self, given: (given.x, read(given.span)))
    with pytest.raises(recexport.ExportError, match="is a Span, which a program cannot take"):
        recexport.export(model, (Request(randn(2), 3, "a", ["b"], Span()),))


def test_export_may_be_called_in_inference_mode():
    scale, x = torch.randn(4), randn(5, 4)
    with torch.inference_mode():
        program = recexport.export(Forward(lambda self, x: x * scale), (randn(3, 4),))
    assert_same(program(x), x * scale)


def test_a_forward_may_enter_inference_mode():
    @torch.inference_mode()
    def function(self, x):
        return self.layer(x.clone().relu_())[:, self.columns[0]]

    model, x = Forward(function, layer=nn.Linear(4, 4), columns=torch.tensor([[0, 2]])), randn(5, 4)
    for run in (recexport.export(model, (randn(3, 4),)), torch.compile(model, backend="recexport")):
        assert_same(run(*copied((x,))), model(x))
        assert not run(x).requires_grad and torch.is_grad_enabled()
