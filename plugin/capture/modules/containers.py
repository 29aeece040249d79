"""KeyedJaggedTensor, JaggedTensor and KeyedTensor, without lengths that become Python integers."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed import embedding as sharded_embedding
from torchrec.modules.embedding_configs import data_type_to_dtype
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.sparse.jagged_tensor import ComputeKJTToJTDict

import recexport.ops.vbe  # noqa: F401
from recexport.batch.jagged import Bags, bags_of, fields_of, flat_lengths, gathered, keyed
from recexport.capture.modules.expanded import compact, expanded_like, index_by_sample, refuse_unexpanded
from recexport.capture.tracing.substitution import keeps_views, stock, substitutes
from recexport.ops.checks import require
from recexport.ops.segments import constant, ids_per_key, offsets_of

ops = torch.ops.recexport
_construct = stock(KeyedJaggedTensor.__init__)


def _strides_tensor(strides: list[list[int | Tensor]]) -> Tensor:
    if not any(isinstance(stride, Tensor) for ranks in strides for stride in ranks):
        return torch.tensor(strides, dtype=torch.int32)
    # Under torch.jit.trace a size is a tensor, which torch.tensor would read once and for all.
    rows = [[stride if isinstance(stride, Tensor) else torch.tensor(stride) for stride in ranks] for ranks in strides]
    return torch.stack([torch.stack([stride.to("cpu", torch.int32) for stride in ranks]) for ranks in rows])


@substitutes(KeyedJaggedTensor, "__init__")
def construct(
    self: KeyedJaggedTensor,
    keys: list[str],
    values: Tensor,
    weights: Tensor | None = None,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    stride: int | None = None,
    stride_per_key_per_rank: Tensor | list[list[int | Tensor]] | None = None,
    *caches: object,
    **rest: object,
) -> None:
    # TorchRec makes this list a tensor in a way that fixes each symbolic size.
    if isinstance(stride_per_key_per_rank, list):
        stride_per_key_per_rank = _strides_tensor(stride_per_key_per_rank)
    _construct(self, keys, values, weights, lengths, offsets, stride, stride_per_key_per_rank, *caches, **rest)


@substitutes(JaggedTensor, "lengths")
@substitutes(KeyedJaggedTensor, "lengths")
def lengths(self: JaggedTensor | KeyedJaggedTensor) -> Tensor:
    return flat_lengths(self)


@substitutes(JaggedTensor, "offsets")
@substitutes(KeyedJaggedTensor, "offsets")
def offsets(self: JaggedTensor | KeyedJaggedTensor) -> Tensor:
    found = self.lengths_or_none()
    return self.offsets_or_none() if found is None else offsets_of(found.reshape(-1)).to(found.dtype)


@substitutes(KeyedJaggedTensor, "sync")
def sync(self: KeyedJaggedTensor) -> KeyedJaggedTensor:
    return self


@substitutes(KeyedJaggedTensor, "flatten_lengths")
def flatten_lengths(self: KeyedJaggedTensor) -> KeyedJaggedTensor:
    return expanded_like(self, keyed(self.keys(), bags_of(compact(self))))


def _sizes(counts: Tensor) -> list[int]:
    """Counts as Python numbers, for a model that asks for them. They are symbols, read on each call."""
    sizes = counts.tolist()
    for size in sizes:
        torch._check(size >= 0)
    return sizes


@substitutes(KeyedJaggedTensor, "stride")
def stride(self: KeyedJaggedTensor) -> int:
    bags = bags_of(self)
    if bags.strides is None:
        return bags.lengths.shape[1]
    return _sizes(bags.strides.max()[None])[0] if bags.inverse is None else bags.inverse.shape[1]


@substitutes(KeyedJaggedTensor, "stride_per_key")
def stride_per_key(self: KeyedJaggedTensor) -> list[int]:
    bags = bags_of(self)
    return [bags.lengths.shape[1]] * len(self.keys()) if bags.strides is None else _sizes(bags.strides)


@substitutes(KeyedJaggedTensor, "stride_per_key_per_rank")
def stride_per_key_per_rank(self: KeyedJaggedTensor) -> list[list[int]]:
    strides = fields_of(self).strides
    return [] if strides is None else [_sizes(ranks) for ranks in strides]


@substitutes(KeyedJaggedTensor, "length_per_key")
def length_per_key(self: KeyedJaggedTensor) -> list[int]:
    bags = bags_of(self)
    return _sizes(ids_per_key(bags.lengths, bags.strides))


@substitutes(KeyedJaggedTensor, "offset_per_key")
def offset_per_key(self: KeyedJaggedTensor) -> list[int]:
    bags = bags_of(self)
    return [0, *_sizes(ids_per_key(bags.lengths, bags.strides).cumsum(0))]


def select_keys(bags: Bags, keys: list[int]) -> Bags:
    chosen = constant(keys, bags.lengths)
    values, weights = gathered(bags, ops.segment_index(bags.values, ids_per_key(bags.lengths, bags.strides), chosen))
    if bags.strides is None:
        return Bags(values, weights, bags.lengths.index_select(0, chosen))
    strides = bags.strides.to(bags.lengths.device)
    rows = bags.lengths.index_select(0, ops.segment_index(bags.lengths, strides, chosen))
    inverse = None if bags.inverse is None else bags.inverse.index_select(0, chosen)
    return Bags(values, weights, rows, bags.strides.index_select(0, constant(keys, bags.strides)), inverse)


def _copied(bags: Bags) -> Bags:
    weights = None if bags.weights is None else bags.weights.clone()
    return Bags(bags.values.clone(), weights, bags.lengths.clone(), bags.strides, bags.inverse)


@substitutes(KeyedJaggedTensor, "permute")
def permute(self: KeyedJaggedTensor, indices: list[int], indices_tensor: Tensor | None = None) -> KeyedJaggedTensor:
    keys, bags = self.keys(), bags_of(compact(self))
    moves = list(indices) != list(range(len(keys)))
    chosen = select_keys(bags, [index % len(keys) for index in indices]) if moves else _copied(bags)
    return expanded_like(self, keyed([keys[index] for index in indices], chosen))


def _seen_in(kjt: KeyedJaggedTensor, key: int, own: Bags) -> JaggedTensor:
    """A key's own bags in `compact(kjt)`, as they are in `kjt`."""
    if compact(kjt) is kjt:
        return JaggedTensor(own.values, own.weights, own.lengths)
    index, lengths = index_by_sample(bags_of(compact(kjt)), key, own.values, own.lengths)
    return JaggedTensor(*gathered(own, index), lengths)


@substitutes(KeyedJaggedTensor, "__getitem__")
def get_item(self: KeyedJaggedTensor, key: str) -> JaggedTensor:
    refuse_unexpanded(self)
    bags, index = bags_of(compact(self)), {name: index for index, name in enumerate(self.keys())}[key]
    if keeps_views():
        values, weights = split_ids(bags, ids_per_key(bags.lengths, bags.strides))[index]
        return JaggedTensor(values, weights, lengths_by_key(bags)[index])
    one = select_keys(bags, [index])
    return _seen_in(self, index, Bags(one.values, one.weights, bags.lengths[index]) if bags.strides is None else one)


def cat_for_ids(parts: list[Tensor], ids: Tensor) -> Tensor:
    """Concatenate parts that have a row for each of `ids`. The trace knows that size, with no sum to prove."""
    joined = torch.cat(parts)
    return joined.index_select(0, torch.arange(ids.shape[0], device=joined.device))


def _views(tensors: Sequence[Tensor], counts: Tensor) -> list[list[Tensor]]:
    """Split each tensor into views of `counts` rows. The result is by run, and then by tensor."""
    require(counts.sum() == tensors[0].shape[0], "the lengths do not add up to the values")
    runs, bounds = [], offsets_of(counts)
    if torch.jit.is_tracing():  # where a size may be a tensor
        return [[tensor.narrow(0, bounds[at], counts[at]) for tensor in tensors] for at in range(len(counts))]  # type: ignore[call-overload]
    for start, count in zip(_sizes(bounds[:-1]), _sizes(counts)):
        torch._check(start + count <= tensors[0].shape[0])
        runs.append([tensor.narrow(0, start, count) for tensor in tensors])
    return runs


def split_runs(values: Tensor, counts: Tensor) -> list[Tensor]:
    """`values.split(counts.tolist())`. The parts are copies, which every pass knows, unless a write must show."""
    return [run[0] for run in _views([values], counts)] if keeps_views() else ops.split_by_lengths(values, counts)


def split_ids(bags: Bags, counts: Tensor) -> list[tuple[Tensor, Tensor | None]]:
    """The values and the weights in runs of `counts`."""
    if bags.weights is None:
        return [(values, None) for values in split_runs(bags.values, counts)]
    if keeps_views():
        return [(run[0], run[1]) for run in _views([bags.values, bags.weights], counts)]
    # Splitting the positions gives a run's values and weights one size.
    positions = torch.arange(bags.values.shape[0], device=bags.values.device)
    return [gathered(bags, index) for index in ops.split_by_lengths(positions, counts)]


def lengths_by_key(bags: Bags) -> list[Tensor]:
    if bags.strides is None:
        return [bags.lengths[key] for key in range(bags.lengths.shape[0])]
    return split_runs(bags.lengths, bags.strides)


def by_key(kjt: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
    if not kjt.keys():
        return {}
    bags = bags_of(compact(kjt))
    runs = zip(split_ids(bags, ids_per_key(bags.lengths, bags.strides)), lengths_by_key(bags))
    parts = [_seen_in(kjt, key, Bags(values, weights, rows)) for key, ((values, weights), rows) in enumerate(runs)]
    return dict(zip(kjt.keys(), parts))


@substitutes(KeyedJaggedTensor, "to_dict")
def to_dict(self: KeyedJaggedTensor, compute_offsets: bool = True) -> dict[str, JaggedTensor]:
    refuse_unexpanded(self)
    return {
        key: JaggedTensor(own.values(), own.weights_or_none(), lengths(own), offsets(own) if compute_offsets else None)
        for key, own in by_key(self).items()
    }


@substitutes(ComputeKJTToJTDict, "forward")
def compute_dict(self: ComputeKJTToJTDict, keyed_jagged_tensor: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
    return to_dict(keyed_jagged_tensor)


@substitutes(KeyedJaggedTensor, "split")
def split(self: KeyedJaggedTensor, segments: list[int]) -> list[KeyedJaggedTensor]:
    if list(segments) == [len(self.keys())]:
        return [self]
    return [expanded_like(self, part) if part.keys() else part for part in _split(compact(self), segments)]


def _split(kjt: KeyedJaggedTensor, segments: list[int]) -> list[KeyedJaggedTensor]:
    keys, bags = kjt.keys(), bags_of(kjt)
    bounds = list(itertools.accumulate([0, *segments]))
    bounds += [len(keys)] * (bounds[-1] < len(keys))  # keys that no segment takes

    def per_segment(counts: Tensor) -> Tensor:
        return offsets_of(counts).index_select(0, constant(bounds, counts)).diff()

    runs = split_ids(bags, per_segment(ids_per_key(bags.lengths, bags.strides)))
    spans = [slice(bounds[index], bounds[index + 1]) for index in range(len(segments))]
    if bags.strides is None:
        return [keyed(keys[span], Bags(*run, bags.lengths[span])) for span, run in zip(spans, runs)]
    return [
        keyed(keys[span], Bags(*run, rows, bags.strides[span], None if bags.inverse is None else bags.inverse[span]))
        for span, run, rows in zip(spans, runs, split_runs(bags.lengths, per_segment(bags.strides)))
    ]


def _joined(tensors: Sequence[Tensor | None], what: str) -> Tensor | None:
    present = [tensor for tensor in tensors if tensor is not None]
    if present and len(present) != len(tensors):
        raise ValueError(f"cannot join jagged tensors with {what} and without")
    return torch.cat(present) if present else None


@substitutes(KeyedJaggedTensor, "concat")
def concat(kjt_list: list[KeyedJaggedTensor]) -> KeyedJaggedTensor:
    given = [kjt for kjt in kjt_list if kjt.keys()] or kjt_list[:1]
    are_expansions = all(compact(kjt) is not kjt for kjt in given)
    parts = [bags_of(compact(kjt) if are_expansions else kjt) for kjt in given]
    joined = Bags(
        values=torch.cat([part.values for part in parts]),
        weights=_joined([part.weights for part in parts], "weights"),
        lengths=torch.cat([part.lengths for part in parts]),
        strides=_joined([part.strides for part in parts], "strides"),
        inverse=_joined([part.inverse for part in parts], "inverse"),
    )
    result = keyed([key for kjt in kjt_list for key in kjt.keys()], joined)
    return expanded_like(given[0], result) if are_expansions else result


@substitutes(KeyedJaggedTensor, "from_jt_dict")
def from_jt_dict(jt_dict: dict[str, JaggedTensor], force_variable_stride: bool = False) -> KeyedJaggedTensor:
    parts = list(jt_dict.values())
    rows = [flat_lengths(part) for part in parts]
    same = [own.shape[0] == rows[0].shape[0] for own in rows]
    even = all(bool(equal) if torch.jit.is_tracing() else statically_known_true(equal) for equal in same)
    strides = None
    if force_variable_stride or not even:
        strides = torch.stack([torch.ones_like(own).sum(dtype=torch.int32) for own in rows])
    values, weights = [part.values() for part in parts], [part.weights_or_none() for part in parts]
    return keyed(list(jt_dict), Bags(torch.cat(values), _joined(weights, "weights"), torch.cat(rows), strides))


@substitutes(sharded_embedding, "pad_vbe_kjt_lengths")
def pad_vbe_kjt_lengths(features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    bags = bags_of(features)
    rows = bags.lengths if bags.strides is None else ops.pad_vbe(bags.lengths, bags.strides, None)
    return keyed(features.keys(), Bags(bags.values, None, rows))


def _padded(values: Tensor, rows: Tensor, width: int | Tensor | None, padding: float) -> Tensor:
    if not isinstance(width, Tensor):
        return ops.to_padded(values, rows, width, float(padding))
    # Under torch.jit.trace a size is a tensor, which an operator's integer argument would fix.
    longest = ops.to_padded(values, rows, None, float(padding))
    return torch.nn.functional.pad(longest, [0, 0] * (values.dim() - 1) + [0, width - longest.shape[1]], value=padding)


@substitutes(JaggedTensor, "to_padded_dense")
def to_padded_dense(self: JaggedTensor, desired_length: int | None = None, padding_value: float = 0.0) -> Tensor:
    return _padded(self.values(), flat_lengths(self), desired_length, padding_value)


@substitutes(JaggedTensor, "to_padded_dense_weights")
def to_padded_dense_weights(
    self: JaggedTensor, desired_length: int | None = None, padding_value: float = 0.0
) -> Tensor | None:
    weights = self.weights_or_none()
    return None if weights is None else _padded(weights, flat_lengths(self), desired_length, padding_value)


@substitutes(KeyedTensor, "regroup")
def regroup(keyed_tensors: list[KeyedTensor], groups: list[list[str]]) -> list[Tensor]:
    holder = {key: tensor for tensor in keyed_tensors for key in tensor.keys()}
    return [torch.cat([holder[key][key] for key in group], keyed_tensors[0].key_dim()) for group in groups]


@substitutes(KTRegroupAsDict, "forward")
def regroup_as_dict(self: KTRegroupAsDict, keyed_tensors: list[KeyedTensor]) -> dict[str, Tensor]:
    groups = regroup(keyed_tensors, self._groups)
    if self._emb_dtype is not None:
        groups = [group.to(data_type_to_dtype(self._emb_dtype)) for group in groups]
    return dict(zip(self._keys, groups))
