"""What cannot be captured is an error that names the user's module and line, and leaves everything as it was."""

import inspect
import threading

import pytest
import torch
from batches import WIDTH, Requests, assert_same
from models import Apply, bag_collection, dlrm, pooled, quantized
from torch import nn
from torch.fx.experimental import _config as shape_config
from torchrec import KeyedJaggedTensor

import recexport
from recexport.capture.substitution import SUBSTITUTIONS


@torch.library.custom_op("tests::without_fake", mutates_args=())
def without_fake(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@torch.library.custom_op("tests::with_fake", mutates_args=())
def with_fake(x: torch.Tensor) -> torch.Tensor:
    return x + 1


with_fake.register_fake(torch.empty_like)


def branches_on_a_value(self, dense, kjt):
    return dense if dense.sum() > 0 else -dense


def branches_on_the_batch_size(self, dense, kjt):
    return dense if dense.size(0) < 100 else -dense


def branches_on_one_sample(self, dense, kjt):
    return dense if dense.size(0) == 1 else dense - dense.mean(0)


def singles_out_one_size(self, dense, kjt):
    return dense if dense.size(0) == 777 else -dense


def branches_on_no_ids(self, dense, kjt):
    return dense if kjt.values().numel() == 0 else -dense


def loops_over_samples(self, dense, kjt):
    return [dense[row] for row in range(len(dense))]


def lists_the_bags(self, dense, kjt):
    return kjt["item"].to_dense()


def fixes_the_id_count(self, dense, kjt):
    return torch.zeros(int(kjt.values().numel()))


def calls_an_operator_without_a_fake(self, dense, kjt):
    return without_fake(dense)


class Unlisted(nn.Module):
    def forward(self, dense, kjt):
        return torch.ops.fbgemm.FloatToFused8BitRowwiseQuantized(dense)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (branches_on_a_value, "depends on data"),
        (branches_on_the_batch_size, r"holds only while dense.size\(0\) < 100"),
        (branches_on_one_sample, r"holds only while .*dense.size\(0\)"),
        (singles_out_one_size, r"holds only while Ne\(dense.size\(0\), 777"),
        (branches_on_no_ids, r"holds only while .*kjt_values.size\(0\)"),
        (loops_over_samples, r"specialises dense.size\(0\)"),
        (lists_the_bags, r"specialises kjt_lengths.size\(1\)"),
        (fixes_the_id_count, r"specialises kjt_values.size\(0\)"),
        (calls_an_operator_without_a_fake, "operator tests::without_fake is unknown"),
        (Unlisted.forward, "fbgemm::FloatToFused8BitRowwiseQuantized"),
    ],
)
def test_the_error_gives_the_module_the_line_and_a_hint(function, message, capsys):
    inner = Unlisted() if function is Unlisted.forward else Apply(function)
    model = Apply(lambda self, dense, kjt: self.inner(dense, kjt), inner=inner)
    with pytest.raises(recexport.ExportError, match=message) as caught:
        recexport.export(model, Requests().example())
    what, where, hint = str(caught.value).splitlines()
    assert f"{type(inner).__name__} (inner), {__file__}:{inspect.getsourcelines(function)[1] + 1}: return" in where
    assert hint.startswith("  Hint: ") and len(what) < 300
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.BatchNorm1d(WIDTH), "would change the model's layer.running_mean"),
        (nn.Dropout(), "dropout is in training mode"),
        (nn.Linear(WIDTH, 1, device="meta"), "layer.weight is on the meta device"),
    ],
)
def test_a_model_that_is_not_ready_to_serve(layer, message):
    model = Apply(lambda self, dense, kjt: self.layer(dense), layer=layer)
    before = {name: value.clone() for name, value in model.named_buffers()}
    with pytest.raises(recexport.ExportError, match=message) as caught:
        recexport.export(model, Requests().example())
    assert f"{type(layer).__name__} (layer)" in str(caught.value)
    assert_same(dict(model.named_buffers()), before)


def test_an_operator_of_the_users_runs_but_is_not_portable():
    program = recexport.export(Apply(lambda self, dense, kjt: with_fake(dense)), (example := Requests().example()))
    assert_same(program.compile()(*example), example[0] + 1)
    with pytest.raises(recexport.ExportError, match="tests::with_fake does not ship with torch"):
        program.portable()


def state_of_the_world(model, kjt):
    functions = [
        (found := getattr(entry.owner, entry.name), getattr(found, "__code__", None)) for entry in SUBSTITUTIONS
    ]
    modules = [
        {name: id(value) for name, value in (vars(module) | module._buffers).items()} for module in model.modules()
    ]
    settings = shape_config.get_config_copy(), torch.backends.mha.get_fastpath_enabled(), torch.is_grad_enabled()
    return functions, modules, settings, dict(vars(kjt)), dict(vars(KeyedJaggedTensor))


@pytest.mark.parametrize("fails", [False, True])
def test_export_leaves_everything_as_it_was(fails):
    def forward(self, dense, kjt):
        self.last = self.model(dense, kjt)
        return self.last.item() if fails else self.last

    model, (dense, kjt) = Apply(forward, model=quantized(dlrm(), {"item_table": torch.quint4x2})), Requests().example()
    recexport.export(pooled(bag_collection()), Requests().example())
    before = state_of_the_world(model, kjt)
    if fails:
        with pytest.raises(recexport.ExportError):
            recexport.export(model, (dense, kjt))
    else:
        recexport.export(model, (dense, kjt))
    assert state_of_the_world(model, kjt) == before


def test_other_threads_keep_torchrecs_own_behaviour():
    found = []
    with recexport.enabled():
        other = threading.Thread(target=lambda: found.append(Requests().example()[1].sync().length_per_key_or_none()))
        other.start(), other.join()
        found.append(Requests().example()[1].sync().length_per_key_or_none())
    assert [cached is not None for cached in found] == [True, False]
