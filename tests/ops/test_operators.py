"""Each row of the operator table: its fake, its decomposition, and its export."""

import pytest
import torch
from operators.harness import EXAMPLE, SIZES, Calls, assert_same, expected, foreign_operators, outcome, tracing
from operators.samples import Draw
from operators.table import CASES, PAGE, page
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_map_only

from recexport.decomps import decompositions
from recexport.ops.fbgemm.fakes import FAKES

pytestmark = pytest.mark.exhaustive
OURS = [case for case in CASES if case.namespace == "recexport"]
THROUGH_DYNAMO = {
    "jagged_index_select-sized",
    "jagged_2d_to_dense",
    "regroup_keyed_tensor",
    "zero_collision_hash",
    "bounds_check_indices-warning",
}


def each(cases, lowering=False):
    def marks(case):
        reason = (lowering and case.no_decomposition) or (not case.operators and "this FBGEMM lacks the operator")
        return [pytest.mark.skip(reason=reason)] if reason else []

    return pytest.mark.parametrize("case", [pytest.param(case, id=str(case), marks=marks(case)) for case in cases])


@each(CASES)
def test_fake_describes_the_real_result(case):
    args = case.sample(Draw(*EXAMPLE))
    for operator in case.operators:
        mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
        fake_args = tree_map_only(torch.Tensor, mode.from_tensor, args)
        with tracing(), mode, enable_python_dispatcher():
            fakes = outcome(operator, operator, fake_args)
        for fake, real in zip(fakes, expected(case, operator, args), strict=True):
            if not isinstance(real, torch.Tensor):
                assert fake == real
                continue
            assert (fake.dtype, fake.device, fake.dim()) == (real.dtype, real.device, real.dim())
            assert all(isinstance(size, torch.SymInt) or size == true for size, true in zip(fake.shape, real.shape))


@each(CASES, lowering=True)
def test_decomposition_matches_the_oracle(case):
    for sizes in SIZES:
        args = case.sample(Draw(*sizes))
        for operator in case.operators:
            found = outcome(operator, decompositions()[operator], args)
            assert_same(found, expected(case, operator, args), case.tolerance)


@each([case for case in CASES if case.reference and not case.no_kernel])
def test_kernel_matches_the_reference(case):
    for sizes in SIZES:
        args = case.sample(Draw(*sizes))
        for operator in case.operators:
            assert_same(outcome(operator, operator, args), expected(case, operator, args), case.tolerance)


def check_export(case, *, unbacked, strict):
    calls = Calls(case, unbacked)
    program = calls.export(case, strict)
    assert not foreign_operators(program)
    module = program.module()
    for batch, count in SIZES:
        args = case.sample(Draw(batch, count))
        for operator, found in zip(case.operators, module(*calls.arguments(args, count)), strict=True):
            assert_same(found, expected(case, operator, args), case.tolerance)


@each(CASES, lowering=True)
def test_export_is_right_at_other_sizes(case):
    check_export(case, unbacked=True, strict=False)


# Dynamo uses the same fakes, so one of each kind of correction will do.
@each([case for case in CASES if str(case) in THROUGH_DYNAMO])
def test_strict_export_with_backed_id_counts(case):
    check_export(case, unbacked=False, strict=True)


@each(OURS)
def test_our_operator_is_registered_properly(case):
    (operator,) = case.operators
    args = case.sample(Draw(*EXAMPLE))
    if case.has_gradient and not case.no_decomposition:
        args = tree_map_only(torch.Tensor, lambda tensor: tensor.requires_grad_(tensor.is_floating_point()), args)
    torch.library.opcheck(operator, args)


def test_table_and_registries_cover_the_same_operators():
    assert {operator for case in CASES if not case.no_decomposition for operator in case.operators} == set(
        decompositions()
    )
    # The two composites are traced through the operators that they call.
    composites = {"dense_to_jagged", "jagged_index_select"}
    listed = {name for case in CASES if case.namespace == "fbgemm" for name in case.names.split()}
    assert listed - composites - {"bounds_check_indices"} == set(FAKES)


def test_coverage_page_is_current():
    assert PAGE.read_text().startswith(page()), "run `cd tests/support && python -m operators.table`"
