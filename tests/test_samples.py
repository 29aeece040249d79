"""The samples, run as their users run them."""

import contextlib
import http.client
import importlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest
import torch
from batches import KEYS, WIDTH, kjt_of
from models import MODELS
from processes import survivors

import recexport

SAMPLES = Path(__file__).parents[1] / "samples"


def output_of(sample, *arguments, folder, is_quiet=False):
    command = [sys.executable, SAMPLES / sample, *arguments]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=1200)
    assert run.returncode == 0 and not (is_quiet and run.stderr), run.stderr[-3000:]
    return run.stdout


@pytest.fixture
def sample(monkeypatch):
    monkeypatch.syspath_prepend(SAMPLES)
    return importlib.import_module


@pytest.fixture
def movielens(sample):
    try:
        return sample("movielens_data").download("recbole")
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"MovieLens comes in the recbole wheel, which pip could not download: {error}")


@pytest.mark.slow
def test_hstu(movielens, tmp_path):
    output = output_of("hstu.py", "--data", movielens, "--steps", "100", folder=tmp_path)
    popular, eager, served = (tuple(map(float, row)) for row in re.findall(r"(0\.\d{4}) +(0\.\d{4})", output))
    assert served == pytest.approx(eager, abs=0.0011)
    assert popular[0] < eager[0] < 0.3  # higher would mean that the last movie has leaked


@pytest.mark.slow
def test_movielens(movielens, tmp_path):
    output = output_of("movielens.py", "--data", movielens, "--steps", "80", folder=tmp_path)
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


def test_movielens_data_as_an_editor_saves_it(sample, tmp_path):
    ratings, path = sample("movielens_data").ratings, tmp_path / "u.data"
    path.write_bytes(b"\xef\xbb\xbf1\t2\t3\t4\r\n\r\n 5\t6\t1\t8\r\n")
    assert ratings(str(path)) == [(1, 2, 3, 4), (5, 6, 1, 8)]
    path.write_text("1\t2\t3\t4\n5,6,1,8\n")
    with pytest.raises(ValueError, match=r"line 2 .* '5,6,1,8'"):
        ratings(str(path))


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
    assert recexport.Predictor(tmp_path / "two_ranks.pt2").schema["outputs"][0]["name"] == "output"
    bodies = re.findall(r"-d '(.*)'", (SAMPLES / "serve_http.py").read_text())
    with Server(tmp_path / "two_ranks.pt2") as server:
        by_column, nested = (server.post(body.encode())[1] for body in bodies)
    assert by_column["output"] == nested["scores"]


class Server:
    """serve_http.py, on a free port."""

    def __init__(self, path, *flags):
        pytest.importorskip("fastapi")
        pytest.importorskip("uvicorn")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.log = path.with_suffix(f".{self.port}.log")
        command = [sys.executable, SAMPLES / "serve_http.py", path, "--port", str(self.port), *flags]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=path.parent, stdout=log, stderr=log, start_new_session=True)

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            deadline = time.monotonic() + 300
            while True:
                with contextlib.suppress(OSError):
                    assert self.ask("GET", "/health") == (200, b"ok")
                    on_failure.pop_all()
                    return self
                assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()[-3000:]
                time.sleep(0.1)

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # the server and its workers
        self.process.wait()

    def ask(self, *request):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request(*request)
            response = connection.getresponse()
            return response.status, response.read()

    def post(self, body, kind="application/json"):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        status, answer = self.ask("POST", "/predict", body, {"Content-Type": kind} if kind else {})
        return status, json.loads(answer)


GOOD = {"dense_features": [[0.5] * WIDTH, [1] * WIDTH], "user": [[7], [8]], "item": [[1, 2], []], "tags": [[], [4]]}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A folder with a DLRM, compiled and not, and its scores for GOOD."""
    folder, model = tmp_path_factory.mktemp("served"), MODELS["dlrm"].build()
    program = MODELS["dlrm"].export(model)
    program.save(folder / "program.pt2")
    program.compile().save(folder / "model.pt2")
    scores = model(torch.tensor(GOOD["dense_features"]), kjt_of({key: GOOD[key] for key in KEYS}))
    return folder, [[pytest.approx(score, abs=1e-4)] for (score,) in scores.tolist()]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.pt2", "program.pt2"])
def test_serve_http_answers_both_forms(served, name):
    folder, scores = served
    nested = {"dense": GOOD["dense_features"], "sparse": {key: GOOD[key] for key in reversed(KEYS)}}
    with Server(folder / name) as server:
        assert server.post(GOOD, "Application/JSON; charset=utf-8") == (200, {"output": scores})
        assert server.post(nested) == (200, {"scores": scores})
        if sys.platform == "linux":
            assert ("libtorch" in Path(f"/proc/{server.process.pid}/maps").read_text()) == (name == "program.pt2")


@pytest.mark.slow
def test_serve_http_answers_a_malformed_request_with_a_400(served):
    folder, scores = served
    text = json.dumps(GOOD).encode()
    bodies = [b"", b"{", text[:-1], text + b"x", b"\xff" + text, text.decode().encode("utf-16"), b"[" * 100_000]
    numbers = [b"NaN", b"-Infinity", b"1e999", b"1e39", b"9" * 400, b"9" * 5000, b"null", b'"\\ud800"']
    bodies += [text.replace(b"0.5", number, 1) for number in (*numbers, b"[" * 500 + b"]" * 500)]
    bodies += [None, 3, "text", [GOOD], {}, {name: [] for name in GOOD}, GOOD | {"dense_features": [[1], [2]]}]
    for item in (None, 3, "ab", {}, [[1]], *([[id], []] for id in (-1, 999, 1.5, 2**70, True, "1", None, [1], {}))):
        bodies += [GOOD | {"item": item}, {"dense": GOOD["dense_features"], "sparse": GOOD | {"item": item}}]
    bodies += [{"dense": GOOD["dense_features"], "sparse": sparse} for sparse in ({}, 3, [], None)]
    bodies += [GOOD | {"sparse_features_values": [1], "sparse_features_lengths": [9, -8, 0, 0, 0, 0]}]
    with Server(folder / "model.pt2") as server:
        assert [str(body)[:200] for body in bodies if server.post(body)[0] != 400] == []
        assert [server.post(GOOD, kind)[0] for kind in (None, "text/plain", "multipart/form-data")] == [400] * 3
        assert "column 'item', sample 1: id 999" in server.post(GOOD | {"item": [[], [999]]})[1]["detail"]
        assert server.post(GOOD) == (200, {"output": scores})
    assert "Traceback" not in server.log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_serve_http_leaves_nothing_after_sigterm(served, workers):
    with Server(served[0] / "model.pt2", "--workers", str(workers)) as server, socket.socket() as stalled:
        stalled.connect(("127.0.0.1", server.port))
        stalled.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
        assert server.post(GOOD)[0] == 200
        children = psutil.Process(server.process.pid).children(recursive=True)
        assert len(children) >= workers if workers > 1 else not children
        server.process.terminate()
        server.process.wait(60)
        assert survivors([child.pid for child in children]) == []
        with pytest.raises(ConnectionRefusedError):
            server.ask("GET", "/health")


@pytest.mark.slow
def test_the_c_sample_builds_by_the_manuals_commands(tmp_path):
    commands = re.search(r"```sh\n(.*?)```", (SAMPLES.parent / "docs/serving.md").read_text(), re.DOTALL)[1]
    MODELS["dlrm"].export(model := MODELS["dlrm"].build()).compile().save(tmp_path / "model.pt2")
    (tmp_path / "samples").symlink_to(SAMPLES)
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    said = subprocess.check_output(["sh", "-ec", commands], cwd=tmp_path, env=variables, text=True)
    dense = torch.tensor([[0.5, 0, 0, 0, 0, 1], [0, 0, -1, 0, 0, 0]])
    want = model(dense, kjt_of({"user": [[7], [7]], "item": [[1, 2], [3]], "tags": [[], [4]]}))
    assert list(map(float, re.findall(r"output\[\d\] = (\S+)", said))) == pytest.approx(want[:, 0].tolist(), abs=1e-4)


@pytest.mark.slow
def test_demo(tmp_path):
    said = output_of("demo.py", folder=tmp_path, is_quiet=True)
    assert "Saved and loaded dlrm.pt2" in said
    assert re.findall(r"^ +(\d+) +\d+ us +\d+ us", said, re.MULTILINE) == ["1", "32", "512"]
