"""What the library refuses as too large, torch does not then allocate."""

import pytest
import torch
from natively import Function

import recexport
from recexport.ir.limits import size_limited


def mask(self, lengths):
    return (torch.arange(lengths.max())[None] < lengths[:, None]).float().sum(1)


def in_a_branch(self, lengths):
    pairs = lambda x: (x[:, None, None] * x[:, None] * x).sum((1, 2))  # noqa: E731
    return torch.cond(lengths.sum() > 0, pairs, torch.neg, (lengths,))


# Each asks for hundreds of gigabytes, so that a missing check is an error from the allocator and not a full machine.
GREEDY = {
    "mask": (mask, [2**40]),
    "broadcast": (lambda self, x: (x[:, None, None] * x[:, None] * x).cumsum(2).sum((1, 2)), [1] * 3000),
    "partly in torch": (lambda self, x: torch.special.airy_ai(mask(self, x).double()), [2**40]),
    "repeats": (lambda self, x: x.repeat_interleave(x).sum(), [2**40, 1]),
    "counts": (lambda self, x: torch.bincount(x).max(), [2**40]),
    "branch": (in_a_branch, [1] * 3000),
}


@pytest.mark.parametrize("name", GREEDY)
def test_a_huge_result_is_refused_before_it_is_allocated(name):
    function, huge = GREEDY[name]
    small, model = torch.tensor([1, 2, 5]), Function(function)
    program = recexport.export(model, (small,))
    fast = program.compile()
    for run in (size_limited(program._graph).bound(), lambda x: [fast(x)]):
        assert torch.equal(run(small)[0], function(model, small))
        with pytest.raises(recexport.InputError, match="elements"):
            run(torch.tensor(huge))
