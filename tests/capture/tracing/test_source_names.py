"""A table, feature, module or weight may have any name that torch lets it have."""

import pytest
import torch
from batches import assert_same
from routes import Forward, check_routes
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

import recexport

NAMES = ["class", "class_", '")+print("', "a b", "a_b", "'{x}\n\\", "用户", "\uff46", "0", "meta"]


class Named(nn.Module):
    """Each name is a table's, a feature's, a layer's, a parameter's, a plain tensor's and a result's."""

    def __init__(self):
        super().__init__()
        tables = [EmbeddingBagConfig(9, 2, name, feature_names=[f"{name}.id"]) for name in NAMES]
        self.sparse, self.holder = EmbeddingBagCollection(tables), nn.Module()
        for name in NAMES:
            self.add_module(name, layer := nn.Linear(2, 2))
            setattr(layer, name, torch.tensor([1.0, 0.0]))
            self.holder.register_parameter(name, nn.Parameter(torch.rand(2)))

    def forward(self, kjt):
        pooled, layers = self.sparse(kjt), self._modules
        return {
            name: layers[name](pooled[f"{name}.id"]) * getattr(layers[name], name) + getattr(self.holder, name)
            for name in NAMES
        }


def request(batch):
    lengths = torch.randint(3, (batch * len(NAMES),))
    keys = [f"{name}.id" for name in NAMES]
    return (KeyedJaggedTensor(keys, torch.randint(9, (int(lengths.sum()),)), lengths=lengths),)


@pytest.mark.exhaustive
def test_any_name_works_on_every_route_and_in_an_update(tmp_path):
    model, other, (kjt,) = Named().eval(), Named().eval(), request(5)
    program = check_routes(model, request(3), [(kjt,)], tmp_path)
    program.portable().save(tmp_path / "portable.pt2")
    for exported in (program.exported_program, torch.export.load(tmp_path / "portable.pt2")):
        assert_same(list(exported.module()(*program.flatten(kjt))), list(model(kjt).values()))
    loaded, predictor = recexport.load(tmp_path / "compiled.pt2"), recexport.Predictor(tmp_path / "compiled.pt2")
    model.load_state_dict(other.state_dict())
    model.sparse.embedding_bags["class"].weight.data.fill_(3)
    for served in (loaded, predictor):
        served.update(weights=other.state_dict())
        served.update(tables={"class": torch.full((9, 2), 3.0)})
    assert_same(loaded(kjt), model(kjt))
    flat = {port["name"]: each.numpy() for port, each in zip(loaded.schema["inputs"], loaded.flatten(kjt))}
    assert_same([torch.from_numpy(each) for each in predictor.predict(flat).values()], list(model(kjt).values()))


def test_a_layer_may_be_named_as_a_keyword():
    model, x = nn.Sequential(), torch.rand(3, 2)
    model.add_module("class", nn.Linear(2, 2))
    program = recexport.export(model, (x,))
    model[0].bias.data += 1
    program.update(weights=model.state_dict())
    assert_same(program.exported_program.module()(x)[0], model(x))


def test_a_plain_tensor_is_updated_by_the_name_that_the_model_gives_it():
    program = recexport.export(Forward(lambda self, x: x @ self.graph, graph=torch.eye(2)), (x := torch.rand(3, 2),))
    program.update(weights={"graph": 2 * torch.eye(2)})
    assert_same(program.exported_program.module()(x)[0], 2 * x)
