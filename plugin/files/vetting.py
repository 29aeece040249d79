"""What a saved graph may hold. torch evaluates parts of one as Python, so a file is checked before torch sees it."""

import ast
import functools
import json
import re
from collections.abc import Callable
from typing import Any

import torch

from recexport.ops.errors import ExportError

# fmt: off
_SIZE_FUNCTIONS = {
    "Abs", "Add", "And", "CeilDiv", "CeilToInt", "CleanDiv", "Equality", "ExprCondPair", "FloatPow", "FloatTrueDiv",
    "FloorDiv", "FloorToInt", "GreaterThan", "ITE", "Identity", "IntTrueDiv", "Integer", "LShift", "LessThan", "Max",
    "Min", "Mod", "ModularIndexing", "Mul", "Not", "Or", "Piecewise", "Pow", "PowByNatural", "PythonMod", "RShift",
    "Rational", "RoundDecimal", "RoundToInt", "StrictGreaterThan", "StrictLessThan", "ToFloat", "TruncToFloat",
    "TruncToInt", "Unequality", "Where", "IsNonOverlappingAndDenseIndicator", "ceiling", "floor",
}
# fmt: on
_MADE_FROM_TEXT = {"Symbol": r"[A-Za-z_]\w*", "Float": r"[-+.\de]+"}  # any other would evaluate a string
_SIZE_CONSTANTS = ("true", "false", "oo", "nan", "int_oo")
_FUNCTIONS = re.compile(
    r"_operator\.(getitem|eq|ne|le|ge|lt|gt|neg|pos|abs|add|sub|mul|truediv|floordiv|mod|pow|and_|or_|xor|[lr]shift)"
    r"|math\.(trunc|floor|ceil)|builtins\.round|torch\.(_?sym_[a-z]+2?)"
    r"|torch\.ops\.higher_order\.(cond|while_loop|map_impl|scan|auto_functionalized(_v2)?|wrap_with_(autocast|set_grad_enabled))"
)
_OPERATOR = re.compile(r"torch\.ops\.(\w+)\.(\w+)\.(\w+)", re.ASCII)
# These reach files, the network or the interpreter.
_REFUSED = re.compile(
    r"torch\.ops\.(aten\.(from_file|save|_print)|prim|debugprims|profiler|export|inductor|symm_mem|\w*c10d\w*)\."
)


def _is_size(node: ast.expr) -> bool:
    if isinstance(node, ast.Constant):
        return isinstance(node.value, int | float)
    if isinstance(node, ast.Name):
        return node.id in _SIZE_CONSTANTS
    if isinstance(node, ast.UnaryOp):
        return _is_size(node.operand)
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name):
        return False
    if not all(keyword.arg and _is_size(keyword.value) for keyword in node.keywords):
        return False
    if node.func.id in _MADE_FROM_TEXT and len(node.args) == 1 and isinstance(node.args[0], ast.Constant):
        return re.fullmatch(_MADE_FROM_TEXT[node.func.id], str(node.args[0].value), re.ASCII) is not None
    return (node.func.id in _SIZE_FUNCTIONS or node.func.id.startswith("OpaqueUnaryFn_")) and all(
        map(_is_size, node.args)
    )


@functools.lru_cache(maxsize=4096)
def _is_size_expression(text: str) -> bool:
    try:
        return text.isascii() and _is_size(ast.parse(text, mode="eval").body)
    except SyntaxError:
        return False


def is_operator(target: str) -> bool:
    if _FUNCTIONS.fullmatch(target):
        return True
    if not (found := _OPERATOR.fullmatch(target)) or _REFUSED.match(target):
        return False
    try:
        return isinstance(functools.reduce(getattr, found.groups(), torch.ops), torch._ops.OpOverload)
    except (AttributeError, RuntimeError):
        raise ExportError(
            f"the saved graph calls {target}, which this process does not have",
            hint="import the library that defines it first, or use the version of torch that saved the file",
        ) from None


def _is_name(name: str) -> bool:
    return re.fullmatch(r"\w*", name, re.ASCII) is not None


def _is_weight_name(name: str) -> bool:
    """torch pastes each dotted part into Python between double quotes. No name may leave them and make a call."""
    return not (re.search(r'"|\\(\.|$)', name) and re.search(r"[()]", name))


def _is_plain_tree(text: str) -> bool:
    """Whether a pytree spec holds only tuples and empty dicts. Any other node could name a module to import."""

    def is_plain(tree: dict[str, Any]) -> bool:
        kind = (tree["type"], tree["context"])
        plain = kind in ((None, None), ("builtins.tuple", "null"), ("builtins.dict", "[]"))
        return plain and all(map(is_plain, tree["children_spec"]))

    return is_plain(json.loads(text)[1])


_RULES: dict[str, Callable[..., bool]] = {
    "expr_str": _is_size_expression,
    "target": is_operator,
    "as_operator": is_operator,
    "name": lambda name: name is None or _is_name(name),
    "as_name": _is_name,
    "forward_arg_names": lambda names: all(map(_is_name, names or ())),
    "buffer_name": _is_weight_name,
    "in_spec": _is_plain_tree,
    "out_spec": _is_plain_tree,
    **dict.fromkeys(
        ("guards_code", "as_custom_obj", "custom_obj", "custom_obj_values", "parameter", "tensor_constant"),
        lambda content: not content,
    ),
}
_KEYED_BY_NAME = ("tensor_values", "sym_int_values", "sym_bool_values", "sym_float_values")


def _vet(part: object, keyed_by_name: bool = False) -> None:
    if isinstance(part, list):
        for entry in part:
            _vet(entry)
    elif isinstance(part, dict):
        for key, content in part.items():
            if not (_is_name(key) if keyed_by_name else key not in _RULES or _RULES[key](content)):
                raise ExportError(f"a saved graph may not hold this {key[:40]}: {str(content)[:200]!r}")
            _vet(content, key in _KEYED_BY_NAME and not keyed_by_name)


def vet_graph(serialized: bytes) -> None:
    """Raise unless a graph from `torch.export.save` holds only operators, names and sizes."""
    _vet(json.loads(serialized))
