"""A bad batch is an error on a runtime that checks no index, as ONNX Runtime's CUDA provider checks none."""

import numpy as np
import pytest
import torch
from artifacts import LOOKUPS, open_onnx
from batches import ROWS
from natively import Function
from torch import nn

import recexport

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytest.importorskip("onnx_ir")
from onnx.reference import ReferenceEvaluator  # noqa: E402
from onnx.reference.op_run import OpRun  # noqa: E402
from onnx.reference.ops.op_scatter_elements import scatter_elements  # noqa: E402

pytestmark = pytest.mark.one_stack


class Gather(OpRun):
    def _run(self, x, index, axis=0):
        return (np.asarray(np.take(x, index % x.shape[axis], axis)),)


class GatherElements(OpRun):
    def _run(self, x, index, axis=0):
        return (torch.tensor(x).gather(axis, torch.tensor(index).long() % x.shape[axis]).numpy(),)


class ScatterElements(OpRun):
    def _run(self, x, index, updates, axis=0, reduction=None):
        return (scatter_elements(x, index % x.shape[axis], updates, axis, reduction),)


def unchecked(program, path):
    program.save_onnx(path)
    runtime = ReferenceEvaluator(str(path), new_ops=[Gather, GatherElements, ScatterElements])
    return lambda *flat: runtime.run(None, {name: x.numpy() for name, x in zip(runtime.input_names, flat)})


def refused():
    return pytest.raises(ValueError, match=r"cannot reshape array of size 1 into shape \(2,\)")


INDEXED = {
    "a table": lambda self, x, ids: self.table(ids),
    "a table, to integers": lambda self, x, ids: self.table(ids).argmax(1),
    "a gather, to truth values": lambda self, x, ids: x.gather(1, ids[:, None]) > 0,
    "columns, to a scalar": lambda self, x, ids: x.index_select(1, ids).sum(),
    "a scatter": lambda self, x, ids: x.scatter(1, ids[:, None], 0.0),
    "added columns": lambda self, x, ids: x.index_add(1, ids, x @ x.t()),
    "in a branch": lambda self, x, ids: torch.cond(x.sum() < 99, lambda: x.gather(1, ids[:, None]), lambda: -x[:, :1]),
    "from the end": lambda self, x, ids: x[:, ids],
    "from the end, written": lambda self, x, ids: x.t().index_put([ids], x.new_zeros(())),
}


@pytest.mark.parametrize("name", INDEXED)
def test_an_index_out_of_range(name, tmp_path):
    model, x, ids = Function(INDEXED[name], table=nn.Embedding(5, 3)), torch.randn(2, 5), torch.tensor([4, 0])
    run = unchecked(recexport.export(model, (x, ids)), tmp_path / "model.onnx")
    least = -5 * name.startswith("from the end")
    good = torch.tensor([4, least])
    torch.testing.assert_close(torch.tensor(run(x, good)[0]), model(x, good))
    for bad in (5, least - 1, 2**32 + 1):
        with refused():
            run(x, torch.tensor([1, bad]))


def test_no_index_into_nothing_is_in_range(tmp_path):
    model, x, ids = Function(lambda self, x, ids: x[ids] + x.index_select(0, ids)), torch.ones(3), torch.tensor([0, 1])
    positive = Function(lambda self, x, ids: model(x[x > 0], ids[ids >= 0]))
    recexport.export(positive, (x, ids)).save_onnx(tmp_path / "model.onnx")
    assert open_onnx(tmp_path / "model.onnx")[0](-x, ids - 2)[0].shape == (0,)


def test_bad_ids_lengths_and_sizes(tmp_path):
    case = LOOKUPS["mixed"]
    program = case.export(case.build())
    run, example = unchecked(program, tmp_path / "model.onnx"), case.requests.example()
    dense, ids, lengths = program.flatten(*example)
    torch.testing.assert_close(torch.tensor(run(dense, ids, lengths)[0]), program(*example))
    for bad in ((ids + ROWS, lengths), (ids - ROWS, lengths), (torch.cat([ids, ids]), lengths)):
        with refused():
            run(dense, *bad)
    with pytest.raises(ValueError, match="cannot reshape"):
        run(dense[:1], ids, lengths)
