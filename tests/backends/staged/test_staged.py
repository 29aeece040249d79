"""Where stages run, and the Inductor ones: on the CPU, and traced for a CUDA device that need not exist."""

import dataclasses
from unittest import mock

import pytest
import torch
from batches import Requests, assert_same
from cut_models import exported, through

import recexport
from recexport.backends import devices
from recexport.backends.aoti.stage import InductorStage, assertions_to_flags, lowered
from recexport.backends.base import Executable, Job, Settings
from recexport.backends.devices import CPU
from recexport.backends.registry import BACKENDS
from recexport.backends.split.cut import Cut
from recexport.backends.staged import executable as staged
from recexport.backends.staged.executable import cut_for
from recexport.backends.staged.placement import Targets, place
from recexport.backends.tensorrt import library
from recexport.internals import fake_mode_of
from recexport.ir.graph import Graph
from recexport.ir.nodes import value

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)


@pytest.fixture
def machine(monkeypatch):
    def describe(gpus=1, tensorrt=True, free=2**30, capability=(8, 9)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "this GPU")
        monkeypatch.setattr(library, "has_tensorrt", lambda: tensorrt)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, free))

    return describe


def placed(**settings):
    program = exported("dlrm")[2]
    return place(program._graph, Cut(program._graph, program._schema).tables, Settings(**settings))


def test_auto_picks_tensorrt_on_a_gpu_where_it_is_installed(machine):
    machine()
    assert placed(device="cuda") == placed(dense="tensorrt") == Targets(CUDA, CUDA, "tensorrt")
    assert placed(device="cuda", dense="inductor") == Targets(CUDA, CUDA, "inductor")
    assert placed(dense="inductor") == Targets(CPU, CPU, "inductor")
    machine(tensorrt=False)
    assert placed(device="cuda").backend == "inductor"
    assert "Torch-TensorRT is not installed" in placed(device="cuda").notes[0]


def test_the_rtx_flavour_is_not_used_on_a_gpu_that_it_does_not_know(machine):
    pytest.importorskip("tensorrt_rtx")
    machine(capability=(9, 0))
    placement = placed(device="cuda")
    assert placement.backend == "inductor" and "of capability 9.0 (uninstall" in placement.notes[0]
    with pytest.raises(recexport.ExportError, match="install torch-tensorrt from NVIDIA's index"):
        placed(dense="tensorrt")


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_the_rtx_flavour_is_not_used_on_turing_where_it_gives_zeros(precision, machine):
    pytest.importorskip("tensorrt_rtx")
    machine(capability=(7, 5))
    placement = placed(device="cuda", precision=precision)
    assert placement.backend == "inductor" and "gives zeros" in placement.notes[0]
    with pytest.raises(recexport.ExportError, match=r"gives zeros .* of capability 7\.5"):
        placed(dense="tensorrt", precision=precision)


def test_nor_by_a_file_or_torch_compile_there(machine, monkeypatch, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    model, example = torch.nn.Linear(4, 2), torch.randn(3, 4)
    with monkeypatch.context() as elsewhere:
        elsewhere.setitem(BACKENDS, "tensorrt", f"{__name__}:InTorch")
        elsewhere.setattr(staged, "place", lambda *_: Targets(CPU, CPU, "tensorrt"))
        recexport.export(model, (example,)).compile(dense="tensorrt").save(tmp_path / "model.pt2")
    machine(capability=(7, 5))
    with pytest.raises(recexport.ExportError, match="gives zeros"):
        recexport.load(tmp_path / "model.pt2")
    torch.compiler.reset()
    with pytest.raises(recexport.ExportError, match="gives zeros"), torch.no_grad():
        torch.compile(model, backend="recexport", options={"dense": "tensorrt"})(example)


def test_tables_that_are_on_the_gpu_already_need_no_room_there(machine):
    machine(free=0)
    graph = Graph(None, {"managed": mock.Mock(device=CUDA, nbytes=2**40)})
    assert place(graph, {"managed"}, Settings()).sparse == CUDA


def test_tables_that_are_too_large_stay_on_the_cpu(machine):
    machine(free=3000)
    placement = placed(device="cuda")
    assert (placement.sparse, placement.dense) == (CPU, CUDA)
    assert "Lookups run on the CPU" in placement.notes[0]


@pytest.mark.parametrize(
    ("has", "settings", "says"),
    [
        ({"gpus": 0}, {"dense": "tensorrt"}, "on cuda: there is no CUDA GPU\n"),
        ({"tensorrt": False}, {"dense": "tensorrt"}, "on cuda: Torch-TensorRT is not installed\n"),
        ({"gpus": 0, "tensorrt": False}, {"dense": "tensorrt"}, "not installed, and there is no CUDA GPU"),
        ({}, {"device": "cuda:1"}, "there is no CUDA GPU cuda:1"),
        ({}, {"device": "cpu", "dense": "tensorrt"}, "needs a CUDA GPU"),
        ({}, {"device": "cuda", "dense": "native"}, "runs on the CPU"),
        ({}, {"device": "meta"}, "cpu and cuda"),
        ({}, {"dense": "inductor", "precision": "int8"}, "is for dense='native'"),
    ],
)
def test_an_error_says_what_is_missing(has, settings, says, machine):
    program = exported("dlrm")[2]
    machine(**has)
    with pytest.raises(recexport.ExportError, match=says):
        program.compile(**settings)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="fake CUDA tensors need a CUDA build of torch")
@pytest.mark.parametrize(
    ("name", "validate", "reads"),
    [("dlrm", True, 0), ("quantized_dlrm", True, 0), ("dcn", True, 0), ("vbe_dlrm", False, 0), ("vbe_dlrm", True, 1)],
)
def test_a_decomposed_lookup_on_a_gpu_waits_only_for_the_number_of_users(name, validate, reads, monkeypatch):
    """As one is that no kernel takes."""
    program = exported(name)[2]
    graph = cut_for(Job(program._graph, program._schema, Settings(validate=validate))).stages()[0].graph
    with fake_mode_of([value(node) for node in graph.inputs]):
        graph.weights = {key: torch.empty(w.shape, dtype=w.dtype, device=CUDA) for key, w in graph.weights.items()}
    # The decompositions' own constants are real, and only a driver could move them.
    monkeypatch.setattr(devices, "weights_on", lambda weights, device: weights)
    for module in ("torch.fx.experimental.proxy_tensor", "torch._subclasses.fake_tensor"):
        monkeypatch.setattr(f"{module}.CONSTANT_NUMEL_LIMIT", 0)
    graph = lowered(graph, CUDA, with_kernels=False).graph
    assert assertions_to_flags(graph, keep=True)

    calls = [node for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    sized = [node for node in calls if node.meta.get("unbacked_bindings")]
    assert [node.target for node in sized] == [aten.nonzero.default] * reads
    assert [node for node in calls if waits & set(node.target.tags) and node.target is not aten.index.Tensor] == sized
    assert not list(graph.calls(aten._assert_async.msg))
    assert {value(node).device for node in graph.nodes if torch.is_tensor(value(node))} == {CUDA}


@pytest.mark.parametrize("keep", [True, False])
def test_a_bad_batch_runs_to_its_end_without_the_assertions(keep):
    program = exported("quantized_dlrm")[2]
    graph = lowered(Cut(program._graph, program._schema).stages()[0].graph, CPU, with_kernels=False).graph
    checks = assertions_to_flags(graph, keep)
    _, ids, lengths = program.flatten(*Requests().draw(4))
    for batch, fault in (((ids, lengths), None), ((ids + 10**6, lengths), "an id"), ((ids, -lengths), "lengths")):
        pooled, *verdict = graph.bound()(*batch)
        assert pooled.isfinite().all() and len(verdict) == keep
        failed = [check.otherwise for check, held in zip(checks, *verdict) if not held]
        assert fault in failed[0] if keep and fault else not failed


@pytest.mark.slow
def test_inductor_runs_the_dense_side_and_its_file(tmp_path, monkeypatch):
    case, model, program = exported("longest")
    compiled = program.compile(dense="inductor")
    assert "Stage 1, sparse, native on cpu" in compiled.explain()
    assert "Stage 2, dense, inductor on cpu" in compiled.explain()
    case.check(compiled, model)
    compiled.save(tmp_path / "model.pt2")
    monkeypatch.setattr("recexport.backends.aoti.executable.compile_library", lambda *_: pytest.fail("compiled again"))
    case.check(recexport.load(tmp_path / "model.pt2"), model)

    weights = {name: weight * 0.5 for name, weight in program._graph.weights.items()}
    case.check(through(program, compiled._executable.bind(weights)), through(program, program._graph.bound(weights)))


@pytest.mark.slow
def test_the_sparse_stage_of_a_gpu_compiled_for_the_cpu():
    program = exported("vbe_dlrm")[2]
    graph = Cut(program._graph, program._schema).stages()[0].graph
    stage = InductorStage(graph, CPU, Settings())
    halved = {name: weight * 0.5 for name, weight in graph.weights.items()}
    for weights in (graph.weights, halved):
        run = stage.bind(weights)
        for batch in Requests(vbe=True).edges():
            _, *flat = program.flatten(*batch)
            assert_same(run(*flat), graph.bound(weights)(*flat))
    with pytest.raises(RuntimeError, match="an id of"):
        run(flat[0] + 10**6, *flat[1:])


class InTorch(Executable):
    """The least that a back end is."""

    def __init__(self, job):
        self._graph, self.saved = job.graph, job.saved

    @classmethod
    def compile(cls, job):
        return cls(job)

    def bind(self, weights):
        return self._graph.bound(weights)


def test_a_back_end_is_one_class_and_one_line(monkeypatch, tmp_path):
    monkeypatch.setitem(BACKENDS, "torch", f"{__name__}:InTorch")
    case, model, program = exported("routed")
    program.compile(dense="torch").save(tmp_path / "model.pt2")
    loaded = recexport.load(tmp_path / "model.pt2")
    assert "Stage 4, dense, torch on cpu" in loaded.explain()
    case.check(loaded, model)


@pytest.mark.parametrize("digest", ["its own", "another graph's", "none, as in format version 1"])
def test_a_stage_gets_only_the_records_that_were_compiled_from_its_graph(digest, monkeypatch):
    monkeypatch.setitem(BACKENDS, "torch", f"{__name__}:InTorch")
    monkeypatch.setattr(InTorch, "records", lambda self, weights: {"code": b"saved"})
    program = recexport.export(torch.nn.Linear(4, 2), (torch.randn(3, 4),))
    job = Job(program._graph, program._schema, Settings(dense="torch"))
    saved = staged.StagedExecutable(job).records(program._graph.weights)
    (name,) = (name for name in saved if name.endswith("sha256"))
    own = saved.pop(name)
    saved |= {"its own": {name: own}, "another graph's": {name: own[::-1]}}.get(digest, {})
    (stage,) = staged.StagedExecutable(dataclasses.replace(job, saved=saved))._executables
    assert stage.saved == ({"code": b"saved"} if digest == "its own" else None)


@pytest.mark.parametrize("first", [1, 5])
def test_stages_compile_when_dynamo_takes_the_batch_size_for_static(first, monkeypatch):
    monkeypatch.setitem(BACKENDS, "torch", f"{__name__}:InTorch")
    case, model, _ = exported("dlrm")
    torch.compiler.reset()
    compiled = torch.compile(model, backend="recexport", options={"dense": "torch"})
    with torch.no_grad():
        for batch in map(case.requests.draw, (first, 7, 3)):
            assert_same(compiled(*batch), model(*batch))


def test_stages_take_an_integer_that_varies_under_torch_compile(monkeypatch):
    monkeypatch.setitem(BACKENDS, "torch", f"{__name__}:InTorch")
    layer, x = torch.nn.Linear(4, 4), torch.randn(6, 4)

    def scaled(x, count):
        return layer(x) * count

    torch.compiler.reset()
    compiled = torch.compile(scaled, backend="recexport", options={"dense": "torch"}, dynamic=True)
    with torch.no_grad():
        for count in (3, 0, 1, -2, 2**40):
            assert_same(compiled(x, count), scaled(x, count))


def test_auto_leaves_an_unbounded_length_to_inductor(monkeypatch):
    monkeypatch.setattr(staged, "place", lambda *_: Targets(CPU, CPU, "tensorrt"))
    monkeypatch.setitem(BACKENDS, "inductor", f"{__name__}:InTorch")
    report = exported("longest")[2].compile(device="cuda").explain()
    assert "TensorRT needs max_length" in report and "dense, inductor" in report
