"""Random models made of views, masks, products and reductions, in the many spellings that the passes rewrite."""

import contextlib
import random

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, settings
from torch import nn

LETTERS = "abcdefg"


def inputs(batch):
    generator = torch.Generator().manual_seed(batch)
    shapes = (batch, 4), (batch, 6, 4), (batch, 1, 4), (1, 4)
    floats = [torch.randn(shape, generator=generator) for shape in shapes]
    return *floats, torch.randint(8, (batch,), generator=generator)


def _einsum(rng, a, b):
    first, second = LETTERS[: a.dim()], ""
    for size, fresh in zip(b.shape, "uvwxyz"):
        alike = [letter for letter, own in zip(first, a.shape) if own == size and letter not in second]
        second += rng.choice(alike) if alike and (size > 6 or rng.random() < 0.8) else fresh
    result = [letter for letter in dict.fromkeys(first + second) if rng.random() < 0.7]
    rng.shuffle(result)
    return lambda m, a, b, n: torch.einsum(f"{first},{second}->{''.join(result)}", a, b)


def _mask(a, n):
    return (torch.arange(a.shape[1]) < n[:, None]).view(a.shape[0], a.shape[1], *[1] * (a.dim() - 2))


def _step(rng, a, b):
    """A function of the model, two earlier values and the lengths. It may not fit their shapes."""
    d, e = (rng.randrange(-a.dim(), a.dim()) for _ in range(2))
    order, keep, at = rng.sample(range(a.dim()), a.dim()), rng.random() < 0.5, rng.randrange(-2, 2)
    times, weights = [rng.choice([1, 1, 2, 6]) for _ in a.shape], rng.choice([(), (4,), (4, 4), (6, 4), (4, 6), (6, 1)])
    filler = rng.choice([0.0, 1.0, -1e9])
    return rng.choice(
        [
            lambda m, a, b, n: a.permute(order),
            lambda m, a, b, n: a.transpose(d, e).contiguous(),
            lambda m, a, b, n: a.unsqueeze(d),
            lambda m, a, b, n: a[..., None],
            lambda m, a, b, n: a.flatten(d, e),
            lambda m, a, b, n: a.unflatten(d, (2, -1)),
            lambda m, a, b, n: a.reshape(a.shape[0], -1, 2),
            lambda m, a, b, n: a.reshape(-1, a.shape[-1]),
            lambda m, a, b, n: a.repeat(times),
            lambda m, a, b, n: a.repeat_interleave(2, d),
            lambda m, a, b, n: a.expand_as(b),
            lambda m, a, b, n: a[:, None].expand(-1, 6, *a.shape[1:]),
            lambda m, a, b, n: a[:, at],
            lambda m, a, b, n: a[..., at:],
            lambda m, a, b, n: a[..., 1:2],
            lambda m, a, b, n: a[:, m.picks],
            lambda m, a, b, n: a.permute(order)[m.picks, m.picks.flip(0)],
            lambda m, a, b, n: a[:, m.picks, m.picks.flip(0)],
            lambda m, a, b, n: torch.cat(a.chunk(2, -1)[::-1], -1),
            lambda m, a, b, n: torch.cat([a, b], d),
            lambda m, a, b, n: torch.cat([a.expand_as(b), b, a - b], -1),
            lambda m, a, b, n: torch.stack([a, b, a], d),
            lambda m, a, b, n: F.pad(a, (1, at), value=0.5),
            lambda m, a, b, n: a + b,
            lambda m, a, b, n: a - b,
            lambda m, a, b, n: (a * b).sum(d, keep),
            lambda m, a, b, n: a * m.weight(*weights) + m.weight(*weights),
            lambda m, a, b, n: (a * m.weight(*weights)).sum(d, keep),
            lambda m, a, b, n: a * torch.ones_like(b) + torch.zeros_like(b),
            lambda m, a, b, n: a.clamp(min=0) + a**2,
            lambda m, a, b, n: F.softplus(a.clone()),
            lambda m, a, b, n: a.tanh(),
            lambda m, a, b, n: a.mean(d, keep),
            lambda m, a, b, n: a.max(d, keep)[0],
            lambda m, a, b, n: a.softmax(d),
            lambda m, a, b, n: F.layer_norm(a, a.shape[-1:], eps=0.1),
            lambda m, a, b, n: a @ b,
            lambda m, a, b, n: a @ b.mT,
            lambda m, a, b, n: a @ m.weight(*weights),
            lambda m, a, b, n: m.weight(*weights) @ a,
            lambda m, a, b, n: F.linear(a, m.weight(4, a.shape[-1]), m.weight(4)),
            lambda m, a, b, n: F.linear(a, m.weight(1, a.shape[-1])).relu(),
            lambda m, a, b, n: F.conv1d(a, m.weight(6, a.shape[1], 1)),
            _einsum(rng, a, b),
            _einsum(rng, a, b),
            lambda m, a, b, n: a * _mask(a, n),
            lambda m, a, b, n: (a * (1 - _mask(a, n).float())).sum(1),
            lambda m, a, b, n: a.masked_fill(~_mask(a, n), filler).tanh(),
            lambda m, a, b, n: torch.where(_mask(a, n), a, b),
            lambda m, a, b, n: (a.tanh() + (~_mask(a, n)) * -1e9).softmax(1),
        ]
    )


class RandomProgram(nn.Module):
    def __init__(self, seed, steps=10):
        super().__init__()
        torch.manual_seed(seed)
        self.register_buffer("picks", torch.tensor([1, -1, 0]))
        self.weights, self.steps = nn.ParameterDict(), []
        rng, pools = random.Random(seed), [list(inputs(batch)) for batch in (7, 1, 11)]
        lengths = [pool.pop() for pool in pools]
        while len(self.steps) < steps:
            count = len(pools[0])
            first, second = count - 1 if rng.random() < 0.6 else rng.randrange(count), rng.randrange(count)
            step, before = _step(rng, pools[0][first], pools[0][second]), set(self.weights)
            with contextlib.suppress(RuntimeError, IndexError, ValueError), torch.no_grad():
                made = [step(self, pool[first], pool[second], own) for pool, own in zip(pools, lengths)]
                # A weight must not be as large as the batch, nor a slice depend on its size.
                is_general = all(max(self.weights[name].shape, default=0) % 7 for name in set(self.weights) - before)
                scales = all(x == y == z or x * 11 == z * 7 == y * 77 for x, y, z in zip(*(own.shape for own in made)))
                if is_general and scales and 0 < made[0].dim() < 6 and 0 < made[2].numel() < 20_000:
                    self.steps.append((step, first, second))
                    for pool, own in zip(pools, made):
                        pool.append(own)
                    continue
            for name in set(self.weights) - before:
                del self.weights[name]

    def weight(self, *shape):
        name = "w" + "x".join(map(str, shape))
        if name not in self.weights:
            self.weights[name] = nn.Parameter(torch.randn(shape) / 2)
        return self.weights[name]

    def forward(self, *given):
        *pool, lengths = given
        for step, first, second in self.steps:
            pool.append(step(self, pool[first], pool[second], lengths))
        return pool[-1], pool[-2], pool[len(pool) // 2 + 1]


def examples(count):
    return settings(
        max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
