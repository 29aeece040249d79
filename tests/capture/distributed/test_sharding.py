"""What a checkpoint's export must be told of the job's sharding. test_live.py compares with real jobs."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from batches import KEYS, Requests, assert_same, kjt_of
from models import DIM, VBE, Apply, Case, bag_collection, pooled, randomized, sequence_collection, table_configs
from torchrec import EmbeddingBagCollection, KeyedTensor, PoolingType
from torchrec.modules import mc_modules
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

from recexport import ExportError, training

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an existing checkpoint")
exhaustive = pytest.mark.exhaustive
PLAIN, WEIGHTED, ORDER = Requests(), Requests(weighted=True), ["item", "tags", "user"]


@pytest.fixture
def export(tmp_path):
    def from_checkpoint(model, example=None, **keywords):
        dcp.save(model.state_dict(), checkpoint_id=tmp_path, no_dist=True)
        return training.export(model.eval(), example or PLAIN.example(), checkpoint=tmp_path, **keywords)

    return from_checkpoint


def reading(read, collection=None):
    return Apply(lambda self, dense, kjt: read(self.sparse(kjt), dense), sparse=collection or bag_collection())


def of_three_widths():
    return EmbeddingBagCollection([table_configs(keys=[key], dim=4 * at)[0] for at, key in enumerate(KEYS, 1)])


def rarely(result, dense):
    return torch.where(dense[:, :1] > 100, result.values()[:, :DIM], result["user"])


BY_POSITION = {
    "values": lambda: reading(lambda result, dense: result.values()),
    "in a rare case": lambda: reading(rarely),
    "keys": lambda: reading(lambda result, dense: torch.cat([result[key] for key in result.keys()], 1)),
    "to_dict": lambda: reading(lambda result, dense: list(result.to_dict().values())[1]),
    "widths": lambda: reading(
        lambda result, dense: next(iter(result.to_dict().values())).view(-1, 1, 4) + dense[:, None, :4],
        of_three_widths(),
    ),
    "sequences": lambda: reading(
        lambda result, dense: [each.values() for each in result.values()], sequence_collection()
    ),
}
BY_KEY = {
    "one key": lambda: reading(lambda result, dense: result["item"]),
    "regroup": lambda: reading(lambda result, dense: KeyedTensor.regroup([result], [ORDER])),
    "returned": lambda: reading(lambda result, dense: (result, result.to_dict())),
    "cut by keys": lambda: reading(
        lambda result, dense: dict(zip(result.keys(), result.values().split(result.length_per_key(), 1)))["user"],
        of_three_widths(),
    ),
    "sequences": lambda: reading(lambda result, dense: result, sequence_collection()),
    "one table": lambda: pooled(bag_collection(keys=KEYS[:1])),
}


def first_two(cases):
    return [pytest.param(make, id=name, marks=[exhaustive] * (at > 1)) for at, (name, make) in enumerate(cases.items())]


@pytest.mark.parametrize("make", first_two(BY_POSITION))
def test_reading_by_position_is_refused_whatever_the_example_holds(export, make):
    example = torch.zeros(2, 6), kjt_of({key: [[], []] for key in KEYS})
    with pytest.raises(ExportError, match=r"(?s)sparse: the model reads its result by position.*sharding_of\(dmp\)"):
        export(make(), example)


@pytest.mark.parametrize("make", first_two(BY_KEY))
def test_nothing_is_asked_where_it_does_not_matter(export, make):
    Case(make).check(export(model := randomized(make())), model)


def fused():
    return FusedEmbeddingBagCollection(table_configs(), torch.optim.SGD, {"lr": 0.1}, device=torch.device("cpu"))


@pytest.mark.parametrize("make", [bag_collection, pytest.param(fused, marks=exhaustive)])
def test_a_stated_order_is_followed_and_the_model_left_as_it_was(export, make):
    model, (dense, kjt) = pooled(make()), PLAIN.draw(7, 1)
    before = model(dense, kjt)
    program = export(model, sharding={"sparse": {"order": ORDER}})
    assert_same(program(dense, kjt), torch.cat([model.sparse(kjt)[key] for key in ORDER], 1))
    assert_same(model(dense, kjt), before)
    assert_same(export(model, sharding=False)(dense, kjt), before)
    assert training.sharding_of(model) == {"sparse": False}


@exhaustive
def test_a_stated_order_of_quantized_tables_that_were_loaded_before():
    model, (dense, kjt) = pooled(bag_collection()).eval(), PLAIN.example()
    program = training.export(model, (dense, kjt), sharding={"sparse": {"order": ORDER}}, quantize=torch.int8)
    assert_same(program(dense, kjt), torch.cat([model.sparse(kjt)[key] for key in ORDER], 1), atol=0.01)
    assert type(model.sparse) is EmbeddingBagCollection


def test_only_the_collections_that_matter_are_asked_for(export):
    def forward(self, dense, kjt):
        return self.keyed(kjt)["user"], self.stated(kjt).values(), self.forgotten(kjt).values()

    model = Apply(forward, keyed=bag_collection(), stated=bag_collection(), forgotten=bag_collection())
    with pytest.raises(ExportError, match=r"record:\n  - forgotten: [^\n]*\n  Hint"):
        export(model, sharding={"stated": False})


def test_weights_that_only_a_sharded_collection_applies(export):
    model, weighted = (reading(lambda result, dense: result["item"], bag_collection(each)) for each in (False, True))
    weighted.load_state_dict(model.state_dict())
    with pytest.raises(ExportError, match="ignores the batch's weights"):
        export(model, WEIGHTED.example())
    Case(None, WEIGHTED).check(export(model, WEIGHTED.example(), sharding={"sparse": {}}), weighted)


def test_a_weighted_mean_needs_the_row_wise_tables(export):
    model = pooled(bag_collection(True, pooling=PoolingType.MEAN))
    with pytest.raises(ExportError, match="divided by the bag's weights"):
        export(model, WEIGHTED.example(), sharding={"sparse": {"order": ORDER}})


def test_a_mean_beside_another_table_needs_the_row_wise_tables(export):
    """On one rank, a table that is sharded by rows is saved as a whole one is."""
    model = reading(lambda result, dense: result["item"], bag_collection(pooling=PoolingType.MEAN))
    with pytest.raises(ExportError, match="divides the other tables' results"):
        export(model)
    Case(None).check(export(model, sharding={"sparse": {"row_wise": []}}), model)


def test_position_weights_before_a_row_wise_mean_are_refused(export):
    bags = bag_collection(True, pooling=PoolingType.MEAN)
    model = pooled(FeatureProcessedEmbeddingBagCollection(bags, PositionWeightedModuleCollection({"item": 9})))
    with pytest.raises(ExportError, match="before the feature processor"):
        export(model, sharding={"sparse._embedding_bag_collection": {"row_wise": ["item_table"]}})


def test_a_variable_batch_that_only_a_sharded_collection_expands(export):
    model = reading(lambda result, dense: result["item"], sequence_collection())
    with pytest.raises(ExportError, match="each key's own bags"):
        export(model, VBE.example())
    Case(None, VBE, expand=True).check(export(model, VBE.example(), sharding={"sparse": {}}), model)


@exhaustive
def test_collision_maps_that_only_a_sharded_collection_pairs_by_name(export):
    def collided(keys):
        tables, policy, cpu = table_configs(rows=12), mc_modules.LFU_EvictionPolicy, torch.device("cpu")
        maps = {f"{key}_table": mc_modules.MCHManagedCollisionModule(12, cpu, policy(), 1) for key in keys}
        collisions = mc_modules.ManagedCollisionCollection(maps, tables)
        sparse = ManagedCollisionEmbeddingBagCollection(EmbeddingBagCollection(tables), collisions)
        return reading(lambda result, dense: result[0]["item"], sparse)

    by_name, model = collided(KEYS), collided(ORDER)
    by_name(*PLAIN.draw(8))
    model.load_state_dict(by_name.state_dict())
    with pytest.raises(ExportError, match="collision maps"):
        export(model)
    Case(None).check(export(model, sharding={"sparse._embedding_module": {}}), by_name.eval())


@pytest.mark.parametrize(
    ("sharding", "text"),
    [
        ({"module.sparse": False}, r"collections are \['sparse'\]"),
        ({"sparse": ORDER}, "must be False, or a dict"),
        ({"sparse": {"order": ORDER[1:]}}, "must list each of"),
        ({"sparse": {"row_wise": ["item"]}}, "must list some of the tables"),
    ],
)
def test_a_statement_that_does_not_fit_the_model(export, sharding, text):
    with pytest.raises(ValueError, match=text):
        export(pooled(bag_collection()), sharding=sharding)
