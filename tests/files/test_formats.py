"""A file that any release saved opens in this one. Never write the files in tests/formats again."""

import pytest
import torch
from batches import assert_same, kjt_of
from models import each_way
from paths import ROOT

import recexport
from recexport.files.archive import FORMAT_VERSION

REQUEST = (
    torch.linspace(-1, 1, 18).view(3, 6),
    kjt_of(
        {"user": [[1, 29]], "item": [[3], [], [4, 5, 6, 7]], "tags": [[8], [9, 9]]},
        inverse={"user": [0, 0, 0], "item": [2, 0, 1], "tags": [1, 1, 0]},
    ),
)
# What the model gave in eager mode: pooled int8, int4 and fp16 tables, a padded sequence, and a linear layer.
SCORES = {1: [[-1.97222, 0.1845], [-0.70934, 0.38404], [-0.66446, 0.34203]]}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_format_version_opens(version):
    for program in each_way(recexport.load(ROOT / "tests" / "formats" / f"version_{version}.pt2")):
        assert_same(program(*REQUEST), {"score": torch.tensor(SCORES[version])})
