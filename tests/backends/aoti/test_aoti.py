"""Packages that AOTInductor builds, in this process and with torch alone."""

import gc
import re
import runpy
import shutil
import subprocess
import sys
import textwrap
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from artifacts import ODD_KEYS, assert_agrees, assert_refuses_bad_requests, open_package
from batches import ROWS, WIDTH, Requests, assert_same
from models import Apply, Case
from paths import ROOT
from torch import nn
from torch._inductor import aoti_load_package
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

import recexport
from recexport.backends.aoti import executable as aoti
from recexport.backends.aoti import runner
from recexport.backends.aoti.source import carry_exceptions

pytestmark = pytest.mark.slow
SAMPLE = ROOT / "samples" / "cpp"


def forward(self, dense, kjt):
    # A bias of one element and a scale of none are what Inductor likes to paste into its code.
    scores = self.head(torch.cat([self.sparse(kjt).values(), dense], 1)) * self.scale
    return scores, dense.gather(1, dense.abs().long().clamp(min=WIDTH - 1))


def ranker():
    tables = [EmbeddingBagConfig(ROWS, 512, name=f"t{at}", feature_names=[key]) for at, key in enumerate(ODD_KEYS)]
    parts = {"head": nn.Linear(3 * 512 + WIDTH, 1), "scale": nn.Parameter(torch.ones(()))}
    return Apply(forward, sparse=EmbeddingBagCollection(tables, is_weighted=True), **parts)


CASE = Case(ranker, Requests(keys=ODD_KEYS, weighted=True))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    model, path = CASE.build(), tmp_path_factory.mktemp("aoti") / "model.pt2"
    portable = CASE.export(model).portable()
    generator = torch.get_rng_state()
    compiled = portable.compile()
    assert torch.equal(generator, torch.get_rng_state())
    compiled.save(path)
    flat = portable.flatten(*CASE.requests.example())
    return SimpleNamespace(model=model, portable=portable, compiled=compiled, path=path, flat=flat)


def test_it_runs_here_and_from_its_file(built, monkeypatch, tmp_path):
    CASE.check(built.compiled, built.model)
    monkeypatch.delattr(aoti, "compile_library")
    CASE.check(loaded := recexport.load(built.path), built.model)
    loaded.save(tmp_path / "again.pt2")
    for path in (built.path, tmp_path / "again.pt2"):
        run, schema = open_package(path)
        assert_agrees(run, built.portable, built.model, CASE)
        assert schema["inputs"][1]["keys"] == list(ODD_KEYS)


def test_tables_are_stored_once(built):
    table = built.model.sparse.embedding_bags["t1"].weight.detach().numpy().tobytes()
    assert built.path.read_bytes().count(table) == 1
    with zipfile.ZipFile(built.path) as file:
        assert file.testzip() is None


def test_other_weights_need_no_compilation(built, monkeypatch):
    monkeypatch.delattr(aoti, "compile_library")
    graph, executable = built.compiled._graph, built.compiled._executable
    first = executable.bind(graph.weights)
    others = {name: weight + 1 if weight.is_floating_point() else weight for name, weight in graph.weights.items()}
    second = executable.bind(others)
    assert_same(second(*built.flat), graph.bound(others)(*built.flat), atol=1e-3)
    assert_same(first(*built.flat), graph.bound()(*built.flat))
    max(others.values(), key=torch.numel).mul_(2)  # the table is read in place
    assert_same(second(*built.flat), graph.bound(others)(*built.flat), atol=1e-3)
    with pytest.raises(ValueError, match="must be float32"):
        executable.bind({name: weight.double() if weight.dim() == 0 else weight for name, weight in others.items()})


def test_bad_requests_are_refused(built):
    run, schema = open_package(built.path)
    assert_refuses_bad_requests(run, built.flat, schema)
    dense, kjt = CASE.requests.example()
    kjt.values()[0] = ROWS
    with pytest.raises(recexport.InputError, match=f"id {ROWS} at position 0"):
        built.compiled(dense, kjt)


def test_strided_inputs_are_read_rightly(built):
    run, _ = open_package(built.path)
    strided = [torch.stack([tensor, tensor + 1], -1)[..., 0] for tensor in built.flat]
    assert_same(run(*strided), run(*built.flat))


def lets_another_thread_run(call):
    """With no switch interval to speak of, a thread that waits for the GIL gets it only when a call gives it up."""
    start, has_run, results, interval = threading.Event(), [], [], sys.getswitchinterval()
    other = threading.Thread(target=lambda: has_run.append(start.wait()))
    gc.disable()  # torch releases the GIL to free a tensor, such as one that an earlier test left in a cycle
    sys.setswitchinterval(1000)
    try:
        other.start()
        start.set()
        while not has_run and len(results) < 5000:
            results.append(call())  # kept for the same reason
        return bool(has_run)
    finally:
        sys.setswitchinterval(interval)
        gc.enable()
        other.join()


def test_a_call_releases_the_gil_unless_torch_has_opened_the_package(built):
    run, alone = built.compiled._executable.bind(built.compiled._graph.weights), aoti_load_package(built.path).loader
    assert lets_another_thread_run(lambda: run(*built.flat))
    assert not lets_another_thread_run(lambda: alone.run(built.flat))


def test_more_threads_than_runners_share_a_library_with_bad_requests_among_them(built, monkeypatch):
    monkeypatch.setattr(runner, "_LEAST_RUNNERS", 2)
    monkeypatch.setattr(runner.os, "cpu_count", lambda: 2)
    graph = built.compiled._graph
    run = built.compiled._executable.bind(graph.weights)
    batches = [built.portable.flatten(*CASE.requests.draw(20 + seed, seed)) for seed in range(24)]

    def call(batch):
        with pytest.raises(RuntimeError):
            run(batch[0], batch[1] + ROWS, *batch[2:])
        return run(*batch)

    with ThreadPoolExecutor(8) as pool:
        for batch, got in zip(batches, list(pool.map(call, batches))):
            assert_same(got, graph.bound()(*batch), atol=1e-3)


def test_no_check_aborts_a_threaded_server(built, tmp_path):
    dense, ids, *rest = built.portable.flatten(*CASE.requests.draw(3000))
    torch.save([(dense, ids + 1, *rest), (dense * 99, ids, *rest), (dense / 9, ids, *rest)], tmp_path / "requests")
    server = """
        import sys
        sys.modules.update(dict.fromkeys(["recexport", "torchrec", "fbgemm_gpu"]))
        import torch, torch._inductor.codecache
        torch.set_num_threads(4)
        run = torch._inductor.aoti_load_package(sys.argv[1])
        for request in torch.load(sys.argv[2]):
            try:
                print(len(run(*request)[0]))
            except RuntimeError:
                print("refused")
    """
    command = [sys.executable, "-c", textwrap.dedent(server), built.path, tmp_path / "requests"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split() == ["refused", "refused", "3000"], done.stderr[-2000:]


@pytest.mark.parametrize(
    ("change", "reason"), [({"build": "torch 9.9"}, "this is torch 9.9"), ({"features": []}, "which this one lacks")]
)
def test_another_machine_rebuilds_from_the_graph(built, monkeypatch, change, reason):
    here, rebuilt = aoti._machine(torch.device("cpu")), []
    monkeypatch.setattr(aoti, "_machine", lambda device: here | change)
    monkeypatch.setattr(aoti, "_compile", lambda *args: rebuilt.append(args) or built.compiled._executable.records({}))
    with pytest.warns(UserWarning, match=reason):
        CASE.check(recexport.load(built.path), built.model)
    assert len(rebuilt) == 1


def test_a_loaded_graph_compiles_at_another_precision(built, tmp_path):
    built.portable.save(tmp_path / "portable.pt2")
    narrow = recexport.load(tmp_path / "portable.pt2").compile(precision="bf16")
    CASE.check(narrow, built.model, rtol=0.05, atol=0.5)
    assert not torch.equal(narrow(*CASE.requests.example())[0], built.compiled(*CASE.requests.example())[0])
    with pytest.raises(recexport.ExportError, match="int8"):
        built.portable.compile(precision="int8")


@pytest.mark.gpu
def test_a_package_for_a_gpu(built, tmp_path):
    built.portable.compile(device="cuda").save(tmp_path / "cuda.pt2")
    run, schema = open_package(tmp_path / "cuda.pt2")
    flat = [tensor.cuda() for tensor in built.flat]
    assert_same([result.cpu() for result in run(*flat)], built.model(*CASE.requests.example()), atol=1e-3)
    assert_refuses_bad_requests(run, flat, schema)


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_the_cpp_sample(tmp_path, capsys):
    def output_of(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
        return done.stdout

    def scores(output):
        return [float(score) for score in re.search(r"scores: (.*)", output)[1].split()]

    runpy.run_path(str(SAMPLE / "make_package.py"))["main"](str(tmp_path / "model.pt2"))
    output_of("cmake", "-S", SAMPLE, "-B", "build", f"-DPython3_EXECUTABLE={sys.executable}")
    output_of("cmake", "--build", "build")
    output = output_of("build/serve", "model.pt2")
    assert scores(output) == pytest.approx(scores(capsys.readouterr().out), rel=1e-4, abs=1e-5)
    assert '"keys": ["user", "item"]' in output
    assert "refused: " in output


def test_a_check_between_the_loops_of_a_region_is_carried_out_of_it():
    region = """
        #pragma omp parallel
        {
            {
                #pragma omp for collapse(2)
                for(int64_t x0=0; x0<ks0; x0+=1)
                {
                    for(int64_t x1=0; x1<8; x1+=1)
                    {
                        inside();
                    }
                }
            }
            {
                between();
            }
        }
    """
    edited = " ".join(carry_exceptions(region).split())
    assert re.findall(r"try \{ (\w+)", edited) == ["inside", "between"]
    assert "parallel if(1.0 + 1.0 * ks0 * 8 >=" in edited
