"""Models whose sizes depend on their inputs, as functions of a `Layers`, [n, 4] floats and [n] ids below 3."""

import math

import torch
from torch import nn
from torch._higher_order_ops import map as for_each_row
from torch._higher_order_ops import scan, while_loop
from torch.nn import functional as F


class Layers(nn.Module):
    """The results of several of the functions below."""

    def __init__(self, *functions):
        super().__init__()
        self.functions, self.gate = functions, nn.Linear(4, 3)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4)) for _ in range(3))

    def forward(self, x, ids):
        return [function(self, x, ids) for function in self.functions]


def batch(size):
    return torch.randn(size, 4), torch.randint(3, (size,))


def batches():
    """With some in which a mask keeps nothing, or everything."""
    yield from map(batch, (1, 2, 7, 40))
    for size, sign in ((1, 1), (1, -1), (5, 1), (5, -1)):
        yield sign * (torch.rand(size, 4) + 0.1), torch.full((size,), 1 - sign)


def written(x, index, values, accumulate=False):
    x = x.clone()
    if accumulate:
        x[index] += values
    else:
        x[index] = values
    return x


def reshaped_to_the_batch(m, x, ids):
    return x[F.one_hot(ids, 4).bool()] + x[:, 0]


MASKS = {
    "rows": lambda m, x, ids: x[ids > 0],
    "elements": lambda m, x, ids: x[x > 0],
    "columns": lambda m, x, ids: x[:, x[0] > 0],
    "inner": lambda m, x, ids: x.t()[:, ids > 0].sum(1),
    "two_of_three": lambda m, x, ids: x.view(-1, 2, 2)[x[:, :2] > 0],
    "with_an_integer": lambda m, x, ids: x[ids > 0, 2],
    "with_indices": lambda m, x, ids: x[(mask := ids > 0), ids[mask]],
    "twice": lambda m, x, ids: (y := x[ids > 0])[y[:, 0] > 0],
    "one_in_each_row": reshaped_to_the_batch,
    "masked_select": lambda m, x, ids: x.masked_select((ids > 0)[:, None]),
    "broadcast": lambda m, x, ids: x[0].masked_select(x > 0),
    "where": lambda m, x, ids: torch.where(x > 0),
    "as_tuple": lambda m, x, ids: x[ids.nonzero(as_tuple=True)],
    "static": lambda m, x, ids: torch.nonzero_static(x > 0, size=6, fill_value=-7),
    "argwhere": lambda m, x, ids: torch.argwhere(x.view(-1, 2, 2) > 0),
    "median": lambda m, x, ids: (x[x > 0].median(), ids[ids > 0].median(), ids[ids > 0].int().nanmedian()),
    "softmax": lambda m, x, ids: x[ids > 0].softmax(0),
}
WRITES = {
    "a_number": lambda m, x, ids: written(x, x > 0, 2.0),
    "one_row": lambda m, x, ids: written(x, ids > 0, x[0]),
    "added": lambda m, x, ids: written(x, ids > 0, m.experts[0](x[ids > 0]), accumulate=True),
    "each_element": lambda m, x, ids: written(x, x > 0, x[x > 0].log()),
    "some_columns": lambda m, x, ids: written(x, (slice(None), x[0] > 0), -x[:, x[0] > 0]),
    "one_column": lambda m, x, ids: written(x, (ids > 0, 1), x[ids > 0, 0]),
    "accumulated": lambda m, x, ids: x.index_put([ids > 0], x[ids > 0], accumulate=True),
    "integers": lambda m, x, ids: written(ids, ids > 0, torch.arange(ids[ids > 0].shape[0])),
}
GROUPS = {
    "unique": lambda m, x, ids: torch.unique(x.round(), return_inverse=True, return_counts=True),
    "counts_alone": lambda m, x, ids: torch.unique(x.round(), return_counts=True),
    "consecutive_counts": lambda m, x, ids: torch.unique_consecutive(x.sign(), return_counts=True),
    "of_a_selection": lambda m, x, ids: torch.unique(ids[ids > 0], return_inverse=True, return_counts=True),
    "unique_rows": lambda m, x, ids: torch.unique(x.sign(), dim=0, return_inverse=True, return_counts=True),
    "unique_columns": lambda m, x, ids: torch.unique((x > 0).long(), dim=1, return_counts=True),
    "consecutive": lambda m, x, ids: torch.unique_consecutive(ids, return_inverse=True, return_counts=True),
    "consecutive_rows": lambda m, x, ids: torch.unique_consecutive(x[:, :2] > 0, dim=0, return_counts=True),
    "consecutive_columns": lambda m, x, ids: torch.unique_consecutive(x > 0, dim=-1),
    "bincount": lambda m, x, ids: torch.bincount(ids[ids > 0]),
    "weighted": lambda m, x, ids: torch.bincount(ids, x[:, 0], minlength=2),
    "isin": lambda m, x, ids: torch.isin((x * 2).long(), ids[ids > 0]),
    "not_in_floats": lambda m, x, ids: torch.isin(x.round().log(), x[:, 0].round().log(), invert=True),
    "repeated": lambda m, x, ids: x.repeat_interleave(ids, dim=0),
    "repeated_alike": lambda m, x, ids: x.repeat_interleave(ids[0]),
    "classes": lambda m, x, ids: F.one_hot(ids),
}


def count(ids):
    return (ids > 0).sum().item()


NUMBERS = {
    "slice": lambda m, x, ids: (x[: count(ids)], x[count(ids) :]),
    "narrow": lambda m, x, ids: x.narrow(1, ids[0].item(), 2),
    "arange": lambda m, x, ids: torch.arange(ids.max().item() + 1),
    "topk": lambda m, x, ids: x.topk(ids[0].item() + 1).values,
    "split": lambda m, x, ids: x.split(F.one_hot(ids, 3).sum(0).tolist()),
    "float_item": lambda m, x, ids: x / (x.abs().max().item() + 1),
    "bool_item": lambda m, x, ids: x * torch.sym_ite((x.sum() > 0).item(), 2, 3),
    "of_a_size": lambda m, x, ids: x * x.shape[0] ** -0.5 + 1 / x.shape[0],
    "square_root": lambda m, x, ids: x / torch.sym_sqrt(x.shape[0]),
    "fraction": lambda m, x, ids: x.new_ones(torch.sym_int(x.shape[0] * 0.7)),
    "ceiling": lambda m, x, ids: x.new_ones(math.ceil(x.shape[0] / 3), 2 ** (x.shape[0] % 3)),
    "rounded": lambda m, x, ids: x + round(x.shape[0] / 2) + (x.shape[0] >> 1),
    "comparison": lambda m, x, ids: x + torch.scalar_tensor(x.shape[0] / 2 > 2),
    "weight_of_a_mean": lambda m, x, ids: torch.lerp(x, x * 2, x[0, 0].item()),
    "filled": lambda m, x, ids: torch.full_like(x, x.mean().item()).clamp(max=x[0, 0].item()),
    "mean_of_a_selection": lambda m, x, ids: (y := x[ids > 0]).sum(0) / (y.shape[0] + 1e-6),
}


def by_domain(m, x, ids):
    out = torch.zeros_like(x)
    for number, expert in enumerate(m.experts):
        out[ids == number] = expert(x[ids == number])
    return out


def mixtral(m, x, ids):
    weights, chosen = m.gate(x).softmax(1).topk(2, dim=-1)
    weights, out = weights / weights.sum(-1, keepdim=True), torch.zeros_like(x)
    masks = F.one_hot(chosen, 3).permute(2, 1, 0)
    for number, expert in enumerate(m.experts):
        rank, rows = torch.where(masks[number])
        out.index_add_(0, rows, expert(x[None, rows].reshape(-1, 4)) * weights[rows, rank, None])
    return out


def switch(m, x, ids):
    tokens = torch.stack([x, x.flip(1)], 1)
    probabilities = m.gate(tokens).softmax(-1)
    routed = F.one_hot(probabilities.argmax(-1), 3)
    routed, out = (routed * (routed.cumsum(-2) <= 1)).bool(), tokens.clone()
    for number, expert in enumerate(m.experts):
        out[routed[:, :, number]] = expert(tokens[routed[:, :, number]]).to(out.dtype)
    return probabilities.max(-1).values[..., None] * out


def deepseek(m, x, ids):
    weights, chosen = m.gate(x).sigmoid().topk(2, dim=-1, sorted=False)
    counts = chosen.new_zeros(chosen.shape[0], 3).scatter_(1, chosen, 1).sum(0)
    order = chosen.view(-1).argsort()
    tokens, outputs, start = x[order // 2], [], 0
    for expert, size in zip(m.experts, counts.tolist()):
        outputs.append(expert(tokens[start : start + size]))
        start += size
    outputs = torch.cat(outputs)
    restored = torch.empty_like(outputs)
    restored[order] = outputs
    return restored.view(*chosen.shape, -1).mul_(weights.unsqueeze(-1)).sum(1)


def sorted_by_expert(m, x, ids):
    order, counts = ids.argsort(), torch.bincount(ids, minlength=3)
    parts = x[order].split(counts[:3].tolist())
    return torch.cat([expert(part) for expert, part in zip(m.experts, parts)])[order.argsort()]


EXPERTS = {each.__name__: each for each in (by_domain, mixtral, switch, deepseek, sorted_by_expert)}


def refined(m, x, ids):
    """As many times as the largest id says, which may be never."""
    return while_loop(lambda at, y: at < ids.max(), lambda at, y: (at + 1, m.experts[0](y)), (ids.new_zeros(()), x))


LOOPS = {
    "while_loop": refined,
    "map": lambda m, x, ids: for_each_row(lambda row: m.gate(row).cumsum(0), x),
    "scan_of_samples": lambda m, x, ids: scan(lambda y, row: ((y / 2 + row).tanh(), y + row), torch.zeros(4), x),
}
