"""FBGEMM's inference lookup and its bounds check, for those who call the operators themselves.

The lookup is told each feature's format and width only in tensors. So every id's bytes are decoded in each format that
the tables have, and the right result is picked. `recexport::pooled_lookup` knows its layout, and is much faster.
"""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from recexport.decomps.fbgemm.checks import checked_offsets, feature_of_each, lengths_between, locate, read
from recexport.decomps.jagged import partition
from recexport.decomps.registry import decomposes
from recexport.ops.checks import require
from recexport.ops.fbgemm.fakes import LOOKUP, POOLINGS, integer_output, unsupported
from recexport.ops.segments import constant
from recexport.ops.tables.formats import BY_FBGEMM_CODE, FORMATS, Float, Format

_PRUNED = -1
_MANAGED, _MANAGED_CACHING = 1, 2
_FATAL, _WARNING, _IGNORE = 0, 1, 2


def _pitches(formats: Tensor, dims: Tensor, alignment: int) -> Tensor:
    known = [BY_FBGEMM_CODE.get(code) for code in range(max(BY_FBGEMM_CODE) + 1)]
    bits = read(constant([format.bits if format else 0 for format in known], dims), formats)
    header = read(constant([format.scale_bias_bytes if format else 0 for format in known], dims), formats)
    return (((dims * bits + 7) // 8 + header + alignment - 1) // alignment * alignment).clamp(min=1)


def _room(starts: Tensor, managed: Tensor, sizes: tuple[int, int]) -> Tensor:
    """The bytes from each table's start to the next one's. The operator is told no row counts."""
    ends = torch.where(managed, sizes[1], torch.zeros_like(starts) + sizes[0])
    later = (starts > starts[:, None]) & (managed == managed[:, None])
    return torch.where(later, starts, ends[:, None]).amin(1) - starts


def _decoded(data: Tensor, formats: Tensor, widths: dict[Format, int]) -> Tensor:
    """[ids, widest dim]. The columns beyond a row's own width are undefined."""
    widest = max(widths.values())
    rows = data.new_zeros(data.shape[0], widest, dtype=torch.float32)
    for format, dim in widths.items():
        assert format.fbgemm_code is not None
        values = torch.nn.functional.pad(format.decode(data, dim), (0, widest - dim))
        rows = torch.where((formats == format.fbgemm_code)[:, None], values, rows)
    return rows


def _pooled(rows: Tensor, offsets: Tensor, mean: bool, dim_offsets: Tensor, total_dim: int) -> Tensor:
    features, widest = dim_offsets.shape[0] - 1, rows.shape[1]
    bag = locate(offsets, rows.shape[0])[0]
    sums = rows.new_zeros(offsets.shape[0], widest).scatter_add(0, bag[:, None].expand(-1, widest), rows)
    if mean:
        sums = sums / torch.nn.functional.pad(lengths_between(offsets), (0, 1)).clamp(min=1)[:, None]
    batch = (offsets.shape[0] - 1) // features
    feature, column = locate(dim_offsets, total_dim)
    return read(sums.flatten(), (feature * batch + torch.arange(batch, device=rows.device)[:, None]) * widest + column)


@decomposes(f"fbgemm.{LOOKUP}")
def lookup(
    storage: Tensor,
    managed_storage: Tensor,
    placements: Tensor,
    starts: Tensor,
    formats: Tensor,
    dim_offsets: Tensor,
    total_dim: int,
    int2_dim: int,
    int4_dim: int,
    int8_dim: int,
    fp16_dim: int,
    fp32_dim: int,
    ids: Tensor,
    offsets: Tensor,
    pooling: int,
    weights: Tensor | None,
    output: int = 1,
    cache: Tensor | None = None,  # holds only copies of managed rows
    cache_locations: Tensor | None = None,
    row_alignment: int | None = None,
    fp8_dim: int | None = 0,
    exponent_bits: int | None = -1,
    exponent_bias: int | None = -1,
) -> Tensor:
    if not isinstance(output_format := BY_FBGEMM_CODE[output], Float):
        raise integer_output(output_format)
    dims = {"int2": int2_dim, "int4": int4_dim, "int8": int8_dim, "fp8": fp8_dim, "fp16": fp16_dim, "fp32": fp32_dim}
    widths = {
        FORMATS[name].with_exponent(exponent_bits or 0, exponent_bias or 0): dim for name, dim in dims.items() if dim
    }
    alignment = row_alignment or (1 if ids.device.type == "cpu" else 16)

    formats, managed = formats.long(), (placements == _MANAGED) | (placements == _MANAGED_CACHING)
    pitches = _pitches(formats, lengths_between(dim_offsets.long()), alignment)
    limits = _room(starts, managed, (storage.shape[0], managed_storage.shape[0])) // pitches
    feature = feature_of_each(offsets, starts.shape[0], ids.shape[0])
    present = (ids >= 0) & (ids < read(limits, feature))
    require(present | (ids == _PRUNED), "an id is outside its table")

    row_bytes = max(format.row_bytes(dim) for format, dim in widths.items())
    first = read(starts, feature) + torch.where(present, ids, 0) * read(pitches, feature)
    index = first[:, None] + torch.arange(row_bytes, device=ids.device)
    data = read(storage, index)
    if managed_storage.shape[0]:
        data = torch.where(read(managed, feature)[:, None], read(managed_storage, index), data)
    rows = torch.where(present[:, None], _decoded(data, read(formats, feature), widths), 0.0)

    if POOLINGS[pooling] != "none":
        # FBGEMM treats an empty tensor of weights as no weights.
        if weights is not None and not statically_known_true(weights.shape[0] == 0):
            rows = rows * weights[:, None]
        rows = _pooled(rows, offsets, POOLINGS[pooling] == "mean", dim_offsets, total_dim)
    return rows.to(output_format.dtype)


@decomposes("fbgemm.bounds_check_indices")
def bounds_check_indices(
    rows: Tensor,
    ids: Tensor,
    offsets: Tensor,
    mode: int,
    warnings: Tensor,
    weights: Tensor | None = None,
    first_bags: Tensor | None = None,
    *_: object,
) -> None:
    """Bad ids become row 0, as in FBGEMM. Bad offsets, which it would silently clamp, are refused."""
    if mode not in (_FATAL, _WARNING, _IGNORE):
        raise unsupported("bounds_check_indices", f"bounds_check_mode={mode}")
    count = ids.shape[0]
    partition(lengths_between(offsets), count, "the lengths between offsets")
    if first_bags is None:
        feature = feature_of_each(offsets, rows.shape[0], count)
    else:
        feature = locate(read(offsets, checked_offsets(first_bags, offsets.shape[0] - 1)), count)[0]
    bad = (ids < _PRUNED) | (ids >= read(rows, feature))
    if mode == _FATAL:
        require(~bad, "an id is outside its table")
    if mode == _WARNING:
        warnings.copy_(bad.sum().expand_as(warnings))
    ids.copy_(torch.where(bad, 0, ids))
