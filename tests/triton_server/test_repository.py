"""`recexport triton`, without a server."""

import json
import subprocess
import sys
import zipfile

import pytest
import torch
from batches import Requests
from google.protobuf import text_format
from models import MODELS, bag_collection, pooled
from natively import Function
from paths import SUPPORT
from tritonclient.grpc.model_config_pb2 import ModelConfig

import recexport
from recexport.cli.main import main
from recexport.triton_server.repository import BACKEND, add_version

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton runs on Linux")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    program = MODELS["dlrm"].export(model := MODELS["dlrm"].build())
    program.save(folder / "program.pt2")
    program.compile().save(folder / "dlrm.pt2")
    program.portable().save(folder / "portable.pt2")
    recexport.export(model, Requests(keys=("tags", "item", "user")).example()).compile().save(folder / "reordered.pt2")
    return folder


@pytest.fixture
def triton(files, tmp_path, capfd):
    """Runs the command. Returns its report, or its error."""

    def run(file, *flags, folder=tmp_path / "models"):
        status = main(["triton", str(files / file), str(folder), "--json", *flags])
        said = capfd.readouterr()
        return said.err if status else json.loads(said.out)

    return run


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_a_native_file_is_copied_with_the_backend(triton, files, tmp_path):
    report = triton("dlrm.pt2", "--instances", "3")
    assert (report["model"], report["version"], report["backend"], report["merges"]) == ("dlrm", 1, "recexport", True)
    assert tree(model := tmp_path / "models/dlrm") == ["1/model.pt2", "config.pbtxt", BACKEND.name]
    assert (model / "1/model.pt2").read_bytes() == (files / "dlrm.pt2").read_bytes()
    assert "count: 3" in (model / "config.pbtxt").read_text()


def test_a_new_version_keeps_the_config_and_brings_a_newer_backend(triton, tmp_path):
    triton("dlrm.pt2")
    config = tmp_path / "models/dlrm/config.pbtxt"
    config.write_bytes(
        edited := b"# caf\xe9\r\n" + config.read_bytes().replace(b"64", b"16", 1).replace(b"\n", b"\r\n")
    )
    assert triton("program.pt2", "--name", "dlrm")["version"] == 2
    (config.parent / "2").rename(config.parent / "9")
    (config.parent / BACKEND.name).write_bytes(b"of an earlier release")
    assert triton("dlrm.pt2")["version"] == 10
    assert tree(config.parent)[:4] == ["1/model.pt2", f"10/{BACKEND.name}", "10/model.pt2", "9/model.pt2"]
    assert config.read_bytes() == edited


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("reordered.pt2", "--name", "dlrm"), "has other tensors or keys"),
        (("portable.pt2", "--name", "dlrm"), "needs torch"),
        (("dlrm.pt2", "--instances", "2"), "has a config already"),
        (("dlrm.pt2", "--name", "../up"), "cannot be in a model's URL"),
        (("dlrm.pt2", "--name", ""), "cannot be in a model's URL"),
        (("absent.pt2",), "absent.pt2: No such file"),
        (("damaged.pt2",), "is truncated or damaged"),
        (("damaged.pt2", "--name", "dlrm"), "is truncated or damaged"),
    ],
)
def test_a_refusal_changes_nothing(triton, files, tmp_path, arguments, message):
    (files / "damaged.pt2").write_bytes((files / "dlrm.pt2").read_bytes()[:-200])
    triton("dlrm.pt2")
    before = sorted(tmp_path.rglob("*"))
    assert message in triton(*arguments)
    assert sorted(tmp_path.rglob("*")) == before


def test_an_installed_backend_stays_out_of_the_models_folder(triton, tmp_path):
    triton("dlrm.pt2", "--backend-directory", str(backends := tmp_path / "backends"))
    assert triton("dlrm.pt2")["version"] == 2
    assert tree(tmp_path / "models/dlrm") == ["1/model.pt2", "2/model.pt2", "config.pbtxt"]
    assert tree(backends) == [f"recexport/{BACKEND.name}"]
    assert (backends / "recexport" / BACKEND.name).read_bytes() == BACKEND.read_bytes()


def test_installing_removes_the_models_copies_and_spares_a_mapped_one(triton, tmp_path):
    triton("dlrm.pt2")
    (installed := tmp_path / "backends/recexport" / BACKEND.name).parent.mkdir(parents=True)
    for old in (installed, tmp_path / "models/dlrm/1" / BACKEND.name):
        old.write_bytes(b"of an earlier release")
    flags = "--name", "dlrm", "--backend-directory", str(tmp_path / "backends")
    before = tree(tmp_path)
    assert "has other tensors or keys" in triton("reordered.pt2", *flags) and tree(tmp_path) == before
    with installed.open("rb") as in_use:
        triton("dlrm.pt2", *flags)
        assert in_use.read() == b"of an earlier release"
    assert installed.read_bytes() == BACKEND.read_bytes()
    assert tree(tmp_path / "models/dlrm") == ["1/model.pt2", "2/model.pt2", "config.pbtxt"]


def test_a_config_alone_gets_the_backend(triton, tmp_path):
    triton("dlrm.pt2", folder=tmp_path / "first")
    (model := tmp_path / "models/dlrm").mkdir(parents=True)
    (tmp_path / "first/dlrm/config.pbtxt").rename(model / "config.pbtxt")
    triton("dlrm.pt2")
    assert tree(model) == ["1/model.pt2", "config.pbtxt", BACKEND.name]


def test_places_that_triton_could_not_use_are_refused(triton, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "is not a local folder" in triton("dlrm.pt2", folder="s3://bucket/models")
    assert "give a --backend-directory outside it" in triton("dlrm.pt2", "--backend-directory", "models/backends")
    assert not any(tmp_path.iterdir())


def test_a_folder_that_waits_for_its_model(triton, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / ".gitkeep").touch()
    (tmp_path / "models").mkdir()
    (tmp_path / "models/dlrm").symlink_to(elsewhere)
    assert triton("dlrm.pt2")["version"] == 1
    assert tree(elsewhere) == [".gitkeep", "1/model.pt2", "config.pbtxt", BACKEND.name]


def test_a_config_that_protobuf_has_printed_again(triton, files, tmp_path):
    triton("dlrm.pt2")
    path = tmp_path / "models/dlrm/config.pbtxt"
    config = text_format.Parse(path.read_text(), ModelConfig())
    config.version_policy.specific.versions.append(1)
    config.parameters["threads"].string_value = "2"
    path.write_text(text_format.MessageToString(config))
    with pytest.warns(UserWarning, match="add 2 to its version_policy"):
        assert add_version(files / "dlrm.pt2", tmp_path / "models", "dlrm").why_alone is None


def test_a_models_folder_is_no_repository(triton, tmp_path):
    triton("dlrm.pt2")
    assert "is one model's folder" in triton("dlrm.pt2", folder=tmp_path / "models/dlrm")


def test_a_file_of_the_first_release_is_served_natively(triton):
    assert triton(SUPPORT.parent / "formats/version_1_compiled.pt2")["backend"] == "recexport"


def test_a_file_for_a_gpu_is_deployed_without_loading_it(triton, files, tmp_path):
    with zipfile.ZipFile(files / "program.pt2") as source, zipfile.ZipFile(files / "gpu.pt2", "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith("recexport_manifest.json"):
                content = json.dumps(json.loads(content) | {"compiled": {"device": "cuda:0"}})
            target.writestr(name, content)
    assert triton("gpu.pt2")["backend"] == "python"
    assert (tmp_path / "models/gpu/1/model.pt2").read_bytes() == (files / "gpu.pt2").read_bytes()


def test_it_says_why_requests_run_one_by_one(tmp_path, capfd):
    recexport.export(Function(lambda self, x: x.softmax(0)), (torch.ones(3, 2),)).save(tmp_path / "list.pt2")
    assert main(["triton", str(tmp_path / "list.pt2"), str(tmp_path / "models")]) == 0
    assert "one by one, since softmax may mix samples" in capfd.readouterr().out


def test_keys_stay_text_in_the_config(triton, files, tmp_path):
    config = ModelConfig()
    keys = ("it's \"} }\nbackend: 'x' #", "back\\slash", "größe")
    model = pooled(bag_collection(keys=("a", "b", "c")))
    for table, key in zip(model.sparse.embedding_bag_configs(), keys):
        table.feature_names[:] = [key]
    model = pooled(type(model.sparse)(model.sparse.embedding_bag_configs()))
    recexport.export(model, Requests(keys=keys).example()).save(files / "odd.pt2")
    assert [triton("odd.pt2")["version"] for _ in range(2)] == [1, 2]
    text_format.Parse((tmp_path / "models/odd/config.pbtxt").read_text(), config)
    assert config.backend == "recexport"
    assert json.loads(config.parameters["interface"].string_value)["inputs"][1]["keys"] == list(keys)


@pytest.mark.slow
def test_a_native_file_needs_no_torch(files, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from recexport.cli.main import main; sys.exit(main())"
    subprocess.run([sys.executable, "-c", code, "triton", files / "dlrm.pt2", tmp_path], check=True, timeout=300)
    assert (tmp_path / "dlrm/1/model.pt2").exists()
