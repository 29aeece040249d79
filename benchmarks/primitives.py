"""Each of the native engine's primitives alone, against eager torch on one thread. The worst come first.

A case is a function whose parameters name its inputs. It is compiled once, and checked at each batch size. Products,
attention, recurrent layers and lookups of jagged batches are in bench.py's models.
"""

import argparse
import fnmatch
import inspect
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import fbgemm_gpu  # noqa: F401
import torch
from torch import Tensor, nn, special
from torch.nn import functional as F

import recexport

Case = Callable[..., Any]
fbgemm = torch.ops.fbgemm
BATCHES = (16, 1024)
INPUTS: dict[str, Callable[[int], Tensor]] = {
    **dict.fromkeys(("x", "y"), lambda n: torch.randn(n, 256)),
    "p": lambda n: torch.rand(n, 256) * 0.98 + 0.01,
    "few": lambda n: torch.rand(n, 16) * 0.98 + 0.01,
    "seq": lambda n: torch.randn(n, 20, 32),
    "image": lambda n: torch.randn(n, 4, 12, 12),
    "mask": lambda n: torch.rand(n, 256) < 0.5,
    **dict.fromkeys(("ids", "others"), lambda n: torch.randint(1, 256, (n, 64))),
    "label": lambda n: torch.randint(16, (n,)),
    "row": lambda n: torch.randint(n, (n,)),
    "offsets": lambda n: F.pad(torch.randint(20 * n, (n,)).sort().values, (1, 0)),
}
torch.manual_seed(0)
TABLE, CODES, FILTERS = torch.randn(256, 32), torch.randn(300, 256), torch.randn(8, 20, 3)
BOUNDS, WANTED, ORDER = torch.randn(100).sort().values, torch.randperm(256)[:100], torch.randperm(256)


def of_any(function: Case) -> Case:
    return lambda x: function(x)


def of_fractions(function: Case) -> Case:
    return lambda p: function(p)


def of_two(function: Case) -> Case:
    return lambda p, y: function(p, y)


def of_few(function: Case) -> Case:
    return lambda few: function(few)


def named(module: object, names: str, case: Callable[[Case], Case]) -> dict[str, Case]:
    return {name: case(getattr(module, name)) for name in names.split()}


FUNCTIONS: dict[str, Case] = {
    **named(torch, "neg abs relu exp sin cos sigmoid tanh erf sign reciprocal expm1 exp2 erfc tan atan", of_any),
    **named(torch, "sinh cosh asinh round floor ceil trunc frexp isnan nan_to_num", of_any),
    **named(F, "silu gelu leaky_relu elu softplus mish hardswish logsigmoid", of_any),
    **named(torch, "log sqrt rsqrt logit log1p log2 log10 erfinv asin acos atanh lgamma digamma", of_fractions),
    **named(torch, "add mul div maximum lt eq pow atan2 hypot copysign nextafter", of_two),
    **named(torch, "fmod remainder floor_divide logaddexp", of_two),
    **named(special, "erfcx ndtri log_ndtr i0e i1e bessel_j0 bessel_j1 bessel_y0 bessel_y1", of_few),
    **named(special, "scaled_modified_bessel_k0 scaled_modified_bessel_k1", of_few),
    "acosh": lambda p: (p + 1).acosh(),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "trunc_div": lambda x, p: x.div(p, rounding_mode="trunc"),
    "where": lambda mask, x, y: x.where(mask, y),
    "masked_fill": lambda x, mask: x.masked_fill(mask, 0),
    "addcmul": lambda x, y, p: x.addcmul(y, p),
    "clamp": lambda x: x.clamp(-1, 1),
    "zeta": lambda few: special.zeta(few + 2, few),
    "igamma": lambda few: few.igamma(few * 2),
}
TILES: dict[str, Case] = {
    "sum": lambda x: x.sum(1),
    "sum_middle": lambda seq: seq.sum(1),
    "amax": lambda x: x.amax(1),
    "sum_product": lambda x, y: (x * y).sum(1),
    "softmax": lambda x: x.softmax(1),
    "softmax_middle": lambda seq: seq.softmax(1),
    "layer_norm": lambda seq: F.layer_norm(seq, [32]),
    "largest": lambda seq: seq.topk(3, 1).values,
    "transpose": lambda seq: seq.mT.contiguous(),
    "cat": lambda x, y: torch.cat([x, y], 1),
    "pick": lambda x: x[:, ORDER],
    "embedding": lambda ids: F.embedding(ids, TABLE),
    "embedding_bag": lambda ids: F.embedding_bag(ids, TABLE, mode="sum"),
}
WHOLE_TENSORS: dict[str, Case] = {
    "arange": lambda x: torch.arange(x.numel()),
    "full": lambda x: torch.full_like(x, 3, dtype=torch.int64),
    "assertion": lambda ids: torch._assert_async((ids > 0).all(), "an id is not positive") or ids + 1,
    "reinterpret": lambda x: x.view(torch.int32) & 255,
    "rand": lambda x: torch.rand_like(x),
    "randn": lambda x: torch.randn_like(x),
    "randint": lambda ids: torch.randint_like(ids, 10),
    "cat_batch": lambda x, y: torch.cat([x, y]),
    "stack_ids": lambda ids, others: torch.stack([ids, others], 2),
    "pad_ids": lambda ids: F.pad(ids, (1, 2)),
    "transpose_batch": lambda x: x.T.contiguous(),
    "broadcast_batch": lambda x: x - x[0],
    "flip": lambda ids: ids.flip(1),
    "slice_scatter": lambda ids: ids.slice_scatter(ids[:, :8], 1, 8, 16),
    "sum_all": lambda x: x.sum(),
    "sum_batch": lambda x: x.sum(0),
    "amax_all": lambda x: x.amax(),
    "amax_batch": lambda x: x.amax(0),
    "prod": lambda few: few.prod(1),
    "any": lambda mask: mask.any(1),
    "all_batch": lambda mask: mask.all(0),
    "count": lambda mask: mask.sum(),
    "cumsum": lambda x: x.cumsum(1),
    "cumsum_batch": lambda x: x.cumsum(0),
    "cumprod": lambda few: few.cumprod(1),
    "cummax": lambda x: x.cummax(1),
    "logcumsumexp": lambda few: few.logcumsumexp(1),
    "softmax_batch": lambda x: x.softmax(0),
    "argmax": lambda x: x.argmax(1),
    "max_batch": lambda x: x.max(0),
    "topk": lambda x: x.topk(10),
    "sort": lambda x: x.sort(),
    "sort_stable": lambda ids: ids.sort(stable=True),
    "sort_all": lambda ids: ids.flatten().sort(),
    "gather": lambda x, ids: x.gather(1, ids),
    "index_select": lambda x, row: x.index_select(0, row),
    "index": lambda x, row, label: x[row, label],
    "take": lambda ids: TABLE.take(ids),
    "scatter": lambda x, ids: x.scatter(1, ids, 1.0),
    "scatter_add": lambda x, ids, y: x.scatter_add(1, ids, y),
    "scatter_amax": lambda x, ids, y: x.scatter_reduce(1, ids, y, "amax"),
    "index_add": lambda x, row, y: x.index_add(0, row, y),
    "bucketize": lambda x: torch.bucketize(x, BOUNDS),
    "nonzero": lambda mask: mask.nonzero(),
    "masked_select": lambda x, mask: x[mask],
    "repeat_interleave": lambda label: torch.repeat_interleave(label),
    "pad_jagged": lambda seq, offsets: fbgemm.jagged_to_padded_dense(seq.flatten(0, 1), [offsets], [20]),
    "unpad_jagged": lambda seq: fbgemm.dense_to_jagged(seq, [torch.arange(seq.shape[0] + 1) * 9])[0],
    "unique_rows": lambda ids: ids[:, :3].unique(dim=0),
    "shift": lambda ids: ids >> 3,
    "xor": lambda ids, others: ids ^ others,
    "modulo": lambda ids: ids % 37,
    "quotient": lambda ids, others: ids // others,
    "gcd": lambda ids, others: ids.gcd(others),
    "integer_power": lambda ids: ids**5,
    "logical_and": lambda mask: mask & mask[0],
    "float_to_long": lambda x: x.long(),
    "long_to_float": lambda ids: ids.float(),
    "to_half": lambda x: x.half(),
    "to_bfloat16": lambda x: x.bfloat16(),
    "to_double": lambda x: x.double(),
}
DEFINITIONS: dict[str, Case] = {
    "one_hot": lambda label: F.one_hot(label, 100),
    "one_hot_float": lambda ids: F.one_hot(ids[:, :4], 256).float(),
    "isin_few": lambda ids: torch.isin(ids, WANTED[:4]),
    "isin": lambda ids: torch.isin(ids, WANTED),
    "isin_batch": lambda ids, label: torch.isin(ids, label),
    "unfold": lambda x: x.unfold(1, 4, 2).contiguous(),
    "unfold_middle": lambda seq: seq.unfold(1, 3, 1).contiguous(),
    "unfold_mean": lambda x: x.unfold(1, 8, 1).mean(2),
    "cdist_few": lambda x: torch.cdist(x, CODES[:40]),
    "cdist": lambda x: torch.cdist(x, CODES),
    "cdist_own": lambda seq: torch.cdist(seq, seq),
    "cdist_manhattan": lambda x: torch.cdist(x, CODES[:40], p=1),
    "norm": lambda x: x.norm(dim=1),
    "normalize": lambda x: F.normalize(x),
    "cosine_similarity": lambda x, y: F.cosine_similarity(x, y),
    "pairwise_distance": lambda x, y: F.pairwise_distance(x, y),
    "std": lambda x: x.std(1),
    "std_batch": lambda x: x.std(0),
    "std_all": lambda x: x.std(),
    "log_softmax": lambda x: x.log_softmax(1),
    "logsumexp": lambda x: x.logsumexp(1),
    "rms_norm": lambda x: F.rms_norm(x, [256]),
    "group_norm": lambda seq: F.group_norm(seq, 4),
    "batch_norm": lambda x: F.batch_norm(x, CODES[0], CODES[1].abs()),
    "roll": lambda x: x.roll(3, 1),
    "repeat": lambda x: x.repeat(1, 3),
    "diagonal": lambda seq: seq.diagonal(0, 1, 2).contiguous(),
    "tril": lambda seq: seq.tril(),
    "pad_reflect": lambda seq: F.pad(seq, (2, 2), "reflect"),
    "take_along_dim": lambda seq, label: seq.take_along_dim(label.view(-1, 1, 1), 1),
    "masked_scatter": lambda x, mask, y: x.masked_scatter(mask, y),
    "segment_reduce": lambda seq, offsets: torch.segment_reduce(seq.flatten(0, 1), "sum", offsets=offsets),
    "unique": lambda ids: ids.unique(return_inverse=True),
    "bincount": lambda ids: ids.flatten().bincount(),
    "histc": lambda x: x.histc(20, -3, 3),
    "median": lambda x: x.median(1).values,
    "kthvalue": lambda x: x.kthvalue(5).values,
    "quantile": lambda x: x.quantile(0.3, 1),
    "conv1d": lambda seq: F.conv1d(seq, FILTERS),
    "max_pool1d": lambda seq: F.max_pool1d(seq, 2),
    "avg_pool2d": lambda image: F.avg_pool2d(image, 2),
    "interpolate": lambda seq: F.interpolate(seq, scale_factor=2, mode="linear"),
    "rfft": lambda seq: torch.view_as_real(torch.fft.rfft(seq)),
}
# These run again in other types. A case's name then ends in the type's, to which its inputs but masks are cast.
OF_ANY_TYPE = "add mul maximum lt where sum amax cumsum argmax transpose"
IN_OTHER_TYPES = {
    "float64": f"{OF_ANY_TYPE} div sqrt exp log sin tanh sigmoid erf pow softmax layer_norm",
    **dict.fromkeys(("float16", "bfloat16"), f"{OF_ANY_TYPE} exp sigmoid softmax layer_norm"),
    **dict.fromkeys(("int64", "int32", "uint8"), OF_ANY_TYPE),
}
CASES = FUNCTIONS | TILES | WHOLE_TENSORS | DEFINITIONS
CASES |= {f"{name}.{dtype}": CASES[name] for dtype, names in IN_OTHER_TYPES.items() for name in names.split()}


class Model(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.case = case

    def forward(self, *inputs: Tensor) -> Any:
        return self.case(*inputs)


class Cell(NamedTuple):
    name: str
    batch: int
    ours: float
    eager: float

    @property
    def speedup(self) -> float:
        return self.eager / self.ours


def inputs_of(name: str, batch: int) -> tuple[Tensor, ...]:
    inputs = [INPUTS[each](batch) for each in inspect.signature(CASES[name]).parameters]
    if "." not in name:
        return tuple(inputs)
    dtype = getattr(torch, name.partition(".")[2])
    scale = 1 if dtype.is_floating_point else 50
    return tuple(x if x.dtype == torch.bool else (x * scale).to(dtype) for x in inputs)


def check(name: str, found: Any, expected: Any) -> None:
    tolerance = 2e-2 if name.endswith("float16") else 1e-9 if name.endswith("float64") else 1e-3
    if name.startswith("rand"):  # the draws differ, and their means agree within a few standard errors
        tolerance = 8 * float(expected.double().std()) / math.sqrt(expected.numel())
        found, expected = found.double().mean(), expected.double().mean()
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, msg=lambda said: f"{name}: {said}")


@torch.inference_mode()
def seconds_of(calls: Sequence[Case], inputs: Sequence[Tensor]) -> list[float]:
    """The CPU time of each call in its best round. They take turns, so that a busy machine slows them alike."""

    def timed(call: Case, repeats: int) -> float:
        start = time.thread_time()
        for _ in range(repeats):
            call(*inputs)
        return (time.thread_time() - start) / repeats

    repeats = [math.ceil(2e-3 / timed(call, 2)) for call in calls]
    return list(map(min, zip(*(list(map(timed, calls, repeats)) for _ in range(7)))))


def compiled(name: str) -> Any:
    fast = recexport.export(Model(CASES[name]).eval(), inputs_of(name, 5)).compile()
    assert "In torch" not in fast.explain(), f"{name} is not native"
    return fast


def cells_of(name: str, batches: Sequence[int]) -> Iterator[Cell]:
    model, fast = Model(CASES[name]).eval(), compiled(name)
    for batch in batches:
        inputs = inputs_of(name, batch)
        check(name, fast(*inputs), model(*inputs))
        yield Cell(name, batch, *seconds_of([fast, model], inputs))


def report(cells: Sequence[Cell], least: Cell) -> None:
    print(f"{'case':<28}{'batch':>6}{'ours, us':>11}{'eager, us':>11}{'speedup':>9}")
    for cell in sorted(cells, key=lambda cell: cell.speedup):
        print(f"{cell.name:<28}{cell.batch:>6}{cell.ours * 1e6:>11.1f}{cell.eager * 1e6:>11.1f}{cell.speedup:>9.2f}")
    print(f"A call with next to no work takes {least.ours * 1e6:.1f} us, and {least.eager * 1e6:.1f} in eager.")
    for batch in sorted({cell.batch for cell in cells}):
        own = [cell for cell in cells if cell.batch == batch]
        mean, slower = statistics.geometric_mean(cell.speedup for cell in own), sum(cell.speedup < 1 for cell in own)
        far = sum(cell.ours - (least.ours - least.eager) > 1.25 * cell.eager for cell in own)
        print(
            f"Batch {batch}: geometric mean {mean:.2f}. {slower} of {len(own)} are slower than eager, "
            f"and {far} by over a quarter without the gap between those calls."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="cases, or patterns such as '*.float64'")
    parser.add_argument("--batches", type=int, nargs="+", default=BATCHES)
    options = parser.parse_args()
    if unknown := [pattern for pattern in options.names if not fnmatch.filter(CASES, pattern)]:
        parser.error(f"no case is named {', '.join(unknown)}")
    names = dict.fromkeys(name for pattern in options.names for name in fnmatch.filter(CASES, pattern))
    torch.set_num_threads(1)
    cells = [cell for name in names for cell in cells_of(name, options.batches)]
    report(cells, next(cells_of("neg", [1])))


if __name__ == "__main__":
    main()
