import collections
import gc
import math
import os

import pytest
import torch
from devices import DEVICE, has_lost_its_context

from recexport.ops.native import library
from recexport.verification import trials

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
library.PATH = os.environ.get("RECEXPORT_TEST_LIBRARY", library.PATH)  # for `make sanitize`
trials.TIME_SHARE = 0  # so that a self-check tries the same batches on any machine


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, help="run only this many cases of each exhaustive test, evenly spaced")


def pytest_collection_modifyitems(config, items):
    if not (most := config.getoption("cases")):
        return
    sweeps = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("exhaustive"):
            sweeps[item.path, item.originalname].append(item)
    left_out = {item for cases in sweeps.values() for item in {*cases} - {*cases[:: math.ceil(len(cases) / most)]}}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    """Tracing makes many objects, and each collection of them would also go over all that torch has imported."""
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and DEVICE.type == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("kernels") and not torch.cuda.is_available():
        pytest.importorskip("triton")
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("needs a CUDA device, or TRITON_INTERPRET=1 as `make test-long` sets for them")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    """pytest-xdist replaces a worker that exits, so one bad kernel does not fail each test that follows it."""
    if hasattr(item.config, "workerinput") and has_lost_its_context():
        os._exit(1)


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    """Test processes run side by side, and would spin against each other's threads."""
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture
def whole_self_check(monkeypatch):
    """Time for every batch that it can make up."""
    monkeypatch.setattr(trials, "TIME_SHARE", math.inf)


@pytest.fixture
def without_library(monkeypatch, tmp_path):
    """As in an install that has lost the C library."""
    monkeypatch.setattr(library, "PATH", tmp_path / "absent.so")
    library.library.cache_clear()
    yield
    library.library.cache_clear()
