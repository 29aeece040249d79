"""A file that is written into while it is served gives errors, and never scores from two models."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn

import recexport

REQUEST = {"input": list(range(0, 3000, 7))}
OPENERS = {
    "Predictor": recexport.Predictor,
    "load": recexport.load,
    "trusted": lambda path: recexport.Predictor(path, verify_tables=False),
}


def scores(served):
    return served.predict(REQUEST)["output"]


def exported(rows=3000):
    return recexport.export(nn.Sequential(nn.Embedding(rows, 16), nn.Linear(16, 1)), (torch.tensor([1, 2]),))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, rows in {"old": 3000, "same size": 3000, "shorter": 5, "longer": 9000}.items():
        exported(rows).compile().save(folder / name)
    exported().save(folder / "plain")
    return folder


@pytest.fixture
def path(models, tmp_path):
    return shutil.copyfile(models / "old", tmp_path / "model.pt2")


def in_place(source, target):
    """As `dd conv=notrunc`, which then hides its tracks as `rsync --inplace --times` does."""
    before = os.stat(target)
    with open(target, "r+b") as file:
        file.write(source.read_bytes())
    os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.parametrize("write", [shutil.copyfile, in_place])
@pytest.mark.parametrize("other", ["same size", "shorter", "longer"])
def test_a_copy_over_a_served_file_is_an_error(models, path, opener, write, other):
    served = OPENERS[opener](path)
    scores(served)
    write(models / other, path)
    for use in (scores, lambda served: served.update(rows={"0": ([1], np.ones((1, 16)))})):
        with pytest.raises(recexport.ExportError, match="written into since it was opened"):
            use(served)
    shutil.copyfile(models / "old", path)
    with pytest.raises(recexport.ExportError, match="written into"):
        scores(served)
    assert np.array_equal(scores(OPENERS[opener](path)), scores(recexport.Predictor(models / "old")))


def test_every_use_of_a_loaded_program_notices(models, path):
    shutil.copyfile(models / "plain", path)
    program, ids = recexport.load(path), torch.tensor([2999, 5])
    fast, snapshot, before = program.compile(), program.weights(), program(ids)
    stock = program.exported_program.module()
    os.truncate(path, 0)
    assert torch.equal(stock(ids)[0], before)
    for use in (program.compile, program.portable):
        with pytest.raises(recexport.ExportError, match="written into"):
            use()
    for each in (program, fast):
        for use in (lambda: each(ids), each.weights, lambda: each.save(path.with_name("copy"))):  # noqa: B023
            with pytest.raises(recexport.ExportError, match="written into"):
                use()
    assert list(path.parent.iterdir()) == [path]
    (other := exported()).update(weights=snapshot)
    assert torch.equal(other(ids), before)


@pytest.mark.parametrize("opener", OPENERS)
def test_a_copy_of_the_same_file_does_not_undo_an_update(models, path, opener):
    (served := OPENERS[opener](path)).update(rows={"0": ([7], np.ones((1, 16)))})
    shutil.copy2(shutil.copy2(path, path.with_name("copy")), path)
    with pytest.raises(recexport.ExportError, match="written into"):
        scores(served)


@pytest.mark.parametrize("opener", OPENERS)
def test_a_write_into_a_table_is_an_error(path, opener):
    scores(served := OPENERS[opener](path))
    time.sleep(0.02)  # a file system may keep its times no finer
    with open(path, "r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(64))
    with pytest.raises(recexport.ExportError, match="written into"):
        scores(served)


@pytest.mark.parametrize("opener", OPENERS)
def test_what_leaves_the_content_alone_goes_on_serving(models, path, opener):
    (served := OPENERS[opener](path)).update(rows={"0": ([7], np.ones((1, 16)))})
    before, link = scores(served), path.with_name("link")
    for change in (
        lambda: os.utime(path, (1, 1)),
        lambda: path.chmod(0o400),
        lambda: os.link(path, link),
        lambda: os.replace(shutil.copyfile(models / "shorter", path.with_name("next")), path),
        link.unlink,
    ):
        change()
        time.sleep(0.001)
        assert np.array_equal(scores(served), before)


@pytest.mark.parametrize("opener", ["Predictor", "load"])
@pytest.mark.parametrize("write", [shutil.copyfile, in_place])
def test_calls_in_flight_give_the_old_answer_or_raise(models, path, opener, write):
    request = {"input": np.arange(300_000) % 3000}

    def call(served, seen):
        try:
            while True:
                seen.append(served.predict(request)["output"].tobytes())
        except recexport.ExportError as error:
            seen.append(error)

    served, seen = OPENERS[opener](path), []
    (caller := threading.Thread(target=call, args=(served, seen))).start()
    while not seen:
        time.sleep(0.001)
    write(models / "same size", path)
    caller.join()
    assert len(set(seen[:-1])) == 1 and "written into" in str(seen[-1])


def test_without_the_library_a_file_is_read_and_checked(without_library, tmp_path):
    (program := exported()).save(path := tmp_path / "model.pt2")
    loaded, content = recexport.load(path), path.read_bytes()
    path.write_bytes(content[:50_000] + bytes(64) + content[50_064:])
    assert np.array_equal(scores(loaded), scores(program))
    with pytest.raises(recexport.ExportError, match="the checksum of"):
        recexport.load(path, verify_tables=False)


FORKED = """
import mmap, os, sys, recexport
served = recexport.Predictor(sys.argv[1])
if child := os.fork():
    sys.exit(print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
with open(sys.argv[1], "rb") as file:
    own = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
os.truncate(sys.argv[1], 0)
try:
    served.predict({"input": [2000]})
except recexport.ExportError:
    print("refused", flush=True)
own[-1]
"""


@pytest.mark.slow
def test_a_forked_worker_notices_and_another_mappings_sigbus_is_not_swallowed(path):
    run = subprocess.run([sys.executable, "-c", FORKED, path], capture_output=True, text=True, check=True)
    assert run.stdout.split() == ["refused", str(-signal.SIGBUS)]
