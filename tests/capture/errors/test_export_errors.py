"""What cannot be captured is an error that names the user's module and line, and leaves everything as it was."""

import inspect
import threading

import pytest
import torch
from batches import WIDTH, Requests, assert_same
from models import Apply, bag_collection, dlrm, pooled, quantized
from routes import Forward
from torch import nn
from torch._export.serde import serialize
from torch.fx.experimental import _config as shape_config
from torchrec import KeyedJaggedTensor

import recexport
from recexport.capture.tracing.substitution import SUBSTITUTIONS


@torch.library.custom_op("tests::without_fake", mutates_args=())
def without_fake(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@torch.library.custom_op("tests::with_fake", mutates_args=())
def with_fake(x: torch.Tensor) -> torch.Tensor:
    return x + 1


with_fake.register_fake(torch.empty_like)


def branches_on_a_value(self, dense, kjt):
    return dense if dense.sum() > 0 else -dense


def indexes_in_a_loop_over_samples(self, dense, kjt):
    return torch.stack([dense[at] * length for at, length in enumerate(kjt.lengths().view(len(kjt.keys()), -1)[0])])


def loops_over_samples(self, dense, kjt):
    return [dense[row] for row in range(len(dense))]


def lists_the_bags(self, dense, kjt):
    return kjt["item"].to_dense()


def fixes_the_id_count(self, dense, kjt):
    return torch.tensor([0.0 for _ in range(kjt.values().numel())])


def branches_on_the_longest_bag(self, dense, kjt):
    return dense if int(kjt.lengths().max()) > 1 else -dense


def branches_on_a_count(self, dense, kjt):
    return dense if kjt["item"].values().numel() else -dense


def multiplies_a_sparse_tensor(self, dense, kjt):
    return torch.sparse.mm(dense.to_sparse(), dense.T)


def makes_a_nested_tensor(self, dense, kjt):
    return torch.nested.nested_tensor_from_jagged(kjt.values(), kjt.offsets()).to_padded_tensor(0, (9, 9))


def calls_an_operator_without_a_fake(self, dense, kjt):
    return without_fake(dense)


class Unlisted(nn.Module):
    def forward(self, dense, kjt):
        return torch.ops.fbgemm.FloatToFused8BitRowwiseQuantized(dense)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (branches_on_a_value, "depends on data"),
        (branches_on_the_longest_bag, "depends on data"),
        (branches_on_a_count, "depends on data"),
        (multiplies_a_sparse_tensor, "computes with a sparse tensor"),
        (makes_a_nested_tensor, "computes with a nested tensor"),
        (loops_over_samples, r"specialises dense.size\(0\)"),
        (indexes_in_a_loop_over_samples, r"specialises (dense|kjt_lengths).size"),
        (lists_the_bags, r"specialises kjt_lengths.size\(1\)"),
        (fixes_the_id_count, r"specialises kjt_values.size\(0\)"),
        (calls_an_operator_without_a_fake, "operator tests::without_fake is unknown"),
        (Unlisted.forward, "fbgemm::FloatToFused8BitRowwiseQuantized"),
    ],
)
def test_the_error_gives_the_module_the_line_and_a_hint(function, message, capsys):
    inner = Unlisted() if function is Unlisted.forward else Apply(function)
    model = Apply(lambda self, dense, kjt: self.inner(dense, kjt), inner=inner)
    example, _ = Requests().example(), capsys.readouterr()  # TorchRec's first batch logs a warning
    with pytest.raises(recexport.ExportError, match=message) as caught:
        recexport.export(model, example)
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


def sign_by_branch(self, x):
    return x if x.sum() > 0 else -x


def sign_by_cond(self, x):
    return torch.cond(x.sum() > 0, torch.clone, torch.neg, (x,))


def by_sparse_product(self, x):
    return torch.sparse.mm(self.links, x.T).T


def by_index_add(self, x):
    return torch.zeros_like(x).index_add(1, self.indices[0], x[:, self.indices[1]] * self.values)


def layers(change=lambda layer: layer):
    torch.manual_seed(0)
    return Forward(lambda self, x: self.layer(x), layer=change(nn.Sequential(nn.Linear(4, 2))))


def with_links(function, *names):
    links = torch.eye(4).roll(1, 0).to_sparse() * 2
    model, parts = Forward(function), {"links": links, "indices": links.indices(), "values": links.values()}
    for name in names:
        model.register_buffer(name, parts[name])
    return model


def by_compile(model, x):
    return torch.compile(model, backend="recexport")


def exporting(other):
    return lambda model, x: recexport.export(other(), (x,))


def quantized_dynamically(layer):
    return torch.ao.quantization.quantize_dynamic(layer, {nn.Linear})


@pytest.mark.parametrize(
    ("make", "hint", "follow"),
    [
        (lambda: Forward(sign_by_branch), "torch.cond", exporting(lambda: Forward(sign_by_cond))),
        (lambda: Forward(sign_by_branch), "torch.compile", by_compile),
        (
            lambda: with_links(by_sparse_product, "links"),
            "index_add",
            exporting(lambda: with_links(by_index_add, "indices", "values")),
        ),
        (lambda: with_links(by_sparse_product, "links"), "torch.compile", by_compile),
        (lambda: layers(torch.jit.script), "as it was before torch.jit.script", exporting(layers)),
        (
            lambda: layers(quantized_dynamically),
            'export the float model, and call compile(precision="int8")',
            lambda model, x: recexport.export(layers(), (x,)).compile(precision="int8"),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@torch.no_grad()
def test_a_hint_works_when_it_is_followed(make, hint, follow):
    model, x = make(), torch.rand(3, 4)
    with pytest.raises(recexport.ExportError) as caught:
        recexport.export(model, (x,))
    _, where, said = str(caught.value).splitlines()
    assert type(caught.value) is recexport.ExportError and ".py:" in where and hint in said
    run = follow(model, x)
    for request in (torch.rand(5, 4), -torch.rand(2, 4)):
        assert_same(run(request), model(request), atol=0.03)


def test_a_size_that_never_varies_may_be_declared_static():
    model, x = Forward(lambda self, x: torch.stack([row.cumsum(0) for row in x])), torch.rand(3, 4)
    with pytest.raises(recexport.ExportError, match=r"Dim\.STATIC"):
        recexport.export(model, (x,))
    assert_same(recexport.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.STATIC},))(x), model(x))


@pytest.mark.parametrize(
    "make", [torch.Tensor.to_sparse, lambda x: torch.nested.as_nested_tensor(x, layout=torch.jagged)]
)
def test_an_input_that_is_no_plain_tensor(make):
    with pytest.raises(recexport.ExportError, match=r"args_0 is a (sparse|nested) tensor"):
        recexport.export(Forward(lambda self, x: x * 2), (make(torch.rand(3, 4)),))


def test_a_rounded_size_is_saved_and_a_failure_to_save_is_an_export_error(tmp_path, monkeypatch):
    program = recexport.export(Forward(lambda self, x: x.new_ones(round(x.size(0) / 3))), (torch.rand(7),))
    program.save(tmp_path / "model.pt2")
    assert recexport.load(tmp_path / "model.pt2")(torch.rand(11)).shape == (4,)
    monkeypatch.setattr(serialize, "_SYM_OPS", serialize._SYM_OPS - {round})
    with pytest.raises(recexport.ExportError, match=r"(?s)saving the graph failed.*save_torchscript"):
        program.save(tmp_path / "other.pt2")
    program.save_torchscript(tmp_path / "model.pt")
    assert torch.jit.load(tmp_path / "model.pt")(torch.rand(11))[0].shape == (4,)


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
