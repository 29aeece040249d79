"""FBGEMM's operators that reorder the columns of pooled embeddings."""

import torch
from torch import Tensor

from recexport.decomps.fbgemm.checks import checked_index, checked_offsets, lengths_between, locate, read
from recexport.decomps.registry import decomposes
from recexport.ops.checks import require
from recexport.ops.fbgemm.fakes import group_widths, key_spans, unsupported
from recexport.ops.segments import constant, offsets_of, segment_positions


@decomposes(
    "fbgemm.permute_pooled_embs",
    "fbgemm.permute_pooled_embs_auto_grad",
    "fbgemm.permute_pooled_embs_split",
    "fbgemm.permute_pooled_embs_auto_grad_split",
)
def permute_pooled(pooled: Tensor, offsets: Tensor, permute: Tensor, new_offsets: Tensor, inverse: Tensor) -> Tensor:
    total = pooled.shape[1]
    widths = lengths_between(checked_offsets(offsets.to(pooled.device), total))
    permute = checked_index(permute.to(pooled.device), widths.shape[0])
    require(read(widths, permute).sum() == total, "a permutation of features does not cover all columns")
    return pooled.index_select(1, segment_positions(widths, permute, total).clamp(0, total - 1))


@decomposes("fbgemm.kt_regroup_arguments")
def regroup_arguments(
    like: Tensor, keys: list[list[str]], lengths: list[list[int]], groups: list[list[str]]
) -> tuple[Tensor | list[int], ...]:
    """Each move is: input, output, first column in each, width, and a link to the next move of the same key."""
    spans, count = key_spans(keys, lengths), sum(map(len, groups))
    moves: list[list[int]] = []
    last: dict[str, list[int]] = {}
    for output, group in enumerate(groups):
        column = 0
        for key in group:
            tensor, first, width = spans[key]
            # Links are negative from a key's second move on, and the last one points past the end.
            move = [tensor, output, first, column, width, -count if key in last else 0]
            if key in last:
                last[key][-1] = -len(moves) if last[key][-1] else len(moves)
            moves.append(move)
            last[key], column = move, column + width
    widths = group_widths(keys, lengths, groups)
    tables = [field for move in moves for field in move], [sum(each) for each in lengths], widths
    flat_moves, in_widths, out_widths = (constant(table, like, torch.int32) for table in tables)
    return flat_moves.view(count, -1), in_widths, out_widths, widths


@decomposes("fbgemm.permute_multi_embedding", "fbgemm.permute_multi_embedding_function")
def permute_multi_embedding(
    pooled: list[Tensor], moves: Tensor, in_widths: Tensor, out_widths: Tensor, widths: list[int], reverse: bool = False
) -> list[Tensor]:
    if reverse:
        raise unsupported("permute_multi_embedding_function", "reverse=True", "That is the operator's backward.")
    whole = torch.cat(pooled, 1)
    source, target, source_column, target_column, width = moves.to(whole.device).long().unbind(1)[:5]
    in_starts, out_starts = (offsets_of(each.to(whole.device)) for each in (in_widths, out_widths))
    move, position = locate(offsets_of(width), sum(widths))
    sources = checked_index(read(read(in_starts, source) + source_column, move) + position, whole.shape[1])
    targets = checked_index(read(read(out_starts, target) + target_column, move) + position, sum(widths))
    columns = torch.zeros_like(sources).scatter(0, targets, sources)
    return [whole.index_select(1, part) for part in columns.split(widths)]


@decomposes("fbgemm.regroup_keyed_tensor")
def regroup_keyed_tensor(
    pooled: list[Tensor], keys: list[list[str]], lengths: list[list[int]], groups: list[list[str]]
) -> list[Tensor]:
    spans = key_spans(keys, lengths)

    def columns(key: str) -> Tensor:
        tensor, first, width = spans[key]
        return pooled[tensor].narrow(1, first, width)

    return [torch.cat([columns(key) for key in group], 1) for group in groups]
