"""The dense side through the real Torch-TensorRT, as far as it goes without a GPU. test_gpu.py has the rest."""

import contextlib
import importlib.util
import math
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from batches import Requests, assert_same
from cut_models import CUT_ONCE, exported, through
from models import MODELS, Apply
from natively import Function
from networks import run_networks_on_the_cpu
from paths import ROOT
from torch import nn

import recexport
from recexport.backends.devices import CPU
from recexport.backends.split.cut import Cut
from recexport.backends.tensorrt import decompositions, stage
from recexport.backends.tensorrt.library import Library, opened
from recexport.backends.tensorrt.lowering import decomposed, partitioned
from recexport.backends.tensorrt.stubs import cuda_queries_stubbed
from recexport.ir.matmuls import is_matmul

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif(
        not importlib.util.find_spec("torch_tensorrt")
        or not (torch.cuda.is_available() or importlib.util.find_spec("tensorrt_rtx")),
        reason="needs torch-tensorrt-rtx, or torch-tensorrt and a GPU",
    ),
]
BOUNDS = {"max_batch": 150, "max_length": 19}
PLAN_MAGIC = b"trt"  # after one byte for the flavour
TOLERANCES = {"fp32": {}, "fp16": {"rtol": 2e-2, "atol": 2e-2}, "bf16": {"rtol": 0.1, "atol": 0.15}}


@pytest.fixture
def plans_on_the_cpu(monkeypatch):
    return run_networks_on_the_cpu(monkeypatch)


@pytest.mark.parametrize("name", CUT_ONCE)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_dense_side_is_one_engine_that_agrees_with_eager(name, precision, plans_on_the_cpu):
    case, model, program = exported(name)
    compiled = program.compile(dense="tensorrt", precision=precision, **BOUNDS)
    assert [plan[1:4] for plan in plans_on_the_cpu] == [PLAN_MAGIC]
    assert "In torch" not in compiled.explain().split("dense, tensorrt")[1]
    case.check(compiled, model, **TOLERANCES[precision])


@pytest.mark.parametrize("name", MODELS)
def test_the_dense_half_is_one_partition_for_torch_tensorrt_itself(name):
    case, model, program = exported(name)
    sparse, dense = program.split()
    with opened("fp32") as library:
        from torch_tensorrt.dynamo.partitioning import fast_partition

        dense = library.before_decomposing(dense).run_decompositions(library.decompositions())
        parts, _ = fast_partition(library.after_decomposing(dense.module()), 1, require_full_compilation=True)
    assert [name for name, _ in parts.named_children()] == ["_run_on_acc_0"]
    sparse = sparse.module()
    case.check(lambda *args: torch.utils._pytree.tree_leaves(parts(*sparse(*program.flatten(*args))))[0], model)


@pytest.mark.parametrize(("name", "count"), [("dlrm", 1), ("routed", 2), ("projected_before_padding", 1)])
def test_plans(name, count):
    plans = exported(name)[2].tensorrt_plans(max_batch=1 if name == "dlrm" else 64, precision="bf16")
    assert [plan[1:4] for plan in plans] == [PLAN_MAGIC] * count


def test_a_dense_side_that_only_slices_is_compiled_and_none_at_all_gives_no_plan():
    def plans(function):
        model = Apply(function, sparse=exported("tied")[1].sparse)
        return recexport.export(model, Requests().example()).tensorrt_plans(max_batch=8)

    assert len(plans(lambda self, dense, kjt: (self.sparse(kjt)["item"], dense[:], dense.clone()))) == 1
    assert plans(lambda self, dense, kjt: self.sparse(kjt).values()) == []


def test_a_plan_holds_no_table():
    table = nn.Embedding(100_000, 8)
    model = Apply(
        lambda self, dense, kjt: self.head(self.table(kjt["item"].lengths())), table=table, head=nn.Linear(8, 1)
    )
    (plan,) = recexport.export(model, Requests().example()).tensorrt_plans(max_batch=8)
    assert len(plan) < table.weight.nbytes / 4


@pytest.mark.parametrize(
    ("name", "engines", "line"),
    [
        ("unconvertible", 2, "In torch: lgamma, since Torch-TensorRT has no converter for it"),
        ("tied", 1, "linear, since it reads a table"),
        ("projected_before_padding", 1, "linear is on the sparse side, since its size depends on the ids"),
        ("routed", 2, "Stage 4, dense, tensorrt"),
    ],
)
def test_explain_says_what_no_engine_runs(name, engines, line, plans_on_the_cpu):
    case, model, program = exported(name)
    compiled = program.compile(dense="tensorrt", **BOUNDS)
    assert line in compiled.explain()
    assert len(plans_on_the_cpu) == engines
    case.check(compiled, model)


def test_plans_that_leave_an_operator_out_say_so():
    with pytest.warns(UserWarning, match="leave out.*lgamma"):
        assert len(exported("unconvertible")[2].tensorrt_plans(max_batch=8)) == 2


@pytest.mark.parametrize(("precision", "allowed"), [("fp32", False), ("tf32", True)])
def test_tf32_only_when_asked_for(precision, allowed, monkeypatch):
    with opened(precision):
        import tensorrt
        from torch_tensorrt.dynamo.conversion import TRTInterpreter

    populate, flags = TRTInterpreter._populate_trt_builder_config, []

    def watched(self):
        config = populate(self)
        flags.append(config.get_flag(tensorrt.BuilderFlag.TF32))
        return config

    monkeypatch.setattr(TRTInterpreter, "_populate_trt_builder_config", watched)
    exported("dlrm")[2].tensorrt_plans(max_batch=8, precision=precision)
    assert flags == [allowed]


def test_fp16_narrows_the_products_alone():
    _, _, program = exported("target_attention")
    cut = Cut(program._graph, program._schema)
    with opened("fp16") as library:
        partition = partitioned(library, decomposed(library, cut.stages()[1].graph, "fp16"), {}, cut.tables)
    calls = [node for node in partition.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    types = {(node.target.__name__, node.meta["val"].dtype) for node in calls if torch.is_tensor(node.meta["val"])}
    narrow = {name for name, dtype in types if dtype == torch.float16}
    assert narrow == {"linear.default", "matmul.default", "_to_copy.default"}
    assert ("_softmax.default", torch.float32) in types


@pytest.mark.parametrize("kind", ["none", "causal", "bool", "float", "grouped"])
def test_attention_keeps_the_users_mask(kind):
    query, (key, value) = torch.randn(2, 4, 5, 3), torch.randn(2, 2, 2 if kind == "grouped" else 4, 5, 3)
    seen = (torch.rand(2, 1, 5, 5) < 0.6).index_fill(2, torch.tensor([1]), False)
    options = {
        "causal": {"is_causal": True, "scale": 0.3},
        "bool": {"attn_mask": seen},
        "float": {"attn_mask": torch.randn(5, 5).masked_fill(~seen, -math.inf)},
        "grouped": {"enable_gqa": True},
    }.get(kind, {})
    want = F.scaled_dot_product_attention(query, key, value, **options)
    torch.testing.assert_close(decompositions.attention(query, key, value, **options), want)


def test_log_softmax_stays_finite():
    logits = torch.tensor([[0.0, -200.0, 3.0]])
    torch.testing.assert_close(decompositions.log_softmax(logits, 1, False), logits.log_softmax(1))


def test_bad_batches_never_reach_an_engine(plans_on_the_cpu):
    case, model, program = exported("longest")
    compiled = program.compile(dense="tensorrt", max_batch=6, max_length=4)
    with pytest.raises(recexport.InputError, match=r"the batch size is 7, but .* max_batch=6"):
        compiled(*case.requests.draw(7))
    with pytest.raises(recexport.InputError, match="max_length=4"):
        compiled(*case.requests.draw(6, longest=30))
    with pytest.raises(recexport.InputError, match="is outside"):
        compiled(*Requests(rows=1000).draw(6))
    assert_same(compiled(*case.requests.draw(6)), model(*case.requests.draw(6)))


def test_a_length_that_varies_needs_a_bound():
    with pytest.raises(recexport.ExportError, match="pass max_length"):
        exported("longest")[2].tensorrt_plans(max_batch=8)


def test_a_file_holds_its_plans(plans_on_the_cpu, monkeypatch, tmp_path):
    case, model, program = exported("routed")
    program.compile(dense="tensorrt", **BOUNDS).save(tmp_path / "model.pt2")
    with monkeypatch.context() as patch:
        patch.setattr(stage, "build_plan", lambda *_: pytest.fail("built a plan again"))
        case.check(recexport.load(tmp_path / "model.pt2"), model)
    assert plans_on_the_cpu[:2] == plans_on_the_cpu[2:]

    monkeypatch.setattr(Library, "version", "another TensorRT")
    with pytest.warns(UserWarning, match="rebuilding a TensorRT engine"):
        case.check(recexport.load(tmp_path / "model.pt2"), model)


def test_new_weights_rebuild_an_engine_only_if_it_holds_them(plans_on_the_cpu):
    case, model, program = exported("dlrm")
    executable = program.compile(dense="tensorrt", **BOUNDS)._executable
    old, weights = executable.bind(program._graph.weights), dict(program._graph.weights)
    for part, plans in (("table", 1), ("linear", 2)):
        weights = {name: weight * 0.5 if part in name else weight for name, weight in weights.items()}
        case.check(through(program, executable.bind(weights)), through(program, program._graph.bound(weights)))
        assert len(plans_on_the_cpu) == plans
    records = executable.records(weights)
    assert [plan for name, plan in records.items() if name.endswith(".plan")] == plans_on_the_cpu[-1:]
    case.check(through(program, old), model)


def test_threads_take_turns_in_an_engine():
    from recexport.backends.tensorrt.engine import Engine

    bindings, both_inside = {}, threading.Barrier(2)

    def context(tensor):
        bindings["input"] = tensor
        with contextlib.suppress(threading.BrokenBarrierError):
            both_inside.wait(timeout=0.2)
        return bindings["input"]

    with ThreadPoolExecutor(2) as pool:
        results = pool.map(Engine(context, CPU), torch.arange(2))
    assert [int(result) for (result,) in results] == [0, 1]


def test_the_runtime_module_takes_the_names_that_the_plan_has(monkeypatch):
    _, _, program = exported("dlrm")
    cut = Cut(program._graph, program._schema)
    with opened("fp32") as library:
        from torch_tensorrt.dynamo.conversion import TRTInterpreter

        populate, built = TRTInterpreter._populate_trt_builder_config, []
        monkeypatch.setattr(TRTInterpreter, "_populate_trt_builder_config", lambda it: built.append(it) or populate(it))
        (subgraph,) = partitioned(library, decomposed(library, cut.stages()[1].graph, "fp32"), {}, cut.tables).engines
        shapes = [
            ([1, *node.meta["val"].shape[1:]], [8, *node.meta["val"].shape[1:]]) for node in subgraph.graph.inputs
        ]
        plan = library.build(subgraph.graph.module, shapes)
        library.settings.lazy_engine_init = True
        module = library.load(plan, subgraph.graph.module)
    network = built[0].ctx.net
    assert module.input_binding_names == [network.get_input(at).name for at in range(network.num_inputs)]
    assert module.output_binding_names == [network.get_output(at).name for at in range(network.num_outputs)]
    assert module.input_binding_names == list(program.split()[1].graph_signature.user_inputs)


def test_the_stubs_are_undone_after_an_error():
    before = torch.cuda.get_device_capability, torch.cuda.current_device
    with pytest.raises(KeyError), cuda_queries_stubbed():
        raise KeyError(torch.cuda.current_device())
    assert (torch.cuda.get_device_capability, torch.cuda.current_device) == before


@pytest.mark.slow
def test_the_sample_prints_the_cut_and_writes_a_plan(tmp_path):
    sample = ROOT / "samples" / "tensorrt_plan.py"
    done = subprocess.run([sys.executable, sample], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "pooled_lookup" in done.stdout and "matmul" in done.stdout
    assert (tmp_path / "dlrm.plan").read_bytes()[1:4] == PLAN_MAGIC


def test_fp16_leaves_alone_what_no_engine_would_sum_in_fp32(plans_on_the_cpu):
    def forward(self, dense, kjt):
        query = self.query(self.mix(self.sparse(kjt).values()[:, None])[:, 0])
        return query @ self.sparse.embedding_bags["item_table"].weight.t()

    model = Apply(forward, sparse=exported("tied")[1].sparse, mix=nn.Conv1d(1, 1, 3), query=nn.Linear(22, 8))
    program = recexport.export(model, Requests().example())
    graph = program.compile(dense="tensorrt", precision="fp16", max_batch=8)._executable._executables[1]._decomposed
    types = [node.meta["val"].dtype for node in graph.nodes if is_matmul(node)]
    assert types == [torch.float32, torch.float16, torch.float32]


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_what_runs_in_torch_keeps_clear_of_cudnn_and_its_tf32(kind, plans_on_the_cpu):
    def forward(self, x):
        return self.head(self.recurrent(x)[0])

    layers = {"recurrent": kind(3, 5, batch_first=True), "head": nn.Linear(5, 1)}
    model, x = Function(forward, **layers).eval(), torch.randn(6, 4, 3)
    compiled = recexport.export(model, (x[:3],)).compile(dense="tensorrt", max_batch=8)
    with torch.profiler.profile() as profile:
        got = compiled(x)
    torch.testing.assert_close(got, model(x))
    assert not [event.name for event in profile.events() if event.name in ("aten::gru", "aten::lstm")]
