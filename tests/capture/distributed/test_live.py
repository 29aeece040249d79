"""An export of a live job gives what the job does."""

import json
import subprocess
import sys

import pytest
import torch.distributed.checkpoint as dcp
from batches import Requests
from models import bag_collection, pooled
from paths import SUPPORT

import recexport.training


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_over_sharding_pooling_weights_and_variable_batches(ranks, tmp_path):
    subprocess.run([sys.executable, SUPPORT / "live_job.py", str(ranks), tmp_path], check=True, timeout=600)
    report = json.loads((tmp_path / "report.json").read_text())
    assert len(report["errors"]) == 48
    assert {name: error for name, error in report["errors"].items() if not error < 1e-5} == {}
    assert any("expand_sequences=True" in warning for warning in report["warnings"])


def test_a_checkpoint_cannot_say_that_the_job_applied_weights(tmp_path):
    model = pooled(bag_collection())
    dcp.save(model.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    with pytest.warns(UserWarning, match="ignores the batch's weights"):
        recexport.training.export(model, Requests(weighted=True).example(), checkpoint=tmp_path)
