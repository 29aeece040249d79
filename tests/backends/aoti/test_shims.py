"""The kernels that a library carries, at the sizes where their loops change."""

import pytest
import torch
from artifacts import assert_refuses_bad_requests, open_package
from batches import KEYS, ROWS, WIDTH, Requests, assert_same
from models import Apply, Case, quantized
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

pytestmark = pytest.mark.slow
DIMS = (4, 124, 4)


def collection():
    tables = [EmbeddingBagConfig(ROWS, dim, name=key, feature_names=[key]) for key, dim in zip(KEYS, DIMS)]
    return Apply(
        lambda self, dense, kjt: self.sparse(kjt).values(), sparse=EmbeddingBagCollection(tables, is_weighted=True)
    )


def forward(self, dense, kjt):
    pooled = torch.cat([self.floats(dense, kjt), self.codes(dense, kjt), dense], 1)
    wide = self.wide(dense).relu()
    deep = self.deep(wide)
    return pooled, wide, deep.relu(), deep @ self.matrix, self.single(wide.view(-1, 5, 207)), self.deep(wide * 2).relu()


def build():
    layers = {"wide": nn.Linear(WIDTH, 1035), "deep": nn.Linear(1035, 70, bias=False), "single": nn.Linear(207, 1)}
    tables = {"floats": collection(), "codes": quantized(collection().eval())}
    return Apply(forward, matrix=nn.Parameter(torch.randn(70, 3)), **tables, **layers)


@torch.no_grad()
def test_products_and_bags(tmp_path):
    case = Case(build, Requests(weighted=True))
    compiled = case.export(model := case.build()).portable().compile()
    assert "sum_bags x4" in compiled.explain()
    assert "pack_linears x5" in compiled.explain()
    case.check(compiled, model, atol=1e-4)

    compiled.update(weights={"deep.weight": model.deep.weight.mul_(-1)})
    compiled.save(tmp_path / "model.pt2")
    run, schema = open_package(tmp_path / "model.pt2")
    before = torch.get_num_threads()
    try:
        for threads, batch in [(1, 97), (2, 1), (2, 8), (3, 2), (3, 401)]:
            torch.set_num_threads(threads)
            request = case.requests.draw(batch)
            assert_same(tuple(run(*compiled.flatten(*request))), model(*request), atol=1e-4)
    finally:
        torch.set_num_threads(before)
    assert_refuses_bad_requests(run, compiled.flatten(*case.requests.example()), schema)
