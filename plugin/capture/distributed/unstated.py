"""Refusing a checkpoint's export whose scores depend on a sharding that has not been stated."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping

import sympy
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torchrec import KeyedJaggedTensor, KeyedTensor

from recexport.batch.jagged import fields_of
from recexport.batch.schema import Schema
from recexport.capture.distributed.collections import mean_tables
from recexport.capture.distributed.model import COLLECTIONS, walk
from recexport.capture.distributed.sharding import Stated, collision_maps, is_pooled, result_names
from recexport.capture.modules.float_collections import Collection, members_of
from recexport.ir.equivalence import Comparison
from recexport.ir.graph import Graph
from recexport.ops.errors import ExportError
from recexport.passes.pipeline import optimized

Captured = tuple[Graph, Schema]


class _Reordered(KeyedTensor):
    """A result with its keys in another order. Reading it by key gives the very tensors of the original."""

    def __init__(self, original: KeyedTensor, keys: list[str]) -> None:
        self._parts = {key: original[key] for key in keys}
        joined = KeyedTensor.from_tensor_list(keys, list(self._parts.values()))
        super().__init__(keys, joined.length_per_key(), joined.values())

    def __getitem__(self, key: str) -> Tensor:
        return self._parts[key]

    def to_dict(self) -> dict[str, Tensor]:
        return dict(self._parts)


def _reordered(first: int, collection: Collection, args: object, result: object) -> object:
    """The result with the tables from `first` on in front. A plan keeps each table's features together."""
    tables = result_names(collection)
    keys = [name for own in (*tables[first:], *tables[:first]) for name in own]
    if isinstance(result, KeyedTensor) and set(result.keys()) == set(keys):
        return _Reordered(result, keys)
    return {key: result[key] for key in keys} if isinstance(result, dict) and result.keys() == set(keys) else result


def _by_key(model: nn.Module, args: object, result: object) -> object:
    """Return a KeyedTensor by its keys, so that the order of its columns does not count as a difference."""
    return pytree.tree_map_only(
        KeyedTensor, lambda keyed: keyed.to_dict(), result, lambda x: isinstance(x, KeyedTensor)
    )


def _compute_the_same(ours: Graph, theirs: Graph, places: list[int]) -> bool:
    pairs = zip(ours.results, (theirs.results[place] for place in places))
    return Comparison(ours, sympy.sympify, theirs, sympy.sympify).first_difference(pairs) is None


class _Probe:
    """Traces the model as it is, and with results reordered. Graphs that are the same agree on every batch."""

    def __init__(self, model: nn.Module, capture: Callable[[], Captured], collections: list[Collection]) -> None:
        self._model, self._capture, self._collections = model, capture, collections
        self.weighted: set[Collection] = set()  # those that were given weights
        self.graph, self.schema = self._traced([])

    def _notice(self, collection: Collection, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        batches = [each for each in (*args, *kwargs.values()) if isinstance(each, KeyedJaggedTensor)]
        if any(fields_of(batch).weights is not None for batch in batches):
            self.weighted.add(collection)

    def _traced(self, moved: list[Collection]) -> Captured:
        with contextlib.ExitStack() as undo:
            for collection in self._collections:
                reorder = functools.partial(_reordered, int(collection in moved))
                undo.enter_context(collection.register_forward_pre_hook(self._notice, with_kwargs=True))
                undo.enter_context(collection.register_forward_hook(reorder, prepend=True))
            undo.enter_context(self._model.register_forward_hook(_by_key))
            return self._capture()

    def reads_by_position(self, moved: list[Collection]) -> bool:
        try:
            graph, schema = self._traced(moved)
        except ExportError:  # the tables' widths differ, and the model has relied on them
            return True
        names, theirs = ([port.name for port in each.outputs] for each in (self.schema, schema))
        if sorted(names) != sorted(theirs):
            return True
        places = [theirs.index(name) for name in names]
        # A model may cut `values()` up by `keys()`. Only the canonical graph shows that it finds each part again.
        return not _compute_the_same(self.graph, graph, places) and not _compute_the_same(
            optimized(self.graph, {})[0], optimized(graph, {})[0], places
        )


def _reasons(collection: Collection, stated: Stated | None, probe: _Probe) -> Iterator[str]:
    """Why the scores depend on what `stated` leaves out, apart from the order."""
    if not is_pooled(collection):
        is_variable = any(port.role == "inverse" for port in probe.schema.inputs)
        if stated is None and is_variable and not probe.schema.expand_sequences:
            yield "it returns each key's own bags of a variable batch, and sharded it returns a bag for each sample"
        return
    has_weights, means = collection in probe.weighted, mean_tables(collection)
    if stated is None and has_weights and not collection.is_weighted():
        yield "it ignores the batch's weights, and sharded it applies them"
    if stated and "row_wise" in stated:
        return
    if means and has_weights:
        yield "a mean that is sharded by rows is divided by the bag's weights, and any other by its length"
    elif means and len(members_of(collection)) > 1:
        yield "beside a mean that is sharded by rows, TorchRec divides the other tables' results by the length too"


def _refusal(reasons: list[tuple[str, str]]) -> ExportError:
    lines = "".join(f"\n  - {path or 'the collection'}: {reason}" for path, reason in reasons)
    paths = list(dict.fromkeys(path for path, _ in reasons))
    form = ", ".join(f"{path!r}: {{'order': [...], 'row_wise': [...]}}" for path in paths)
    return ExportError(
        f"the scores depend on how the job was sharded, which a checkpoint does not record:{lines}",
        hint="pass sharding=recexport.training.sharding_of(dmp), where dmp is the job's DistributedModelParallel, or "
        "one built with the same plan and ranks. That is a plain dict, which the job can save as JSON beside its "
        f"checkpoint. By hand it is sharding={{{form}}}, with the order from "
        f"list({'.'.join(filter(None, ('dmp.module', paths[0])))}(kjt).wait().keys()) and the names of the row-wise "
        "tables. If the job was not sharded, pass sharding=False",
    )


def refuse_unstated(
    model: nn.Module,
    statements: Mapping[Collection, Stated],
    capture: Callable[[], Captured],
) -> None:
    """`model` has its weights, and follows `statements`."""

    def lacks(collection: Collection, field: str) -> bool:
        return (stated := statements.get(collection, {})) is not False and field not in stated

    paths = {module: path for path, module in walk(model) if isinstance(module, COLLECTIONS)}
    unsettled = [each for each in paths if lacks(each, "order") or lacks(each, "row_wise")]
    if not unsettled:
        return
    probe = _Probe(model, capture, unsettled)
    found = [(each, why) for each in unsettled for why in _reasons(each, statements.get(each), probe)]
    movable = [each for each in unsettled if lacks(each, "order") and len(members_of(each)) > 1]
    if movable and probe.reads_by_position(movable):
        read = movable if len(movable) == 1 else [each for each in movable if probe.reads_by_position([each])]
        found += [(each, "the model reads its result by position, and a plan reorders it") for each in read or movable]
    for collection in collision_maps(model).keys() - statements.keys():
        found.append((collection, "its collision maps go with its tables by position, and sharded by name"))
    if found:
        raise _refusal([(paths[collection], why) for collection, why in found])
