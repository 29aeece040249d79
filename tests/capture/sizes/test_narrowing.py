"""A program answers its own example, and export says where it takes fewer sizes than the model."""

import numpy as np
import pytest
import torch
from batches import assert_same
from routes import Forward
from torch import randn
from torch.export import Dim

import recexport


def loops_over_the_second(self, x, others):
    return sum(x * row for row in others)


@pytest.mark.parametrize(("samples", "count"), [(4, 3), pytest.param(1, 1, marks=pytest.mark.exhaustive)])
def test_a_size_that_a_loop_fixes_is_named_with_its_line(samples, count, tmp_path):
    model, said = Forward(loops_over_the_second), rf"args_1.size\(0\) is fixed at {count}, .*{__file__}.*for row in"
    with pytest.warns(UserWarning, match=said) as caught:
        program = recexport.export(model, (randn(samples, 2), randn(count, 2)))
    assert [each.filename for each in caught if each.category is UserWarning] == [__file__]
    assert_same(program(*(request := (randn(7, 2), randn(count, 2)))), model(*request))
    program.save(tmp_path / "model.pt2")
    assert f"args_1.size(0) is fixed at {count}" in recexport.load(tmp_path / "model.pt2").explain()


@pytest.mark.exhaustive
def test_to_narrow_a_size_that_was_asked_to_vary_is_an_error():
    model, x = Forward(lambda self, x: torch.cat([part.cumsum(0) for part in x.split(4)])), randn(10)
    with pytest.raises(recexport.ExportError, match=f"(?s)would be kept from 9 to 12.*{__file__}.*a Dim's bounds"):
        recexport.export(model, (x,), dynamic_shapes=({0: Dim.DYNAMIC},))
    with pytest.warns(UserWarning, match="kept from 9 to 12"):
        recexport.export(model, (x,), dynamic_shapes=({0: Dim.AUTO},))
    bounded = recexport.export(model, (x,), dynamic_shapes=({0: Dim("n", min=9, max=12)},))
    assert not bounded._schema.narrowed


def test_a_program_that_would_refuse_its_example_is_not_made():
    x = torch.tensor([[1.0, 2], [-1, 3], [-2, 4]])
    with pytest.raises(recexport.ExportError, match=rf"(?s)refuse its own example.*{__file__}.*as x\[0\]"):
        recexport.export(Forward(lambda self, x: x[x[:, 0] > 0] * x[x[:, 1] > 0]), (x,))
    assert_same(recexport.export(Forward(lambda self, x: x[x[:, 0] > 0][0] * x[x[:, 1] > 0]), (x,))(x), x[0] * x)


def needs_six_alone(self, x, y):
    kept = x[x > 0]
    return (kept * torch.arange(6)).sum() + y if x.size(0) == 1 else kept.sum() + y


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("function", "samples"), [(lambda self, x, y: (x.sum(1) + y, x[x > 0]), 1), (needs_six_alone, 3)]
)
def test_what_one_sample_implies_about_a_mask_does_not_hold_for_more(function, samples):
    model = Forward(function)
    program = recexport.export(model, (torch.ones(samples, 6), randn(samples)))
    for request in ((torch.rand(size, 6) + 1, randn(size)) for size in (1, 5)):
        assert_same([program(*request), program.compile()(*request)], [model(*request)] * 2)


def centred(x):
    return x - x.mean(0) if x.size(0) != 1 else x.clone()


LIBRARY = torch.library.Library("sizes_tests", "FRAGMENT")
LIBRARY.define("composite(Tensor x) -> Tensor")
LIBRARY.impl("composite", centred, "CompositeImplicitAutograd")
opaque = torch.library.custom_op("sizes_tests::opaque", centred, mutates_args=(), schema="(Tensor x) -> Tensor")
opaque.register_fake(centred)


@pytest.mark.exhaustive
@pytest.mark.parametrize("operator", [torch.ops.sizes_tests.composite, opaque], ids=["composite", "opaque"])
def test_an_operator_may_ask_whether_the_batch_is_1(operator):
    program = recexport.export(Forward(lambda self, x: operator(x) * 2), (randn(4, 3),))
    for run in (program, program.compile()):
        for x in (randn(1, 3), randn(5, 3)):
            assert_same(run(x), centred(x) * 2)


def test_ids_for_torchs_own_bags_may_be_empty():
    model = Forward(lambda self, ids, offsets: self.bags(ids, offsets), bags=torch.nn.EmbeddingBag(9, 2))
    program = recexport.export(model, (torch.arange(6), torch.tensor([0, 2, 4])))
    assert_same(program(torch.arange(0), torch.tensor([0, 0])), torch.zeros(2, 2))


@pytest.mark.exhaustive
def test_a_row_that_was_asked_to_vary_is_not_held_at_1_in_silence():
    model, example = Forward(lambda self, user, items: user * items), (randn(1, 4), randn(3, 4))
    assert not recexport.export(model, example)._schema.narrowed
    with pytest.warns(UserWarning, match=r"args_0.size\(0\) is fixed at 1, since the model broadcasts"):
        recexport.export(model, example, dynamic_shapes=({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}))


@pytest.mark.parametrize("join", [torch.mul, lambda *both: torch.stack(both)], ids=["broadcast", "stacked"])
def test_a_size_that_is_1_only_on_the_branch_for_1_is_not_called_fixed(join):
    def forward(self, x, y):
        return join(x.cumsum(1) if x.size(1) > 1 else -x, y)

    model, varying = Forward(forward), ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},) * 2
    program = recexport.export(model, (randn(4, 3), randn(4, 3)), dynamic_shapes=varying)
    assert "fixed at 1" not in program.explain()
    for length in (1, 5):
        assert_same(program(*(request := (randn(2, length), randn(2, length)))), model(*request))


@pytest.mark.exhaustive
def test_a_slice_that_is_broadcast_only_at_the_examples_length():
    model, x = Forward(lambda self, x: x[:, : x.size(1) // 2] * x), randn(4, 3)
    with pytest.warns(UserWarning, match=r"size\(1\) is kept from 2 to 3"):
        program = recexport.export(model, (x,), dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))
    assert_same(program(request := randn(5, 2)), model(request))
    with pytest.raises(recexport.ExportError, match="would be kept from 2 to 3"):
        recexport.export(model, (x,), dynamic_shapes=({0: Dim.AUTO, 1: Dim.DYNAMIC},))


@pytest.mark.exhaustive
def test_a_count_of_chunks_from_numpy_bounds_the_batch():
    model = Forward(lambda self, x: torch.cat([part.cumsum(0) for part in x.chunk(int(np.ceil(x.size(0) / 8)))]))
    with pytest.warns(UserWarning, match="kept from 1 to 8"):
        program = recexport.export(model, (randn(5),))
    for x in (randn(1), randn(8)):
        assert_same(program(x), model(x))
