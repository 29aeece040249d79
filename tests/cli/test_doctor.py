"""`recexport doctor`, and the explanation of an FBGEMM that does not load."""

import json
import sys

import pytest

from recexport.cli import doctor, probes
from recexport.cli.main import main
from recexport.ops.fbgemm import loading


@pytest.fixture
def installed(monkeypatch):
    """Pretend that just these distributions are installed."""

    def install(**versions):
        def version(name):
            if name.replace("-", "_") not in versions:
                raise loading.metadata.PackageNotFoundError(name)
            return versions[name.replace("-", "_")]

        monkeypatch.setattr(loading.metadata, "version", version)

    return install


@pytest.mark.parametrize(
    ("versions", "error", "cause"),
    [
        ({}, ModuleNotFoundError("", name="fbgemm_gpu"), "it is not installed"),
        ({"fbgemm_gpu": "1.9.0"}, ModuleNotFoundError("", name="numpy"), "it needs numpy"),
        ({"fbgemm_gpu": "1.9.0"}, OSError("libnvidia-ml.so.1: cannot open"), "needs an NVIDIA driver"),
        ({"fbgemm_gpu_cpu": "1.8.0"}, OSError("undefined\nsymbol"), "1.8 does not fit torch 2.14, which needs 1.9"),
        ({"fbgemm_gpu_cpu": "1.9.0"}, OSError("file too short"), "damaged"),
    ],
)
def test_a_failed_import_has_its_cause_and_cure(installed, monkeypatch, versions, error, cause):
    def fail(name):
        raise error

    installed(torch="2.14.1", **versions)
    with monkeypatch.context() as patch, pytest.raises(ImportError, match=cause) as caught:
        patch.setattr(loading.importlib, "import_module", fail)
        loading.require_fbgemm()
    _, cure = str(caught.value).splitlines()
    assert cure.endswith('pip install "fbgemm-gpu-cpu==1.9.*"')


def test_releases_that_do_not_fit_are_named(installed):
    installed(torch="2.14.1", torchrec="1.8.0", torch_tensorrt_rtx="2.13.0")
    assert probes.PROBES["TorchRec"].check()[::2] == ("failed", probes.PROBES["TorchRec"].fix())
    assert "torchrec==1.9.*" in probes.PROBES["TorchRec"].fix()
    status, detail, fix = probes.PROBES["TensorRT"].check()
    assert status == "failed" and "does not fit torch" in detail and "torch-tensorrt-rtx==2.14.*" in fix
    installed(torch="2.9.0", fbgemm_gpu="1.8.0")
    assert probes.PROBES["torch"].check()[::2] == ("failed", 'pip install --force-reinstall "torch==2.13.*"')
    assert probes.PROBES["TensorRT"].check().status == "absent"


def test_only_inductor_needs_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    status, detail, fix = probes.PROBES["compiler"].check()
    assert status == "absent" and "Inductor" in detail and "$CXX" in fix
    assert probes.PROBES["library"].check().status == "ok"


def test_a_missing_library_is_a_warning(without_library):
    status, detail, fix = probes.PROBES["library"].check()
    assert status == "warning" and "slower" in detail and "install recexport again" in fix


def checks(capfd, status):
    assert main(["doctor", "--json"]) == status
    return {check["name"]: check for check in json.loads(capfd.readouterr().out)["checks"]}


@pytest.mark.slow
def test_this_install_works(capfd):
    found = checks(capfd, 0)
    assert [found[name]["status"] for name in ("torch", "FBGEMM", "TorchRec", "export")] == ["ok"] * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "detail"),
    [
        ("raise OSError('libnvidia-ml.so.1: cannot open shared object file')", "needs an NVIDIA driver"),
        ("import os; os.kill(os.getpid(), 9)", "crashes Python (SIGKILL)"),
    ],
)
def test_it_carries_on_past_an_fbgemm_that_does_not_load(tmp_path, monkeypatch, capfd, code, detail):
    (tmp_path / "fbgemm_gpu.py").write_text(code)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.delitem(doctor.PROBES, "ONNX")  # slow to import
    found = checks(capfd, 1)
    assert detail in found["FBGEMM"]["detail"] and "fbgemm-gpu-cpu==" in found["FBGEMM"]["fix"]
    assert found["TorchRec"]["status"] == "skipped" and found["library"]["status"] == "ok"
