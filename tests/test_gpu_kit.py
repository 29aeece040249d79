"""The GPU kit's script, on a kit of made-up checks, and its baselines. `make gpu-rehearsal` runs the real kit."""

import runpy
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
from paths import ROOT
from processes import survivors

SCRIPT = ROOT / "packaging/gpu/run.py"
RACE = """
import os, sys, time, recexport, pytest
print(recexport.ORIGIN, hasattr(pytest, "ORIGIN"), os.environ["RECEXPORT_TEST_DEVICE"], sys.argv[-1])
time.sleep(float(sys.argv[-1]))
sys.exit(sys.argv[-1] == "0.0")
"""


def add_wheel(kit, name):
    with zipfile.ZipFile(kit / f"wheels/{name}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "ORIGIN = 'kit'")
        wheel.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{name}-1.dist-info/RECORD", "")


@pytest.fixture
def kit(tmp_path):
    kit = tmp_path / "a kit"
    for folder in ("wheels", "checks/benchmarks"):
        (kit / folder).mkdir(parents=True)
    for name in ("recexport", "pytest", "torchrec", "fbgemm_gpu_cpu"):
        add_wheel(kit, name)
    shutil.copy(SCRIPT, kit)
    (kit / "checks/benchmarks/gpu.py").write_text(RACE)
    return kit


def race(kit, *arguments):
    done = subprocess.run([sys.executable, kit / "run.py", "race", *arguments], cwd=kit.parent, capture_output=True)
    return done.returncode, (kit.parent / "gpu-results/race.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("argument", "status", "verdict"), [("0", 0, "passed"), ("0.0", 1, "FAILED")])
def test_a_part_runs_on_the_kits_recexport_and_the_machines_other_packages(kit, argument, status, verdict):
    found, log = race(kit, "--device", "cpu", "--", argument)
    assert (found, f"kit False cpu {argument}\nrace on cpu {verdict}" in log) == (status, True), log


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_no_part_passes_without_a_gpu(kit):
    status, log = race(kit, "--", "0")
    assert (status, "race on cuda FAILED" in log, "kit False" in log) == (1, True, False), log


@pytest.mark.slow
def test_what_is_stopped_leaves_its_log_and_no_process(tmp_path):
    code = "import subprocess; print(subprocess.Popen(['sleep', '600']).pid, flush=True); import time; time.sleep(600)"
    (tmp_path / "checks").mkdir()
    logged = runpy.run_path(str(shutil.copy(SCRIPT, tmp_path)))["logged"]
    with (tmp_path / "log").open("w") as log:
        assert logged([sys.executable, "-c", code], {"PATH": "/usr/bin:/bin"}, log, 2) is None
    child = int((tmp_path / "log").read_text().split()[0])
    assert survivors([child]) == []


def test_the_kits_torchrec_is_not_put_on_another_torch(kit, monkeypatch):
    choose = runpy.run_path(str(kit / "run.py"))["wheels_to_install"]
    monkeypatch.setitem(choose.__globals__, "version", {"torch": "2.11.0+cu130", "pytest": "8"}.get)
    assert [wheel.name.partition("-")[0] for wheel in choose()] == ["fbgemm_gpu_cpu", "recexport", "torchrec"]
    monkeypatch.setitem(choose.__globals__, "version", {"torch": "2.14.1"}.get)
    with pytest.raises(SystemExit, match=r"are for torch 2\.11"):
        choose()
    monkeypatch.setitem(choose.__globals__, "version", dict.fromkeys(["torch", "torchrec", "fbgemm_gpu"], "2.14").get)
    assert [wheel.name.partition("-")[0] for wheel in choose()] == ["pytest", "recexport"]


def test_each_part_names_tests_that_exist():
    named = [word for words in runpy.run_path(str(SCRIPT))["TESTS"].values() for word in words if "/" in word]
    for path, _, test in (word.partition("::") for word in named):
        assert (ROOT / path).exists() and (not test or f"def {test}(" in (ROOT / path).read_text())


@pytest.mark.slow
def test_the_race_checks_and_times_its_baselines(tmp_path):
    routes = ["--route=recexport", "--route=torch, eager"]
    command = [
        sys.executable,
        "benchmarks/gpu.py",
        "lookups_int8",
        *routes,
        "--device=cpu",
        f"--out={tmp_path}/race.md",
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split(" | ")[1:3] for line in (tmp_path / "race.md").read_text("utf-8").splitlines() if "% |" in line]
    assert rows == [["64", "recexport"], ["64", "torch, eager"]]
