"""Reading a function's bytecode, and passing some of its values through a hook, with Dynamo's private assembler.

A hook is called in every thread that runs the function, and gives all but the exporting one their own value back. So
nothing in the function's globals changes, and no source is needed.
"""

import contextlib
import dataclasses
import dis
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from torch._dynamo import bytecode_transformation as assembler

from recexport.capture.tracing.substitution import patched
from recexport.ops.errors import ExportError

Instruction = Any  # of `dis`, or of the assembler
Instructions = Sequence[Instruction]
NEWEST_PYTHON = (3, 14)
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX", "CALL_METHOD")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_IDLE = ("NOP", "NOT_TAKEN")
_STATEMENT_ENDS = ("POP_TOP", "POP_ITER", "STORE", "RETURN", "RAISE", "RERAISE")
_HOOK_STACK = 4  # more slots than a call of a hook takes
_CACHED_CODES = 1 << 16  # every trace goes through all the functions that a model can reach, often thousands
_ENTRY_SIZE = 8  # the most code units that one entry of a line table covers
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_OF_HOOKS = ("LOAD_CONST", "IMPORT_NAME", "LOAD_ATTR", "LOAD_GLOBAL")  # whose arguments the assembler must number


class Hook(NamedTuple):
    """`function(value, name)` replaces the value that the instruction number `at` leaves, or with `before` finds."""

    at: int
    function: Callable[[Any, str], Any]
    name: str = ""
    before: bool = False


Rule = Callable[[Instructions], Iterable[Hook]]


def require_known_python() -> None:
    """Refuse a Python whose bytecode we do not know, since misreading it would let a wrong trace pass."""
    if (running := sys.version_info[:2]) > NEWEST_PYTHON:
        raise ExportError(
            "export reads the model's bytecode, and does not know that of Python {}.{}".format(*running),
            hint="export under Python 3.10 to {}.{}, and load the file here".format(*NEWEST_PYTHON),
        )


def nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@functools.lru_cache(maxsize=_CACHED_CODES)
def instructions_of(code: CodeType) -> Instructions:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


@functools.lru_cache(maxsize=_CACHED_CODES)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that `code` may use, also by `getattr` and the like."""
    texts = (each for own in nested(code) for each in (*own.co_names, *own.co_consts) if isinstance(each, str))
    return frozenset(text for text in texts if len(text) < 200)


@functools.lru_cache(maxsize=_CACHED_CODES)
def assigned_in(code: CodeType, kind: str) -> frozenset[str]:
    """The names that `code` assigns or deletes. `kind` is GLOBAL, DEREF or ATTR."""
    opcodes = {dis.opmap[f"{verb}_{kind}"] for verb in ("STORE", "DELETE")}
    codes = [own for own in nested(code) if not opcodes.isdisjoint(own.co_code[::2])]
    return frozenset(each.argval for own in codes for each in instructions_of(own) if each.opcode in opcodes)


def used_by(code: CodeType) -> set[str]:
    """The globals, attributes, variables of closures and strings that `code` itself uses."""
    named = (each for each in instructions_of(code) if each.opname.endswith("DEREF"))
    return {*code.co_names, *(each.argval for each in named), *(each for each in code.co_consts if type(each) is str)}


def is_call(instruction: Instruction) -> bool:
    return instruction.opname in _CALLS


def is_attribute(instruction: Instruction) -> bool:
    return instruction.opname in _ATTRIBUTES


def is_called(instructions: Instructions, index: int) -> bool:
    """Whether the global that is loaded at `index` is called, directly or by `map`."""
    load, previous = instructions[index], instructions[index - 1]
    if is_attribute(instructions[index + 1]):
        return False
    if previous.opname == "LOAD_GLOBAL" and previous.argval == "map":
        return True
    if sys.version_info >= (3, 11):
        return bool(load.arg & 1)
    depth, resume = 1, 0
    for each in instructions[index + 1 :]:
        if each.offset < resume:
            continue
        resume = each.argval if each.opname == "JUMP_FORWARD" else 0
        depth += dis.stack_effect(each.opcode, each.arg, jump=False)
        if depth < 1 or (depth == 1 and each.opcode not in _JUMPS):
            return depth == 1 and is_call(each)
    return False


@functools.lru_cache(maxsize=_CACHED_CODES)
def _without_inlined_builtins(code: CodeType) -> Instructions:
    """Python 3.14 writes `all`, `any` or `tuple` of a generator twice: as a loop, and then as the call that it is."""
    instructions = instructions_of(code)
    loops = [
        range(copy.offset, jump.argval)
        for (copy, builtin), (test, jump) in zip(itertools.pairwise(instructions), itertools.pairwise(instructions[2:]))
        if (copy.opname, builtin.opname, test.opname) == ("COPY", "LOAD_COMMON_CONSTANT", "IS_OP")
    ]
    return [each for each in instructions if not any(each.offset in loop for loop in loops)]


def _outside_comprehensions(instructions: Iterable[Instruction]) -> Iterator[Instruction]:
    """Since Python 3.12 a comprehension is a loop inside its statement, which saves its variables and restores them."""
    saved, loop_end = 0, -1
    for each in instructions:
        stores = each.opname.count("STORE_FAST")
        if each.offset <= loop_end:
            continue
        if each.opname == "LOAD_FAST_AND_CLEAR":
            saved += 1
        elif saved and each.opname == "FOR_ITER":
            loop_end = each.argval + 2 * (sys.version_info >= (3, 13))  # where a pop follows END_FOR
        elif 0 < stores <= saved:
            saved -= stores
        else:
            saved = 0 if stores else saved
            yield each


def statements(code: CodeType, start: int = 0) -> Iterator[Instructions]:
    """Runs of instructions from the offset `start`, each up to the next that stores, jumps or drops a value."""
    statement = []
    rest = (each for each in _without_inlined_builtins(code) if each.offset >= start and each.opname not in _IDLE)
    for each in _outside_comprehensions(rest):
        statement.append(each)
        if each.opcode in _JUMPS or each.opname.startswith(_STATEMENT_ENDS):
            yield statement
            statement = []
    yield from [statement] if statement else []


def statement_at(frame: FrameType) -> Instructions:
    return next(each for each in statements(frame.f_code) if each[-1].offset >= frame.f_lasti)


def is_conditional_jump(instruction: Instruction) -> bool:
    return instruction.opname.startswith("POP_JUMP")


def is_plain_jump(instruction: Instruction) -> bool:
    return instruction.opname in ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")


def required_truth(frame: FrameType) -> bool | None:
    """What the frame's current test must give, if the other way leads straight to a `raise` that it does not handle."""
    instructions = instructions_of(frame.f_code)
    ahead = [
        each for each in instructions if each.offset >= frame.f_lasti and each.opname not in ("PRECALL", "TO_BOOL")
    ]
    jump = next((each for each in ahead[:2] if is_conditional_jump(each)), None)
    if jump is None or any(each.opname == "POP_EXCEPT" for each in instructions):
        return None

    def raises(offset: int) -> bool:
        rest = (statement[-1] for statement in statements(frame.f_code, offset))
        ends = (each for each in rest if each.opcode in _JUMPS or each.opname.startswith(("RETURN", "RAISE")))
        return next(ends).opname == "RAISE_VARARGS"

    if raises(jump.argval) == raises(jump.offset + 1) or not jump.opname.endswith(("TRUE", "FALSE")):
        return None
    return jump.opname.endswith("TRUE") != raises(jump.argval)


def _hooked(instruction: Instruction, hook: Hook) -> list[Instruction]:
    make, name = assembler.create_instruction, hook.function.__name__
    own = assembler.Instruction(instruction.opcode, instruction.opname, instruction.arg, instruction.argval)
    own.target = instruction.target
    call = [
        make("LOAD_CONST", argval=0),
        make("LOAD_CONST", argval=(name,)),
        make("IMPORT_NAME", argval=hook.function.__module__),
        make("LOAD_ATTR", argval=name),
        *assembler.create_rot_n(2),
        make("LOAD_CONST", argval=hook.name),
        *assembler.create_call_function(2, push_null=True),
    ]
    if sys.version_info >= (3, 13) and own.opname == "LOAD_GLOBAL" and instruction.arg & 1:
        own.arg = 0  # it would leave a NULL on top of the value
        call.append(make("PUSH_NULL"))
    return assembler.overwrite_instruction(instruction, [*call, own] if hook.before else [own, *call])


def _fix_extended_args(instructions: list[Instruction]) -> int:
    """Dynamo's assembler leaves its EXTENDED_ARGs without offsets. This gives them some."""
    added = assembler.fix_extended_args(instructions)
    assembler.update_offsets(instructions)
    return added


def _fix_vars(instructions: list[Instruction], *args: Any, **kwargs: Any) -> None:
    """The assembler takes a comprehension's variable for a closure's of the same name. Hooks move neither."""
    assembler.fix_vars([each for each in instructions if each.opname in _OF_HOOKS], *args, **kwargs)


def _linetable_writer(first_line: int) -> tuple[list[int], Callable[[Any, int], None]]:
    """The assembler repeats a change of line in each entry of a long instruction, which shifts all later lines."""
    table, write = assembler.linetable_311_writer(first_line)

    def write_in_entries(positions: Any, size: int) -> None:
        for done in range(0, size, _ENTRY_SIZE):
            write(positions, min(size - done, _ENTRY_SIZE))

    return table, write_in_entries


def _assembled(code: CodeType, hooks: list[Hook]) -> CodeType:
    instructions, keys = assembler.cleaned_instructions(code, safe=True), assembler.get_code_keys()
    for hook in sorted(hooks, key=lambda hook: -hook.at):
        instructions[hook.at : hook.at + 1] = _hooked(instructions[hook.at], hook)
    for each in instructions:
        if each.exn_tab_entry:  # a range of its own, since the ends of a longer one may have moved
            each.exn_tab_entry = dataclasses.replace(each.exn_tab_entry, start=each, end=each)
    corrected = vars(assembler) | {
        "stacksize_analysis": lambda _: code.co_stacksize + _HOOK_STACK,  # its own fails on generators
        "fix_extended_args": _fix_extended_args,
        "fix_vars": _fix_vars,
        "linetable_311_writer": _linetable_writer,
    }
    corrected["assemble"] = FunctionType(assembler.assemble.__code__, corrected)
    assemble = FunctionType(assembler.clean_and_assemble_instructions.__code__, corrected)
    return assemble(instructions, keys, {key: getattr(code, key) for key in keys})[1]


@functools.lru_cache(maxsize=_CACHED_CODES)
def _rewritten(code: CodeType, file: str, rule: Rule) -> CodeType | None:
    """None if the rule finds nothing. `file` is for the cache, since code of two files can be equal."""
    inner = [isinstance(each, CodeType) and _rewritten(each, file, rule) for each in code.co_consts]
    hooks = list(rule(instructions_of(code)))
    if any(inner):
        code = code.replace(co_consts=tuple(new or old for new, old in zip(inner, code.co_consts)))
    if not hooks:
        return code if any(inner) else None

    return _assembled(code, hooks)


def hooked(function: FunctionType, rule: Rule) -> contextlib.AbstractContextManager[None]:
    """Run a function with the hooks that `rule` places."""
    code = _rewritten(function.__code__, function.__code__.co_filename, rule)
    return patched(function, "__code__", code) if code else contextlib.nullcontext()


@functools.lru_cache(maxsize=_CACHED_CODES)
def lacks_hooks(code: CodeType, rule: Rule) -> bool:
    """Whether `rule` would place a hook in `code` itself, and has not."""
    first = next(iter(rule(instructions_of(code))), None)
    return first is not None and first.function.__name__ not in code.co_names
