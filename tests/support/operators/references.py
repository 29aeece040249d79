"""What operators should return, worked out bag by bag. They share no code with the operators."""

import itertools

import torch

from recexport.ops.tables.layout import parse


def _bags(values, lengths):
    return list(values.split(lengths.flatten().tolist()))


def _bags_by_key(values, lengths, strides):
    bags = iter(_bags(values, lengths))
    counts = [lengths.shape[1]] * lengths.shape[0] if strides is None else strides.tolist()
    return [list(itertools.islice(bags, count)) for count in counts]


def checked_lengths(values, lengths, strides, inverse, keys):
    return lengths


def split_by_lengths(values, lengths):
    return _bags(values, lengths)


def segment_index(values, lengths, indices):
    bags = _bags(torch.arange(len(values)), lengths)
    return torch.cat([bags[index] for index in indices])


def to_padded(values, lengths, width, padding):
    width = int(lengths.max()) if width is None else width
    padded = torch.full((len(lengths), width, *values.shape[1:]), padding).to(values.dtype)
    for row, bag in zip(padded, _bags(values, lengths)):
        row[: len(bag)] = bag[:width]
    return padded


def pad_vbe(lengths, strides, inverse):
    return to_padded(lengths, strides, None if inverse is None else inverse.shape[1], 0)


def expand_vbe(values, lengths, strides, inverse):
    by_key = _bags_by_key(torch.arange(len(values)), lengths, strides)
    bags = [own[row] for own, rows in zip(by_key, inverse) for row in rows]
    return torch.cat(bags), torch.tensor([len(bag) for bag in bags], dtype=lengths.dtype).view(inverse.shape)


def _matrix(storage, table):
    stored = storage[table.shards[0].storage]
    if table.format == "fp32":
        return stored[table.shards[0].offset // stored.shape[1] :][: table.rows]
    scale, bias = stored[:, :4].contiguous().view(torch.float16).float().split(1, 1)
    return torch.stack([stored[:, 4:] % 16, stored[:, 4:] // 16], 2).flatten(1) * scale + bias


def pooled_lookup(storage, layout, ids, lengths, weights, strides, inverse):
    layout, columns = parse(layout), []
    by_key = _bags_by_key(torch.arange(len(ids)), lengths, strides)
    for feature in layout.features:
        table, pooled = layout.tables[feature.table], []
        for bag in by_key[feature.key]:
            kept = [at for at in bag.tolist() if int(ids[at]) != table.padding_id]
            rows = _matrix(storage, table)[ids[kept]] * (1 if weights is None else weights[kept, None])
            reduce = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[feature.pooling if kept else "sum"]
            pooled.append(reduce(rows, 0))
        columns.append(torch.stack(pooled if inverse is None else [pooled[row] for row in inverse[feature.key]]))
    return torch.cat(columns, 1)


def sequence_lookup(storage, layout, ids, lengths, strides):
    layout, by_key = parse(layout), _bags_by_key(ids, lengths, strides)
    return [_matrix(storage, layout.tables[f.table])[torch.cat(by_key[f.key])] for f in layout.features]


def row_lookup(storage, layout, ids):
    layout = parse(layout)
    return _matrix(storage, layout.tables[layout.features[0].table])[ids]


def pad_by_offsets(values, offsets, width, padding):
    return to_padded(values[offsets[0] : offsets[-1]], offsets.diff(), width, padding)


def unpad_by_offsets(dense, offsets, count):
    values = dense.new_zeros(count, *dense.shape[2:])
    for run, start, end in zip(dense, offsets, offsets[1:]):
        kept = run[: end - start]
        values[start : start + len(kept)] = kept
    return values


def _bags_by_sample(ids, lengths, strides, inverse, key):
    own = _bags_by_key(ids, lengths, strides)[key]
    return own if inverse is None else [own[row] for row in inverse[key]]


def key_lengths(ids, lengths, strides, inverse, key):
    return torch.tensor(list(map(len, _bags_by_sample(ids, lengths, strides, inverse, key))), dtype=lengths.dtype)


def distinct_samples(inverse, keys):
    columns = inverse[keys].t().tolist()
    groups = list(dict.fromkeys(map(tuple, columns)))
    return inverse[:, [columns.index(list(group)) for group in groups]], torch.tensor(
        [groups.index(tuple(own)) for own in columns]
    )


def single_lookup(storage, layout, ids, lengths, strides, inverse, feature):
    layout = parse(layout)
    bags = _bags_by_sample(ids, lengths, strides, inverse, layout.features[feature].key)
    return _matrix(storage, layout.tables[layout.features[feature].table])[torch.cat(bags)]


def padded_lookup(storage, layout, *rest):
    *batch, feature, width, padding = rest
    lengths = key_lengths(*batch, parse(layout).features[feature].key)
    return to_padded(single_lookup(storage, layout, *batch, feature), lengths, width, padding)


def joined_lookup(*given):
    *lookup, features, width, padding = given
    return torch.cat([padded_lookup(*lookup, feature, width, padding) for feature in features], -1)


def lookup_backward(kernel, grads, storage, layout, batch, wanted):
    ids, lengths, weights, strides, inverse = batch
    first, second, weights = leaves = [tensor.clone().requires_grad_() for tensor in (*storage[:2], weights)]
    pooled = pooled_lookup([first, second, storage[2]], layout, ids, lengths, weights, strides, inverse)
    return list(torch.autograd.grad(pooled, leaves, grads))


def permute_2d(permute, lengths, values, weights):
    def permuted(tensor):
        return torch.cat([_bags(tensor, lengths.sum(1))[key] for key in permute])

    return lengths[permute], permuted(values), permuted(weights)


def keyed_jagged_index_select_dim1(values, lengths, offsets, indices, batch, weights):
    lengths = lengths.view(-1, batch)

    def selected(tensor):
        return torch.cat([own[index] for own in _bags_by_key(tensor, lengths, None) for index in indices])

    return [selected(values), lengths[:, indices].flatten(), *([] if weights is None else [selected(weights)])]


def jagged_unique_indices(bases, groups, offsets, ids):
    batch, lengths, unique, inverse = (len(offsets) - 1) // (len(bases) - 1), [], [], []
    for first, end in itertools.pairwise(groups.tolist()):
        distinct, where = torch.unique(ids[offsets[first * batch] : offsets[end * batch]], return_inverse=True)
        inverse.append(where + sum(map(len, unique)))
        unique.append(distinct)
        bags = (end - first) * batch
        lengths += [len(distinct[bag::bags]) for bag in range(bags)]
    new_offsets = offsets.new_tensor([0, *itertools.accumulate(lengths)])
    return offsets.new_tensor(lengths), new_offsets, torch.cat(unique), torch.cat(inverse)


def pruned_rows(ids, tables, mapping, bounds):
    rows = [id if bounds[t] == bounds[t + 1] else int(mapping[bounds[t] + id]) for id, t in zip(ids.tolist(), tables)]
    return ids.new_tensor(rows)
