"""Export from two real ranks, and from their checkpoints, against the model that was never sharded."""

import subprocess
import sys

import pytest
import torch
import training_job
from models import MIXED, Case
from torchrec.inference.modules import quantize_inference_model
from training_job import PLANS, REQUESTS, Ranker, position_weighted, trained

import recexport
import recexport.training

pytestmark = pytest.mark.slow
check = Case(Ranker).check


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    job = subprocess.run([sys.executable, training_job.__file__, folder], capture_output=True, text=True, timeout=900)
    assert job.returncode == 0, job.stderr[-3000:]
    return folder


@pytest.fixture(scope="module")
def seen(folder):
    """What each rank noted."""
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


def on_meta():
    with torch.device("meta"):
        return Ranker().eval()


@pytest.mark.parametrize("plan", PLANS)
def test_live_model(folder, plan):
    check(recexport.load(folder / f"{plan}.pt2"), trained(Ranker))


def test_live_model_quantized(folder):
    expected = quantize_inference_model(trained(Ranker), quantization_dtype=torch.quint4x2)
    check(recexport.load(folder / "quantized.pt2"), expected)


def test_part_of_a_live_model(folder):
    check(recexport.load(folder / "part.pt2"), trained(Ranker).attention)


def test_position_weights_over_dtensor_tables(folder):
    check(recexport.load(folder / "position_weighted.pt2"), trained(position_weighted))


def test_only_rank_0_gets_the_program(seen):
    assert set(seen[0]["got_program"]) == {True}
    assert set(seen[1]["got_program"]) == {False}


@pytest.mark.parametrize("plan", ["table_wise", "mixed"])
def test_program_is_the_live_model_at_that_step(folder, seen, plan):
    """The model reads its embeddings by position, so in the plan's order. The program was saved a step later."""
    program = recexport.load(folder / f"{plan}_by_position.pt2")
    assert seen[0]["table_wise order"] != list(REQUESTS.keys)
    torch.testing.assert_close(program(*REQUESTS.example()), seen[0][f"{plan} before"])
    assert not torch.allclose(seen[0][f"{plan} after"], seen[0][f"{plan} before"])
    torch.testing.assert_close(seen[0][f"{plan} after"], seen[1][f"{plan} after"])


def test_a_failure_is_raised_on_every_rank_and_training_goes_on(seen):
    for failure, text in [("bad precision", "nope"), ("bad example", "object")]:
        assert text in seen[0][failure]
        assert seen[1][failure] == f"the export failed on rank 0: {seen[0][failure]}"
    assert not torch.allclose(seen[0]["after errors"], seen[0]["mixed after"])
    torch.testing.assert_close(seen[0]["after errors"], seen[1]["after errors"])


def test_weights_that_cannot_be_gathered_are_refused_on_every_rank(seen):
    for own in seen:
        assert "'user_table' has the compute kernel 'key_value'" in own["key-value kernel"]
        assert "FSDP has sharded" in own["FSDP"]


@pytest.mark.filterwarnings("error:the model")
@pytest.mark.parametrize("plan", PLANS)
def test_checkpoint(folder, plan):
    check(recexport.training.export(on_meta(), REQUESTS.example(), checkpoint=folder / plan), trained(Ranker))


@pytest.mark.parametrize("plan", ["row_wise", "mixed"])
def test_checkpoint_quantized(folder, plan):
    program = recexport.training.export(on_meta(), REQUESTS.example(), checkpoint=folder / plan, quantize=MIXED)
    check(program, quantize_inference_model(trained(Ranker), per_table_weight_dtype=MIXED))
