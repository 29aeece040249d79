"""`recexport.training.export` in one process. test_ranks.py has the sharded models."""

import subprocess
import sys
import textwrap

import pytest
import torch
import torch.distributed.checkpoint as dcp
from batches import KEYS, WIDTH, Requests
from models import DIM, MIXED, MODELS, Apply, Case, bag_collection, dlrm, pooled, quantized, table_configs
from paths import SUPPORT
from torch import nn
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torchrec import EmbeddingBagCollection, PoolingType
from torchrec.inference.modules import quantize_inference_model
from torchrec.models.dlrm import DLRM
from torchrec.modules.mc_modules import LFU_EvictionPolicy, MCHManagedCollisionModule

import recexport
from recexport import ExportError, training
from recexport.capture.distributed import checkpoint as distributed_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
CASE = MODELS["dlrm"]
EXAMPLE = Requests().example()


def on_meta(make):
    with torch.device("meta"):
        return make().eval()


def saved(state, folder):
    dcp.save(state, checkpoint_id=folder)
    return folder


def identity_of(model):
    parts = [(name, type(module), id(module)) for name, module in model.named_modules()]
    return parts, [(name, id(tensor)) for name, tensor in model.state_dict(keep_vars=True).items()]


@pytest.fixture
def checkpoint(tmp_path):
    return saved({"model": CASE.build().state_dict(), "optimizer": {"lr": torch.ones(1)}}, tmp_path / "checkpoint")


def test_checkpoint_to_a_quantized_file(checkpoint, tmp_path):
    model = on_meta(dlrm)
    before = identity_of(model)
    program = training.export(model, EXAMPLE, checkpoint=checkpoint, quantize=MIXED)
    assert identity_of(model) == before
    program.compile().save(tmp_path / "model.pt2")
    for run in (program, program.portable(), recexport.load(tmp_path / "model.pt2")):
        CASE.check(run, quantize(CASE.build(), MIXED))


def quantize(model, per_table):
    return quantize_inference_model(model, per_table_weight_dtype=per_table)


def test_a_plain_model_is_quantized_and_left_as_it_was():
    case = Case(lambda: pooled(bag_collection(dim=16)), Requests(vbe=True), expand=True)
    model, precisions = case.build(), {"user_table": torch.quint2x4, "tags_table": torch.int8}
    before = identity_of(model)
    program = training.export(model, case.requests.example(), quantize=precisions)
    assert identity_of(model) == before
    expected = quantize(nn.Sequential(case.build()), {**precisions, "item_table": torch.float32})[0]
    with torch.no_grad():
        for weight in model.parameters():
            weight.zero_()
    case.check(program, expected)


def test_quantizing_keeps_a_subclass_a_hook_and_the_order_of_results():
    class Doubled(EmbeddingBagCollection):
        def forward(self, features):
            return 2 * super().forward(features).values()

    def make():
        tables = table_configs(dim=6)
        tables[1].pooling = PoolingType.MEAN  # TorchRec's quantized collection would put this one last
        sparse = Doubled(tables)
        sparse.register_forward_hook(lambda module, args, result: result + 1)
        return Apply(lambda self, dense, kjt: self.sparse(kjt), sparse=sparse)

    case = Case(make)
    model = case.build()
    program = training.export(model, EXAMPLE, quantize=torch.int8)
    assert type(model.sparse) is Doubled
    case.check(program, model, atol=0.1)
    assert not torch.allclose(program(*EXAMPLE), model(*EXAMPLE), atol=1e-5)


def tied():
    model = Apply(
        lambda self, dense, kjt: self.scores(self.sparse(kjt)["item"]),
        sparse=bag_collection(),
        scores=nn.Linear(DIM, 30),
    )
    model.scores.weight = model.sparse.embedding_bags["item_table"].weight
    return model


def test_tied_weights_need_only_one_of_their_names(tmp_path):
    model = Case(tied).build()
    state = {name: tensor for name, tensor in model.state_dict().items() if name != "scores.weight"}
    program = training.export(on_meta(tied), EXAMPLE, checkpoint=saved(state, tmp_path))
    CASE.check(program, model)
    assert sum(weight.shape == (30, DIM) for weight in program.exported_program.state_dict.values()) == len(KEYS)


def test_a_parameter_that_a_plain_list_holds_too(tmp_path):
    def make():
        model = Apply(lambda self, dense, kjt: dense * self.scales[0], scale=nn.Parameter(torch.randn(WIDTH)))
        model.scales = [model.scale]
        return model.eval()

    trained, fresh = make(), make()
    CASE.check(training.export(fresh, EXAMPLE, checkpoint=saved(trained.state_dict(), tmp_path)), trained)
    assert fresh.scales[0] is fresh.scale


def test_a_table_used_outside_its_lookup_is_not_quantized_silently():
    def forward(self, dense, kjt):
        return self.sparse(kjt)["user"] @ self.sparse.embedding_bags["item_table"].weight.float().T

    model = Apply(forward, sparse=bag_collection())
    before = identity_of(model)
    with pytest.raises(ExportError, match="'item_table' outside its collection's lookup"):
        training.export(model, EXAMPLE, quantize=torch.int8)
    assert identity_of(model) == before


def test_two_copies_of_the_model_need_a_prefix(tmp_path):
    model = CASE.build()
    folder = saved({"model": dlrm().state_dict(), "average": model.state_dict()}, tmp_path)
    with pytest.raises(ExportError, match="more than once"):
        training.export(on_meta(dlrm), EXAMPLE, checkpoint=folder)
    CASE.check(training.export(on_meta(dlrm), EXAMPLE, checkpoint=folder, prefix="average"), model)


class Counting(nn.Module):
    def get_extra_state(self):
        return {"calls": 3}


def changed(change):
    def make():
        model = dlrm()
        change(model)
        return model

    return make


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (changed(lambda model: model.add_module("more", nn.Linear(1, 1))), r"lacks model\.more\.weight"),
        (
            changed(lambda model: model.register_buffer("scale", torch.ones(1), persistent=False)),
            "scale is on the meta",
        ),
        (changed(lambda model: model.register_load_state_dict_post_hook(print)), "hook of load_state_dict"),
        (changed(lambda model: model.add_module("more", Counting())), r"more\._extra_state, beside its parameters"),
        (lambda: DLRM(bag_collection(rows=31), WIDTH, [12, DIM], [20, 1]), r"trained with \[30, 8\]"),
    ],
)
def test_a_model_that_does_not_fit_the_checkpoint(checkpoint, make, text):
    with pytest.raises(ExportError, match=text):
        training.export(on_meta(make), EXAMPLE, checkpoint=checkpoint)


def test_a_layer_that_the_model_lacks_gets_a_warning(checkpoint):
    make = changed(lambda model: model.over_arch.model[1].register_parameter("bias", None))
    with pytest.warns(UserWarning, match=r"no place for the checkpoint's model\.over_arch\.model\.1\.bias"):
        training.export(on_meta(make), EXAMPLE, checkpoint=checkpoint)


def test_a_broken_checkpoint(checkpoint):
    (data,) = checkpoint.glob("*.distcp")
    data.write_bytes(data.read_bytes()[:100])
    with pytest.raises(ExportError, match="cannot be read"):
        training.export(on_meta(dlrm), EXAMPLE, checkpoint=checkpoint)
    with pytest.raises(ExportError, match="not a finished checkpoint"):
        training.export(on_meta(dlrm), EXAMPLE, checkpoint=checkpoint.parent)


def test_collision_maps_of_two_ranks_are_refused(tmp_path, monkeypatch):
    model = MCHManagedCollisionModule(8, torch.device("cpu"), LFU_EvictionPolicy(), eviction_interval=2)
    folder = saved(model.state_dict(), tmp_path)
    index = dcp.FileSystemReader(folder).read_metadata()
    halves = [ChunkStorageMetadata(torch.Size([first]), torch.Size([4])) for first in (0, 4)]
    index.state_dict_metadata["_mch_sorted_raw_ids"].chunks = halves
    monkeypatch.setattr(distributed_checkpoint.FileSystemReader, "read_metadata", lambda self: index)
    with pytest.raises(ExportError, match="its own managed collision map"):
        training.export(model, EXAMPLE, checkpoint=folder)


@pytest.mark.parametrize(
    ("make", "keywords", "error", "text"),
    [
        (dlrm, {"quantize": torch.int16}, ValueError, "precision must be one of"),
        (dlrm, {"quantize": {"user": torch.int8}}, ValueError, r"names the tables \['user'\]"),
        (dlrm, {"prefix": "model"}, ValueError, "none is given"),
        (lambda: nn.Linear(1, 1), {"quantize": torch.int8}, ValueError, "no EmbeddingBagCollection"),
        (lambda: pooled(bag_collection(dim=5)), {"quantize": torch.quint4x2}, ExportError, "not whole bytes"),
        (lambda: quantized(dlrm()), {}, ExportError, "quantized already"),
        (lambda: on_meta(dlrm), {}, ExportError, "no checkpoint gives it values"),
    ],
)
def test_refusals(make, keywords, error, text):
    with pytest.raises(error, match=text):
        training.export(make(), EXAMPLE, **keywords)


def test_a_table_with_a_hook_is_not_quantized_silently():
    model = pooled(bag_collection())
    model.sparse.embedding_bags["item_table"].register_forward_hook(lambda module, args, result: -result)
    with pytest.raises(ExportError, match="'item_table' is not a plain"):
        training.export(model, EXAMPLE, quantize={"user_table": torch.int8})


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
def test_memory_holds_the_result_and_about_one_float_table(tmp_path):
    script = """
        import re, sys, torch, torch.distributed.checkpoint as dcp
        from batches import Requests
        from models import bag_collection, pooled
        from recexport import training

        def memory(field):
            return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

        def growth(rows, folder):
            keys = tuple("abcd")
            with torch.device("meta"):
                model = pooled(bag_collection(keys=keys, rows=rows, dim=64))
            dcp.save({name: torch.ones(rows, 64) for name in model.state_dict()}, checkpoint_id=folder)
            open("/proc/self/clear_refs", "w").write("5")  # forget the peak so far
            before = memory("VmRSS")
            given = {"checkpoint": folder, "sharding": False, "quantize": torch.quint4x2}
            program = training.export(model, Requests(keys).example(), **given)
            return memory("VmHWM") - before

        growth(30, sys.argv[1] + "/small")  # the first export imports a good deal
        print(growth(400_000, sys.argv[1] + "/large"))
    """
    command = [sys.executable, "-c", textwrap.dedent(script), tmp_path]
    run = subprocess.run(command, cwd=SUPPORT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    table, result = 400_000 * 64 * 4, 4 * 400_000 * (4 + 32)
    assert result < int(run.stdout) < result + 1.3 * table
