"""`export` compares the program with the model."""

import collections
import ctypes

import pytest
import torch
from batches import KEYS, Requests
from models import MODELS, Apply, bag_collection, pooled, quantized
from natively import Function
from torch import nn
from torchrec import KeyedJaggedTensor

import recexport

X = torch.arange(12.0).view(3, 4) - 5


class SkipsInExport(nn.Module):
    def forward(self, x):
        return x if torch.compiler.is_exporting() else x.clamp(min=0.1)


class CountsInC(nn.Module):
    """Its state is where no snapshot finds it."""

    def __init__(self):
        super().__init__()
        self.calls = ctypes.c_int(0)

    def forward(self, x):
        self.calls.value += not torch.compiler.is_exporting()
        return x * max(self.calls.value, 1)


class Tower(nn.Module):
    def __init__(self, odd):
        super().__init__()
        self.unused, self.layers = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), odd, nn.Linear(4, 2))

    def forward(self, x):
        self.unused(x)
        return {"score": self.layers(x)}


def test_the_first_module_that_differs_is_named():
    with pytest.raises(recexport.ExportError, match=r"model's call on the example: output.score\[") as raised:
        recexport.export(Tower(SkipsInExport()).eval(), (X,))
    assert "Where: SkipsInExport (layers.1)" in str(raised.value)


def test_the_model_itself_is_named_if_its_parts_agree():
    model = Apply(
        lambda self, dense, kjt: self.bags(kjt).values() + torch.compiler.is_exporting(), bags=bag_collection()
    )
    with pytest.raises(recexport.ExportError, match=r"Where: Apply \(the model\)"):
        recexport.export(model.eval(), Requests().example())


def test_a_second_call_that_differs_is_refused():
    with pytest.raises(recexport.ExportError, match="model's second call"):
        recexport.export(Tower(CountsInC()).eval(), (X,))


def test_another_shape_is_refused():
    class Model(nn.Module):
        def forward(self, x):
            return x[:, :2] if torch.compiler.is_exporting() else x

    with pytest.raises(recexport.ExportError, match=r"has shape \[3, 2\], not \[3, 4\]"):
        recexport.export(Model(), (X,))


def test_the_model_its_caches_and_its_inputs_stay_as_they_were():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.cache, self.mask = nn.Linear(4, 4), {}, None

        def forward(self, x):
            if self.mask is None:
                self.mask = self.cache["mask"] = torch.ones(4, 4).tril()
            return self.layer(x.mul_(2)) @ self.mask

    model, x = Model().eval(), X.clone()
    assert "Not compared" not in recexport.export(model, (x,)).explain()
    assert model.mask is None and model.cache == {} and torch.equal(x, X)
    assert not model.layer._forward_hooks and model.layer.weight.grad is None


def test_a_quantized_module_is_compared_in_the_examples_key_order():
    model, (dense, kjt) = quantized(pooled(bag_collection())), Requests().example()
    want = model(dense, other := kjt.permute([2, 0, 1]))
    program = recexport.export(model, (dense, kjt))
    assert "Not compared" not in program.explain()
    torch.testing.assert_close(program(dense, kjt), want)
    assert torch.equal(model(dense, other), want)


def test_an_example_with_ids_to_skip_is_not_given_to_the_model():
    kjt = KeyedJaggedTensor(list(KEYS), torch.tensor([1, 10**9, 2]), lengths=torch.ones(3, dtype=torch.int64))
    program = recexport.export(quantized(pooled(bag_collection())), (X[:1], kjt), on_bad_id="skip")
    assert "Not compared with the model, since on the example the program raises InputError" in program.explain()


@pytest.mark.parametrize("name", ["quantized_dlrm", "vbe_attention"])
def test_usual_models_are_compared(name):
    assert "Not compared" not in MODELS[name].export(MODELS[name].build()).explain()


def test_a_tie_excuses_no_other_place():
    class Model(nn.Module):
        def forward(self, x):
            scores = -x if torch.compiler.is_exporting() else x
            return scores.masked_fill(torch.arange(8) > 2, -torch.inf).topk(5).indices

    with pytest.raises(recexport.ExportError, match="differs from the model's call"):
        recexport.export(Model(), (torch.randn(3, 8),))


def test_an_encoder_is_compared_off_its_fast_path():
    """That takes a float mask for a Boolean one."""
    encoder = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model = Function(lambda self, x: self.encoder(x, self.bias), encoder=encoder, bias=torch.randn(5, 5)).eval()
    program = recexport.export(model, (x := torch.randn(3, 5, 8),))
    assert "Not compared" not in program.explain() and recexport.verify(program, model, (x,))
    torch.testing.assert_close(program(x), model(x))


def test_dicts_of_any_kind_are_left_as_they_were():
    class Frozen(dict):
        __setitem__ = update = clear = None

    model = Tower(nn.ReLU()).eval()
    model.counts, model.settings = collections.Counter(a=3), Frozen(b=1)
    program = recexport.export(model, (X,))
    assert "Not compared" not in program.explain() and recexport.verify(program, model, (X,))
    assert model.counts == {"a": 3}
