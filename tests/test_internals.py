"""The private parts of torch and TorchRec that plugin/internals.py and plugin/batch/jagged.py rely on."""

import json

import torch
from batches import Requests
from torch import nn
from torch.export import Dim
from torch.fx.experimental import symbolic_shapes

from recexport import internals
from recexport.batch.jagged import fields_of


class Probe(nn.Module):
    def __init__(self, look):
        super().__init__()
        self.look = look

    def forward(self, x):
        self.look(x)
        return x + 1


def trace(look, size=4):
    return torch.export.export(Probe(look), (torch.zeros(size),), dynamic_shapes=({0: Dim.AUTO},))


def test_a_size_of_1_stays_symbolic():
    sizes = []
    with internals.general_sizes():
        trace(lambda x: sizes.append((internals.is_fake(x), internals.expression_of(x.shape[0]))), size=1)
    assert sizes[0][0] and sizes[0][1].is_Symbol


def test_a_question_about_an_empty_tensor_is_a_guard_that_is_recorded():
    guards = []

    def ask(x):
        with internals.on_each_guard(x, guards.append):
            bool(x.shape[0] == 0)

    with internals.general_sizes(), internals.sizes_may_be_0():
        trace(ask)
    assert [(type(guard).__name__, guard.rhs) for guard in guards] == [("Unequality", 0)]


def test_cached_bounds_follow_a_range_that_narrows():
    lowest = []

    def narrow(x):
        size = internals.expression_of(x.shape[0])
        for least in (2, 3):
            torch._check(x.shape[0] >= least)
            lowest.append(symbolic_shapes.bound_sympy(size + 1).lower)
        lowest.append(symbolic_shapes.bound_sympy(size + 1, {size: internals.value_range(7, None)}).lower)

    with internals.general_sizes():
        trace(narrow)
    assert lowest == [3, 4, 8]


def test_each_export_runs_inside_our_scope():
    seen = []

    def without_grad(model, export):
        seen.append(type(model))
        with torch.no_grad():
            return export()

    with internals.around_export(without_grad):
        trace(lambda x: seen.append(torch.is_grad_enabled()))
    assert seen == [Probe, False]


def test_a_weights_description_reads_back():
    described = internals.tensor_metadata(torch.zeros(3, 2, dtype=torch.float16).t())
    entry = {"path_name": "weight_0", "is_param": False, "use_pickle": False, "tensor_meta": described}
    found = list(internals.saved_tensors(json.dumps({"config": {"w": entry}}).encode()))
    assert found == [("w", "weight_0", torch.float16, [2, 3], [3, 1], 0, torch.device("cpu"))]


def test_a_keyed_jagged_tensors_fields():
    _, kjt = Requests(weighted=True, vbe=True).example()
    offsets = kjt.offsets()
    keys, *tensors, strides, inverse = fields_of(kjt)
    assert list(map(id, tensors)) == list(map(id, (kjt.values(), kjt.weights(), kjt.lengths(), offsets)))
    assert (keys, strides.tolist(), inverse) == (kjt.keys(), kjt.stride_per_key_per_rank(), kjt.inverse_indices())
