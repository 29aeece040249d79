"""The device of the tests that are marked `gpu`. With RECEXPORT_TEST_DEVICE=cpu, a CPU stands in to rehearse them."""

import os

import pytest
import torch

DEVICE = torch.device(os.environ.get("RECEXPORT_TEST_DEVICE", "cuda"))
needs_real_gpu = pytest.mark.skipif(DEVICE.type == "cpu", reason="the CPU cannot stand in for this")


def on_device(batch):
    return tuple(part.to(DEVICE) for part in batch)


def fetched(run):
    """`run`, with its inputs sent to the device, and its one result brought back."""
    return lambda *batch: run(*on_device(batch)).cpu()


def has_lost_its_context():
    """After an illegal access or a failed assertion, every CUDA call of a process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
