"""Default numbers of threads, in a process that sees 64 CPUs and the cgroups that a test has laid out in a folder."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from natively import Function

import recexport
from recexport.ops.native.library import PATH

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")]


def mount(folder, root="/", controllers=None):
    kind = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw,nsdelegate"
    return f"36 27 0:32 {root} {{here}}/{folder} rw,relatime shared:9 - {kind}\n"


def v2(cgroup, files, root="/"):
    limits = {f"v2/{folder}/cpu.max": f"{limit}\n" for folder, limit in files.items()}
    return {"cgroup": f"0::{cgroup}\n", "mountinfo": mount("v2", root), **limits}


def v1(cgroup, files, root="/"):
    """Beside other controllers, and a version 2 that has none."""
    return {
        "cgroup": f"5:cpuset:/other\n4:cpuacct,cpu:{cgroup}\n1:name=systemd:/other\n0::/other\n",
        "mountinfo": mount("cpuset", "/", "cpuset") + mount("v1", root, "cpuacct,cpu") + mount("v2"),
        **{f"v1/{folder}/cpu.cfs_quota_us": f"{quota}\n" for folder, quota in files.items()},
        **{f"v1/{folder}/cpu.cfs_period_us": "100000\n" for folder in files},
    }


LAYOUTS = {
    "v2 in a namespace": (v2("/", {".": "300000 100000"}), 3),
    "v2 with no limit": (v2("/", {".": "max 100000"}), 64),
    "another period": (v2("/", {".": "50000 10000"}), 5),
    "a fraction": (v2("/", {".": "250000 100000"}), 3),
    "less than one": (v2("/", {".": "1000 100000"}), 1),
    "more than the mask": (v2("/", {".": "17592186044415 1000"}), 64),
    "an ancestor's limit": (v2("/a/b/c", {"a": "200000 100000", "a/b/c": "max 100000"}), 2),
    "the least on the way": (v2("/a/b", {".": "900000 100000", "a": "400000 100000", "a/b": "600000 100000"}), 4),
    "a sibling's and a child's": (v2("/a/b", {"a/c": "100000 100000", "a/b/d": "100000 100000"}), 64),
    "colons and spaces": (v2("/a.slice:cri:b c", {"a.slice:cri:b c": "200000 100000"}), 2),
    "outside the namespace": (v2("/../b", {".": "200000 100000"}), 64),
    "a mount of another cgroup": (v2("/ab", {".": "200000 100000"}, root="/a"), 64),
    "an escaped root": (v2("/a\\x2d b", {".": "200000 100000"}, root="/a\\134x2d\\040b"), 2),
    "v1 on the host": (v1("/pods/a", {".": -1, "pods": 700000, "pods/a": -1, "other": 100000}), 7),
    "v1 with no limit": (v1("/", {".": -1}), 64),
    "v1 in Docker": (v1("/docker/a", {".": 150000}, root="/docker/a"), 2),
    "v1 nested in Docker": (v1("/docker/a/b", {".": 800000, "b": 300000}, root="/docker/a"), 3),
    "no files": ({}, 64),
    "no mount": (v2("/", {".": "200000 100000"}) | {"mountinfo": "1 0 8:1 / / rw - ext4 /dev/sda rw\n"}, 64),
    "an unreadable file": (v2("/a", {".": "200000 100000", "a/cpu.max": "is a folder"}), 2),
    "nonsense": (v2("/a/b/c", {".": "", "a": "100000 0", "a/b": "100000", "a/b/c": "-5 x"}), 64),
}


@pytest.fixture(scope="module")
def preloaded(tmp_path_factory):
    built = tmp_path_factory.mktemp("container") / "container.so"
    subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_name("container.c"), "-ldl", "-o", built], check=True)
    return built


@pytest.fixture
def contained(preloaded, tmp_path):
    """Runs Python among these files, and returns the numbers that it prints."""

    def run(files, *arguments):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text.replace("{here}", str(tmp_path).replace(" ", r"\040")))
        own = {"LD_PRELOAD": str(preloaded), "CONTAINER": str(tmp_path), "OPENBLAS_NUM_THREADS": "1"}
        inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        said = subprocess.check_output([sys.executable, *arguments], env=inherited | own, text=True, timeout=300)
        return list(map(int, said.split()))

    return run


@pytest.mark.parametrize(("files", "cpus"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_least_of_the_mask_and_the_quotas(contained, files, cpus):
    code = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).recexport_usable_cpus())"
    assert contained(files, "-S", "-c", code, PATH) == [cpus]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    model = Function(lambda self, x: self.layer(x), layer=torch.nn.Linear(256, 256))
    path = tmp_path_factory.mktemp("file") / "model.pt2"
    recexport.export(model, (torch.ones(3, 256),)).compile().save(path)
    return path


COUNT_HELPERS = """
import os, sys, numpy, recexport
model = {}
before = len(os.listdir("/proc/self/task"))
model.predict({{model.schema["inputs"][0]["name"]: numpy.ones((4096, 256), "float32")}})
print(len(os.listdir("/proc/self/task")) - before)
"""


@pytest.mark.parametrize(
    ("model", "threads"),
    [
        ("recexport.Predictor(sys.argv[1])", 3),
        ("recexport.Predictor(sys.argv[1], threads=5)", 5),
        ("recexport.load(sys.argv[1]); import torch; torch.set_num_threads(16)", 3),
    ],
)
def test_a_large_call_starts_the_threads_that_the_quota_pays_for(contained, file, model, threads):
    assert contained(LAYOUTS["a fraction"][0], "-c", COUNT_HELPERS.format(model), file) == [threads - 1]


@pytest.mark.parametrize(
    ("layout", "given", "wanted"), [("a fraction", "", 3), ("a fraction", 9, 9), ("no files", "", 0)]
)
def test_the_command_fits_torch_to_the_quota(contained, file, tmp_path, layout, given, wanted):
    code = f"""
import contextlib, os, sys
from recexport.cli.main import main
if "{given}": os.environ["OMP_NUM_THREADS"] = "{given}"
with contextlib.redirect_stdout(sys.stderr):
    assert main(["triton", *sys.argv[1:]]) == 0
print(os.environ.get("OMP_NUM_THREADS", 0))
"""
    assert contained(LAYOUTS[layout][0], "-c", code, file, tmp_path / "models") == [wanted]
