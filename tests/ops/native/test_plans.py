"""The library trusts nothing in a plan. `make sanitize` runs this too, and then sees any read that is out of bounds."""

import contextlib
import copy
import json
import random
import zipfile

import numpy as np
import pytest
import torch
from merging import together
from models import MODELS, PLANS

import recexport
from recexport.backends.native import planner
from recexport.backends.native.plan import file as plans

pytestmark = pytest.mark.one_stack

PLAN = "model/recexport/native/plan.json"


def records_of(path):
    with zipfile.ZipFile(path) as file:
        return {name: file.read(name) for name in file.namelist()}


def write(path, records):
    with zipfile.ZipFile(path, "w") as file:
        for name, content in records.items():
            file.writestr(name, content)


def places(part):
    for key in part if isinstance(part, dict) else range(len(part)):
        yield part, key
        if isinstance(part[key], dict | list) and key != "report":
            yield from places(part[key])


def mutate(fields, rng):
    holder, key = rng.choice(everywhere := list(places(fields)))
    old, (other, its_key) = holder[key], rng.choice([at for at in everywhere if at[1] == key])
    if rng.random() < 0.1:
        del holder[key]
    elif type(old) is int and rng.random() < 0.8:
        holder[key] = rng.choice([0, 1, -1, old - 1, old + 1, old + 1, 2 * old, 64 * old, 2**31, 2**62, 2**64])
    else:
        holder[key] = copy.deepcopy(rng.choice([other[its_key]] * 4 + [None, [], {}, "", 0.5, not old]))


@pytest.mark.parametrize("name", PLANS)
def test_a_damaged_plan_is_an_error_or_gives_an_answer(name, tmp_path):
    case, path = PLANS[name], tmp_path / "model.pt2"
    program = case.export(case.build())
    program.compile().save(path)
    records = {name: content for name, content in records_of(path).items() if "models/" not in name}
    names, rng, refused = [port["name"] for port in program.schema["inputs"]], random.Random(name), 0
    requests = [dict(zip(names, map(np.asarray, program.flatten(*batch)))) for batch in case.requests.edges()[:5]]
    for _ in range(500):
        mutate(fields := json.loads(records[PLAN]), rng)
        path.unlink()
        write(path, records | {PLAN: json.dumps(fields)})
        try:
            served = recexport.Predictor(path, threads=1)
        except (recexport.ExportError, MemoryError):
            refused += 1
            continue
        for request in requests:
            with contextlib.suppress(recexport.InputError, recexport.ExportError, MemoryError):
                served.predict(request)
        assert len(together(served, requests)) == len(requests)
        with contextlib.suppress(recexport.InputError):
            served.update(rows={"item_table": ([0, 29], np.ones((2, 8)))})
    assert 100 < refused < 500


@pytest.fixture
def saved(tmp_path):
    MODELS["dlrm"].export(MODELS["dlrm"].build()).compile().save(tmp_path / "model.pt2")
    return tmp_path / "model.pt2"


@pytest.mark.parametrize("opener", [recexport.Predictor, recexport.load])
def test_a_refusal_names_the_field(saved, opener):
    fields = json.loads((records := records_of(saved))[PLAN])
    fields["tables"][1]["shards"][0]["offset"] = 64
    write(saved, records | {PLAN: json.dumps(fields)})
    with pytest.raises(recexport.ExportError, match=r"damaged.*tables\[1\].shards\[0\] ends past its constant"):
        opener(saved)


def loop(body, locals_, carried=()):
    """Its body runs once if it can, since the call that is added then fails."""
    stop = {"call": "check", "holds": 0, "message": "the body has run"}
    return {"call": "loop", "holds": 1, "then": [*body, stop], "carried": carried, "stacked": [], "locals": locals_}


@pytest.mark.parametrize(
    ("wrap", "why"),
    [
        (lambda calls, spare: [loop([], [spare, spare]), *calls], "frees a value twice"),
        (lambda calls, spare: [loop([], [0]), *calls], "not its own"),
        (
            lambda calls, spare: [loop([loop([], [spare])], [], [{"value": spare, "first": 0, "next": 0}]), *calls],
            "not its own",
        ),
        (lambda calls, spare: [loop(calls, [])], r"then\[\d+\].*batch"),
    ],
    ids=["twice", "an input", "an outer state", "a jagged batch"],
)
def test_a_loop_may_free_only_its_own_values_and_reads_no_jagged_batch(saved, wrap, why):
    (function,) = (fields := json.loads((records := records_of(saved))[PLAN]))["functions"]
    function |= {"calls": wrap(function["calls"], function["values"]), "values": function["values"] + 1}
    program = recexport.load(saved)
    inputs = map(np.asarray, program.flatten(*MODELS["dlrm"].requests.edges()[0]))
    request = dict(zip((port["name"] for port in program.schema["inputs"]), inputs))
    write(damaged := saved.with_name("damaged.pt2"), records | {PLAN: json.dumps(fields)})
    with pytest.raises(recexport.ExportError, match=why):
        recexport.Predictor(damaged).predict(request)


def test_a_newer_plan(saved):
    records = records_of(saved)
    write(saved, records | {PLAN: json.dumps({"version": plans.PLAN_VERSION + 1})})
    with pytest.raises(recexport.ExportError, match="newer recexport"):
        recexport.Predictor(saved)
    MODELS["dlrm"].check(recexport.load(saved), MODELS["dlrm"].build())


@pytest.mark.parametrize("needs_torch", [False, True])
def test_load_runs_no_pass_and_the_file_has_no_machine_code(tmp_path, monkeypatch, needs_torch):
    case = MODELS["target_attention"]
    model = case.build()
    model.head.register_forward_hook(
        lambda layer, inputs, scores: torch.special.airy_ai(scores) if needs_torch else None
    )
    (fast := case.export(model).compile()).save(tmp_path / "model.pt2")
    assert b"\x7fELF" not in (tmp_path / "model.pt2").read_bytes()
    monkeypatch.delattr(planner, "fuse")
    case.check(served := recexport.load(tmp_path / "model.pt2"), model, atol=1e-4)
    served.update(weights=model.state_dict())
    served.save(tmp_path / "again.pt2")
    assert served.explain() == fast.explain()
    assert records_of(tmp_path / "again.pt2")[PLAN] == records_of(tmp_path / "model.pt2")[PLAN]
