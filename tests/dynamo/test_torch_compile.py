"""torch.compile(backend="recexport") for inference."""

import gc
import inspect
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from batches import KEYS, ROWS, WIDTH, Requests, assert_same, kjt_of
from models import DIM, MIXED, MODELS, Apply, bag_collection, dlrm, pooled, quantized, randomized, sequence_collection
from torch import nn
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor, KeyedTensor, PoolingType

import recexport
from recexport import InputError

pytestmark = pytest.mark.exhaustive
BAGS = {"user": [[1, 2], [3]], "item": [[], [4, 5, 6]], "tags": [[7], [8, 9]]}
DENSE = torch.ones(2, WIDTH)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    with torch.no_grad():
        yield


@pytest.fixture
def built(monkeypatch):
    """The graphs and schemas that reach an executable."""
    from recexport.dynamo import inference

    found, build = [], inference.build
    monkeypatch.setattr(inference, "build", lambda *args: found.append(args) or build(*args))
    return found


def graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def compiled(model, **options):
    return torch.compile(model, backend="recexport", fullgraph=True, dynamic=True, options=options)


@pytest.mark.parametrize("name", MODELS)
def test_one_graph_serves_every_batch(name):
    case = MODELS[name]
    model = case.build()
    case.check(compiled(model, **case.options), model)
    assert graphs() == (2 if name == "transformer" else 1)  # torch's attention treats a batch of 1 apart


@pytest.mark.parametrize("name", ["quantized_dlrm", "vbe_dlrm"])
def test_default_arguments_recompile_once(name):
    case = MODELS[name]
    model = case.build()
    case.check(torch.compile(model, backend="recexport"), model)
    assert graphs() == 2


@pytest.mark.slow
def test_inductor_may_take_the_dense_part():
    case = MODELS["dlrm"]
    model = case.build()
    run = compiled(model, dense="inductor")
    case.check(run, model)
    case.check(run, randomized(model))


@pytest.mark.gpu
@pytest.mark.parametrize("dense", ["auto", "inductor"])
def test_on_a_gpu(dense):
    model = randomized(dlrm()).cuda()
    run = compiled(model, dense=dense, max_batch=200)
    for batch in Requests().edges():
        batch = [part.to(torch.device("cuda")) for part in batch]
        assert_same(run(*batch), model(*batch), rtol=1e-3, atol=1e-3)
        randomized(model)


def test_a_first_batch_of_one_without_ids_specialises_nothing():
    model = randomized(dlrm())
    run = compiled(model)
    run(*Requests().draw(1, empty=KEYS))
    MODELS["dlrm"].check(run, model)
    assert graphs() == 1


def test_an_argument_of_size_one_broadcasts():
    def scale(scores, column, row):
        return (scores * column + row).squeeze()

    run = compiled(scale)
    for batch in (4, 1, 3):
        arguments = torch.randn(batch, 3), torch.randn(batch, 1), torch.randn(1, 3)
        assert_same(run(*arguments), scale(*arguments))


def test_the_model_may_ask_for_no_ids_and_squeeze_a_batch_of_one():
    def forward(self, dense, kjt):
        scores = self.head(self.sparse(kjt)["item"]).squeeze()
        return scores - 1 if kjt.values().numel() == 0 else scores

    model = randomized(Apply(forward, sparse=bag_collection(), head=nn.Linear(DIM, 1)))
    MODELS["dlrm"].check(compiled(model), model)


def test_the_executable_gets_one_lookup_and_the_rows_that_repeat(built):
    model = randomized(dlrm())
    inverse = {"item": [0, 1, 2, 3], "tags": [0, 1, 2, 3], "user": [0, 0, 0, 0]}
    batch = torch.randn(4, WIDTH), kjt_of({"user": [[1, 2]], "item": [[3]] * 4, "tags": [[]] * 4}, inverse=inverse)
    assert_same(compiled(model, max_batch=9)(*batch), model(*batch))
    ((graph, schema, settings),) = built
    assert len(list(graph.lookups())) == 1
    assert len(list(graph.calls(torch.ops.aten.linear.default))) == 4
    assert not list(graph.calls(torch.ops.recexport.checked_lengths.default))
    assert list(schema.shared_rows.values()) == [[[0]]]
    assert settings.max_batch == 9


def test_the_batch_size_is_one_symbol(built):
    compiled(randomized(dlrm()))(DENSE, kjt_of(BAGS))
    ((_, schema, _),) = built
    dense, lengths = (port.shape[0] for port in schema.inputs if port.role == "tensor")
    assert (lengths.name, lengths.scale) == (dense.name, len(KEYS))


@pytest.mark.parametrize(
    "make", [bag_collection, sequence_collection, lambda: quantized(pooled(bag_collection())).sparse]
)
def test_a_collection_compiles_by_itself(make):
    collection = randomized(make())
    run = compiled(collection)
    for _, kjt in Requests().edges():
        assert_same(run(kjt), collection(kjt))
    assert graphs() == 1
    with pytest.raises(InputError, match="'user': id 99"):
        run(kjt_of(BAGS | {"user": [[99], []]}))


def test_graph_breaks():
    def forward(self, dense, kjt):
        kjt = kjt.permute([2, 0, 1])
        torch._dynamo.graph_break()
        found = self.sparse(kjt)
        torch._dynamo.graph_break()
        return self.head(found["item"]) + dense

    model = randomized(Apply(forward, sparse=bag_collection(), head=nn.Linear(DIM, WIDTH)))
    MODELS["dlrm"].check(torch.compile(model, backend="recexport", dynamic=True), model)
    assert graphs() == 3


def test_a_hook_that_breaks_the_graph_still_takes_effect():
    model, calls = randomized(pooled(bag_collection())), []
    hook = torch.compiler.disable(lambda module, args, result: calls.append(None) or result * 2)
    model.sparse.embedding_bags["item_table"].register_forward_hook(hook)
    found = torch.compile(model, backend="recexport")(DENSE, kjt_of(BAGS))
    assert len(calls) == 1
    assert_same(found, model(DENSE, kjt_of(BAGS)))


def test_a_table_that_is_set_up_anew_is_followed():
    model = randomized(pooled(bag_collection()))
    fast, table = compiled(model), model.sparse.embedding_bags["item_table"]
    for name, setting in (("mode", "sum"), ("mode", "mean"), ("padding_idx", 5)):
        setattr(table, name, setting)
        assert_same(fast(DENSE, kjt_of(BAGS)), model(DENSE, kjt_of(BAGS)))


@pytest.mark.parametrize("part", ["sparse", "sparse.embedding_bags.item_table"])
def test_a_hook_that_is_added_after_the_first_call_runs(part):
    model = randomized(pooled(bag_collection()))
    (fast := torch.compile(model, backend="recexport"))(DENSE, kjt_of(BAGS))
    model.get_submodule(part).register_forward_hook(
        lambda module, args, result: (
            result * 2
            if torch.is_tensor(result)
            else KeyedTensor(result.keys(), result.length_per_key(), -result.values())
        )
    )
    assert_same(fast(DENSE, kjt_of(BAGS)), model(DENSE, kjt_of(BAGS)))


def test_mutation_and_views_of_arguments_are_as_in_eager():
    def forward(self, dense, kjt):
        self.calls.add_(1)
        dense.mul_(2)
        return dense[:, 1::2], self.sparse(kjt).values() * self.calls, kjt.stride()

    model = randomized(Apply(forward, sparse=bag_collection(), calls=nn.Buffer(torch.zeros(()))))
    run, dense = compiled(model), torch.arange(2.0 * WIDTH).view(2, WIDTH).clone()
    run(dense, kjt_of(BAGS))
    view, scaled, stride = run(dense, kjt_of(BAGS))
    assert (model.calls, stride, dense[0, 1], view.data_ptr()) == (2, 2, 4, dense[:, 1:].data_ptr())
    assert_same([view, scaled], [dense[:, 1::2], model.sparse(kjt_of(BAGS)).values() * 2])


def test_keys_in_more_orders_than_dynamo_would_compile():
    model = quantized(pooled(bag_collection()), MIXED)
    want, run, bags = model(DENSE, kjt_of(BAGS)), compiled(model), BAGS | {"extra": [[99], []]}
    for keys in [*itertools.permutations(BAGS), *list(itertools.permutations(bags))[::6]]:
        assert_same(run(DENSE, kjt_of({key: bags[key] for key in keys})), want)


def test_other_forms_of_one_batch():
    model, kjt, dense = randomized(dlrm()), kjt_of(BAGS), torch.randn(2, WIDTH)
    run, want = compiled(model), model(dense, kjt_of(BAGS))
    assert_same(run(dense, kjt), want)
    kjt.sync().to_dict()
    assert_same(run(dense, kjt), want)
    assert graphs() == 1  # caches make no difference
    values, lengths = (tensor.repeat_interleave(2)[::2] for tensor in (kjt.values(), kjt.lengths()))
    assert_same(run(dense.t().contiguous().t(), KeyedJaggedTensor(list(KEYS), values, lengths=lengths)), want)
    offsets = KeyedJaggedTensor(list(KEYS), kjt.values().int(), offsets=kjt.offsets().int())
    assert_same(run(sparse_features=offsets, dense_features=dense), want)
    empty = KeyedJaggedTensor(list(KEYS), torch.tensor([]), lengths=torch.zeros(6, dtype=torch.int64))
    assert_same(run(dense, empty), model(dense, kjt_of({key: [[], []] for key in KEYS})))


def changed(**fields):
    kjt = kjt_of(BAGS)
    return KeyedJaggedTensor(**{"keys": list(KEYS), "values": kjt.values(), "lengths": kjt.lengths()} | fields)


BAD_BATCHES = [
    (DENSE, kjt_of(BAGS | {"item": [[], [4, ROWS, 6]]}), f"'item': id {ROWS} at position 1"),
    (DENSE, kjt_of(BAGS | {"tags": [[-1], [8, 9]]}), "'tags': id -1 at position 0"),
    (DENSE, kjt_of(BAGS | {"user": [[1, 2**32], [3]]}), f"'user': id {2**32} at position 1"),
    (DENSE, changed(lengths=torch.tensor([2, 1, -1, 4, 1, 2])), "'item': length -1 at row 0"),
    (DENSE, changed(lengths=torch.tensor([2, 1, 0, 3, 1, 1])), "add up to 8, but there are 9 ids"),
    (DENSE, changed(lengths=torch.tensor([2, 1, 0, 3, 3])), "5 lengths, which its 3 keys cannot share"),
    (DENSE, changed(lengths=None, offsets=torch.tensor([1, 2, 3, 3, 6, 7, 9])), "offsets do not start at 0"),
    (DENSE, changed(keys=["user", "other", "tags"]), "'item' is missing"),
    (
        DENSE,
        changed(keys=[*KEYS, "item"], lengths=torch.tensor([1] * 7 + [2])),
        "'item' is a duplicate key, at 1 and 3",
    ),
    (DENSE, changed(values=torch.arange(9) + 0.5), "'user'.* must be integers.* position 0 holds 0.5"),
    (DENSE, changed(weights=torch.ones(8)), "8 weights for 9 ids"),
    (DENSE, kjt_of(BAGS, inverse={key: [0, 2] for key in KEYS}), "'user': inverse index 2 at position 1"),
    (torch.ones(3, WIDTH), kjt_of(BAGS), "does not fit the model's shapes"),
    (torch.ones(2, WIDTH + 1), kjt_of(BAGS), "does not fit the model's shapes"),
]


@pytest.mark.parametrize("fullgraph", [True, False])
def test_bad_batches_are_refused_and_the_next_call_works(fullgraph):
    model = quantized(dlrm())
    run, want = torch.compile(model, backend="recexport", fullgraph=fullgraph, dynamic=True), model(DENSE, kjt_of(BAGS))
    for dense, kjt, message in BAD_BATCHES:
        ids = kjt.values().clone()
        with pytest.raises(InputError, match=message):
            run(dense, kjt)
        assert torch.equal(kjt.values(), ids)
        assert_same(run(DENSE, kjt_of(BAGS)), want)


def test_missing_weights_are_refused():
    with pytest.raises(InputError, match="has no weights"):
        compiled(pooled(bag_collection(weighted=True)))(DENSE, kjt_of(BAGS))


def test_lengths_are_checked_without_a_lookup():
    run = compiled(Apply(lambda self, dense, kjt: kjt["tags"].values()))
    with pytest.raises(InputError, match="'item': length -1 at row 0"):
        run(DENSE, changed(lengths=torch.tensor([2, 1, -1, 4, 1, 2])))


@pytest.mark.parametrize("make", [lambda: bag_collection(pooling=PoolingType.MEAN), sequence_collection])
def test_options_are_not_shared_and_skip_drops_bad_ids(make):
    model = randomized(Apply(lambda self, dense, kjt: self.sparse(kjt), sparse=make()))
    bad = kjt_of(BAGS | {"item": [[-3], [4, ROWS, 5, 6]]})
    assert_same(compiled(model, on_bad_id="skip")(DENSE, bad), model(DENSE, kjt_of(BAGS)))
    with pytest.raises(InputError, match="id -3"):
        compiled(model)(DENSE, bad)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"densee": "auto"}, "unknown option 'densee'"),
        ({"dense": "fast"}, "dense must be one of"),
        ({"on_bad_id": "ignore"}, "on_bad_id must be"),
        ({"device": "cuda"}, "move the model"),
    ],
)
def test_a_wrong_option_is_an_error(options, message):
    with pytest.raises(ValueError, match=message):
        compiled(pooled(bag_collection()), **options)(DENSE, kjt_of(BAGS))


def test_models_of_one_class_keep_their_own_tables_and_weights():
    models = [randomized(pooled(bag_collection(pooling=kind))) for kind in (PoolingType.SUM, PoolingType.MEAN)]
    heads = [nn.Sequential(nn.Linear(3 * DIM, 4), nn.ReLU()) for _ in models]
    for model, head in [*zip(models, heads)] * 2:
        found = compiled(head)(compiled(model)(DENSE, kjt_of(BAGS)))
        assert_same(found, head(model(DENSE, kjt_of(BAGS))))


def replace_parameter(module):
    module.weight = nn.Parameter(torch.randn_like(module.weight))


@pytest.mark.parametrize("kind", [nn.Linear, nn.EmbeddingBag])
def test_changed_weights_take_effect(kind):
    model = randomized(dlrm())
    run, module = compiled(model), [module for module in model.modules() if isinstance(module, kind)][-1]
    for change in (
        lambda module: module.weight.mul_(2),
        lambda module: module.weight.data.add_(0.1),
        lambda module: module.weight.detach().numpy().fill(0.2),
        lambda module: setattr(module.weight, "data", torch.randn_like(module.weight)),
        replace_parameter,
    ):
        before = run(DENSE, kjt_of(BAGS))
        change(module)
        assert_same(after := run(DENSE, kjt_of(BAGS)), model(DENSE, kjt_of(BAGS)))
        assert not torch.equal(before, after)
    assert graphs() == 1


def test_changed_quantized_tables_take_effect():
    model, other = quantized(dlrm()), quantized(dlrm())
    run = compiled(model)
    run(DENSE, kjt_of(BAGS))
    model.load_state_dict(other.state_dict())
    assert_same(run(DENSE, kjt_of(BAGS)), other(DENSE, kjt_of(BAGS)))


def test_a_replaced_table_is_freed():
    model = randomized(pooled(bag_collection()))
    run, module = compiled(model), model.sparse.embedding_bags["item_table"]
    run(DENSE, kjt_of(BAGS))
    replace_parameter(module)
    run(DENSE, kjt_of(BAGS))
    storage = weakref.ref(module.weight.untyped_storage())
    replace_parameter(module)
    gc.collect()
    assert storage() is None


def test_other_backends_see_stock_torchrec_and_settings():
    def state():
        configs = (torch._dynamo.config, torch.fx.experimental._config, torch.compiler.config)
        return [config.get_config_copy() for config in configs], dict(vars(EmbeddingBagCollection))

    def other(module, inputs):
        seen.append((state(), module.code))
        return module

    model, seen = randomized(Apply(lambda self, ids, _: self.table(ids), table=nn.Embedding(ROWS, DIM))), []
    torch.compile(model, backend=other)(torch.tensor([1]), None)
    torch.compiler.reset()
    compiled(model)(torch.tensor([1]), None)
    with pytest.raises(InputError):
        compiled(pooled(bag_collection()))(DENSE, changed(keys=["a", "b", "c"]))
    torch.compile(model, backend=other)(torch.tensor([1]), None)
    assert seen[0] == seen[1]
    assert "recexport" not in seen[1][1]


def test_dynamos_private_entry_points_are_where_we_hook_them():
    from torch._dynamo import config, convert_frame, symbolic_convert, variables
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    def parameters(function):
        return list(inspect.signature(function).parameters)

    assert parameters(convert_frame._compile)[:6] == ["code", "globals", "locals", "builtins", "closure", "compiler_fn"]
    assert parameters(variables.UserFunctionVariable.call_function) == ["self", "tx", "args", "kwargs"]
    assert parameters(variables.TensorVariable.call_method) == ["self", "tx", "name", "args", "kwargs"]
    assert parameters(symbolic_convert.InstructionTranslatorBase.call_function) == ["self", "fn", "args", "kwargs"]
    assert parameters(ShapeEnv.create_symbol)[:3] == ["self", "val", "source"]
    assert "do_not_specialize_zero_one" in parameters(ShapeEnv.create_symbol)
    assert config.recompile_limit == 8


def test_plain_embeddings_and_fbgemm_operators():
    def forward(self, dense, kjt):
        offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(kjt.lengths())
        padded = torch.ops.fbgemm.jagged_to_padded_dense(self.rows(kjt.values()), [offsets], [3])
        return self.bags(kjt.values(), offsets[:-1]) + padded.sum(1)

    model = randomized(Apply(forward, rows=nn.Embedding(ROWS, DIM), bags=nn.EmbeddingBag(ROWS, DIM, padding_idx=2)))
    MODELS["dlrm"].check(run := compiled(model), model)
    assert graphs() == 1
    with pytest.raises(InputError, match="id 99 at position 0"):
        run(DENSE, kjt_of(BAGS | {"user": [[99], []]}))


def test_threads_share_a_model_in_inference_mode():
    model, batches = randomized(dlrm()), Requests().edges() * 4
    run = torch.inference_mode()(compiled(model))
    with ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(lambda batch: run(*batch), batches)), [model(*batch) for batch in batches])


def test_autocast_applies_to_the_dense_part():
    model = randomized(Apply(lambda self, _, kjt: self.head(self.sparse(kjt)["item"]), sparse=bag_collection()))
    model.head = nn.Linear(DIM, 2)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(compiled(model)(DENSE, kjt_of(BAGS)), model(DENSE, kjt_of(BAGS)), rtol=2e-2, atol=2e-2)


def test_vbe_helpers_compile():
    run = compiled(Apply(lambda self, dense, kjt: recexport.expand_vbe(kjt)))
    for given, plain in zip(Requests(vbe=True).edges(), Requests(vbe=True).edges(expand=True)):
        assert_same(run(*given), plain[1])
    assert graphs() == 1
