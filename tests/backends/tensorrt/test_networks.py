"""The networks that Torch-TensorRT's converters build, evaluated beside eager for each mix of types."""

import functools
import importlib.util

import pytest
import torch
from mixed_types import OF_ONE, OF_TWO, defined_for, drawn
from natively import Function
from networks import run_networks_on_the_cpu
from torch import bool as mask
from torch import float32, int32, int64
from torch.utils._pytree import tree_leaves

import recexport
from recexport.backends.tensorrt.library import Library
from recexport.backends.tensorrt.operators import TYPES_OF, entry_of

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="needs torch-tensorrt-rtx")
TYPES = (float32, int64, int32, mask)
MIXES = [*zip(TYPES), *zip(TYPES, TYPES), (int32, int64), (float32, int64), (mask, int32), (int32, float32)]


@functools.cache
def in_engines(mix):
    """Checks every expression for these types. Returns the operators that engines held, each with its type."""

    def inputs(samples):
        return tuple(drawn(dtype, samples, seed) for seed, dtype in enumerate(mix))

    expressions, held = defined_for(OF_ONE if len(mix) == 1 else OF_TWO, *inputs(3)), set()
    model = Function(lambda self, *tensors: {name: tree_leaves(each(*tensors)) for name, each in expressions.items()})
    with pytest.MonkeyPatch.context() as patch:
        run_networks_on_the_cpu(patch)
        build = Library.build

        def noting(library, module, shapes):
            held.update(map(entry_of, module.graph.nodes))
            return build(library, module, shapes)

        patch.setattr(Library, "build", noting)
        compiled = recexport.export(model, inputs(3)).compile(dense="tensorrt", max_batch=8)
        for samples in (1, 7):
            got, want = compiled(*inputs(samples)), model(*inputs(samples))
            assert [name for name in want if not all(map(agrees, got[name], want[name]))] == []
    return held


def agrees(got, want):
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return False
    return torch.allclose(got, want, 1e-5, 1e-5, equal_nan=True) if want.is_floating_point() else got.equal(want)


@pytest.mark.parametrize("mix", MIXES, ids=lambda mix: "-".join(str(dtype)[6:] for dtype in mix))
def test_expressions_agree_with_eager(mix):
    assert len(in_engines(mix)) > 10


def test_each_operator_that_an_engine_may_hold_has_been_evaluated_in_each_of_its_types():
    allowed = {(name, kind) for name, kinds in TYPES_OF.items() for kind in kinds}
    unseen = allowed.difference(*map(in_engines, MIXES))
    assert not unseen, " ".join(f"{name}:{kind}" for name, kind in sorted(unseen))


@pytest.mark.parametrize(
    "feature",
    [
        lambda x, n, t: x * (n / 50) + n * 0.1 + x / (n + 1e-6) + 0.9**n,
        lambda x, n, t: x + (torch.where(n > 0, t, 0) // 86_400_000 - 20_000) + t % 1000,
    ],
    ids=["lengths", "timestamps"],
)
def test_arithmetic_on_lengths_and_timestamps_stays_in_one_engine(feature, monkeypatch):
    plans = run_networks_on_the_cpu(monkeypatch)
    model = Function(lambda self, *given: self.head(feature(*given)), head=torch.nn.Linear(4, 1))
    batch = (
        torch.randn(3, 4) * torch.tensor([[1], [0], [1]]),
        torch.tensor([[7], [0], [30]]),
        torch.full((3, 1), 1_790_000_000_123),
    )
    compiled = recexport.export(model, batch).compile(dense="tensorrt", max_batch=8)
    torch.testing.assert_close(compiled(*batch), model(*batch), rtol=1e-5, atol=1e-4)
    assert len(plans) == 1 and "In torch" not in compiled.explain()
