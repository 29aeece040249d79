"""An export of a live job, or of its checkpoint, gives what the job does."""

import json
import subprocess
import sys

import pytest
from paths import SUPPORT


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_over_sharding_pooling_weights_and_variable_batches(ranks, tmp_path):
    subprocess.run([sys.executable, SUPPORT / "live_job.py", str(ranks), tmp_path], check=True, timeout=600)
    report = json.loads((tmp_path / "report.json").read_text())
    assert len(report["errors"]) == 48 + 2 * 8
    assert {name: error for name, error in report["errors"].items() if not error < 1e-5} == {}
    assert report["expands_sequences"]
