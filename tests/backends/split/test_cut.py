"""Program.split, and the stages of a model that needs more cuts than one."""
# ruff: noqa: E501

import pytest
import torch
from batches import KEYS, WIDTH, Requests, kjt_of
from cut_models import CUT_ONCE, exported, through
from expecttest import assert_expected_inline
from models import DIM, Apply, Case, bag_collection, sequence_collection
from torch import nn

import recexport
from recexport.backends.split.cut import Cut
from recexport.ir.matmuls import is_matmul
from recexport.ir.partition import chained
from recexport.testing import snapshot

pytestmark = [pytest.mark.exhaustive, pytest.mark.one_stack]


def composed(program):
    sparse, dense = (half.module() for half in program.split())
    return through(program, lambda *flat: dense(*sparse(*flat)))


def crossing(dense):
    shapes = [node.meta["val"].shape for node in dense.graph.nodes if node.name in dense.graph_signature.user_inputs]
    return [tuple(size if isinstance(size, int) else None for size in shape) for shape in shapes]


def assert_sides_apart(sparse, dense):
    assert not any(map(is_matmul, sparse.graph.nodes))
    assert not [
        node for node in dense.graph.nodes if "recexport" in str(node.target) or "embedding" in str(node.target)
    ]
    assert not [name for name in dense.state_dict if "table" in name or "stacked" in name]
    assert not [symbol for symbol in dense.range_constraints if str(symbol).startswith("u")]


@pytest.mark.parametrize("name", CUT_ONCE)
def test_halves_compose_to_the_model(name):
    case, model, program = exported(name)
    sparse, dense = program.split()
    assert_sides_apart(sparse, dense)
    sparse, dense = sparse.module(), dense.module()
    case.check(through(program, lambda *flat: dense(*sparse(*flat))), model)


@pytest.mark.parametrize(("name", "tensors"), [("quantized_dlrm", 2), ("longest", 3), ("interest", 3)])
def test_a_loaded_portable_program_is_cut_in_the_same_place(name, tensors, tmp_path):
    case, model, program = exported(name)
    program.portable().save(tmp_path / "model.pt2")
    portable = recexport.load(tmp_path / "model.pt2")
    sparse, dense = portable.split()
    assert_sides_apart(sparse, dense)
    assert len(crossing(dense)) == tensors
    sparse, dense = sparse.module(), dense.module()
    case.check(through(portable, lambda *flat: dense(*sparse(*flat))), model)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("quantized_dlrm", [(None, WIDTH), (None, len(KEYS) * DIM)]),
        ("longest", [(None, WIDTH), (None,), (None, None, DIM)]),
        ("interest", [(None, WIDTH), (None, 4, DIM), (None, 2 * DIM)]),
    ],
)
def test_few_tensors_cross(name, shapes):
    assert crossing(exported(name)[2].split()[1]) == shapes


def test_snapshot_of_a_dlrm():
    sparse, dense = exported("dlrm")[2].split()
    assert_expected_inline(
        snapshot(sparse),
        """\
input dense_features: f32[s0, 6]
input sparse_features_values: i64[s1]
input sparse_features_lengths: i64[3, s0]
pooled_lookup: f32[s0, 24] = recexport.pooled_lookup([sparse_arch.embedding_bag_collection.embedding_bags.user_table.weight, sparse_arch.embedding_bag_collection.embedding_bags.item_table.weight, sparse_arch.embedding_bag_collection.embedding_bags.tags_table.weight], <user item tags: sum of fp32[30, 8]>, sparse_features_values, sparse_features_lengths)
return dense_features, pooled_lookup""",
    )
    assert_expected_inline(
        snapshot(dense),
        """\
input dense_features: f32[s0, 6]
input pooled_lookup: f32[s0, 24]
linear: f32[s0, 12] = linear(dense_features, dense_arch.model._mlp.0._linear.weight, dense_arch.model._mlp.0._linear.bias)
relu: f32[s0, 12] = relu(linear)
linear#2: f32[s0, 8] = linear(relu, dense_arch.model._mlp.1._linear.weight, dense_arch.model._mlp.1._linear.bias)
relu#2: f32[s0, 8] = relu(linear#2)
cat: f32[s0, 32] = cat([relu#2, pooled_lookup], 1)
reshape: f32[s0, 4, 8] = reshape(cat, [-1, 4, 8])
permute: f32[s0, 8, 4] = permute(reshape, [0, 2, 1])
matmul: f32[s0, 4, 4] = matmul(reshape, permute)
select: i64[6] = select(inter_arch.triu_indices, 0, 0)
select#2: i64[6] = select(inter_arch.triu_indices, 0, 1)
reshape#2: i64[4, 4] = reshape(i64[16](0, 1, 2, 3, 4, 5, 6, 7, ...), [4, 4])
index: i64[6] = index(reshape#2, [select, select#2])
reshape#3: f32[s0, 16] = reshape(matmul, [-1, 16])
index_select: f32[s0, 6] = index_select(reshape#3, 1, index)
cat#2: f32[s0, 14] = cat([relu#2, index_select], 1)
linear#3: f32[s0, 20] = linear(cat#2, over_arch.model.0._mlp.0._linear.weight, over_arch.model.0._mlp.0._linear.bias)
relu#3: f32[s0, 20] = relu(linear#3)
linear#4: f32[s0, 1] = linear(relu#3, over_arch.model.1.weight, over_arch.model.1.bias)
return linear#4""",
    )


def test_snapshot_of_the_sparse_side_of_target_attention():
    assert_expected_inline(
        snapshot(exported("target_attention")[2].split()[0]),
        """\
input dense: f32[s0, 6]
input kjt_values: i64[s1]
input kjt_lengths: i64[3, s0]
key_lengths: i64[s0] = recexport.key_lengths(kjt_values, kjt_lengths, None, None, 1)
padded_lookup: f32[s0, 5, 8] = recexport.padded_lookup([sparse.embeddings.user_table.weight, sparse.embeddings.item_table.weight, sparse.embeddings.tags_table.weight], <user item tags: fp32[30, 8]>, kjt_values, kjt_lengths, feature=1, width=5, padding=0.0)
return dense, key_lengths, padded_lookup""",
    )


def test_halves_save_as_ordinary_programs(tmp_path):
    case, model, program = exported("longest")
    for name, half in zip(("sparse.pt2", "dense.pt2"), program.split()):
        torch.export.save(half, tmp_path / name)
    sparse, dense = (torch.export.load(tmp_path / name).module() for name in ("sparse.pt2", "dense.pt2"))
    case.check(through(program, lambda *flat: dense(*sparse(*flat))), model)


@pytest.mark.parametrize(
    "function",
    [
        lambda self, dense, kjt: self.sparse(kjt)["item"].values(),
        lambda self, dense, kjt: self.head(self.sparse(kjt)["item"].values()).relu(),
        lambda self, dense, kjt: self.head(self.sparse(kjt)["item"].to_padded_dense())[:, :3].sum(1),
        lambda self, dense, kjt: self.head(self.sparse(kjt)["item"].to_padded_dense(2)) / (kjt.values().shape[0] + 1),
        lambda self, dense, kjt: self.head(self.head.weight[kjt["item"].lengths().clamp(max=1)]),
    ],
    ids=["no dense side", "ragged result", "slice of a padded length", "count of ids", "indexed parameter"],
)
def test_unusual_models_are_cut_once(function):
    case = Case(lambda: Apply(function, sparse=sequence_collection(), head=nn.Linear(DIM, 2)))
    model = case.build()
    case.check(composed(case.export(model)), model)


def test_the_sparse_half_refuses_a_target_count_that_is_not_the_batch():
    _, _, program = exported("interest")
    with pytest.raises(RuntimeError, match="Runtime assertion failed"):
        program.split()[0].module()(*program.flatten(*Requests().draw(9)))


def test_the_sparse_half_checks_an_index_that_the_dense_half_uses():
    case, _, program = exported("last_step")
    with pytest.raises(RuntimeError, match="an index is out of range"):
        program.split()[0].module()(*program.flatten(*case.requests.draw(9, longest=90)))


@pytest.mark.parametrize(
    ("name", "culprit", "sides"),
    [("routed", r"row_lookup.*\n.*experts", "sdsd"), ("projected_before_padding", "to_padded", "sd")],
)
def test_a_model_that_cannot_be_cut_once_still_runs_in_stages(name, culprit, sides):
    case, model, program = exported(name)
    with pytest.raises(recexport.ExportError, match=f"cannot be cut once.*{culprit}"):
        program.split()
    cut = Cut(program._graph, program._schema)
    stages = cut.stages()
    assert "".join("sd"[stage.is_delegated] for stage in stages) == sides
    case.check(through(program, chained(cut.graph, stages, [stage.graph.bound() for stage in stages])), model)


def test_a_number_read_from_the_data_stays_out_of_the_dense_half():
    def scaled(self, dense, kjt):
        return self.head(self.sparse(kjt)["item"]) * kjt.lengths().max().item()

    case = Case(lambda: Apply(scaled, sparse=bag_collection(), head=nn.Linear(DIM, 1)))
    program = case.export(model := case.build())
    with pytest.raises(recexport.ExportError, match="reads a number from a tensor"):
        program.split()
    cut = Cut(program._graph, program._schema)
    stages = cut.stages()
    assert [stage.is_delegated for stage in stages] == [False, True, False]
    case.check(through(program, chained(cut.graph, stages, [stage.graph.bound() for stage in stages])), model)


def test_a_loaded_model_with_one_id_for_each_feature_keeps_its_dense_side(tmp_path):
    """Its count of ids is a multiple of the batch."""

    def forward(self, dense, kjt):
        return self.head(torch.cat([dense, *map(self.table, kjt.values().view(len(KEYS), -1))], 1))

    def request(samples):
        return torch.randn(samples, WIDTH), kjt_of({key: [[at] for at in range(samples)] for key in KEYS})

    model = Apply(forward, table=nn.Embedding(9, DIM), head=nn.Linear(WIDTH + len(KEYS) * DIM, 1))
    recexport.export(model, request(4)).save(tmp_path / "model.pt2")
    program, given = recexport.load(tmp_path / "model.pt2"), request(7)
    stages = Cut(program._graph, program._schema).stages()
    assert [any(map(is_matmul, stage.graph.nodes)) for stage in stages] == [False, True]
    for run in (program.portable(), composed(program)):
        torch.testing.assert_close(run(*given), model(*given))
