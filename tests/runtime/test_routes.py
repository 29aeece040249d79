"""No route changes its program, so they work in any order.

Each route is run once, and everything that a later one could read is then compared with what it was before.
"""

import importlib.util

import pytest
import torch
from artifacts import assert_agrees, open_onnx, open_torchscript
from models import MODELS
from torch.utils._pytree import tree_leaves

import recexport
from recexport.decomps import decompositions
from recexport.internals import fake_mode_of
from recexport.ir.nodes import value

MEMOS = ("_item_memo", "_nonzero_memo", "_unique_memo")


def state(program):
    """The graph, its weights, its fake values and all that its shape environment knows."""
    graph = program._graph
    fakes = tree_leaves([value(node) for node in graph.nodes])
    shapes = vars(fake_mode_of(fakes).shape_env)
    facts = {name: held for name, held in shapes.items() if isinstance(held, dict | list | set)}
    return {
        "text": (program.explain(), str(graph.module.graph), str(graph.ranges), program._schema.dumps()),
        "meta": [{key: id(entry) for key, entry in node.meta.items()} for node in graph.nodes],
        "fakes": [(str(fake), *(str(getattr(fake, memo, None)) for memo in MEMOS)) for fake in fakes],
        "facts": {name: str(held) for name, held in facts.items() if "cache" not in name},
        "weights": {name: (held.data_ptr(), held.shape, held.tolist()) for name, held in graph.weights.items()},
    }


def flat(made):
    return lambda *batch: tree_leaves(made(*batch))


def from_flat(program, run):
    return lambda *batch: run(*program.flatten(*batch))


def portable(program, path):
    return flat(program.portable())


def save(program, path):
    program.save(path)
    return flat(recexport.load(path))


def save_onnx(program, path):
    program.save_onnx(path)
    return from_flat(program, open_onnx(path)[0])


def save_torchscript(program, path):
    program.save_torchscript(path)
    return flat(from_flat(program, open_torchscript(path)[0]))


def split(program, path):
    sparse, dense = (half.module() for half in program.split())
    return from_flat(program, lambda *inputs: dense(*sparse(*inputs)))


def compile_natively(program, path):
    return flat(program.compile())


def exported_program(program, path):
    """Its owner may trace it again."""
    with recexport.enabled():
        return from_flat(program, program.exported_program.run_decompositions(decompositions()).module())


def compile_portable(program, path):
    return flat(program.portable().compile())


def tensorrt_plans(program, path):
    assert program.tensorrt_plans(max_batch=150, max_length=19)


def assert_right(run, case, model):
    with torch.no_grad():
        for given, plain in zip(case.requests.edges(), case.requests.edges(case.expand)):
            torch.testing.assert_close(list(run(*given)), tree_leaves(model(*plain)), rtol=1e-4, atol=1e-5)


def take_routes(routes, program, case, model, folder):
    before = state(program)
    for number, route in enumerate(routes):
        run = route(program, folder / f"{number}.pt2")
        assert state(program) == before, route.__name__
        if run is not None:
            assert_right(run, case, model)
    assert_right(flat(program), case, model)


@pytest.fixture(scope="module", params=["target_attention", "vbe_attention"])
def exported(request):
    case = MODELS[request.param]
    model = case.build()
    return case.export(model), case, model


def test_each_route_leaves_its_program_as_it_was(exported, tmp_path):
    pytest.importorskip("onnxruntime")
    routes = [save_onnx, portable, exported_program, split, compile_natively, save, save_torchscript]
    take_routes(routes, *exported, tmp_path)


def test_a_portable_program_serves_routes_in_every_order(exported, tmp_path):
    """It is its own `portable()`, so no retracing stands between it and a route."""
    pytest.importorskip("onnxruntime")
    program, case, model = exported
    program = program.portable()
    before = state(program)
    saves = [program.save_onnx, program.save_torchscript, program.save]
    for at in (0, 0, 1, 1, 2, 0, 2, 1, 0):
        saves[at](tmp_path / f"{at}.pt2")
        assert state(program) == before
    assert_agrees(open_onnx(tmp_path / "0.pt2")[0], program, model, case)
    assert_right(flat(from_flat(program, open_torchscript(tmp_path / "1.pt2")[0])), case, model)
    assert_right(flat(recexport.load(tmp_path / "2.pt2")), case, model)


@pytest.mark.slow
@pytest.mark.parametrize("exported", ["target_attention"], indirect=True)
def test_inductor_leaves_its_program_as_it_was(exported, tmp_path):
    program, case, model = exported
    take_routes([compile_portable, save_torchscript], program.portable(), case, model, tmp_path)


@pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="needs torch-tensorrt-rtx")
def test_tensorrt_leaves_its_program_as_it_was(exported, tmp_path):
    take_routes([tensorrt_plans, portable], *exported, tmp_path)


def test_a_route_that_fails_halfway_leaves_no_trace(exported, tmp_path, monkeypatch):
    def half_read(condition, message):
        torch._check(condition.sum().item() == 3)
        raise KeyboardInterrupt

    before = state(exported[0])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("recexport.decomps.jagged.require", half_read)
        exported[0].portable()
    assert state(exported[0]) == before
    take_routes([portable], *exported, tmp_path)
