"""Hooks change nothing else in a function. This also watches the private assembler of Dynamo's that places them."""

import contextlib
import difflib
import inspect
import sys
import textwrap

import pytest
import torch

import recexport
from recexport.capture.python import bytecode
from recexport.capture.python.bytecode import Hook, hooked, is_call, is_called

seen = []


def note(value, name):
    seen.append(name)
    return value


def calls(instructions):
    return (Hook(index, note, "call") for index, each in enumerate(instructions) if is_call(each))


def called_ints(instructions):
    loads = (index for index, each in enumerate(instructions) if (each.opname, each.argval) == ("LOAD_GLOBAL", "int"))
    return (Hook(index, note, "int") for index in loads if is_called(instructions, index))


def test_only_a_builtin_that_is_called_gets_a_hook():
    def function(x):
        called = int("3" if x else "4", base=10), [int(each) for each in "1"], list(map(int, "2"))
        return called, type(x) is int, {"dtype": int}, isinstance(x, (int, float)), int.from_bytes(b"a", "big")

    want = function(1)
    seen.clear()
    with hooked(function, called_ints):
        assert function(1) == want
    assert seen == ["int"] * 3


def test_long_functions_generators_and_handlers_run_as_before():
    def work():
        lines = inspect.getsource(textwrap).splitlines()[:40]
        edited = [line.replace("e", "a") for line in lines]
        return list(difflib.ndiff(lines, edited)), list(difflib._mdiff(lines, edited, context=1))

    want = work()
    seen.clear()
    with contextlib.ExitStack() as undo:
        for function in filter(inspect.isfunction, (*vars(difflib).values(), *vars(difflib.Differ).values())):
            undo.enter_context(hooked(function, calls))
        assert work() == want
    assert len(seen) > 100


def test_lines_keep_their_numbers():
    def function(text):
        # fmt: off
        return (text
                .strip()
                .upper(), inspect.currentframe().f_lineno)
        # fmt: on

    want = function("a")
    with hooked(function, calls):
        assert function("a") == want


def test_a_python_whose_bytecode_is_unknown_is_refused(monkeypatch):
    monkeypatch.setattr(bytecode, "NEWEST_PYTHON", (3, sys.version_info.minor - 1))
    with pytest.raises(recexport.ExportError, match=f"does not know that of Python 3.{sys.version_info.minor}"):
        recexport.export(torch.nn.ReLU(), (torch.randn(2, 3),))


def test_a_function_that_exec_makes_in_each_call_is_traced_a_bounded_number_of_times():
    class Generated(torch.nn.Module):
        def forward(self, x):
            exec("def scaled(x):\n    return x * int(x.shape[1])", namespace := {})
            return namespace["scaled"](x)

    program = recexport.export(Generated(), (torch.ones(2, 3),))
    torch.testing.assert_close(program(torch.ones(5, 3)), torch.full((5, 3), 3.0))
