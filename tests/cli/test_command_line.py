"""The `recexport` command, but for `doctor`. It runs in this process, except where the process is the point."""

import importlib.util
import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from batches import WIDTH
from models import MODELS

import recexport
from recexport.backends.base import PRECISIONS
from recexport.backends.registry import BACKENDS
from recexport.cli.main import main

SOURCE = """
import torch
from batches import Requests
from models import MODELS, VBE, Apply

def dlrm():
    print("noise from the user's code")
    return MODELS["dlrm"].build(), Requests().example()

def retrained():
    model, (dense, kjt) = dlrm()
    model.over_arch.model[1].bias.data += 1
    return model, (dense,), {"sparse_features": kjt}

def attention():
    return MODELS["vbe_attention"].build(), VBE.example()

def branching():
    return Apply(lambda self, dense, kjt: dense if dense.sum() > 0 else -dense), Requests().example()

def with_own_operator():
    @torch.library.custom_op("command_test::halved", mutates_args=())
    def halved(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    halved.register_fake(torch.empty_like)
    return Apply(lambda self, dense, kjt: halved(dense)), Requests().example()

def broken():
    return {}["weights"]

def no_example():
    return torch.nn.Linear(2, 2), torch.ones(2)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("command")
    (folder / "my_models.py").write_text(SOURCE)
    program = MODELS["dlrm"].export(MODELS["dlrm"].build())
    program.save(folder / "program.pt2")
    program.compile().save(folder / "compiled.pt2")
    return folder


@pytest.fixture
def command(folder, monkeypatch, capfd):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, status=0):
        try:
            found = main(line.split())
        except SystemExit as exit:
            found = exit.code
        out, err = capfd.readouterr()
        assert found == status, out + err
        return json.loads(out) if "--json" in line and out else out if status == 0 or out else err

    return run


@pytest.mark.parametrize(
    ("flags", "format"),
    [
        ("-o made.pt2", "program"),
        ("-o made.pt2 -f compiled --precision bf16", "compiled"),
        ("-o made.pt2 -f portable", "portable"),
        ("-o made.pt", "torchscript"),
        ("-o made.onnx", "onnx"),
        pytest.param("-o made.pt2 -f aoti", "aoti", marks=pytest.mark.slow),
    ],
)
def test_each_format_is_written_verified_inspected_and_timed(command, flags, format):
    made = command(f"export my_models:dlrm {flags} --verify --json")
    (file,) = made["files"]
    assert made["format"] == format and file["bytes"] == Path(file["path"]).stat().st_size
    assert made["verification"]["ok"] and len(made["verification"]["batches"]) > 10
    found = command(f"inspect {file['path']} --json")
    assert found["format"] == format
    assert found["inputs"][1]["id_limits"] == {"user": 30, "item": 30, "tags": 30}
    assert "sparse_features_lengths: int64[3, batch]" in command(f"inspect {file['path']}")
    timed = command(f"bench {file['path']} --batch 1 3 --length 2 --seconds 0.001 --json")
    assert [row["batch"] for row in timed["results"]] == [1, 3] and all(row["calls"] >= 10 for row in timed["results"])


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("torch_tensorrt"), reason="needs Torch-TensorRT")
def test_tensorrt_plans_are_written(command):
    (file,) = command("export my_models:dlrm -o dense.plan --max-batch 8 --json")["files"]
    assert file["path"] == "dense.plan" and Path("dense.plan").read_bytes()[1:4] == b"trt"


def test_export_and_inspect_say_why_a_file_needs_torch(command):
    for line in ("export my_models:with_own_operator -o own.pt2 -f compiled", "inspect own.pt2"):
        assert re.search(r"Not wholly native: .*halved", command(line))
    assert "Not wholly native" not in command("inspect compiled.pt2")


def test_a_variable_batch_goes_through_every_command(command, folder):
    said = command(f"export {folder}/my_models.py:attention -o vbe.pt2 --expand-sequences --on-bad-id skip")
    assert said.startswith("Wrote vbe.pt2: program")
    found = command("inspect vbe.pt2 --json")
    assert (found["on_bad_id"], found["expand_sequences"]) == ("skip", True)
    for source in ("", "my_models:attention"):
        assert re.search("other strides +matches", command(f"verify vbe.pt2 {source}"))
        assert "not compiled" in command(f"bench vbe.pt2 {source} --batch 4 --seconds 0.001")


def test_inspect_runs_none_of_a_files_code_unless_asked(command, monkeypatch):
    assert command("inspect compiled.pt2 --load").endswith(recexport.load("compiled.pt2").explain().rstrip() + "\n")
    monkeypatch.setattr("recexport.runtime.compiled.CompiledProgram.__init__", None)
    said = command("inspect compiled.pt2 --graph")
    assert "precision=fp32" in said and "recexport.pooled_lookup(" in said
    tables = command("inspect compiled.pt2 --json")["tables"]
    assert tables[0] == {"name": "user_table", "rows": 30, "dim": 8, "format": "fp32"} and len(tables) == 3


@pytest.mark.parametrize("name", ["random.py", "ranker.v2.py", "my-ranker.py"])
def test_a_source_file_may_have_any_name(command, tmp_path, name):
    (tmp_path / name).write_text(SOURCE)
    command(f"verify compiled.pt2 {tmp_path / name}:dlrm")
    assert sys.modules["random"].__file__ != str(tmp_path / name)


def test_verify_fails_on_another_model(command):
    report = command("verify compiled.pt2 my_models:retrained --json", status=1)
    assert not report["ok"] and report["first_difference"] == "the example"
    assert report["largest_error"] == pytest.approx(1, abs=0.01)
    assert command("verify compiled.pt2 my_models:retrained --tolerance 100").startswith("The program matches")


def test_verify_measures_on_a_file_of_rows(command):
    rows = [
        {"query": at // 10, "dense_features": torch.randn(WIDTH).tolist(), "user": [at], "item": [1, at], "tags": None}
        for at in range(30)
    ]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    report = command("verify compiled.pt2 my_models:dlrm --requests rows.jsonl --group-by query --top-k 3 --json")
    assert report["errors"]["output"] < 1e-4 and report["batches"][-1]["name"] == "batches[2]"
    assert report["top_k"]["output"] == {"ranked": "scores along the batch", "k": 3, "lists": 3, "mean": 1, "worst": 1}
    command("export my_models:dlrm -o auto.pt2 -f compiled --precision auto --calibration rows.jsonl --max-error 0.002")
    assert "(max_error=0.002)" in recexport.load("auto.pt2").explain()
    line = "verify compiled.pt2 my_models:retrained --requests rows.jsonl --tolerance 100 --max-error 0.01"
    assert "exceeds max_error=0.01" in command(line, status=1)
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, [*rows, rows[0] | {"item": [30]}])))
    assert "rows.jsonl, line 31, column 'item': id 30 is outside" in command(f"{line} --batch 8", status=1)


def test_verify_without_a_model_says_what_it_compared(command):
    assert command("verify compiled.pt2 --json")["reference"] == "graph"
    assert "the file's own graph" in command("verify program.pt2")


def test_bench_times_the_model_too(command):
    lines = command("bench compiled.pt2 my_models:dlrm --batch 2 --seconds 0.001 --threads 1").splitlines()
    assert lines[0] == "compiled.pt2, on 1 thread"
    assert lines[1].split()[-1] == "speedup" and lines[2].split()[0] == "2" and len(lines) == 3


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "required: COMMAND"),
        ("bench program.pt2 --batch 0", 2, "must be above 0"),
        ("export my_models -o x.pt2", 1, "must be module:function"),
        ("export nowhere:dlrm -o x.pt2", 1, "there is no module 'nowhere'"),
        ("export nowhere.py:dlrm -o x.pt2", 1, "nowhere.py: No such file"),
        ("export my_models:nothing -o x.pt2", 1, "has no function 'nothing'"),
        ("export my_models:broken -o x.pt2", 1, r"raised KeyError at .*my_models.py:\d+: 'weights'"),
        ("export my_models:no_example -o x.pt2", 1, r"must return \(model, args\)"),
        ("export my_models:branching -o x.pt2", 1, r"depends on data.*\n  Where: .*my_models.py"),
        ("export my_models:dlrm -o no/x.pt2", 1, "there is no folder no"),
        ("export my_models:dlrm -o x.onnx --precision int8", 1, "onnx takes no --precision"),
        ("export my_models:dlrm -o x.pt2 -f compiled --precision auto", 1, "needs --calibration"),
        ("export my_models:dlrm -o x.pt2 -f compiled --precision fp4", 1, "precision must be one of"),
        ("export my_models:dlrm -o x.plan", 1, "needs --max-batch"),
        ("inspect missing.pt2", 1, "missing.pt2: No such file"),
        ("inspect my_models.py", 1, "not a recexport file"),
        ("verify program.pt2 --requests rows.jsonl", 1, "--requests needs SOURCE"),
        ("verify program.pt2 my_models:dlrm --max-error 0", 1, "--max-error needs --requests"),
        ("verify missing.pt2 my_models:broken --json", 1, "missing.pt2: No such file"),
    ],
)
def test_an_error_is_short_and_writes_nothing(command, line, status, message):
    error = command(line, status).partition("recexport: error: ")[2]
    assert re.search(message, error) and len(error.splitlines()) <= 3, error
    assert not list(Path().glob("x.*"))


def test_files_of_others_are_refused(command):
    torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save("other.pt")
    assert "not a recexport file" in command("inspect other.pt", 1)
    Path("cut.pt2").write_bytes(Path("program.pt2").read_bytes()[:999])
    assert "truncated" in command("bench cut.pt2", 1)


def test_verbose_raises(command):
    with pytest.raises(FileNotFoundError):
        command("inspect missing.pt2 --verbose")


def test_the_help_names_every_choice_of_compile(command):
    assert all(choice in command("export --help") for choice in (*PRECISIONS, "auto", *BACKENDS))


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--help", "export --help", "--version"])
def test_help_needs_no_torch(flags):
    script = textwrap.dedent("""
        import runpy, sys
        sys.modules["torch"] = None
        runpy.run_module("recexport", run_name="__main__")
    """)
    done = subprocess.run([sys.executable, "-c", script, *flags.split()], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith(("usage: recexport", "recexport ")), done.stderr


@pytest.mark.slow
def test_a_file_is_inspected_where_fbgemm_is_missing(folder):
    script = "import sys; sys.modules['fbgemm_gpu'] = None; from recexport.cli.main import main; sys.exit(main())"
    line = [sys.executable, "-c", script, "inspect", folder / "compiled.pt2", "--json"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 0 and json.loads(done.stdout)["format"] == "compiled", done.stderr
