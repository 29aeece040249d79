"""A collection's forward as one lookup, whatever holds its tables."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

import recexport.ops.lookup
import recexport.ops.vbe  # noqa: F401
from recexport.batch.jagged import INTEGERS, Bags, bags_of
from recexport.capture.modules.containers import lengths_by_key, select_keys, split_ids
from recexport.capture.modules.expanded import compact, index_by_sample
from recexport.capture.tracing.substitution import expands_sequences, skips_bad_ids, static
from recexport.internals import is_fake
from recexport.ops.checks import require
from recexport.ops.errors import InputError
from recexport.ops.segments import constant, ids_per_key, offsets_of, run_of_each, take
from recexport.ops.tables.layout import Feature, Layout, Table, parse

ops = torch.ops.recexport


def pooling_of(config: BaseEmbeddingConfig) -> str:
    return config.pooling.value.lower() if hasattr(config, "pooling") else "none"


def collection_layout(tables: Iterable[Table], features: Iterable[tuple[str, int, str]]) -> str:
    """A layout whose keys are the names of its `features`, each given as (name, table, pooling)."""
    features = list(features)
    own = tuple(Feature(index, table, pooling) for index, (_, table, pooling) in enumerate(features))
    return Layout(tuple(name for name, _, _ in features), tuple(tables), own, skips_bad_ids()).dumps()


@static
def _over_keys(layout: str, *keys: str) -> str:
    """A collection's layout for a batch with these keys."""
    parsed, place = parse(layout), {key: index for index, key in enumerate(keys)}
    for name in parsed.keys:
        if name not in place:
            raise InputError(f"feature {name!r} is missing from the batch")
        if len(place) < len(keys) and keys.count(name) > 1:
            raise InputError(f"feature {name!r} is a duplicate key, at {keys.index(name)} and {place[name]}")
    features = tuple(Feature(place[parsed.keys[old.key]], old.table, old.pooling) for old in parsed.features)
    return Layout(keys, parsed.tables, features, parsed.skip_bad_ids).dumps()


@static
def _dims(layout: str) -> tuple[int, ...]:
    return tuple(parse(layout).dims)


@static
def _keys_read(layout: str) -> tuple[int, ...]:
    return tuple(feature.key for feature in parse(layout).features)


@static
def _id_limits(layout: str) -> tuple[int, ...]:
    parsed = parse(layout)
    return tuple(parsed.tables[feature.table].id_limit for feature in parsed.features)


@static
def runs_as(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `module` does just what `kind.forward` does, so that a fused form skips nothing."""
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return not hooked and "forward" not in vars(module) and type(module).forward is kind.forward


def as_kjt(features: object) -> KeyedJaggedTensor:
    return features if isinstance(features, KeyedJaggedTensor) else maybe_td_to_kjt(features, None)


@static
def _refuse_ids(ids: Tensor, *keys: str) -> None:
    first = "" if is_fake(ids) else f": position 0 holds {ids.flatten()[0]}"
    raise InputError(f"the ids of {', '.join(map(repr, keys[:8]))} must be integers, not {ids.dtype}{first}")


def _bags_of_ids(kjt: KeyedJaggedTensor) -> Bags:
    bags = bags_of(kjt)
    if bags.values.dtype in (torch.int64, torch.int32):
        return bags
    # torch.tensor([]) is a float tensor.
    if bags.values.dtype not in INTEGERS and bags.values.shape[0] > 0:
        _refuse_ids(bags.values, *kjt.keys())
    return Bags(bags.values.long(), bags.weights, bags.lengths, bags.strides, bags.inverse)


def pooled(
    features: KeyedJaggedTensor,
    storage: list[Tensor],
    layout: str,
    names: Iterable[str],
    weighted: bool,
    dtype: torch.dtype,
) -> KeyedTensor:
    kjt = compact(as_kjt(features))
    values, weights, lengths, strides, inverse = _bags_of_ids(kjt)
    if weighted and weights is None:
        raise InputError("the collection is weighted, but the batch has no weights")
    if strides is not None and inverse is None:
        require(strides == strides[:1], "features differ in their row counts, and there are no inverse indices")
        lengths, strides = lengths.reshape(len(kjt.keys()), -1), None
    layout = _over_keys(layout, *kjt.keys())
    result = ops.pooled_lookup(storage, layout, values, lengths, weights if weighted else None, strides, inverse)
    return KeyedTensor(list(names), list(_dims(layout)), result.to(dtype))


def _without_bad_ids(bags: Bags, limits: tuple[int, ...]) -> Bags:
    key_of_id = run_of_each(ids_per_key(bags.lengths, bags.strides), bags.values.shape[0])
    good = (bags.values >= 0) & (bags.values < constant(limits, key_of_id).index_select(0, key_of_id))
    lengths = take(offsets_of(good.long()), offsets_of(bags.lengths.reshape(-1))).diff()
    return Bags(
        bags.values[good], None, lengths.to(bags.lengths.dtype).view_as(bags.lengths), bags.strides, bags.inverse
    )


def sequences(
    features: KeyedJaggedTensor,
    storage: list[Tensor],
    layout: str,
    names: Iterable[str],
    need_indices: bool,
    dtype: torch.dtype,
) -> dict[str, JaggedTensor]:
    kjt = compact(as_kjt(features))
    bags, bound = _bags_of_ids(kjt), _over_keys(layout, *kjt.keys())
    if skips_bad_ids():
        # A sequence gets shorter by its bad ids, and one key may have different ones in two tables.
        bags, bound = _without_bad_ids(select_keys(bags, list(_keys_read(bound))), _id_limits(bound)), layout
    found, lengths = ops.sequence_lookup(storage, bound, bags.values, bags.lengths, bags.strides), lengths_by_key(bags)
    ids = (
        split_ids(Bags(bags.values, None, bags.lengths), ids_per_key(bags.lengths, bags.strides))
        if need_indices
        else None
    )
    result = {}
    for name, key, rows in zip(names, _keys_read(bound), found):
        own_lengths, own_ids = lengths[key], None if ids is None else ids[key][0]
        if bags.inverse is not None and expands_sequences():
            index, own_lengths = index_by_sample(bags, key, rows, own_lengths)
            rows = rows.index_select(0, index)
            own_ids = None if own_ids is None else own_ids.index_select(0, index)
        result[name] = JaggedTensor(rows.to(dtype), own_ids, own_lengths)
    return result
