"""`weights()` is a copy, which shares nothing with the program."""

import torch
from batches import Requests, assert_same
from models import DIM, dlrm, randomized

import recexport
from recexport.runtime.snapshot import snapshot

BATCH = Requests().draw(40, seed=1)


def test_a_rollback_restores_the_scores(tmp_path):
    program = recexport.export(randomized(dlrm()), Requests().example())
    program.compile().save(tmp_path / "model.pt2")
    for served in (program, program.compile(), recexport.load(tmp_path / "model.pt2")):
        served.update(rows={"item_table": ([7], torch.ones(1, DIM))})  # from now on, rows are written in place
        before, weights = served(*BATCH), served.weights()
        for _ in range(2):
            served.update(rows={"item_table": (list(range(20)), torch.zeros(20, DIM))})
            served.update(weights=weights)
            assert torch.equal(served(*BATCH), before)
        for weight in (*weights.values(), *served.weights().values()):
            weight.zero_()
        assert_same(served(*BATCH), before)


def test_views_keep_their_strides_and_share_one_copy():
    whole = torch.randn(6, 4)
    given = {"rows": whole[2:], "transposed": whole.t(), "broadcast": whole[0].expand(9, 4), "empty": torch.ones(0)}
    copies = snapshot(given)
    for name, weight in given.items():
        assert torch.equal(copies[name], weight) and copies[name].stride() == weight.stride()
    assert copies["rows"].untyped_storage() is copies["transposed"].untyped_storage() is not whole.untyped_storage()
