"""What a call on a GPU waits for: its checks once, after its last stage, and on a stream of its own."""

import contextlib
import threading
from unittest import mock

import pytest
import torch

from recexport.backends.staged.streams import Streams
from recexport.backends.verdicts import Expectation, enforce, read_together


def test_the_checks_of_all_stages_are_read_once_after_the_last(monkeypatch):
    events, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: events.append("wait") or tolist(tensor))
    with pytest.raises(RuntimeError, match="third"), read_together():
        enforce(torch.zeros(1, dtype=torch.int32), [Expectation(0, "first")])
        enforce(torch.tensor([True, False]), [Expectation(True, "second"), Expectation(True, "third")])
        events.append("last stage")
    assert events == ["last stage", "wait"]
    with pytest.raises(RuntimeError, match="at once"):
        enforce(torch.ones(1), [Expectation(0, "at once")])


class Stream:
    """Knows which work it would wait for."""

    def __init__(self, device=None):
        self.pending = set()

    def wait_stream(self, other):
        self.pending |= other.pending


@pytest.fixture
def cuda(monkeypatch):
    default, chosen = Stream(), threading.local()

    @contextlib.contextmanager
    def on(stream):
        before, chosen.stream = getattr(chosen, "stream", default), stream
        try:
            yield
        finally:
            chosen.stream = before

    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda device=None: default)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: getattr(chosen, "stream", default))
    return torch.cuda


def test_a_caller_waits_for_its_inputs_and_not_for_another_callers_work(cuda):
    streams, waits, together = Streams(torch.device("cuda")), {}, threading.Barrier(2)
    cuda.default_stream().pending.add("inputs")
    result = mock.Mock()

    def call(name):
        cuda.current_stream().pending.add(name)
        together.wait(10)
        waits[name] = set(cuda.current_stream().pending)
        return [result]

    threads = [threading.Thread(target=streams.run, args=[call, name]) for name in "ab"]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert waits == {"a": {"inputs", "a"}, "b": {"inputs", "b"}}
    assert cuda.default_stream().pending == {"inputs", "a", "b"}
    result.record_stream.assert_called_with(cuda.default_stream())


def test_a_call_that_raises_still_holds_back_what_follows_it(cuda):
    def call():
        cuda.current_stream().pending.add("reads the inputs")
        raise KeyError

    with pytest.raises(KeyError):
        Streams(torch.device("cuda")).run(call)
    assert cuda.default_stream().pending == {"reads the inputs"}


def test_a_stream_that_the_caller_chose_is_kept(cuda):
    with cuda.stream(chosen := Stream()):
        assert Streams(torch.device("cuda")).run(lambda: [cuda.current_stream()]) == [chosen]
