"""Every operator that recexport defines or lowers, with samples and tolerances.

It drives test_operators.py. Run it as a module to write docs/operators.md from it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from operators import core, references, samples
from operators.samples import GROUPING, KEYS, Draw, ints, longs

CPU = torch.device("cpu")
PAGE = core.PAGE


@dataclass(frozen=True)
class Case:
    """Operators that take the same arguments. Sizes and integers that differ between draws are exported as dynamic."""

    names: str
    sample: Callable[[Draw], tuple]
    variant: str = ""
    reference: Callable | None = None  # without one, the real kernel is the reference
    no_kernel: str = ""  # why the real kernel is not run
    no_decomposition: str = ""
    tolerance: float = 0.0
    namespace: str = "fbgemm"
    has_gradient: bool = True  # not so of what only the passes write

    @property
    def operators(self):
        """Those that the installed FBGEMM has."""
        found = (getattr(getattr(torch.ops, self.namespace), name, None) for name in self.names.split())
        return [packet.default for packet in found if packet is not None]

    def __str__(self):
        return "-".join([self.names.split()[0], *self.variant.replace(",", "").split()])


def ours(name, sample, variant="", **options):
    return Case(name, sample, variant, getattr(references, name), namespace="recexport", **options)


def tbe(variant, *args, tolerance=1e-4, **options):
    sample = lambda d: samples.quantized_lookup(d, *args, **options)  # noqa: E731
    return Case("int_nbit_split_embedding_codegen_lookup_function", sample, variant, tolerance=tolerance)


GPU_ONLY = "FBGEMM has no CPU kernel"
SUM, MEAN, NONE = range(3)
MIXED = ["INT8", "INT4", "INT2", "FP16", "FP32"], [8, 16, 16, 4, 12]

TABLE = {
    "recexport's own": [
        ours("checked_lengths", lambda d: (d.ids(), d.keyed_lengths(), None, None, '["a","b","c"]')),
        ours("checked_lengths", lambda d: (d.ids(), *d.variable_batch(), '["a","b","c"]'), "variable batch"),
        ours("split_by_lengths", lambda d: (d.rows(2), d.cut(d.count, KEYS))),
        ours("segment_index", lambda d: (d.ids(), d.lengths(), d.picks())),
        ours("to_padded", lambda d: (d.rows(2), d.lengths(), 3, -1.5), "given width"),
        ours("to_padded", lambda d: (d.ids(), d.lengths(), None, 7.0), "longest run"),
        ours("pad_vbe", Draw.variable_batch, "to the batch"),
        ours("pad_vbe", lambda d: (*d.variable_batch()[:2], None), "to the largest stride"),
        ours("expand_vbe", lambda d: (d.ids(), *d.variable_batch())),
        ours(
            "pooled_lookup",
            partial(samples.pooled_lookup, poolings=["sum", "max", "sum", "mean"]),
            "sum, mean, max",
            tolerance=1e-5,
        ),
        ours(
            "pooled_lookup",
            partial(samples.pooled_lookup, poolings=["sum", "mean", "sum"], weighted=True, variable=True),
            "weighted variable batch",
            tolerance=1e-5,
        ),
        ours(
            "sequence_lookup",
            lambda d: (*samples.tables(d, ["none"] * 4), d.ids(), d.keyed_lengths(), None),
            tolerance=1e-6,
        ),
        ours("row_lookup", lambda d: (*samples.tables(d, ["none"]), d.below(samples.ROWS, d.count, 2))),
        ours("pad_by_offsets", lambda d: (d.rows(2), d.offsets(3)[1:-1], 3, -1.5)),
        ours("unpad_by_offsets", lambda d: (d.floats(d.batch, 2, 3), d.offsets(), d.count)),
        ours("key_lengths", lambda d: (d.ids(), d.keyed_lengths(), None, None, 1)),
        ours("key_lengths", lambda d: (d.ids(), *d.variable_batch(), 2), "variable batch"),
        ours("distinct_samples", lambda d: (d.variable_batch()[2], [2, 1])),
        *(
            ours(
                name,
                partial(getattr(samples, name), variable=variable),
                "variable batch" * variable,
                tolerance=1e-6,
                has_gradient=False,
            )
            for name in ("padded_lookup", "single_lookup", "joined_lookup")
            for variable in (False, True)
        ),
        ours(
            "lookup_backward",
            samples.lookup_backward,
            tolerance=1e-5,
            no_decomposition="only a backward pass holds it, and an exported program has none",
        ),
    ],
    "Lengths and offsets": [
        Case(
            "asynchronous_complete_cumsum asynchronous_inclusive_cumsum asynchronous_exclusive_cumsum",
            lambda d: (d.ids(dtype=torch.int32),),
            "1-D",
        ),
        Case(
            "asynchronous_complete_cumsum asynchronous_inclusive_cumsum asynchronous_exclusive_cumsum",
            lambda d: (d.keyed_lengths().long(),),
            "2-D",
        ),
        Case("offsets_range", lambda d: (d.offsets()[:-1], d.count)),
        Case("lengths_range", lambda d: (d.lengths(),)),
        Case("lengths_range", lambda d: (d.lengths(), [d.count]), "given shape"),
        Case("segment_sum_csr", lambda d: (d.batch, ints(0, 1, 1, 3), d.lengths(KEYS)), "integers"),
        Case("segment_sum_csr", lambda d: (1, d.offsets(), d.rows()), "floats", tolerance=1e-6),
        Case("invert_permute", lambda d: (d.permutation(),)),
        Case("expand_into_jagged_permute", samples.jagged_permutation),
    ],
    "Selecting runs and rows": [
        Case("permute_1D_sparse_data", lambda d: (d.picks(), d.lengths(), d.ids(), d.rows()), "repeats, weights"),
        Case("permute_2D_sparse_data", lambda d: (ints(2, 0, 1), d.keyed_lengths(), d.ids(), None, d.count), "sized"),
        Case(
            "permute_2D_sparse_data",
            lambda d: (ints(2, 0, 2, 2), d.keyed_lengths(), d.ids(), d.rows(2)),
            "repeats, 2-D weights",
            references.permute_2d,
            no_kernel="FBGEMM's CPU kernel returns wrong 2-D weights",
        ),
        Case("permute_2D_sparse_data_input1D", lambda d: (ints(2, 0), d.lengths(KEYS), d.ids(), d.batch, d.rows())),
        *(
            Case(
                "keyed_jagged_index_select_dim1",
                partial(samples.selected_samples, weighted=weighted),
                "weights" if weighted else "",
                references.keyed_jagged_index_select_dim1,
                no_kernel=GPU_ONLY,
            )
            for weighted in (False, True)
        ),
        Case("jagged_index_select", lambda d: (d.rows(2), d.lengths(), d.picks())),
        Case("jagged_index_select", lambda d: (d.rows(2), d.lengths(), d.permutation(), d.count), "sized"),
        Case("jagged_index_select_2d_forward_v2", partial(samples.selected_runs, sized=False)),
        Case("jagged_index_select_2d_forward_v2", partial(samples.selected_runs, sized=True), "sized"),
        Case("group_index_select_dim0", lambda d: ([d.floats(d.batch, 2), d.floats(d.batch, 3)], [d.picks()] * 2)),
        Case("batch_index_select_dim0", partial(samples.batched_selection, interleave=False)),
        Case("batch_index_select_dim0", partial(samples.batched_selection, interleave=True), "permuted output"),
        Case(
            "jagged_unique_indices",
            lambda d: (longs(0, 0, 11, 22), longs(0, 2, 2, 3), d.offsets(KEYS).long(), d.ids()),
            reference=references.jagged_unique_indices,
            no_kernel=GPU_ONLY,
        ),
    ],
    "Jagged and dense": [
        Case(
            "jagged_to_padded_dense jagged_to_padded_dense_forward",
            lambda d: (d.ids(), [d.offsets()], [d.batch + 1], -1.0),
            "dynamic width",
        ),
        Case(
            "jagged_to_padded_dense jagged_to_padded_dense_forward",
            lambda d: (d.rows(2), d.nested_offsets(), [3, 2], 0.5),
            "two levels",
        ),
        Case("jagged_1d_to_dense", lambda d: (d.ids(), d.offsets(), 3, -1)),
        Case("jagged_2d_to_dense", lambda d: (d.rows(2), d.offsets(), 3)),
        Case("pack_segments", lambda d: (d.rows(2), d.lengths(), 3)),
        Case("dense_to_jagged dense_to_jagged_forward", lambda d: (d.floats(d.batch, 3, 2), [d.offsets()])),
        Case(
            "dense_to_jagged dense_to_jagged_forward",
            lambda d: (d.floats(d.batch, 3, 2, 4), d.nested_offsets(), d.count),
            "two levels, sized",
        ),
        Case(
            "jagged_dense_elementwise_add jagged_dense_elementwise_add_jagged_output "
            "jagged_dense_elementwise_mul jagged_dense_elementwise_mul_forward",
            lambda d: (d.rows(2), [d.offsets()], d.floats(d.batch, 3, 2)),
        ),
        Case(
            "jagged_dense_dense_elementwise_add_jagged_output jagged_dense_dense_elementwise_add_jagged_output_forward",
            lambda d: (d.rows(2), [d.offsets()], d.floats(d.batch, 3, 2), d.floats(d.batch, 3, 2)),
            tolerance=1e-6,
        ),
        Case("jagged_softmax jagged_softmax_forward", lambda d: (d.rows(2), d.short_offsets(), 8), tolerance=1e-6),
        Case(
            "jagged_dense_bmm jagged_dense_bmm_forward",
            lambda d: (d.rows(2), d.offsets(), d.floats(d.batch, 2, 4), 3),
            tolerance=1e-5,
        ),
        Case(
            "jagged_jagged_bmm jagged_jagged_bmm_forward",
            lambda d: (d.rows(2), d.rows(4), d.offsets(), 3),
            tolerance=1e-5,
        ),
        Case(
            "batched_dense_vec_jagged_2d_mul batched_dense_vec_jagged_2d_mul_forward",
            lambda d: (d.floats(2 * d.batch, 3), d.rows(8), d.offsets()),
            tolerance=1e-5,
        ),
    ],
    "Pooled embeddings": [
        Case(
            "permute_pooled_embs permute_pooled_embs_auto_grad "
            "permute_pooled_embs_split permute_pooled_embs_auto_grad_split",
            samples.permuted_columns,
        ),
        Case("kt_regroup_arguments", lambda d: (d.floats(d.batch, 5), *GROUPING)),
        Case("permute_multi_embedding permute_multi_embedding_function", samples.regrouping),
        Case("regroup_keyed_tensor", lambda d: (samples.pooled_pair(d), *GROUPING)),
        Case("merge_pooled_embeddings", lambda d: (samples.pooled_pair(d), d.batch, CPU), "columns"),
        Case("merge_pooled_embeddings", lambda d: ([d.rows(2), d.floats(d.batch, 2)], 2, CPU, 0), "rows"),
        Case("all_to_one_device sum_reduce_to_one", lambda d: (samples.pooled_pair(d), CPU)),
    ],
    "Ids to rows": [
        Case("zero_collision_hash", samples.hashing),
        Case(
            "zero_collision_hash",
            partial(samples.hashing, identities=torch.int32, buckets=True, fallback=False),
            "int32 identities, buckets, no fallback",
        ),
        Case("zero_collision_hash", partial(samples.hashing, buckets=True, reserved=2), "reserved slots"),
        Case("pruned_array_lookup", lambda d: (d.ids(dtype=torch.int32), d.offsets(KEYS), *samples.array_pruning())),
        Case(
            "pruned_array_lookup_from_row_idx",
            lambda d: (d.ids(dtype=torch.int32), d.ids(KEYS, torch.int32), *samples.array_pruning()),
            reference=references.pruned_rows,
        ),
        Case("pruned_hashmap_lookup", samples.hash_pruning),
        Case("block_bucketize_sparse_features", partial(samples.bucketing, dtype=torch.int32), "int32"),
        Case(
            "block_bucketize_sparse_features",
            lambda d: (*samples.bucketing(d, variable=True), False, longs(4, 2, 6), torch.tensor([True, False, False])),
            "variable batch, block counts, kept ids",
        ),
        Case(
            "block_bucketize_sparse_features_inference",
            lambda d: (*samples.bucketing(d, uneven=True), True),
            "uneven buckets, mapping",
        ),
    ],
    "The quantized table-batched lookup": [
        Case("bounds_check_indices", partial(samples.bounds_check, mode=0), "fatal"),
        Case("bounds_check_indices", partial(samples.bounds_check, mode=1), "warning"),
        Case("bounds_check_indices", partial(samples.bounds_check, mode=2, variable=True), "ignore, variable batch"),
        tbe("mixed formats, weighted mean", *MIXED, MEAN, weighted=True),
        tbe(
            "FP8, aligned rows, FP16 sum", ["FP8"], [8], SUM, output="FP16", alignment=16, pruned=False, tolerance=2e-3
        ),
        tbe("BF16 sequences", ["INT4", "FP16"], [8, 8], NONE, output="BF16", pruned=False, tolerance=1e-2),
    ],
}
CASES = [case for cases in TABLE.values() for case in cases]

INTRODUCTION = """\
# Operators

<!-- Written by `cd tests/support && python -m operators.table`. Edit that file, not this one. -->

These are the operators that recexport defines or lowers. Each has a fake, which gives a tracer its result's shape,
type and device, and a decomposition into operators that ship with torch. `recexport.export` decomposes FBGEMM's, and
`Program.portable()` recexport's own too. FBGEMM's own fakes are replaced only while recexport traces.
If you call `run_decompositions(recexport.decompositions())` yourself, do it inside `recexport.enabled()`: outside,
torch uses FBGEMM's fakes and assumes that no size is 0 or 1.

For each row, a test compares the fake with the real result, and the decomposition with the oracle.
It then exports the operator once, and runs that at other sizes, down to one sample and no ids. A tolerance of 0 means
equal bits; the others are both relative and absolute.
"""

LIMITS = """\
## Where the decompositions differ from FBGEMM

Lengths, offsets and indices that would make FBGEMM read out of bounds fail an assertion that starts with `bad batch`.

| Operator | Difference |
| --- | --- |
| `zero_collision_hash` | `readonly=False`, `circular_probe=False`, `exp_hours` and `_modulo_identity_DPRECATED` \
raise `ExportError`. Every id reads all `max_probe` slots. |
| `int_nbit_split_embedding_codegen_lookup_function` | An integer `output_dtype` raises `ExportError`. Each id is \
decoded once for each format among the tables. The operator has no row counts, so an id is refused only beyond its \
table's padding. |
| `bounds_check_indices` | Bad offsets are refused in every mode, and not repaired. Nothing is logged. |
| `pruned_hashmap_lookup` | Each call scans the hash table once, to bound its probes. |
| `permute_multi_embedding_function` | `reverse=True`, which is its backward, raises `ExportError`. |
| `block_bucketize_sparse_features` | Weights of more than one dimension raise `ExportError`. |
| `jagged_softmax`, `jagged_dense_bmm`, `jagged_jagged_bmm` | `max_L` is an `int` in their schemas, so it must be a \
constant. Runs are padded to it. Rows beyond it, which `jagged_softmax` leaves unset, are zeros. |
| `merge_pooled_embeddings`, `all_to_one_device`, `sum_reduce_to_one` | A target of `cuda` becomes the device that is \
current at export, or `cuda:0`. |
"""


def _row(name, cases):
    variants = "; ".join(case.variant or "plain" for case in cases)
    oracles = (
        "FBGEMM's kernel"
        if case.reference is None
        else "a plain reference" + (case.no_kernel and f" ({case.no_kernel})")
        for case in cases
    )
    notes = (f"no decomposition: {case.no_decomposition}" for case in cases if case.no_decomposition)
    oracle = "; ".join(dict.fromkeys([*oracles, *notes]))
    return f"| `{name}` | {variants} | {oracle} | {max(case.tolerance for case in cases):g} |"


def page():
    parts = [INTRODUCTION]
    for title, cases in TABLE.items():
        names = dict.fromkeys(name for case in cases for name in case.names.split())
        rows = [_row(name, [case for case in cases if name in case.names.split()]) for name in names]
        head = f"## {title}\n\n| `{cases[0].namespace}::` | Samples | Oracle | Tolerance |\n| --- | --- | --- | --- |"
        parts.append("\n".join([head, *rows, ""]))
    return "\n".join([*parts, LIMITS])


if __name__ == "__main__":
    PAGE.write_text(f"{page()}\n{core.section(core.recorded())}")
