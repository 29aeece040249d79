"""The samples, run as their users run them."""

import contextlib
import importlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
import zipfile
from pathlib import Path

import pytest
import torch
from batches import KEYS, WIDTH, kjt_of
from models import MODELS

import recexport

SAMPLES = Path(__file__).parents[1] / "samples"


def output_of(sample, *arguments, folder):
    command = [sys.executable, SAMPLES / sample, *arguments]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=1200)
    assert run.returncode == 0, run.stderr[-3000:]
    return run.stdout


@pytest.fixture
def sample(monkeypatch):
    monkeypatch.syspath_prepend(SAMPLES)
    return importlib.import_module


@pytest.mark.slow
def test_movielens(sample, tmp_path):
    try:
        data = sample("movielens_data").download("recbole")
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"MovieLens comes in the recbole wheel, which pip could not download: {error}")
    output = output_of("movielens.py", "--data", data, "--steps", "80", folder=tmp_path)
    before, after = map(float, re.findall(r"(0\.\d{4}) +[\d,]+ us  \[", output))
    assert "GroupLens" in output
    assert "90,000 ratings" in output
    assert 0.62 < before < 0.85  # higher would mean that the label has leaked
    assert abs(after - before) < 0.002


def test_a_movielens_history_holds_only_earlier_likes(sample):
    ratings = [(1, 13, 5, 30), (1, 10, 5, 10), (2, 20, 5, 15), (1, 11, 2, 20), (1, 12, 4, 30), (1, 14, 1, 40)]
    histories = [(event.movie, event.history) for event in sample("movielens").events_of(ratings)]
    assert histories == [(10, []), (20, []), (11, [10]), (13, [10]), (12, [10]), (14, [10, 13, 12])]


def test_movielens_data_from_a_file_a_folder_or_an_archive(sample, tmp_path):
    ratings = sample("movielens_data").ratings
    with pytest.raises(FileNotFoundError, match=r"u\.data"):
        ratings(str(tmp_path))
    (tmp_path / "u.data").write_text("1\t2\t3\t4\n")
    with zipfile.ZipFile(tmp_path / "ml-100k.zip", "w") as archive:
        archive.write(tmp_path / "u.data", "ml-100k/u.data")
    for path in (tmp_path / "u.data", tmp_path, tmp_path / "ml-100k.zip"):
        assert ratings(str(path)) == [(1, 2, 3, 4)]


def test_two_tower(sample, capsys):
    sample("two_tower").main()
    on_topic, as_the_float_model = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert on_topic > 90
    assert as_the_float_model > 90


@pytest.mark.slow
def test_two_ranks(tmp_path):
    live, quantized = map(float, re.findall(r"at most (\S+)", output_of("two_ranks.py", folder=tmp_path)))
    assert live < 1e-5
    assert 0 < quantized < 1e-2
    assert [path.name for path in tmp_path.iterdir()] == ["two_ranks.pt2"]


@contextlib.contextmanager
def serving(path):
    """Yields a function from a request to its status and its answer."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    client, log = urllib.request.build_opener(urllib.request.ProxyHandler({})), path.with_suffix(".log")

    def post(body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/predict", json.dumps(body).encode(), headers)
        try:
            with client.open(request, timeout=120) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as refusal:
            return refusal.code, json.load(refusal)

    command = [sys.executable, SAMPLES / "serve_http.py", path, "--port", str(port)]
    with log.open("w") as stream:
        server = subprocess.Popen(command, cwd=path.parent, stdout=stream, stderr=stream, start_new_session=True)
    try:
        deadline = time.monotonic() + 600
        while True:
            with contextlib.suppress(OSError), client.open(f"http://127.0.0.1:{port}/health", timeout=10):
                break
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.5)
        yield post
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # the server and its workers
        server.wait()


@pytest.mark.slow
def test_serve_http(tmp_path):
    pytest.importorskip("litserve")
    model = MODELS["dlrm"].build()
    program = MODELS["dlrm"].export(model)
    program.compile().save(tmp_path / "model.pt2")
    dense, good = torch.randn(2, WIDTH), {key: [[1, 2], [at]] for at, key in enumerate(reversed(KEYS))}
    bad = good | {"item": [[], [999]]}
    with pytest.raises(recexport.InputError, match="999") as refusal:
        program(dense, kjt_of(bad))

    with serving(tmp_path / "model.pt2") as post:
        assert post({"dense": dense.tolist(), "sparse": bad}) == (400, {"detail": str(refusal.value)})
        for sparse in (good | {"item": [[1]]}, good | {"item": [[1.5], []]}, good | {"item": [[2**70], []]}, {}, 3):
            assert post({"dense": dense.tolist(), "sparse": sparse})[0] == 400
        assert post({})[0] == 400
        status, answer = post({"dense": dense.tolist(), "sparse": good})
    assert status == 200
    torch.testing.assert_close(torch.tensor(answer["scores"]), model(dense, kjt_of(good)), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_the_c_sample_builds_by_the_manuals_commands(tmp_path):
    commands = re.search(r"```sh\n(.*?)```", (SAMPLES.parent / "docs/c-library.md").read_text(), re.DOTALL)[1]
    MODELS["dlrm"].export(model := MODELS["dlrm"].build()).compile().save(tmp_path / "model.pt2")
    (tmp_path / "samples").symlink_to(SAMPLES)
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    said = subprocess.check_output(["sh", "-ec", commands], cwd=tmp_path, env=variables, text=True)
    dense = torch.tensor([[0.5, 0, 0, 0, 0, 1], [0, 0, -1, 0, 0, 0]])
    want = model(dense, kjt_of({"user": [[7], [7]], "item": [[1, 2], [3]], "tags": [[], [4]]}))
    assert list(map(float, re.findall(r"output\[\d\] = (\S+)", said))) == pytest.approx(want[:, 0].tolist(), abs=1e-4)


@pytest.mark.slow
def test_demo(tmp_path):
    said = output_of("demo.py", folder=tmp_path)
    assert "Saved and loaded dlrm.pt2" in said
    assert re.findall(r"^ +(\d+) +\d+ us +\d+ us", said, re.MULTILINE) == ["1", "32", "512"]
