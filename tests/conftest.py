import os

import pytest
import torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    """Test processes run side by side, and would spin against each other's threads."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
