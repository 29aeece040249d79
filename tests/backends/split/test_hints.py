"""The sizes that stages are tuned for."""

import pytest
import torch
from batches import Requests
from cut_models import exported
from routes import Forward
from torch import nn
from torch.export import Dim

import recexport
from recexport.backends.split.cut import Cut
from recexport.backends.staged.executable import _digest
from recexport.internals import hint_of
from recexport.ir.nodes import shape_of, value


def stages_of(program, **bounds):
    return [stage.graph for stage in Cut(program._graph, program._schema, **bounds).stages()]


def hints_of(graph):
    return [[hint_of(size) for size in value(node).shape] for node in graph.inputs]


def is_near(hint, wanted):
    return 0.85 * wanted <= hint <= wanted


def scored(function, *shapes, **options):
    model = Forward(function, head=nn.Linear(4, 4))
    return recexport.export(model, tuple(torch.randn(*shape, 4) for shape in shapes), **options)


@pytest.fixture(scope="module")
def sequences():
    return scored(
        lambda self, x: self.head(x).softmax(1), (512, 200), dynamic_shapes=((Dim.DYNAMIC, Dim.DYNAMIC, None),)
    )


@pytest.mark.parametrize(
    ("bounds", "batch", "length"),
    [
        ({}, 512, 200),
        ({"max_batch": 32}, 32, 200),
        ({"max_length": 512}, 512, 512),
        ({"max_batch": 10**9, "max_length": 10**5}, 10**9, 10**5),  # which no memory holds
    ],
)
def test_a_dense_stage_is_tuned_for_the_bounds_or_else_the_example(sequences, bounds, batch, length):
    (stage,) = stages_of(sequences, **bounds)
    ((found_batch, found_length, _),) = hints_of(stage)
    assert is_near(found_batch, batch) and is_near(found_length, length) and found_batch != found_length
    assert all(span.lower <= 1 and not span.upper.is_Integer for span in stage.ranges.values())
    assert hints_of(sequences._graph) == [[512, 200, 4]]


def test_a_file_remembers_the_sizes_of_its_example(sequences, tmp_path):
    sequences.save(tmp_path / "model.pt2")
    assert hints_of(*stages_of(recexport.load(tmp_path / "model.pt2"))) == hints_of(*stages_of(sequences))


def test_counts_of_ids_grow_with_the_batch_and_saved_stages_still_fit():
    program = exported("longest")[2]
    _, ids, lengths = program.flatten(*Requests().example())
    sparse, dense = tuned = stages_of(program, max_batch=1000 * lengths.shape[1], max_length=300)
    (count,), (_, batch) = hints_of(sparse)[-2:]
    assert is_near(count, 1000 * len(ids)) and is_near(batch, 1000 * lengths.shape[1])
    assert any(len(shape) == 3 and shape[0] == batch and is_near(shape[1], 300) for shape in hints_of(dense))
    assert list(map(_digest, tuned)) == list(map(_digest, stages_of(program)))


def test_a_stage_knows_the_bounds_of_its_sizes():
    program = scored(lambda self, x: self.head(x), (3,), dynamic_shapes=({0: Dim("batch", max=100)},))
    (stage,) = stages_of(program, max_batch=4096)
    assert is_near(hints_of(stage)[0][0], 100)
    assert stage.ranges[shape_of(stage.inputs[0])[0]].upper == 100


def test_no_hint_is_one_of_the_model_s_own_sizes():
    program = recexport.export(nn.Linear(4, 127), (torch.randn(3, 4),))
    assert hints_of(*stages_of(program, max_batch=127)) == [[113, 4]]


def test_the_hints_make_a_batch_that_the_model_takes():
    def in_groups(self, x):
        return self.head(x).view(-1, 8, 4).sum(1)

    (stage,) = stages_of(scored(in_groups, (16,)), max_batch=1000)
    assert hints_of(stage)[0][0] % 8 == 0 and is_near(hints_of(stage)[0][0], 1000)
    assert stage.bound()(torch.randn(8, 4))[0].shape == (1, 4)
