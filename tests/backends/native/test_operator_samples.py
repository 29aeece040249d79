"""Each operator that the engine takes, on torch's own samples. docs/operators.md says how many of those it takes."""

import pytest
import torch
from operators import core
from operators.table import PAGE

pytestmark = [pytest.mark.exhaustive, pytest.mark.one_stack]


@pytest.mark.parametrize("name", core.names())
def test_operator(name):
    counts = core.checked(name)
    if torch.__version__.startswith("2.14."):
        rows = [row for row in PAGE.read_text().partition(core.HEADING)[2].splitlines() if f"`{name}`" in row]
        assert [
            row for row in rows if row.startswith(f"| {core.group_of(*counts)}") and core.entry(name, *counts) in row
        ]
