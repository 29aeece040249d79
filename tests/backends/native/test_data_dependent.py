"""Sizes and scalars that depend on the request run in the library, from a saved file, on every batch."""

import pytest
import torch
from data_dependent import EXPERTS, GROUPS, LOOPS, MASKS, NUMBERS, WRITES, Layers, batch, batches
from natively import Function, natively
from torch.utils._pytree import tree_leaves

import recexport

FAMILIES = {"masks": MASKS, "writes": WRITES, "groups": GROUPS, "numbers": NUMBERS, "experts": EXPERTS, "loops": LOOPS}
SWEEP = [pytest.mark.exhaustive, pytest.mark.one_stack]
QUICK = [EXPERTS["by_domain"], MASKS["where"], GROUPS["isin"], GROUPS["counts_alone"], GROUPS["bincount"]]
QUICK += [NUMBERS["fraction"]]


def served(model, example, folder):
    recexport.export(model.eval(), example).compile().save(folder / "model.pt2")
    return recexport.Predictor(folder / "model.pt2")


@pytest.mark.parametrize(
    "functions",
    [
        pytest.param(QUICK, id="some"),
        *(pytest.param(each.values(), id=name, marks=SWEEP) for name, each in FAMILIES.items()),
    ],
)
def test_a_predictor_gives_what_eager_gives(functions, tmp_path):
    predictor = served(model := Layers(*functions), batch(6), tmp_path)
    for x, ids in batches():
        got = [torch.as_tensor(each) for each in predictor.predict({"x": x.numpy(), "ids": ids.numpy()}).values()]
        torch.testing.assert_close(got, tree_leaves(model(x, ids)), rtol=1e-4, atol=1e-5, equal_nan=True)


def test_a_count_that_the_model_needs_is_checked(tmp_path):
    """The trace calls both sizes by one name, so nothing else would notice that one row has two."""
    predictor = served(Layers(lambda m, x, ids: x[x > 0] + x[:, 0]), (torch.eye(3), torch.zeros(3)), tmp_path)
    for wrong in (torch.ones(3, 3).tril(), torch.eye(3) * torch.tensor([1, 1, 0])):
        with pytest.raises(recexport.InputError, match="another number of elements"):
            predictor.predict({"x": wrong.numpy(), "ids": wrong[0].numpy()})


def test_a_fixed_count_that_the_model_needs_is_checked(tmp_path):
    model = Layers(lambda m, x, ids: m.gate(x[x > 0]), lambda m, x, ids: m.gate(ids.unique()))
    predictor = served(model, (x := torch.eye(4), ids := torch.arange(4.0)), tmp_path)
    got = [torch.as_tensor(each) for each in predictor.predict({"x": x.numpy(), "ids": ids.numpy()}).values()]
    torch.testing.assert_close(got, model(x, ids))
    for wrong in ((x + 1, ids), (x * 0, ids), (x, ids // 2)):
        with pytest.raises(recexport.InputError):
            predictor.predict(dict(zip(("x", "ids"), (each.numpy() for each in wrong))))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the trace asserts that the selection is not empty")
def test_log_softmax_takes_an_empty_selection():
    fast = natively(recexport.export(model := Function(lambda m, x: x[x > 0].log_softmax(0)), (torch.randn(6, 4),)))
    for x, _ in batches():
        torch.testing.assert_close(fast(x), model(x))


def test_a_mask_of_another_length_is_refused():
    def write(m, x, mask):
        return x.index_put([mask], torch.tensor(1.0))

    fast = natively(recexport.export(Function(write), (torch.zeros(4), torch.ones(4, dtype=torch.bool))))
    assert fast(torch.zeros(2), torch.tensor([False, True])).tolist() == [0, 1]
    with pytest.raises((recexport.InputError, ValueError)):
        fast(torch.zeros(3), torch.tensor([False, True]))


def test_floats_round_as_in_python():
    fast = natively(recexport.export(Function(lambda m, x: x.new_ones(torch.sym_int(x.shape[0] * 0.7))), batch(6)[:1]))
    sizes = (1, 10, 90, 170)  # 90 * 0.7 is just below 63
    assert [len(fast(torch.ones(size, 4))) for size in sizes] == [int(size * 0.7) for size in sizes]


def test_torch_compile_runs_a_split_by_counts():
    def route(m, x, ids):
        parts = x[ids.argsort(stable=True)].split(torch.bincount(ids, minlength=3).tolist())
        return torch.cat([expert(part) for expert, part in zip(m.experts, parts)])

    model = Layers(route).eval()
    compiled = torch.compile(model, backend="recexport", dynamic=True)
    with torch.no_grad():
        for inputs in map(batch, (7, 1)):
            torch.testing.assert_close(compiled(*inputs), model(*inputs))
