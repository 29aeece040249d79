"""Installed libraries that a model calls."""

import runpy

import pytest
import torch
from batches import assert_same
from routes import Forward

import recexport

REARRANGING = """
import functools

def uncached(shape):
    return shape[0], 2, shape[1] // 2

cached = functools.lru_cache(uncached)

def by_head(x):
    try:
        shape = cached(x.shape)
    except TypeError:
        shape = uncached(x.shape)
    return x.reshape(shape)
"""


@pytest.mark.parametrize("name", ["site-packages", "target"])
def test_a_library_may_pass_over_its_cache_for_a_size_that_varies(name, tmp_path):
    (tmp_path / name / "heads-1.0.dist-info").mkdir(parents=True)
    (tmp_path / name / "heads-1.0.dist-info" / "RECORD").write_text("heads.py,,\n")
    (source := tmp_path / name / "heads.py").write_text(REARRANGING)
    by_head = runpy.run_path(str(source))["by_head"]
    program = recexport.export(Forward(lambda self, x: by_head(x).sum(1)), (torch.randn(4, 6),))
    assert_same(program(x := torch.randn(3, 6)), x[:, :3] + x[:, 3:])
