"""The benchmarks of products and of single operators run, and so check their results."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.parametrize(("script", "case"), [("products.py", "tensordot"), ("primitives.py", "atan2")])
def test_one_case_of_a_benchmark(script, case):
    command = [sys.executable, BENCHMARKS / script, case, "--batches", "2"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert case in printed and "geometric mean" in printed
