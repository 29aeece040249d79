"""The Core ATen operators on the native engine, against eager on torch's OpInfo samples.

`python -m operators.core` runs every sample in every type, and writes the counts into docs/operators.md.
Name operators to run only those. A name that is not Core ATen is taken for an OpInfo's, and its count is only printed.
"""

import functools
import gc
import itertools
import logging
import re
import sys
import warnings

import torch
from opinfo import as_function, spread, variants
from paths import ROOT
from torch.testing._internal.opinfo.core import SampleInput

from operators.engine import Case, NotTraced, failures

PAGE = ROOT / "docs" / "operators.md"
HEADING = "## torch's operators on the native engine\n"
INTRODUCTION = f"""{HEADING}
The measure is torch 2.14's list of Core ATen operators, without those that serve gradients or only ask for a size.
Every OpInfo sample of each is compiled, in every type that OpInfo lists for a CPU and in `uint16`, `uint32` and
`uint64`, if eager takes it and torch can trace it. The result is compared with eager's: as it is, with ties, and with
extreme values. The number of samples follows each name.

- `cd tests/support && python -m operators.core` runs them all, in about 8 minutes, and writes this section. Name
  operators to run only those. CI runs a fixed few samples of each operator.
- `complex32`, which torch calls experimental, is left out: the engine has no such type.
- Random and undefined results are compared in shape and type only. Sums are not tried with extreme floats, since their
  order then shows, and complex samples are tried only as they are.
- Max pooling has 2,016 samples. All are run in `float32`, and 20 of each operator's first 60 in each other type.
  `--all` runs the rest too.
- In 16 bits `grid_sampler_2d` is compared with eager's float32 result, since eager rounds each coordinate.
- The test has a few samples of its own for {{own}}.
"""
BEYOND_THE_CORE = """\
An operator outside Core ATen is native if our definition of it, or torch's decomposition, needs only kernels.
`python -m operators.core median` tries one in the same way. What depends only on weights is always computed at compile
time. On a request's values, these are known to run in torch:

| Operators | Why |
| --- | --- |
| `svd`, `eig`, `eigh`, `qr`, `lu`, `lstsq`, `pinv`, `matrix_exp`, and norms of singular values | No definition |
| `inv`, `solve`, `det` and `cholesky`, if complex or of over 64 or a varying number of columns | They are unrolled |
| `inv_ex`, `solve_ex`, `cholesky_ex` | Where they fail, they return what LAPACK had computed by then |
| 3-D `grid_sample`, antialiased resizing, bicubic resizing of bytes | No definition |
| `airy_ai`, and orthogonal polynomials other than Chebyshev's T and Legendre's of a fixed degree | No definition |
| Recurrent layers in float64 over a length that varies | The scan's kernel is for float32 |

Where values tie, `kthvalue` may give another of their indices than eager does. Complex functions do not reproduce C99's
special results for infinite parts.
"""
# Why an operator is not native on every sample. The page cannot be written without it.
REASONS = {}
# OpInfo leaves these out of most operators that take them.
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_TOGETHER = 24  # samples in one graph


def _functional(*names):
    return [f"nn.functional.{name}" for name in names]


# Where OpInfo has other names for an operator. A variant follows a colon.
SAMPLED_AS = {
    "_adaptive_avg_pool2d": _functional("adaptive_avg_pool2d"),
    "_adaptive_avg_pool3d": _functional("adaptive_avg_pool3d"),
    "_cdist_forward": ["cdist"],
    "_embedding_bag": _functional("embedding_bag"),
    "_fft_c2r": ["fft.irfft", "fft.irfftn"],
    "_fft_r2c": ["fft.rfft", "fft.rfftn"],
    "_log_softmax": ["log_softmax"],
    "_native_batch_norm_legit_no_training": _functional("batch_norm"),
    "_pdist_forward": _functional("pdist"),
    "_softmax": ["softmax"],
    "_to_copy": ["long", "double", "bfloat16", "bool"],
    "alias": ["alias_copy"],
    "convolution": _functional(*(f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3))),
    "index": ["__getitem__"],
    "max_pool2d_with_indices": _functional("max_pool2d"),
    "max_pool3d_with_indices": _functional("max_pool3d"),
    "rand": ["rand_like"],
    **{f"reflection_pad{rank}d": _functional("pad:reflect") for rank in (1, 2, 3)},
    **{f"replication_pad{rank}d": _functional("pad:replicate", "pad:replicate_negative") for rank in (2, 3)},
    "upsample_bilinear2d": _functional("upsample_bilinear", "interpolate:bilinear"),
    "upsample_nearest2d": _functional("upsample_nearest", "interpolate:nearest"),
}
# Their values are random or undefined, so only their shapes and types are compared.
_NO_ORACLE = ("rand", "randn", "randperm", "native_dropout", "empty", "empty_strided", "resize_")
# Sums of extreme values cancel, so their order shows.
_SUMS = re.compile(
    r"sum|mean|var|std|mm$|matmul|prod|_add|scatter_reduce|index_put|conv|dist|norm|log_softmax|avg_pool|attention|fft"
    "|bilinear|interpolate|stft|grid_sampler|col2im|embedding_bag"
)


class _OwnInfo:
    """In the place of an OpInfo, for an operator that has none."""

    dtypes, variant_test_name = (
        (torch.bool, torch.int64, torch.bfloat16, torch.float32, torch.float64, torch.cfloat),
        "",
    )

    def __init__(self, function, *samples):
        self._function, self._samples = function, samples

    def __call__(self, *args, **kwargs):
        return self._function(*args, **kwargs)

    def sample_inputs(self, device, dtype):
        make = functools.partial(torch.testing.make_tensor, device=device, dtype=dtype)
        return [SampleInput(*sample(make)) for sample in self._samples]


_OWN = {
    "_local_scalar_dense": _OwnInfo(lambda x: x.new_full((2,), x.item()), lambda make: (make(()),)),
    "col2im": _OwnInfo(
        torch.nn.functional.fold,
        lambda make: (make(2, 12, 12), (4, 5), 2),
        lambda make: (make(6, 20), (5, 6), (2, 3), (2, 1), (1, 0)),
        lambda make: (make(0, 4, 9), (5, 5), 2, 1, 1, 2),
    ),
    "copy": _OwnInfo(torch.ops.aten.copy, lambda make: (make(3, 4), make(4)), lambda make: (make(0), torch.ones(()))),
    "native_dropout": _OwnInfo(
        torch.native_dropout, lambda make: (make(3, 4), 0.3, True), lambda make: (make(3), 0.3, False)
    ),
    "randperm": _OwnInfo(
        lambda x: torch.randperm(len(x), dtype=x.dtype), lambda make: (make(7),), lambda make: (make(0),)
    ),
}


@functools.cache
def names():
    """Those of the Core ATen operators, without the ones that serve gradients or only ask for a size."""
    overloads = (
        name.removeprefix("aten::").partition(".")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    )
    found = {
        name
        for name, _, overload in overloads
        if torch.Tag.core in getattr(getattr(torch.ops.aten, name), overload or "default").tags
    }
    return sorted(name for name in found if not name.endswith("_backward") and not name.startswith("sym_"))


def _infos_of(name):
    from torch.testing._internal.common_methods_invocations import op_db

    wanted = set(SAMPLED_AS.get(name, (name, *_functional(name))))
    found = [each for each in op_db if wanted & {each.name, f"{each.name}:{each.variant_test_name}"}]
    return [_OWN[name]] if name in _OWN else found


def _tolerance(name, dtype):
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0
    by_size = {1: (0, 0), 2: (2 * torch.finfo(dtype).eps, 0), 4: (2e-6, 1e-4), 8: (1e-12, 1e-10)}
    plain, of_a_sum = by_size[dtype.to_real().itemsize]
    return max(plain, of_a_sum) if _SUMS.search(name) or dtype.is_complex else plain


def _compare(name, found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if name in _NO_ORACLE or torch.equal(ours, theirs):
            continue
        atol = rtol = _tolerance(name, theirs.dtype)
        if rtol and _SUMS.search(name) and theirs.dtype.itemsize == 2:  # eager rounds its partial sums, and we do not
            atol *= 2 * max(1.0, theirs.abs().nan_to_num(0, 0).max().item())
        torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)


def _is_comparable(name, kind, dtype):
    if "fft" in name and not dtype.is_floating_point:  # it sums in float32, and a tied -1 may be the largest number
        return kind == "plain"
    if kind == "extreme":
        is_a_sum = dtype.is_floating_point and _SUMS.search(name)
        # torch ends the process on the least integer over -1.
        may_trap = dtype.is_signed and not dtype.is_floating_point and name in ("div", "fmod", "remainder")
        return not (is_a_sum or may_trap or dtype.is_complex)
    return kind == "plain" or not dtype.is_complex


def _in_eager(name, function, tensors, dtype):
    found = function(*(x.clone() for x in tensors))
    if name == "grid_sampler_2d" and dtype.itemsize == 2:  # eager rounds each coordinate to 16 bits
        return [x.to(dtype) for x in function(*(x.float() for x in tensors))]
    return found


def _cases(name, info, dtype, most):
    """One for each sample that eager takes, with its first tensor as it is, tied, and extreme."""
    torch.manual_seed(0)
    try:
        samples = spread(info, dtype, most)
    except (RuntimeError, TypeError, AssertionError, ValueError):
        assert dtype not in info.dtypes
        return
    for at, sample in enumerate(samples):
        if name.endswith("_no_training") and sample.kwargs.get("training"):  # a sample of another operator
            continue
        (function, tensors), calls = as_function(info, sample), []
        for kind, given in variants(tensors, dtype, 1):
            try:
                if _is_comparable(name, kind, dtype):
                    calls.append((given, _in_eager(name, function, given, dtype)))
            except (RuntimeError, IndexError, TypeError, ValueError):
                if kind == "plain":
                    break
        if calls:
            yield Case(f"{dtype} #{at} {sample.summary()}", function, calls, functools.partial(_compare, name))


def _most_of(name, dtype):
    """Max pooling has 2,016 samples in each of nine types, which would be over half of the whole run."""
    return 20 if name.startswith("max_pool") and dtype != torch.float32 and "--all" not in sys.argv else None


def checked(name, most=None):
    """How many samples were run, and each that failed, with its error. `most` has the types, and each one's count."""
    count, failed = 0, []
    # With AVX-512, oneDNN's gelu overflows on the largest floats, and gives NaN for infinity.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for info in _infos_of(name):
            dtypes = [
                dtype
                for dtype in sorted({*info.dtypes, *_UNSIGNED} - {torch.complex32}, key=str)
                if not most or dtype in most
            ]
            by_type = {
                dtype: list(_cases(name, info, dtype, most[dtype] if most else _most_of(name, dtype)))
                for dtype in dtypes
            }
            count += sum(map(len, by_type.values()))
            floats = by_type.pop(torch.float32, [])  # the type of regions, so these are run in both ways
            # One sample's types go together, since they share the constants of a definition.
            others = [case for types in itertools.zip_longest(*by_type.values()) for case in types if case]
            for cases in (floats, others):
                for first in range(0, len(cases), _TOGETHER):
                    failed += failures(cases[first : first + _TOGETHER], also_on_whole_tensors=cases is floats)
    untraced = [error for _, error in failed if isinstance(error, NotTraced)]
    return count - len(untraced), [(case, error) for case, error in failed if error not in untraced]


def recorded():
    """The page's counts: for each operator, how many samples passed, and how many were run."""
    entries = re.findall(r"`(\w+)` \((\d+)(?: of (\d+))?\)", PAGE.read_text().partition(HEADING)[2])
    return {name: (int(passed), int(count or passed)) for name, passed, count in entries}


def section(counts):
    groups = {"Every sample": [], "Some samples": [], "In torch": []}
    for name in names():
        passed, count = counts[name]
        title = "Every sample" if passed == count else "Some samples" if passed else "In torch"
        groups[title].append(f"`{name}` ({count})" if passed == count else f"`{name}` ({passed} of {count})")
    rows = [f"| {title} | {len(own)} | {', '.join(own)} |" for title, own in groups.items() if own]
    reasons = [f"- `{name}`: {REASONS[name]}" for name in names() if len(set(counts[name])) > 1]
    parts = [
        INTRODUCTION.format(own=", ".join(f"`{name}`" for name in _OWN)),
        "\n".join(["| Native | Count | Operators |", "| --- | --- | --- |", *rows, ""]),
        *(["\n".join([*reasons, ""])] if reasons else []),
        BEYOND_THE_CORE,
    ]
    return "\n".join(parts)


def main(chosen):
    counts = recorded()
    _infos_of("add")
    logging.disable(logging.ERROR)  # torch logs each sample that it cannot trace
    gc.freeze()  # the collector would walk all of OpInfo again and again
    for name in chosen or names():
        count, failed = checked(name)
        counts[name] = count - len(failed), count
        print(f"{name}: {count - len(failed)} of {count}", flush=True)
        for case, error in failed:
            print(f"  {case.about}: {error!r}")
    PAGE.write_text(PAGE.read_text().partition(HEADING)[0] + section(counts))


if __name__ == "__main__":
    main([name for name in sys.argv[1:] if name != "--all"])
