"""Each way in which an ONNX file pools, on each kind of table."""

import pytest
import torch
from artifacts import open_onnx
from batches import ROWS
from models import Apply, quantized
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

import recexport

pytestmark = pytest.mark.one_stack
pytest.importorskip("onnxruntime")

# With the limits that the test sets, each of these takes another way.
LENGTHS = {
    "one id each": [1] * 9,
    "one id or none": [0, 1, 1, 0],
    "no ids": [0] * 3,
    "few": [2, 0, 1],
    "at once": [3, 4, 0] * 4,
    "in chunks": [3, 4, 0] * 41,
    "more chunks than samples": [300, 280],
    "by classes": [0, 1, 2, 3] * 20 + [7, 20, 90, 0],
    "empty classes": [0] * 50 + [64],
}


def request(keys, lengths, weighted):
    lengths = torch.stack([torch.tensor(lengths).roll(at) for at in range(len(keys))]).flatten()
    ids = torch.randint(ROWS, (int(lengths.sum()),))
    return None, KeyedJaggedTensor(keys, ids, torch.randn(len(ids)) if weighted else None, lengths)


@pytest.mark.parametrize(
    ("dims", "weighted", "int8"),
    [
        ([8], False, False),
        ([8, 12, 8, 8, 8, 12, 8], False, False),
        ([8, 12, 8], True, False),
        ([8] * 9, False, True),
        ([16, 8, 16], True, True),
    ],
)
@torch.no_grad()
def test_every_way_gives_the_same_sums(dims, weighted, int8, tmp_path, monkeypatch):
    monkeypatch.setattr("recexport.backends.onnx.pooling.methods.FEW_SLOTS", 40)
    monkeypatch.setattr("recexport.backends.onnx.pooling.methods.CACHED_ELEMENTS", 3600)
    monkeypatch.setattr("recexport.backends.onnx.pooling.prefetch.LEAST_TABLE_BYTES", 0)
    keys = [f"f{at}" for at in range(len(dims))]
    kinds = {12: PoolingType.SUM if weighted else PoolingType.MEAN}
    tables = [
        EmbeddingBagConfig(ROWS + at, dim, name=key, feature_names=[key], pooling=kinds.get(dim, PoolingType.SUM))
        for at, (key, dim) in enumerate(zip(keys, dims))
    ]
    model = Apply(
        lambda self, dense, kjt: self.sparse(kjt).values(), sparse=EmbeddingBagCollection(tables, weighted)
    ).eval()
    model = quantized(model) if int8 else model
    program = recexport.export(model, request(keys, [2, 0, 3], weighted))
    program.save_onnx(tmp_path / "model.onnx")
    run, _ = open_onnx(tmp_path / "model.onnx")
    for way, lengths in LENGTHS.items():
        given = request(keys, lengths, weighted)
        torch.testing.assert_close(run(*program.flatten(*given))[0], model(*given), rtol=1e-4, atol=1e-4, msg=way)
