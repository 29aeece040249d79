"""The networks that Torch-TensorRT's converters build, evaluated beside eager for each mix of types."""

import functools
import importlib.util

import pytest
import torch
from mixed_types import OF_ONE, OF_TWO, defined_for, drawn
from natively import Function
from networks import evaluated, run_networks_on_the_cpu
from torch import bool as mask
from torch import float32, int32, int64
from torch.utils._pytree import tree_leaves, tree_structure, tree_unflatten

import recexport
from recexport.backends.split.cut import Cut
from recexport.backends.tensorrt.library import opened
from recexport.backends.tensorrt.lowering import decomposed, is_engine, partitioned
from recexport.backends.tensorrt.operators import TYPES_OF, entry_of
from recexport.ir.graph import Graph
from recexport.ir.nodes import shape_of
from recexport.ir.partition import chained

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="needs torch-tensorrt-rtx"),
]
TYPES = (float32, int64, int32, mask)
MIXES = [*zip(TYPES), *zip(TYPES, TYPES), (int32, int64), (float32, int64), (mask, int32), (int32, float32)]


def inputs(mix, samples):
    return tuple(drawn(dtype, samples, seed) for seed, dtype in enumerate(mix))


def model_for(mix, only=None):
    expressions = defined_for(OF_ONE if len(mix) == 1 else OF_TWO, *inputs(mix, 3))
    expressions = {only: expressions[only]} if only else expressions
    return Function(lambda self, *tensors: {name: tree_leaves(each(*tensors)) for name, each in expressions.items()})


def assert_agree(got, want):
    assert [name for name in want if not all(map(agrees, got[name], want[name]))] == []


@functools.cache
def in_engines(mix, varying=None):
    """Checks the expressions as they are spelled, at fixed sizes, where the most converters apply.

    Or else one of them, `varying`, whose operators are folded away at fixed sizes. Returns the operators that engines
    held, each with its type.
    """
    model, tensors, held = model_for(mix, varying), inputs(mix, 3), set()
    sizes = varying and (({0: torch.export.Dim("batch", min=2, max=8)},),)
    want, graph = model(*tensors), Graph.from_exported(torch.export.export(model, tensors, dynamic_shapes=sizes))
    with opened("fp32") as library:
        stage = partitioned(library, decomposed(library, graph, "fp32"), {}, set())

        def run_of(subgraph):
            if not is_engine(subgraph):
                return subgraph.graph.bound()
            held.update(map(entry_of, subgraph.graph.nodes))
            shapes = [
                [[size if isinstance(size, int) else bound for size in shape_of(node)] for bound in (2, 8)]
                for node in subgraph.graph.inputs
            ]
            converted = library.convert(subgraph.graph.module, shapes)
            return lambda *given: evaluated(converted.ctx.net, given)

        got = chained(stage.graph, stage.subgraphs, list(map(run_of, stage.subgraphs)))(*tensors)
    assert_agree(tree_unflatten(got, tree_structure(want)), want)
    return held


def agrees(got, want):
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return False
    return torch.allclose(got, want, 1e-5, 1e-5, equal_nan=True) if want.is_floating_point() else got.equal(want)


@pytest.mark.parametrize("mix", MIXES, ids=lambda mix: "-".join(str(dtype)[6:] for dtype in mix))
def test_expressions_agree_with_eager(mix):
    assert len(in_engines(mix)) > 10


@pytest.mark.parametrize("mix", [(float32,), (int64,), (mask,), (int64, int64), (int32, float32)], ids=str)
def test_so_they_do_when_compiled_for_any_batch(mix, monkeypatch):
    run_networks_on_the_cpu(monkeypatch)
    compiled = recexport.export(model := model_for(mix), inputs(mix, 3)).compile(dense="tensorrt", max_batch=8)
    for samples in (1, 7):
        assert_agree(compiled(*inputs(mix, samples)), model(*inputs(mix, samples)))


def test_each_operator_that_an_engine_may_hold_has_been_evaluated_in_each_of_its_types():
    allowed = {(name, kind) for name, kinds in TYPES_OF.items() for kind in kinds}
    unseen = allowed.difference(*map(in_engines, MIXES), *(in_engines(mix, "fills") for mix in zip(TYPES)))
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


def test_a_lone_engine_gives_nan_for_a_bad_index_that_follows_from_a_product():
    model = Function(lambda self, x: x.index_select(1, (x @ self.eye).amin(0).long()) * 2, eye=torch.eye(3))
    good, bad = torch.tensor([[0.5, 2.5, 1.5]] * 2), torch.tensor([[0.5, 2.5, 1.5], [0.5, -1.5, 1.5]])
    program = recexport.export(model, (good,))
    cut = Cut(program._graph, program._schema)
    (stage,) = [stage for stage in cut.stages() if stage.is_delegated]
    with opened("fp32") as library:
        partition = partitioned(library, decomposed(library, stage.graph, "fp32"), {}, cut.tables)
        assert not list(partition.in_torch())
        (engine,) = partition.engines
        converted = library.convert(engine.graph.module, [([1, 3], [8, 3])])
        torch.testing.assert_close(evaluated(converted.ctx.net, [good])[0], model(good))
        assert evaluated(converted.ctx.net, [bad])[0].isnan().all()
    with pytest.raises(recexport.ExportError, match="clamp the index"):
        recexport.export(Function(lambda self, x: model(x).long(), model=model), (good,)).split()
