"""The range of an index into a dimension whose size varies."""

import pytest
import torch
from kernels import Uncompiled
from natively import Function
from torch.export import Dim

import recexport
from recexport.backends.aoti import stage

# Each with whether eager takes a negative index.
PICKS = {
    "index_select": (lambda rows, at: rows.index_select(0, at), False),
    "gather": (lambda rows, at: rows.gather(0, at[:, None]), False),
    "index_add": (lambda rows, at: rows.index_add(0, at, at[:, None].expand(-1, 4).float()), False),
    "rows[at]": (lambda rows, at: rows[at], True),
    "take": (lambda rows, at: rows[:, 0].take(at), True),
}


@pytest.mark.parametrize("name", PICKS)
def test_an_index_is_checked_against_the_size_that_each_batch_has(name, monkeypatch):
    monkeypatch.setattr(stage, "AotiExecutable", Uncompiled)
    pick, takes_negatives = PICKS[name]
    example, sizes = (torch.randn(5, 4), torch.tensor([0, 2, 1])), (({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}),)
    program = recexport.export(Function(lambda self, rows, at: pick(rows, at)), example, dynamic_shapes=sizes)
    compiled, rows, least = program.compile(dense="inductor"), torch.randn(9, 4), -9 if takes_negatives else 0
    torch.testing.assert_close(compiled(rows, ends := torch.tensor([least, 8])), pick(rows, ends))
    for outside in (least - 1, 9):
        with pytest.raises(recexport.InputError, match=r"out of (bounds|range)"):
            compiled(rows, torch.tensor([0, outside]))
