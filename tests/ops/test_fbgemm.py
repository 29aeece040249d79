"""FBGEMM's operators beyond valid samples: the scope of the fakes, devices, refusals and bad batches."""

import pytest
import torch
from expecttest import assert_expected_inline
from operators import samples
from operators.harness import EXAMPLE, Calls, assert_same, foreign_operators, lowered, outcome, tracing
from operators.samples import Draw, ints, longs
from operators.table import CASES, Case
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torchrec import JaggedTensor
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule

from recexport.decomps import decompositions
from recexport.ops.checks import BAD_BATCH
from recexport.ops.errors import ExportError
from recexport.ops.fbgemm.scope import corrected_fakes

fbgemm = torch.ops.fbgemm
needs_cuda_build = pytest.mark.skipif(
    not torch.backends.cuda.is_built(), reason="a CPU build of torch cannot trace fake CUDA tensors"
)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, tensors):
        return self.function(*tensors)


def lower(function, *tensors, dynamic=()):
    shapes = [{0: Dim.DYNAMIC} if at in dynamic else None for at in range(len(tensors))]
    return lowered(Function(function), (list(tensors),), (shapes,))


def fakes_are_corrected():
    with FakeTensorMode():
        return fbgemm.kt_regroup_arguments(torch.empty(2, 5), *samples.GROUPING)[0].dtype == torch.int32


def test_scope_nests_and_is_undone_on_errors():
    operator = fbgemm.jagged_index_select_2d_forward_v2.default
    before = dict(operator.py_kernels), operator._op, hash(operator)
    assert not fakes_are_corrected()
    with pytest.raises(KeyError), corrected_fakes():
        with corrected_fakes():
            assert fakes_are_corrected()
        assert fakes_are_corrected()
        assert hash(operator) == before[2]
        raise KeyError
    assert not fakes_are_corrected()
    assert (operator.py_kernels, operator._op, hash(operator)) == before


def test_scope_changes_no_eager_result():
    for case in (case for case in CASES if case.reference is None):
        args = case.sample(Draw(*EXAMPLE))
        for operator in case.operators:
            with corrected_fakes():
                inside = outcome(operator, operator, args)
            assert_same(inside, outcome(operator, operator, args), 0)


def test_compiled_gradients_flow_through_fbgemm():
    def loss(values, offsets):
        return fbgemm.jagged_2d_to_dense(values, offsets, 3).square().sum()

    draw = Draw(*EXAMPLE)
    values, offsets = draw.rows(2).requires_grad_(), draw.offsets()
    with tracing():
        found = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)(values, offsets)
        grad = torch.autograd.grad(found, values)
    torch.testing.assert_close(grad, torch.autograd.grad(loss(values, offsets), values))


def test_one_sample_without_ids_is_example_enough():
    def positions(values, lengths):
        offsets = fbgemm.asynchronous_complete_cumsum(lengths)
        values = values + fbgemm.offsets_range(offsets[:-1], values.shape[0])
        return fbgemm.jagged_to_padded_dense(values, [offsets], [4])

    module = lower(positions, longs(), ints(0), dynamic=(0, 1)).module()
    draw = Draw(*EXAMPLE)
    args = [draw.ids(), draw.lengths()]
    assert torch.equal(module(args), positions(*args))


def on_two_gpus(function):
    with FakeTensorMode():
        tensors = [torch.empty(3, 2, device=f"cuda:{index}") for index in (0, 1)]
    return lower(function, *tensors, dynamic=(0, 1))


def merge_onto(device):
    return lambda *pooled: fbgemm.merge_pooled_embeddings(list(pooled), pooled[0].shape[0], torch.device(device))


def moves_and_joins(program):
    def describe(node):
        sources = ", ".join(str(source.meta["val"].device) for source in node.all_input_nodes)
        target = f" device={node.kwargs['device']}" if "device" in node.kwargs else ""
        return f"{node.target}({sources}){target} -> {node.meta['val'].device}"

    computed = (node for node in program.graph.nodes if node.op == "call_function")
    return "\n".join(describe(node) for node in computed if isinstance(node.meta.get("val"), torch.Tensor))


@needs_cuda_build
def test_merge_onto_an_indexed_device():
    program = on_two_gpus(merge_onto("cuda"))
    assert_expected_inline(
        moves_and_joins(program),
        """\
aten._to_copy.default(cuda:1) device=cuda:0 -> cuda:0
aten.cat.default(cuda:0, cuda:0) -> cuda:0""",
    )
    # The same graph, with each device replaced by the CPU.
    for node in program.graph.nodes:
        node.kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), node.kwargs)
    program.graph_module.recompile()
    pooled = [torch.randn(7, 2), torch.randn(7, 2)]
    assert torch.equal(program.graph_module(*pooled)[0], merge_onto("cpu")(*pooled))


@needs_cuda_build
@pytest.mark.parametrize(("target", "resolved"), [("cuda", "cuda:0"), ("cuda:1", "cuda:1")])
def test_results_land_on_the_target_device(target, resolved):
    def gather(*tensors):
        device = torch.device(target)
        moved, summed = fbgemm.all_to_one_device(list(tensors), device), fbgemm.sum_reduce_to_one(list(tensors), device)
        results = [*moved, summed, merge_onto(target)(*tensors)]
        assert {str(result.device) for result in results} == {resolved}  # what the fakes say
        return results

    program = on_two_gpus(gather)
    assert not foreign_operators(program)
    assert {str(node.meta["val"].device) for node in program.graph.output_node().args[0]} == {resolved}


@pytest.mark.parametrize("input_hash_size", [0, 4000])
def test_hash_zch_module_exports(input_hash_size):
    zch = HashZchManagedCollisionModule(
        zch_size=40, device=torch.device("cpu"), total_num_buckets=4, input_hash_size=input_hash_size, is_inference=True
    ).eval()
    known = torch.randperm(4000, generator=torch.Generator().manual_seed(0))[:60]
    zch._hash_zch_identities.copy_(known[:40, None])

    class Remap(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.zch = zch

        def forward(self, ids, lengths):
            return self.zch({"f": JaggedTensor(ids, lengths=lengths)})["f"].values()

    program = lowered(Remap(), (known[:5], ints(2, 3)), ({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}))
    assert not foreign_operators(program)
    for count in (0, 1, 60):
        args = known[:count], ints(count)
        assert torch.equal(program.module()(*args), Remap()(*args))


def replaced(args, position, value):
    return (*args[:position], value, *args[position + 1 :])


@pytest.mark.parametrize(
    ("name", "sample", "option"),
    [
        ("zero_collision_hash", lambda d: replaced(samples.hashing(d), 5, False), "readonly=False"),
        ("zero_collision_hash", lambda d: replaced(samples.hashing(d), 3, False), "circular_probe=False"),
        ("permute_multi_embedding_function", lambda d: (*samples.regrouping(d), True), "reverse=True"),
        (
            "int_nbit_split_embedding_codegen_lookup_function",
            lambda d: samples.quantized_lookup(d, ["INT4"], [8], 2, output="INT4"),
            "output_dtype=INT4",
        ),
        (
            "int_nbit_split_embedding_codegen_lookup_function",
            lambda d: samples.quantized_lookup(d, ["INT8"], [8], 2, output="INT8"),
            "output_dtype=INT8",
        ),
    ],
)
def test_option_that_cannot_be_lowered_is_named(name, sample, option):
    case = Case(name, sample)
    with pytest.raises(ExportError, match=f"fbgemm::{name} .* {option}"):
        Calls(case, unbacked=False).export(case)


def test_fake_of_a_lookup_with_int8_output():
    args = samples.quantized_lookup(Draw(*EXAMPLE), ["INT8"], [8], 2, output="INT8", pruned=False)
    real = fbgemm.int_nbit_split_embedding_codegen_lookup_function(*args)
    with corrected_fakes(), FakeTensorMode(allow_non_fake_inputs=True):
        fake = fbgemm.int_nbit_split_embedding_codegen_lookup_function(*args)
    assert (fake.shape, fake.dtype) == (real.shape, real.dtype)


def corruptions(case):
    """The case's arguments, with one element of one integer tensor made wild."""
    leaves, spec = tree_flatten(case.sample(Draw(*EXAMPLE)))
    for at, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor) and leaf.dtype in (torch.int32, torch.int64) and leaf.numel():
            for position, value in (0, -5), (-1, 1000), (leaf.numel() // 2, torch.iinfo(leaf.dtype).min):
                wild = leaf.clone()
                wild.view(-1)[position] = value
                yield tree_unflatten([*leaves[:at], wild, *leaves[at + 1 :]], spec)


@pytest.mark.parametrize("case", [case for case in CASES if not case.no_decomposition], ids=str)
def test_bad_batch_stays_in_bounds_when_assertions_are_late(case, monkeypatch):
    """ATen's CPU kernels raise on an index out of bounds, where compiled ones would read it."""
    monkeypatch.setattr(torch, "_assert_async", lambda *_: None)
    for operator in case.operators[:1]:
        for args in corruptions(case):
            assert tree_leaves(outcome(operator, decompositions()[operator], args))


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("jagged_1d_to_dense", (longs(1, 2), ints(0, 3), 2, 0)),
        ("jagged_1d_to_dense", (longs(1, 2), ints(0, 2, 1), 2, 0)),
        ("pack_segments", (torch.ones(2), ints(-1, 3), 2)),
        ("permute_2D_sparse_data", (ints(1), ints(1, 1)[None], longs(1, 2))),
        ("permute_1D_sparse_data", (ints(0, 0), ints(2), longs(1, 2), None, 3)),
        ("invert_permute", (ints(0, 0),)),
        ("dense_to_jagged_forward", (torch.ones(1, 2, 4), [longs(0, 2**62)])),
        ("pruned_array_lookup", (ints(2), ints(0, 1), ints(0, 1), longs(0, 2))),
        ("bounds_check_indices", (longs(3), longs(3), longs(0, 1), 0, longs(0))),
    ],
)
def test_bad_batch_is_refused(name, args):
    with pytest.raises(RuntimeError, match=BAD_BATCH):
        decompositions()[getattr(fbgemm, name).default](*args)
