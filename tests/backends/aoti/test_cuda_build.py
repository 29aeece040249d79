"""The stages of a pooled and of a sequence model, built for a CUDA device that is only described."""

import contextlib
import json
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from paths import SUPPORT

import recexport
from recexport.backends.aoti import executable, runner, toolkit
from recexport.backends.base import Settings
from recexport.files import archive
from recexport.ir.nodes import value
from recexport.passes.fold_constants import split_constants
from recexport.passes.narrow_matmuls import narrow_matmuls

HERE = torch.device("cuda", 1)


def described(*command):
    if toolkit.missing_tools() or torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch and the CUDA toolkit; with a GPU, test_gpu.py runs the real thing")
    done = subprocess.run([sys.executable, *command], cwd=SUPPORT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
def test_what_each_stage_launches_and_waits_for():
    """The script fails on any launch. One on made-up sizes would trip an assertion on a sequence's indices."""
    stages = described("described_gpu.py", "mixed_dlrm:0", "long_transformer", "longest:0")
    (pooled,), (padded, encoder), (jagged,) = stages.values()
    # A stage's checks cost no wait of their own: the call reads them all at its end.
    assert pooled == {"cubins": 2, "launches": ["_scan_kernel", "_pool_kernel"], "waits": 0, "checks": 1}
    assert padded == pooled | {"cubins": 3, "launches": ["_scan_kernel", "_lengths_kernel", "_pad_kernel"]}
    assert (encoder["launches"].count("attention_kernel"), encoder["waits"], encoder["checks"]) == (1, 0, 0)
    assert (jagged["launches"].count("_gather_kernel"), jagged["waits"]) == (1, 2)  # the counts of ids, and the longest


@pytest.fixture(scope="module")
def written():
    return described("gpu_sources.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "argument", "bits"),
    [
        ("items", "xnumel", 64),
        ("items, up to 2147", "xnumel", 32),
        ("items, up to 2148", "xnumel", 64),
        ("lookup", "count", 64),
    ],
)
def test_an_index_has_32_bits_only_where_the_ranges_prove_that_enough(written, name, argument, bits):
    source = written[name]["source"]
    assert set(re.findall(rf"'{argument}': 'i(\d+)'", source)) == {str(bits)}
    assert set(re.findall(rf"(\w+) var_\d+ = {argument};", source)) == {f"int{bits}_t"}
    assert ("<= 2147," in source) == (bits == 32)


@pytest.mark.slow
def test_no_stage_needs_a_guard(written):
    assert not any("guards" in json.loads(records["build.json"]) for records in written.values())


@pytest.mark.slow
def test_a_grid_holds_any_batch(written):
    source = written["transposed"]["source"]
    assert "Grid3D" not in source
    assert ["SplitScanGrid" in written[name]["source"] for name in ("scan", "scan, up to 100")] == [False, True]
    heights = re.findall(r"grid_1 = (.*y_grid_div_.*);", source)
    assert heights and all(height.startswith("(y_grid_div_ == 0 ? 0 :") for height in heights)


@pytest.mark.slow
def test_the_code_names_no_gpu_by_its_number(written):
    records = written["devices"]
    (call,) = re.findall(r"aoti_torch_cuda_randperm.*", records["source"])
    assert "this->device_idx_" in call
    assert re.findall(r'"type": "cuda", "index": (\w+)', records["calls.json"]) == ["null"]
    assert "cuda:" not in records["build.json"]


@pytest.fixture
def saved_on_gpu_0(monkeypatch):
    """A graph that is placed on GPU 1, and its records from GPU 0, with a weight that is folded."""
    graph = recexport.export(torch.nn.Linear(4, 4), (torch.randn(3, 4),))._graph
    narrow_matmuls(narrow := graph.copy(), torch.float16)
    derivation = split_constants(narrow)
    monkeypatch.setattr(executable, "value", lambda node: mock.Mock(device=HERE))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    entry = {"name": "w", "weight": "bias", "size": 16, "dtype": "float32", "shape": [4], "device": "cuda:0"}
    build = {"constants": [entry], "derivation": {"sources": derivation.sources, "names": derivation.names}}
    record = archive.serialized(derivation.graph).replace(
        b'"type": "cpu", "index": null', b'"type": "cuda", "index": 0'
    )
    assert b"cuda" in record
    return graph, executable._machine(HERE) | build, {"aoti/derivation.json": record}


@pytest.mark.skipif(not torch.backends.cuda.is_built() or torch.cuda.is_available(), reason="needs fake CUDA tensors")
def test_a_file_from_one_gpu_puts_its_code_and_its_weights_on_another(saved_on_gpu_0, monkeypatch):
    (graph, build, records), seen = saved_on_gpu_0, []
    loaded = executable.AotiExecutable(graph, Settings(), records | {"aoti/build.json": json.dumps(build).encode()})
    assert {value(node).device for node in loaded._derivation.graph.nodes[:-1]} == {HERE}
    monkeypatch.setattr(executable, "open_package", lambda files, device, constants: seen.append(device))
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: seen.append(device) or tensor)
    loaded.bind(graph.weights)
    assert seen == [HERE] * (len(build["derivation"]["sources"]) + 2)


def test_code_that_may_index_in_32_bits_is_rebuilt(saved_on_gpu_0, monkeypatch):
    graph, build, _ = saved_on_gpu_0
    released = {"build": build["build"], "features": build["features"], "constants": []}
    rebuilt = {"aoti/build.json": json.dumps(released | executable._machine(HERE)).encode()}
    monkeypatch.setattr(executable, "_compile", lambda *_: rebuilt)
    with pytest.warns(UserWarning, match="rebuilding .* 32-bit indices"):
        loaded = executable.AotiExecutable(graph, Settings(), {"aoti/build.json": json.dumps(released).encode()})
    assert loaded.records({}) == rebuilt


def test_a_library_is_opened_and_run_on_its_own_gpu_and_leaves_the_current_one(monkeypatch):
    current, seen = [0], []

    @contextlib.contextmanager
    def device(given):
        before, current[0] = current[0], getattr(given, "index", given)
        yield
        current[0] = before

    def loader(path, name, is_single, runners, index):
        current[0] = index  # as torch's does
        return mock.Mock(run=lambda inputs: seen.append(current[0]))

    stand_ins = {"device": device, "set_device": seen.append}
    with (
        mock.patch.multiple(torch.cuda, **stand_ins),
        mock.patch.object(torch._C._aoti, "AOTIModelPackageLoader", loader),
    ):
        runner.open_package({}, HERE, {})()
    assert (seen, current) == ([HERE, 1], [0])
