"""Files that ONNX Runtime runs."""

import random

import pytest
import torch
from artifacts import (
    LOOKUPS,
    MANY_OPERATORS,
    assert_agrees,
    assert_operators_agree,
    assert_refuses_bad_requests,
    open_onnx,
)
from batches import ROWS, WIDTH, kjt_of
from models import MODELS, Apply, Case, bag_collection, pooled, quantized

import recexport

pytestmark = pytest.mark.one_stack
onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytest.importorskip("onnx_ir")


def saved(case, folder):
    model = case.build()
    program = case.export(model)
    program.save_onnx(folder / "model.onnx")
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    return model, program, *open_onnx(folder / "model.onnx")


def operators(graph):
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from operators(attribute.g)


def request(keys, lengths, weighted):
    rng = random.Random(0)
    bags = {key: [[rng.randrange(ROWS) for _ in range(length)] for length in lengths] for key in keys}
    weights = {key: [[rng.random() / 9 for _ in bag] for bag in bags[key]] for key in keys}
    return torch.randn(len(lengths), WIDTH), kjt_of(bags, weights=weights if weighted else None)


@pytest.mark.parametrize("name", ["quantized_dlrm", "transformer"])
def test_whole_models(name, tmp_path):
    model, program, run, _ = saved(MODELS[name], tmp_path)
    assert_agrees(run, program, model, MODELS[name])


@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups_are_right_and_refuse_bad_requests(name, tmp_path, monkeypatch):
    monkeypatch.setattr("recexport.backends.onnx.pooling.methods.CACHED_ELEMENTS", 8000)
    case = LOOKUPS[name]
    model, program, run, schema = saved(case, tmp_path)
    assert_agrees(run, program, model, case)
    if not case.requests.vbe:
        # For each way of pooling: one id a bag, in chunks, and by classes of length.
        shapes = [[1] * 9, [2, 0, 1], [3, 4, 0] * 123, [0, 1, 2, 3] * 20 + [7, 20, 90, 0]]
        batches = [request(case.requests.keys, lengths, case.requests.weighted) for lengths in shapes]
        assert_agrees(run, program, model, case, batches)
    assert_refuses_bad_requests(run, program.flatten(*case.requests.example()), schema)

    graph = onnx.load(tmp_path / "model.onnx").graph
    assert not {"Loop", "Scan"} & set(operators(graph))
    assert schema["inputs"][1]["keys"] == list(case.requests.keys)
    assert [port["name"] for port in schema["inputs"]] == [given.name for given in graph.input]
    assert [port["name"] for port in schema["outputs"]] == [result.name for result in graph.output]
    assert graph.input[0].type.tensor_type.shape.dim[0].dim_param


def test_operators_beyond_lookups(tmp_path):
    model, program, run, _ = saved(MANY_OPERATORS, tmp_path)
    assert_operators_agree(run, program, model)


def test_a_negative_index_does_not_count_from_the_end(tmp_path):
    case = Case(lambda: Apply(lambda self, dense, kjt: dense.flatten().index_select(0, kjt.values())))
    _, program, run, _ = saved(case, tmp_path)
    dense, ids, lengths = program.flatten(*case.requests.example())
    torch.testing.assert_close(run(dense, ids, lengths)[0], dense.flatten()[ids])
    with pytest.raises(Exception, match="an index is negative"):
        run(dense, ids - ROWS, lengths)


def test_large_tables_stay_quantized_in_a_file_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr("recexport.backends.onnx.files.MOST_INLINE_BYTES", 10_000)
    case = Case(lambda: quantized(pooled(bag_collection(rows=2000, dim=64))))
    saved(case, tmp_path)
    (first,) = tmp_path.glob("model.onnx.*.data")
    model, program, run, _ = saved(case, tmp_path)
    (second,) = tmp_path.glob("model.onnx.*.data")
    assert second != first
    assert 3 * 2000 * 64 < second.stat().st_size < 3 * 2000 * 72
    assert_agrees(run, program, model, case)

    def full_disk(*content):
        raise OSError("No space left on device")

    monkeypatch.setattr("recexport.backends.onnx.files._write_inline", full_disk)
    with pytest.raises(OSError, match="No space"):
        program.save_onnx(tmp_path / "model.onnx")
    assert set(tmp_path.iterdir()) == {tmp_path / "model.onnx", second}


def test_an_operator_that_onnx_lacks_is_named(tmp_path):
    case = Case(lambda: Apply(lambda self, dense, kjt: dense.digamma()))
    with pytest.raises(recexport.ExportError, match="digamma"):
        case.export(case.build()).save_onnx(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_product_of_int8_matrices_does_not_saturate(tmp_path):
    x, weight = torch.full((20, 64), 127, dtype=torch.int8), torch.full((64, 8), -128, dtype=torch.int8)
    recexport.export(Apply(lambda self, a, b: torch._int_mm(a, b)), (x, weight)).save_onnx(tmp_path / "model.onnx")
    (got,) = open_onnx(tmp_path / "model.onnx")[0](x, weight)
    torch.testing.assert_close(got, torch._int_mm(x, weight))


def test_a_rounded_size(tmp_path):
    model = Apply(lambda self, x, _: x.new_ones(round(x.size(0) / 4)))
    recexport.export(model, (torch.ones(9), None)).save_onnx(tmp_path / "model.onnx")
    run, _ = open_onnx(tmp_path / "model.onnx")
    assert [len(run(torch.ones(size))[0]) for size in (9, 10, 11, 14)] == [2, 2, 3, 4]
