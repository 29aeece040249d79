"""`dynamic_shapes`, in each of torch's forms."""

import dataclasses

import pytest
import torch
from batches import Requests, assert_same
from models import dlrm
from torch import nn, randn
from torch.export import AdditionalInputs, Dim, ShapesCollection

import recexport

BOTH = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}


@dataclasses.dataclass
class Pair:
    steps: torch.Tensor
    mask: torch.Tensor


class Masked(nn.Module):
    def forward(self, pair, *rest, **named):
        return (pair.steps * pair.mask).sum(1) + rest[0].sum(1) + named["last"].sum(1)


def call(batch, steps):
    return (Pair(randn(batch, steps), randn(batch, steps)), randn(batch, steps)), {"last": randn(batch, steps)}


def collection(args, kwargs):
    shapes = ShapesCollection()
    for tensor in (args[0].steps, args[0].mask, args[1], kwargs["last"]):
        shapes[tensor] = BOTH
    return shapes


def other_examples(args, kwargs):
    others = AdditionalInputs()
    others.add(*call(4, 2))
    return others


NAMED = (Dim("samples"), Dim("steps"))
FORMS = {
    "as torch nests it": lambda *_: {"pair": [BOTH, BOTH], "rest": (BOTH,), "named": {"last": BOTH}},
    "by position": lambda *_: ([NAMED, NAMED], (NAMED,), NAMED),
    "by field": lambda *_: {"pair": Pair(BOTH, BOTH), "args_1": {0: Dim.AUTO, -1: Dim.AUTO}, "last": list(NAMED)},
    "ShapesCollection": collection,
    "AdditionalInputs": other_examples,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_takes_effect(form):
    args, kwargs = call(4, 6)
    program = recexport.export(Masked(), args, kwargs, dynamic_shapes=FORMS[form](args, kwargs))
    for sizes in ((1, 1), (7, 3)):
        args, kwargs = call(*sizes)
        assert_same(program(*args, **kwargs), Masked()(*args, **kwargs))


class Joined(nn.Module):
    def forward(self, a, b, scale=2):
        return torch.cat([a, b]) * scale


def test_names_bounds_and_derived_dims_are_required():
    size = Dim("size", min=3, max=9)
    program = recexport.export(Joined(), (randn(9), randn(4)), dynamic_shapes=({0: 2 * size + 1}, {0: size}))
    assert program(randn(7), randn(3)).shape == (10,)
    for sizes in ((5, 2), (21, 10), (8, 4), (9, 5)):
        with pytest.raises(recexport.InputError):
            program(*map(randn, sizes))


def test_a_bound_on_a_jagged_batch():
    example = Requests().draw(4)
    given = {"sparse_features": [{0: Dim.DYNAMIC}, None, {0: 3 * Dim("batch", max=5)}, None, None, None]}
    program = recexport.export(dlrm(), example, dynamic_shapes=given)
    assert program._schema.sizes["batch"] == [1, 5]
    recexport.export(dlrm(), example, dynamic_shapes=recexport.dynamic_shapes(dlrm(), example))(*Requests().draw(9))


def stray():
    shapes = ShapesCollection()
    shapes[randn(3)] = {0: Dim.DYNAMIC}
    return shapes


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"c": {0: Dim.DYNAMIC}}, r"names 'c', which is not among \['a', 'b', 'scale'\]"),
        ({"a": {1: Dim.DYNAMIC}}, "names dimension 1, but the tensor has 1"),
        ({"a": Dim.DYNAMIC}, "an entry for each dimension"),
        ({"a": {0: "batch"}}, "must be a Dim"),
        ({"a": (5,)}, "is 5, but the example has 3"),
        ({"a": {0: Dim("n", max=2)}}, "but in the example"),
        ({"a": {0: Dim("n")}, "b": {0: Dim("n")}}, "but in the example"),
        ({"scale": Dim.DYNAMIC}, "is for a value that is no tensor"),
        ((None,) * 4, "has 4 entries"),
        (stray(), "holds a tensor that is not in the example"),
        ("a", "must be a dict or a tuple"),
    ],
)
def test_a_mistake_is_an_error(given, message):
    with pytest.raises(recexport.ExportError, match=message):
        recexport.export(Joined(), (randn(3), randn(4), 2), dynamic_shapes=given)
