"""A file that any release saved opens in this one. Never write the files in tests/formats again."""

import warnings

import numpy as np
import pytest
import torch
from batches import assert_same, kjt_of
from models import each_way
from paths import ROOT

import recexport
from recexport.files.archive import FORMAT_VERSION

FOLDER = ROOT / "tests" / "formats"
REQUEST = (
    torch.linspace(-1, 1, 18).view(3, 6),
    kjt_of(
        {"user": [[1, 29]], "item": [[3], [], [4, 5, 6, 7]], "tags": [[8], [9, 9]]},
        inverse={"user": [0, 0, 0], "item": [2, 0, 1], "tags": [1, 1, 0]},
    ),
)
COLUMNS = {"dense": REQUEST[0], "user": [[1, 29]] * 3, "item": [[4, 5, 6, 7], [3], []], "tags": [[9, 9], [9, 9], [8]]}
# What the models gave in eager mode: pooled int8, int4 and fp16 tables, a padded sequence, and a linear layer.
# Version 2's also has attention, a batch norm and a tied layer.
SCORES = {
    1: torch.tensor([[-1.97222, 0.1845], [-0.70934, 0.38404], [-0.66446, 0.34203]]),
    2: torch.tensor([[0.30993, 0.51357], [-0.60074, 0.25223], [-0.50671, 0.47847]]),
}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_format_version_opens(version):
    for program in each_way(recexport.load(FOLDER / f"version_{version}.pt2")):
        assert_same(program(*REQUEST), {"score": SCORES[version]})


@pytest.mark.parametrize(
    ("name", "scores"),
    [
        ("1_compiled", SCORES[1]),
        ("2_portable", SCORES[2]),
        ("2_compiled", SCORES[2]),
        ("2_partly_native", SCORES[2].cumsum(0)),
        pytest.param("2_staged", SCORES[2], marks=pytest.mark.slow),
        pytest.param("2_package", SCORES[2], marks=pytest.mark.slow),
    ],
    ids=lambda name: name if isinstance(name, str) else "",
)
def test_each_kind_of_file_opens(name, scores):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "rebuilding a program")  # Inductor's code is for one torch
        served = recexport.load(FOLDER / f"version_{name}.pt2", verify_tables=True)
    assert_same(served(*REQUEST), {"score": scores})


def test_the_c_library_opens_compiled_files(tmp_path):
    with pytest.raises(recexport.ExportError, match=r"format version 1.*recexport\.load"):
        recexport.Predictor(FOLDER / "version_1_compiled.pt2")
    recexport.load(FOLDER / "version_1_compiled.pt2").save(tmp_path / "migrated.pt2")
    for version, path in {1: tmp_path / "migrated.pt2", 2: FOLDER / "version_2_compiled.pt2"}.items():
        got = recexport.Predictor(path, verify_tables=True).predict(COLUMNS)
        np.testing.assert_allclose(got["output_score"], SCORES[version], atol=1e-4)
