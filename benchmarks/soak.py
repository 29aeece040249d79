"""Good and bad requests to Triton, while a damaged version and then a sound one arrive. It checks every answer."""

import argparse
import contextlib
import itertools
import logging
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch
from clients import Answer, answers, encoded
from rankers import many_features

import recexport
from recexport.triton_server.repository import add_version

sys.path.append(str(Path(__file__).parents[1] / "samples"))
from local_triton import LocalTriton

RANKER, MOST_GROWTH = many_features(6, rows=20_000), 4 << 20
Request = dict[str, np.ndarray]


def spoiled(request: Request, way: int) -> Request:
    """Some of these would mend each other, if they were joined unchecked."""
    (dense, rows), (values, ids), (lengths, bags) = ((name, array.copy()) for name, array in request.items())
    if way == 0:
        ids[-1] = RANKER.rows
    elif way == 1:
        bags[0, 0] = -1
    rows = {2: np.vstack([rows, rows[:1]]), 3: rows[1:]}.get(way, rows)
    ids = {4: np.append(ids, 0), 5: ids[1:]}.get(way, ids)
    return {dense: rows, values: ids, lengths: bags}


def expected(file: Path, requests: list[Request]) -> list[bytes | str]:
    """What each request gets alone."""
    predictor, found = recexport.Predictor(file), []
    for request in requests:
        try:
            found.append(predictor.predict(request)["output"].tobytes())
        except recexport.InputError as error:
            found.append(str(error))
    return found


def version_of(answer: Answer, wanted: dict[str, list[bytes | str]]) -> str:
    """Raises unless the answer is, to the last bit, that of the version which it names."""
    if answer.status != 200:
        assert (answer.status, answer.error) == (400, wanted["1"][answer.request]), answer
        return "refused"
    result = answer.result
    version = result.get_response()["model_version"]
    assert result.as_numpy("output").tobytes() == wanted[version][answer.request], answer
    return version


def add_damaged(file: Path, version: Path) -> None:
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1  # in a table
    (draft := file.with_name("damaged")).mkdir()
    (draft / "model.pt2").write_bytes(content)
    shutil.move(draft, version)


def soak(folder: Path, count: int) -> None:
    torch.manual_seed(0)
    program = recexport.export(RANKER.make().eval(), RANKER.request(8)).compile()
    program.save(old := folder / "old.pt2")
    program.update(weights=RANKER.make().state_dict())
    program.save(new := folder / "new.pt2")
    names = [port["name"] for port in program.schema["inputs"]]
    batches = (program.flatten(*RANKER.request(1 + number % 7)) for number in range(997))
    requests = [{name: tensor.numpy() for name, tensor in zip(names, batch)} for batch in batches]
    requests = [spoiled(request, at % 30) if at % 30 < 6 else request for at, request in enumerate(requests)]
    wanted = {"1": expected(old, requests), "3": expected(new, requests)}

    add_version(old, models := folder / "models", "ranker", instances=2)
    seen, last_old, first_new = Counter(), 0.0, float("inf")
    with (
        LocalTriton(models, "--model-control-mode=poll", "--repository-poll-secs=1") as server,
        contextlib.closing(answers(server.http_port, [encoded("ranker", each) for each in requests], 16)) as stream,
        ThreadPoolExecutor(1) as beside,
    ):

        def go_on(requests: int = 0, until=lambda: True) -> int:
            """Returns the server's private memory after them."""
            nonlocal last_old, first_new
            deadline = time.monotonic() + 120
            for number in itertools.count():
                if number >= requests and number % 100 == 0 and until():
                    memory = psutil.Process(server.process.pid).memory_info()
                    return memory.rss - memory.shared
                assert number < requests or time.monotonic() < deadline, server.log[-3000:]
                seen[version := version_of(answer := next(stream), wanted)] += 1
                last_old = max(last_old, answer.sent) if version == "1" else last_old
                first_new = min(first_new, answer.received) if version == "3" else first_new

        memory = [go_on(count // 5), go_on(count // 5)]
        add_damaged(new, models / "ranker/2")
        go_on(until=lambda: "failed to load 'ranker' version 2" in server.log)
        go_on(count // 10)
        adding = beside.submit(add_version, new, models, "ranker")
        go_on(until=lambda: adding.done() and adding.result() and seen["3"])
        memory += [go_on(count // 5), go_on(3 * count // 10)]

    print(f"{seen.total():,} answers, none wrong: {seen['1']:,} from version 1, {seen['3']:,} from version 3,")
    print(f"and {seen['refused']:,} refusals. The damaged version 2 never served.")
    print("Private memory, twice under each version, in MiB:", *(f"{size / 2**20:.1f}" for size in memory))
    assert last_old < first_new, "the old version answered a request that was sent after the new one had answered"
    assert max(memory[1] - memory[0], memory[3] - memory[2]) < MOST_GROWTH, "the server's memory grew"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000, help="at least this many")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary:
        soak(Path(temporary), parser.parse_args().requests)
