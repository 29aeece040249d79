"""Saving is atomic, and loading trusts nothing in a file that is not compiled."""

import json
import os
import pickle
import resource
import signal
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from artifacts import LOOKUPS
from models import MODELS

import recexport
from recexport.files import archive

CASE = LOOKUPS["mixed"]
GRAPH, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"


@pytest.fixture(scope="module")
def model():
    return CASE.build()


@pytest.fixture(scope="module")
def program(model):
    return CASE.export(model).portable()


@pytest.fixture(scope="module")
def content(program, tmp_path_factory):
    program.save(path := tmp_path_factory.mktemp("files") / "model.pt2")
    return path.read_bytes()


@pytest.fixture
def path(content, tmp_path):
    (tmp_path / "model.pt2").write_bytes(content)
    return tmp_path / "model.pt2"


def rewrite(path, record, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as file:
        records = {name: file.read(name) for name in file.namelist()}
    change(found := json.loads(records[f"model/{record}"]))
    records[f"model/{record}"] = json.dumps(found)
    with zipfile.ZipFile(path, "w", compression) as file:
        for name, data in records.items():
            file.writestr(name, data)


def status_of_fork(work):
    if (child := os.fork()) == 0:
        status = 1
        try:
            status = work()
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["save", "save_torchscript"])
def test_a_full_disk_leaves_the_old_file(program, path, content, method):
    def save():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
        with pytest.raises(OSError):
            getattr(program, method)(path)
        return 0

    assert status_of_fork(save) == 0
    assert path.read_bytes() == content
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.slow
def test_a_kill_leaves_the_old_file(program, path, content):
    def save():
        archive.bytes_of = lambda weight: os.kill(os.getpid(), signal.SIGKILL)
        program.save(path)

    assert status_of_fork(save) == -signal.SIGKILL
    assert path.read_bytes() == content


def test_saving_keeps_links_and_permissions_and_spares_a_loaded_program(program, model, path):
    (link := path.with_name("link.pt2")).symlink_to(path)
    path.chmod(0o640)
    loaded = recexport.load(link)
    loaded.save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    CASE.check(loaded, model)
    with pytest.raises(FileNotFoundError, match="absent"):
        program.save(path.parent / "absent" / "model.pt2")
    with pytest.raises(OSError, match="Not a regular file"):
        program.save(path.parent)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of mappings")
def test_weights_are_aligned_private_mappings(path, content):
    weights = archive.read(path).graph.weights
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(str(path))]
    spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    assert weights
    for weight in weights.values():
        assert weight.data_ptr() % 64 == 0
        assert any(weight.data_ptr() in span for span in spans)
        weight.zero_()
    assert path.read_bytes() == content


def test_torch_opens_it_too(program, path):
    flat = program.flatten(*CASE.requests.example())
    torch.testing.assert_close(torch.export.load(path).module()(*flat)[0], program(*CASE.requests.example()))


@pytest.mark.parametrize("kept", [0, 1, 3, 100, 5000, -30, -1])
def test_a_truncated_file(path, content, kept):
    path.write_bytes(content[:kept])
    with pytest.raises(recexport.ExportError, match="truncated"):
        recexport.load(path)


def test_a_flipped_bit_in_the_graph(path, content):
    path.write_bytes(content.replace(b"aten.cumsum", b"aten.cumsul", 1))
    with pytest.raises(recexport.ExportError, match="damaged"):
        recexport.load(path)


@pytest.mark.parametrize("opener", [recexport.load, recexport.Predictor])
def test_dense_weights_are_always_checked_and_tables_by_default(tmp_path, opener):
    model, path = MODELS["dlrm"].build(), tmp_path / "model.pt2"
    MODELS["dlrm"].export(model).compile().save(path)
    content = path.read_bytes()
    opener(path)
    for name, weight in model.state_dict().items():
        damaged = bytearray(content)
        damaged[content.index(weight.numpy().tobytes()) + weight.nbytes - 1] ^= 1
        path.unlink()
        path.write_bytes(damaged)
        if "embedding_bags" in name:
            opener(path, verify_tables=False)
        with pytest.raises(recexport.ExportError, match="damaged: the checksum of"):
            opener(path, **({} if "embedding_bags" in name else {"verify_tables": False}))


def test_a_table_of_several_chunks_is_checked_to_its_end(tmp_path):
    model, path = torch.nn.Embedding(300_001, 16), tmp_path / "model.pt2"
    recexport.export(model, (torch.arange(3),)).compile().save(path)
    recexport.Predictor(path)
    path.write_bytes(path.read_bytes().replace(model.weight[-1].detach().numpy().tobytes(), bytes(64)))
    with pytest.raises(recexport.ExportError, match="the checksum of"):
        recexport.Predictor(path)


@pytest.fixture
def damaged(tmp_path):
    """A program whose table has lost a row, unnoticed so far."""
    model, path = torch.nn.Embedding(50, 16), tmp_path / "damaged.pt2"
    recexport.export(model, (torch.arange(3),)).save(path)
    path.write_bytes(path.read_bytes().replace(model.weight[9].detach().numpy().tobytes(), bytes(64)))
    return recexport.load(path, verify_tables=False)


def test_no_copy_launders_damage(damaged, tmp_path):
    row = {"rows": {"weight": ([1], torch.ones(1, 16))}}
    damaged.update(**row)  # in place
    fast = damaged.compile()
    for program in (damaged, fast):
        for copy in (
            lambda p: p.save(tmp_path / "new"),
            pickle.dumps,
            lambda p: p.weights(),
            lambda p: p.update(**row),
        ):
            with pytest.raises(recexport.ExportError, match="the checksum of weight 'weight'"):
                copy(program)
    assert not (tmp_path / "new").exists()
    fast.update(weights={"weight": torch.ones(50, 16)})
    fast.save(tmp_path / "new")


@pytest.mark.parametrize("is_portable", [False, True])
def test_no_other_route_launders_damage(tmp_path, is_portable):
    model, path = torch.nn.Embedding(50, 16), tmp_path / "damaged.pt2"
    program = recexport.export(model, (torch.arange(3),))
    (program.portable() if is_portable else program).save(path)
    path.write_bytes(path.read_bytes().replace(model.weight[9].detach().numpy().tobytes(), bytes(64)))
    loaded = recexport.load(path, verify_tables=False)
    for save in (
        loaded.save_onnx,
        loaded.save_torchscript,
        lambda to: loaded.portable().save(to),
        lambda to: torch.export.save(loaded.exported_program, to),
        lambda to: loaded.split(),
    ):
        with pytest.raises(recexport.ExportError, match="the checksum of"):
            save(tmp_path / "new")
    assert list(tmp_path.iterdir()) == [path]


def test_new_rows_are_not_taken_for_damage(tmp_path):
    recexport.export(torch.nn.Embedding(50, 16), (torch.arange(3),)).save(path := tmp_path / "model.pt2")
    (program := recexport.load(path, verify_tables=False)).update(rows={"weight": ([1], torch.ones(1, 16))})
    program.save(path)
    assert recexport.load(path)(torch.tensor([1])).eq(1).all()


def test_a_sound_file_is_not_called_damaged(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch._export.serde", None)
    with pytest.raises(recexport.ExportError, match=r"could not open the graph .* ModuleNotFoundError") as caught:
        recexport.load(path)
    assert "damaged:" not in str(caught.value)


def test_foreign_files(path):
    exported = torch.export.export(torch.nn.ReLU(), (torch.ones(1),))
    for write in (
        lambda to: to.write_text("hello"),
        lambda to: torch.save({}, to),
        lambda to: torch.export.save(exported, to),
    ):
        write(path)
        with pytest.raises(recexport.ExportError, match="not a recexport file"):
            recexport.load(path)


def test_a_newer_file(path):
    rewrite(
        path, "extra/recexport_manifest.json", lambda found: found.update(format_version=archive.FORMAT_VERSION + 1)
    )
    with pytest.raises(recexport.ExportError, match="newer recexport"):
        recexport.load(path)


def test_a_file_that_another_tool_has_zipped_again(path, model):
    rewrite(path, GRAPH, lambda found: None)
    CASE.check(recexport.load(path), model)
    rewrite(path, GRAPH, lambda found: None, zipfile.ZIP_DEFLATED)
    with pytest.raises(recexport.ExportError, match="compressed"):
        recexport.load(path)


def test_nothing_is_unpickled(path, model, monkeypatch):
    for owner, name in ((pickle, "loads"), (pickle, "load"), (pickle, "Unpickler"), (torch, "load")):
        monkeypatch.delattr(owner, name)
    CASE.check(recexport.load(path), model)
    rewrite(path, WEIGHTS, lambda found: next(iter(found["config"].values())).update(use_pickle=True))
    with pytest.raises(recexport.ExportError, match="pickled"):
        recexport.load(path)


@pytest.mark.parametrize(("rows", "said"), [(10**6, "too short"), (1, "does not fit")])
def test_a_weight_of_another_size(path, rows, said):
    def resize(found):
        table = next(entry for name, entry in found["config"].items() if name.startswith("stacked"))
        table["tensor_meta"]["sizes"][0] = {"as_int": rows}

    rewrite(path, WEIGHTS, resize)
    with pytest.raises(recexport.ExportError, match=said):
        recexport.load(path)


def first(found, key):
    """The first object in some JSON that has this key."""
    if isinstance(found, dict) and key in found:
        return found
    parts = found.values() if isinstance(found, dict) else found if isinstance(found, list) else ()
    return next((inner for part in parts if (inner := first(part, key)) is not None), None)


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("expr_str", "print('evaluated')"),
        ("expr_str", "Add('print(1)', Integer(1))"),
        ("expr_str", "Symbol('s0').func"),
        ("target", "torch.load"),
        ("target", "torch.ops.aten.from_file.default"),
        ("target", "torch.ops.aten.add.__class__"),
        ("name", "x=print(1)"),
        ("buffer_name", 'x") or print("evaluated'),
        ("forward_arg_names", ["x=print(1)"]),
        ("guards_code", ["print(1)"]),
        ("in_spec", '[1, {"type": "collections.defaultdict", "context": {}, "children_spec": []}]'),
    ],
)
def test_no_text_in_a_graph_is_run(path, capsys, key, text):
    rewrite(path, GRAPH, lambda found: first(found, key).update({key: text}))
    with pytest.raises(recexport.ExportError, match=f"may not hold this {key}"):
        recexport.load(path)
    assert not capsys.readouterr().out


def test_an_operator_that_this_process_lacks_is_named(path):
    rewrite(path, GRAPH, lambda found: first(found, "target").update(target="torch.ops.acme.rank.default"))
    with pytest.raises(recexport.ExportError, match=r"acme\.rank.*does not have"):
        recexport.load(path)
