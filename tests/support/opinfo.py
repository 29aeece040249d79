"""torch's own samples of an operator as functions of tensors, and other values for them."""

import itertools
import math
from unittest import mock

import torch
from torch.testing._internal import common_utils
from torch.testing._internal.opinfo import core
from torch.utils import _pytree as pytree

FLOATS = [0.0, 1.0, -1.0, 0.5, 1e-12, -1e-12, 1e-4, 19.0, -19.0, 80.0, -80.0, 1e4, -1e4, math.inf, -math.inf, math.nan]
INTEGERS = [0, 1, -1, 7, -7, 2**31, -(2**31) - 5, 2**32 + 3, 2**53 + 1, -(2**53) - 1, 2**62 + 1, -(2**62) - 3]


def as_function(operator, sample):
    """A function of the sample's tensors that returns a list of tensors, and those tensors."""
    leaves, spec = pytree.tree_flatten(
        (sample.input, sample.args, sample.kwargs), is_leaf=lambda x: type(x) is torch.Size
    )
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors))
        first, args, kwargs = pytree.tree_unflatten([given.get(at, leaf) for at, leaf in enumerate(leaves)], spec)
        return [x for x in pytree.tree_leaves(operator(first, *args, **kwargs)) if isinstance(x, torch.Tensor)]

    return function, [leaves[at].detach().clone(memory_format=torch.contiguous_format) for at in places]


def drawn(like, numbers):
    pool = torch.tensor(numbers, dtype=torch.float64 if like.is_floating_point() else torch.int64)
    return pool[torch.randint(len(numbers), like.shape)].to(like.dtype)


def variants(tensors, dtype, count):
    """The sample, and then with its first `count` tensors tied, and extreme."""
    yield "plain", tensors
    extremes = FLOATS if dtype.is_floating_point else INTEGERS
    for name, numbers in (("tied", [1, 1, 2, -1]), ("extreme", extremes)):
        yield name, [drawn(x, numbers) if at < count and x.dtype == dtype else x for at, x in enumerate(tensors)]


def spread(info, dtype, most):
    """At most this many of an operator's first 60 samples, or with None, all that it has."""
    # torch would look through the whole stack for a unittest case, for each sample.
    with (
        mock.patch.object(common_utils, "extract_test_fn", lambda: None),
        mock.patch.object(core, "extract_test_fn", lambda: None),
    ):
        samples = list(itertools.islice(info.sample_inputs("cpu", dtype), most and 60))
    return samples[:: max(1, math.ceil(len(samples) / most))] if most else samples
