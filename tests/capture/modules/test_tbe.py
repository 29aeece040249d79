"""FBGEMM's table-batched embedding, used directly."""

import pytest
import torch
from batches import KEYS, ROWS, Requests, assert_same, kjt_of
from expecttest import assert_expected_inline
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from models import Apply, Case, check_each_way, each_way
from tbes import FORMATS, bag_by_bag, random_tbe

import recexport
from recexport.testing import snapshot

SIX = Requests(keys=tuple("abcdef"))


def from_offsets(tbe):
    return Apply(lambda self, dense, kjt: self.tbe(kjt.values(), kjt.offsets(), kjt.weights_or_none()), tbe=tbe)


def reference(tbe, maps=None):
    def run(dense, kjt):
        bags = [[bag.tolist() for bag in kjt[key].to_dense()] for key in kjt.keys()]
        weights = None if kjt.weights_or_none() is None else [kjt[key].to_dense_weights() for key in kjt.keys()]
        return bag_by_bag(tbe, bags, weights, maps)

    return run


def check_against_reference(tbe, requests, maps=None):
    batches = requests.edges()[:-1]
    wanted = [reference(tbe, maps)(*batch) for batch in batches]
    for made in each_way(recexport.export(from_offsets(tbe), requests.example())):
        for batch, want in zip(batches, wanted):
            assert_same(made(*batch), want, atol=1e-3)


@pytest.mark.parametrize(
    ("mode", "weighted", "alignment"),
    [(PoolingMode.SUM, False, 1), (PoolingMode.MEAN, True, 16), (PoolingMode.NONE, False, 16)],
)
def test_all_formats_in_one_lookup(mode, weighted, alignment):
    tables = [(ROWS, 8 if mode == PoolingMode.NONE else 4 + 12 * index, kind) for index, kind in enumerate(FORMATS)]
    tbe = random_tbe(tables, pooling_mode=mode, row_alignment=alignment)
    check_against_reference(tbe, Requests(keys=SIX.keys, weighted=weighted))


@pytest.mark.parametrize("output", [SparseType.FP32, SparseType.FP16, SparseType.BF16])
def test_output_types_agree_with_the_real_kernel(output):
    tbe = random_tbe(
        [(ROWS, 8, SparseType.INT8), (ROWS, 16, SparseType.INT4)], feature_table_map=[1, 0, 1], output_dtype=output
    )
    check_each_way(Case(lambda: from_offsets(tbe), Requests(dtype=torch.int32)), rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("by_array", [True, False])
def test_pruned_rows_read_zeros(by_array):
    maps = [torch.randint(-1, 10, (ROWS,), dtype=torch.int32) for _ in KEYS]
    tables = [(10, 8, kind) for kind in (SparseType.INT4, SparseType.FP8, SparseType.FP16)]
    tbe = random_tbe(
        tables, index_remapping=maps, use_array_for_index_remapping=by_array, pooling_mode=PoolingMode.MEAN
    )
    check_against_reference(tbe, Requests(), maps)


def test_two_lookups_that_share_rows_keep_their_own_pruning_maps():
    maps = [torch.randint(-1, 10, (ROWS,), dtype=torch.int32) for _ in range(2)]
    first, second = (random_tbe([(10, 8, SparseType.INT8)], index_remapping=[own]) for own in maps)
    second.weights_host = first.weights_host

    def both(self, dense, kjt):
        return [tbe(kjt.values(), kjt.offsets()) for tbe in (self.first, self.second)]

    requests = Requests(keys=("a",))
    batch = requests.example()
    wanted = [reference(first, [own])(*batch) for own in maps]
    for made in each_way(recexport.export(Apply(both, first=first, second=second), batch)):
        assert_same(made(*batch), wanted, atol=1e-3)


def test_an_id_is_checked_before_and_after_its_pruning_map():
    tbe = random_tbe([(2, 8, SparseType.INT8)], index_remapping=[torch.tensor([1, -1, 7], dtype=torch.int32)])
    for made in each_way(recexport.export(from_offsets(tbe), (torch.zeros(2), kjt_of({"a": [[0], [1]]})))):
        for id in (-1, 2, 3):
            with pytest.raises(recexport.InputError):
                made(torch.zeros(2), kjt_of({"a": [[0], [id]]}))


def test_the_lengths_form_with_mixed_precisions():
    tbe = random_tbe(
        [(ROWS, 8, kind) for kind in (SparseType.INT8, SparseType.INT2, SparseType.FP16)], recexport.TBEWithLengths
    )
    case = Case(lambda: Apply(lambda self, dense, kjt: self.tbe(kjt.values(), kjt.lengths()), tbe=tbe))
    assert_expected_inline(
        snapshot(check_each_way(case)),
        """\
input dense: f32[s0, 6]
input kjt_values: i64[s1]
input kjt_lengths: i64[3, s2]
pooled_lookup: f32[s2, 24] = recexport.pooled_lookup([tbe.weights_host], <t0: sum of int8[30, 8]; t1: sum of int2[30, 8]; t2: sum of fp16[30, 8]>, kjt_values, kjt_lengths)
return pooled_lookup""",
    )
    _, kjt = Requests().example()
    assert_same(torch.jit.script(tbe)(kjt.values(), kjt.lengths()), reference(tbe)(None, kjt))


def test_a_saved_int4_model_is_about_as_large_as_its_tables(tmp_path):
    tbe = random_tbe([(20_000, 64, SparseType.INT4)] * 3)
    program = recexport.export(from_offsets(tbe), Requests().example())
    for made in (program, program.portable()):
        made.save(tmp_path / "model.pt2")
        assert (tmp_path / "model.pt2").stat().st_size < 1.2 * 3 * 20_000 * (32 + 4)


def test_integer_output_is_refused():
    tbe = random_tbe([(ROWS, 8, SparseType.INT8)] * 3, output_dtype=SparseType.INT8)
    with pytest.raises(recexport.ExportError, match="table 't0' returns int8"):
        recexport.export(from_offsets(tbe), Requests().example())
