"""A few seeds of the generator of sequence models, down each route. Its own command line runs thousands."""

import pytest
from seeded_sequences import check

pytestmark = [pytest.mark.one_stack, pytest.mark.usefixtures("whole_self_check")]


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 24))])
def test_natively(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "seed"),
    [
        *(("portable", seed) for seed in range(3)),
        *(("torchscript", seed) for seed in range(3, 6)),
        *(("onnx", seed) for seed in (6, 7, 8, 13)),
        ("aoti", 0),
        ("compile", 1),
    ],
)
def test_down_another_route(route, seed):
    check(seed, route)
