"""Requests for the test models, built bag by bag from Python lists."""

import random
from dataclasses import dataclass

import torch
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor

KEYS, ROWS, WIDTH = ("user", "item", "tags"), 30, 6


def kjt_of(bags, *, weights=None, inverse=None, dtype=torch.int64):
    """`bags` and `weights` map each key to a list of lists, and `inverse` each key to a list."""
    variable = {}
    if inverse is not None:
        variable = {
            "stride_per_key_per_rank": [[len(rows)] for rows in bags.values()],
            "inverse_indices": (list(inverse), torch.tensor(list(inverse.values()))),
        }
    return KeyedJaggedTensor(
        keys=list(bags),
        values=torch.tensor([id for rows in bags.values() for bag in rows for id in bag], dtype=dtype),
        lengths=torch.tensor([len(bag) for rows in bags.values() for bag in rows], dtype=dtype),
        weights=weights and torch.tensor([w for key in bags for bag in weights[key] for w in bag], dtype=torch.float32),
        **variable,
    )


@dataclass(frozen=True)
class Requests:
    """Draws (dense, kjt) for a model."""

    keys: tuple = KEYS
    weighted: bool = False
    vbe: bool = False
    dtype: torch.dtype = torch.int64
    rows: int = ROWS

    def draw(self, batch, seed=0, longest=4, empty=(), expand=False):
        """With `expand`, the ordinary batch that the variable one stands for."""
        rng = random.Random(seed)
        strides = {key: rng.randint(1, batch) if self.vbe else batch for key in self.keys}
        sizes = {key: [0 if key in empty else rng.randint(0, longest) for _ in range(n)] for key, n in strides.items()}
        bags = {key: [[rng.randrange(self.rows) for _ in range(n)] for n in sizes[key]] for key in self.keys}
        weights = {key: [[rng.random() for _ in bag] for bag in bags[key]] for key in self.keys}
        inverse = {key: [rng.randrange(strides[key]) for _ in range(batch)] for key in sorted(self.keys)}
        if self.vbe and expand:
            bags, weights = ({key: [each[key][at] for at in inverse[key]] for key in each} for each in (bags, weights))
        dense = torch.randn(batch, WIDTH, generator=torch.Generator().manual_seed(seed))
        weights, inverse = weights if self.weighted else None, inverse if self.vbe and not expand else None
        return dense, kjt_of(bags, weights=weights, inverse=inverse, dtype=self.dtype)

    def example(self):
        return self.draw(5)

    def edges(self, expand=False):
        """The batches that tracing tends to get wrong."""
        shapes = [
            {"batch": 5, "seed": 1},
            {"batch": 1, "seed": 2},
            {"batch": 3, "seed": 3, "empty": self.keys[1:2]},
            {"batch": 2, "seed": 4, "empty": self.keys},
            {"batch": 4, "seed": 5, "longest": 19},
            {"batch": 150, "seed": 6},
        ]
        return [self.draw(**shape, expand=expand) for shape in shapes]


def contents(result):
    """A result with TorchRec's containers opened up, for torch.testing.assert_close."""
    if isinstance(result, KeyedTensor):
        return {key: result[key] for key in result.keys()}
    if isinstance(result, KeyedJaggedTensor):
        return {f"{at} {key}": contents(result[key]) for at, key in enumerate(result.keys())}
    if isinstance(result, JaggedTensor):
        return result.values(), result.lengths(), result.weights_or_none()
    if isinstance(result, dict):
        return {key: contents(entry) for key, entry in result.items()}
    return [contents(entry) for entry in result] if isinstance(result, tuple | list) else result


def assert_same(got, want, rtol=1e-4, atol=1e-5):
    torch.testing.assert_close(contents(got), contents(want), rtol=rtol, atol=atol)


def columns_of(dense, kjt):
    """An ordinary batch as a request by column, in lists."""
    columns = {"dense": dense.tolist()}
    for key in reversed(kjt.keys()):
        columns[key] = [bag.tolist() for bag in kjt[key].to_dense()]
        if kjt.weights_or_none() is not None:
            columns[f"{key}.weights"] = [bag.tolist() for bag in kjt[key].to_dense_weights()]
    return columns
