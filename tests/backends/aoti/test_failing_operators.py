"""An operator that a library calls through torch may raise, or be under way when the process forks."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from routes import Forward
from torch import nn

import recexport
from recexport.backends.aoti import runner

STALLS = 7  # a batch of this size waits inside the operator
inside, may_leave = threading.Event(), threading.Event()


@torch.library.custom_op("failing_operators::root", mutates_args=())
def root(x: torch.Tensor) -> torch.Tensor:
    if (x < 0).any():
        raise RuntimeError("no root of a negative number")
    if len(x) == STALLS and threading.current_thread() is not threading.main_thread():
        inside.set()
        may_leave.wait()
    return x.sqrt()


root.register_fake(torch.empty_like)


@pytest.fixture(scope="module")
def built():
    """With one runner, so that one call takes them all."""
    model = Forward(lambda self, x: self.top(root(x @ self.top.weight.abs())), top=nn.Linear(4, 4))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "_LEAST_RUNNERS", 1)
        patch.setattr(runner.os, "cpu_count", lambda: 1)
        return model, recexport.export(model, (torch.rand(3, 4),)).compile(dense="inductor")


@pytest.mark.slow
def test_the_call_raises_and_the_next_one_works(built):
    (model, fast), good = built, torch.rand(5, 4)
    with pytest.raises(RuntimeError) as raised:
        fast(-good)
    assert str(raised.value.__cause__) == "no root of a negative number"
    torch.testing.assert_close(fast(good), model(good))


@pytest.mark.slow
def test_a_child_that_is_forked_during_a_call_can_call(built):
    (model, fast), good = built, torch.rand(5, 4)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: torch.testing.assert_close(fast(good), model(good)), daemon=True
    )
    with ThreadPoolExecutor(1) as pool:
        stalled = pool.submit(fast, batch := torch.rand(STALLS, 4))
        try:
            assert inside.wait(60)
            child.start()
        finally:
            may_leave.set()
        torch.testing.assert_close(stalled.result(), model(batch))
    child.join(60)
    child.kill()
    assert child.exitcode == 0
