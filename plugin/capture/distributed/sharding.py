"""What sharding changes in a collection's results, and how that is stated for a checkpoint."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeAlias

from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_modules import ManagedCollisionCollection

from recexport.capture.distributed.collections import TrainedBags, TrainedSequences, mean_tables, trained_kind
from recexport.capture.distributed.model import COLLECTIONS, walk
from recexport.capture.errors.diagnosis import module_place
from recexport.capture.modules.float_collections import Collection, configs_of
from recexport.capture.tracing.substitution import patched
from recexport.ops.errors import ExportError

# Of one collection: False if it was not sharded, or else the keys of its result as "order" and the names of the tables
# that were sharded by rows as "row_wise". Either may be left out where it does not matter.
Stated: TypeAlias = Mapping[str, list[str]] | Literal[False]
Sharding: TypeAlias = Mapping[str, Stated] | Literal[False]  # by each collection's path. False: none was sharded


def is_pooled(collection: nn.Module) -> bool:
    return hasattr(collection, "embedding_bags")


def result_names(collection: Collection) -> list[list[str]]:
    """The keys of an unsharded collection's result, table by table."""
    return get_embedding_names_by_table(configs_of(collection))


def _check(path: str, collection: Collection, stated: Stated) -> None:
    if stated is False:
        return
    if not isinstance(stated, Mapping) or not stated.keys() <= {"order", "row_wise"}:
        raise ValueError(f"sharding[{path!r}] must be False, or a dict with 'order' and 'row_wise', not {stated!r}")
    names, tables = [name for own in result_names(collection) for name in own], [c.name for c in configs_of(collection)]
    if sorted(stated.get("order", names)) != sorted(names):
        raise ValueError(f"the order of {path!r} must list each of {names} once, and is {stated['order']}")
    if not set(stated.get("row_wise", ())) <= set(tables):
        raise ValueError(f"row_wise of {path!r} must list some of the tables {tables}, and is {stated['row_wise']}")


def by_collection(model: nn.Module, sharding: Sharding | None) -> dict[Collection, Stated]:
    """What `sharding` says of each collection that it names."""
    collections = {path: module for path, module in walk(model) if isinstance(module, COLLECTIONS)}
    if sharding is None or sharding is False:
        return dict.fromkeys(collections.values() if sharding is False else (), False)
    if not isinstance(sharding, Mapping):
        raise TypeError(f"sharding must be False or what sharding_of returns, not a {type(sharding).__name__}")
    if unknown := [path for path in sharding if path not in collections]:
        raise ValueError(
            f"sharding names {unknown}, but the model's collections are {list(collections)}. "
            "Call sharding_of on the part of the job that is being exported"
        )
    for path, stated in sharding.items():
        _check(path, collections[path], stated)
    return {collections[path]: stated for path, stated in sharding.items()}


def follow(collection: Collection, stated: Mapping[str, list[str]]) -> None:
    """Make a collection that has our lookup compute what the sharded one did."""
    collection.result_order = list(stated.get("order") or (name for own in result_names(collection) for name in own))
    collection.sharded_by_rows = set(stated.get("row_wise", ()))


def refuse_processed_means(model: nn.Module) -> None:
    for path, module in walk(model):
        if isinstance(module, FeatureProcessedEmbeddingBagCollection):
            bags = module._embedding_bag_collection
            if means := mean_tables(bags) & (getattr(bags, "sharded_by_rows", None) or set()):
                raise ExportError(
                    f"table {min(means)!r} is a mean that is sharded by rows, which the job divides by a sum that "
                    "it takes before the feature processor has made the weights",
                    where=module_place(module, path),
                    hint="train it with sum pooling, or shard it by table or column",
                )


def collision_maps(model: nn.Module) -> dict[Collection, ManagedCollisionCollection]:
    """The managed collision of each collection whose maps are in another order than its tables.

    Unsharded, TorchRec pairs the two by position. Sharded, it pairs them by name.
    """
    return {
        module._embedding_module: maps
        for _, module in walk(model)
        if (maps := getattr(module, "_managed_collision_collection", None)) is not None
        and hasattr(module, "_embedding_module")
        and list(maps._managed_collision_modules) != list(maps._table_to_features)
    }


def _restore(module: nn.Module, kind: type, attributes: dict[str, Any]) -> None:
    module.__class__ = kind
    vars(module).clear()
    vars(module).update(attributes)


@contextlib.contextmanager
def as_sharded(model: nn.Module, statements: Mapping[Collection, Stated]) -> Iterator[None]:
    """Inside this, each of the model's collections behaves as it did under the sharding in `statements`."""
    with contextlib.ExitStack() as undo:
        collisions = collision_maps(model)
        for collection, stated in statements.items():
            if stated is False:
                continue
            undo.callback(_restore, collection, type(collection), dict(vars(collection)))
            if isinstance(collection, EmbeddingBagCollection | EmbeddingCollection):
                collection.__class__ = trained_kind(collection.__class__)
            else:  # a fused one
                ours = TrainedBags if is_pooled(collection) else TrainedSequences
                collection.forward = functools.partial(ours.forward, collection)
            follow(collection, stated)
            if (maps := collisions.get(collection)) is not None:
                by_name = {table: maps._managed_collision_modules[table] for table in maps._table_to_features}
                undo.enter_context(patched(maps._managed_collision_modules, "_modules", by_name))
        refuse_processed_means(model)
        yield
