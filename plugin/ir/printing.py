"""A graph as text that is short enough to review by eye, and the same in every run and on every supported torch."""

import inspect
import operator
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from recexport.batch.schema import dtype_name
from recexport.internals import expression_of
from recexport.ir.nodes import ITEMS, is_call, is_tensor, value
from recexport.ir.source import module_of
from recexport.ops import fused
from recexport.ops.formulas import PairFormulas
from recexport.ops.lookup import LOOKUPS
from recexport.ops.tables.layout import Layout, parse

aten = torch.ops.aten
# Each torch states what it knows about sizes in its own way.
_INCIDENTAL = (
    aten._assert_scalar.default,
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int)
_PLACEMENT = ("device", "layout", "pin_memory")
_TO_THE_END = 2**63 - 1
_MOST_LISTED = 4
# Where torch 2.14 holds a constant, earlier ones compute it with these. See `ops/literals.py`.
_SPELL_A_CONSTANT = ("full", "zeros", "arange", "mul", "add", "cat", "_to_copy")
_MOST_NUMBERS = 8
_MOST_CHARACTERS = 400  # of a formula, which repeats each term that it uses twice
Sections = Sequence[tuple[str, Sequence[fx.Node]]]  # headings, each with the calls under it


def _is_size(node: fx.Node) -> bool:
    """Whether `node` is arithmetic on sizes, which is spelled where it is used. Reading a tensor's value is not."""
    return node.op == "call_function" and isinstance(value(node), _NUMBERS) and not is_call(node, *ITEMS)


def _incidental_nodes(graph: fx.Graph) -> set[fx.Node]:
    found: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if is_call(node, *ITEMS):
            continue  # sizes are spelled with the symbol that it introduces
        if is_call(node, *_INCIDENTAL) or (found.issuperset(node.users) and (node.users or _is_size(node))):
            found.add(node)
    return found


def operator_name(target: Any) -> str:
    namespace, name = getattr(target, "namespace", "aten"), getattr(target, "__name__", target).partition(".")[0]
    return name if namespace == "aten" else f"{namespace}.{name}"


def _parameters(node: fx.Node) -> dict[Any, Any]:
    """Each parameter of the operator that `node` calls, with its default or `...`."""
    if node.target in fused.RECORDS:
        parameters = inspect.signature(node.target).parameters.values()  # type: ignore[arg-type]
        return {each.name: False if each.annotation is bool else None for each in parameters}
    if (schema := getattr(node.target, "_schema", None)) is None:
        return dict.fromkeys([*range(len(node.args)), *node.kwargs], ...)
    return {each.name: each.default_value if each.has_default_value() else ... for each in schema.arguments}


def _summary(layout: Layout) -> str:
    """Which keys read which tables and how, with the features that are alike side by side."""
    alike: dict[str, list[str]] = {}
    for feature in layout.features:
        table = layout.tables[feature.table]
        how = "" if feature.pooling == "none" else f"{feature.pooling} of "
        how += f"{table.format}[{table.rows}, {table.dim}]"
        how += f" in {len(table.shards)} shards" * (len(table.shards) > 1) + " pruned" * bool(table.pruning)
        alike.setdefault(how, []).append(layout.keys[feature.key])
    parts = [f"{' '.join(keys)}: {how}" for how, keys in alike.items()]
    return f"<{'; '.join(parts + ['skips bad ids'] * layout.skip_bad_ids)}>"


def _formula(instructions: Sequence[Mapping[str, Any]]) -> str:
    """As an expression, where t0 is the first of the call's tensors."""
    texts: list[str] = []
    for each in instructions:
        operands = ", ".join(texts[at] for at in each["operands"])
        forms = {"function": "{function}({})", "load": "t{tensor}", "lookup": "t{tensor}[{}]"}
        texts.append(forms.get(each["kind"], "score").format(operands, **each)[:_MOST_CHARACTERS])
    return texts[-1] if texts else "score"


def _formulas(formulas: PairFormulas) -> str:
    programs = (f"{name}: {_formula(program['instructions'])}" for name, program in formulas.programs.items())
    return f"<{'; '.join([f'softmax: {formulas.softmax}', *programs])}>"


def _short_name(dtype: torch.dtype) -> str:
    return dtype_name(dtype).replace("float", "f").replace("uint", "u").replace("int", "i")


def _literal(tensor: Tensor) -> str:
    numbers = [f"{n:g}" if isinstance(n, float) else str(n) for n in tensor.flatten()[:_MOST_NUMBERS].tolist()]
    return f"({', '.join(numbers + ['...'] * (tensor.numel() > _MOST_NUMBERS))})"


class _Printer:
    """Names nodes and symbolic sizes in the order in which they appear."""

    def __init__(
        self, names: Mapping[fx.Node, str], weights: Mapping[str, Tensor], remarks: Mapping[fx.Node, str]
    ) -> None:
        self._names, self._remarks = dict(names), remarks
        self._constants = {node: weights[name] for node, name in names.items() if re.fullmatch(r"constant_\d+", name)}
        self._taken: Counter[str] = Counter()
        self._symbols: dict[sympy.Symbol, sympy.Symbol] = {}

    def lines(self, module: fx.GraphModule, sections: Sections | None = None) -> Iterator[str]:
        nodes, incidental = list(module.graph.nodes), _incidental_nodes(module.graph)
        if sections is None:
            yield from self._lines(module, nodes, incidental)
            return
        yield from self._lines(module, [node for node in nodes if node.op == "placeholder"], incidental)
        for heading, members in sections:
            if lines := [f"  {line}" for line in self._lines(module, members, incidental)]:
                yield from (f"{heading}:", *lines)
        yield from self._lines(module, nodes[-1:], incidental)

    def _lines(self, module: fx.GraphModule, nodes: Sequence[fx.Node], incidental: set[fx.Node]) -> Iterator[str]:
        for node in nodes:
            if node.op == "placeholder":
                if node not in self._names:
                    yield f"input {self._named(node, node.name)}: {self._type(value(node))}"
            elif node.op == "output":
                yield f"return {', '.join(map(self._argument, tree_leaves(node.args[0])))}"
            elif node.op == "get_attr":
                yield f"def {self._named(node, 'body')}:"
                yield from (f"  {line}" for line in self.lines(operator.attrgetter(str(node.target))(module)))
            elif self._is_constant(node):
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda at: self._constants[at].cpu())
                placed = {name: given for name, given in kwargs.items() if name not in _PLACEMENT}
                self._constants[node] = node.target(*args, **placed)  # type: ignore[operator]
            elif node not in incidental and not _is_size(node) and node.target is not operator.getitem:
                yield self._call(node) + (f"  # {self._remarks[node]}" if node in self._remarks else "")

    def _is_constant(self, node: fx.Node) -> bool:
        return operator_name(node.target) in _SPELL_A_CONSTANT and self._constants.keys() >= set(node.all_input_nodes)

    def _named(self, node: fx.Node, stem: str) -> str:
        self._taken[stem] += 1
        self._names[node] = stem if self._taken[stem] == 1 else f"{stem}#{self._taken[stem]}"
        return self._names[node]

    def _call(self, node: fx.Node) -> str:
        name = operator_name(node.target)
        call = f"{name}({', '.join(self._arguments(node))})"
        if value(node) is None:
            return call
        return f"{self._named(node, name.rpartition('.')[2].strip('_'))}: {self._type(value(node))} = {call}"

    def _arguments(self, node: fx.Node) -> Iterator[str]:
        """Those that differ from their defaults, by position up to the first that does not."""
        parameters = _parameters(node)
        given, by_position = dict(zip(parameters, node.args)) | node.kwargs, True
        is_fused = node.target in fused.RECORDS
        is_lookup = is_call(node, *LOOKUPS) or (is_fused and "layout" in parameters)
        for name, default in parameters.items():
            argument: Any = given.get(name, default)
            is_absent = argument is None and default is ... and is_lookup
            is_symbol = node.target is fused.compact and name == "count"  # its name differs from run to run
            if argument == default or is_absent or is_symbol or (name in _PLACEMENT and name in node.kwargs):
                by_position = False
            elif is_fused and name == "formulas":
                yield _formulas(PairFormulas.parse(argument))
            elif is_fused and argument is True:
                yield f"{name}=True"
            elif is_lookup and name == "layout":
                yield _summary(parse(argument))
            elif is_lookup and name == "storage" and len(argument) > _MOST_LISTED:
                yield f"[{len(argument)} tensors]"
            else:
                yield f"{name}=" * (name in node.kwargs or not by_position) + self._argument(argument)

    def _argument(self, argument: Any) -> str:
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(self._argument, argument))}]"
        if not isinstance(argument, fx.Node):
            return "end" if argument == _TO_THE_END else repr(argument).removeprefix("torch.")
        if argument in self._constants:
            return self._type(self._constants[argument]) + _literal(self._constants[argument])
        if argument.target is operator.getitem:
            return f"{self._argument(argument.args[0])}[{argument.args[1]}]"
        return self._size(value(argument)) if _is_size(argument) else self._names[argument]

    def _type(self, result: Any) -> str:
        if isinstance(result, Tensor):
            return f"{_short_name(result.dtype)}[{', '.join(map(self._size, result.shape))}]"
        if isinstance(result, list | tuple):
            return f"({', '.join(map(self._type, result))})"
        return self._size(result)

    def _size(self, size: Any) -> str:
        """s0, s1 and so on are sizes of inputs. u0, u1 and so on depend on the data."""
        expression = expression_of(size)
        if not isinstance(expression, sympy.Basic):
            return str(expression)
        for symbol in sympy.preorder_traversal(expression):
            if symbol.is_Symbol and symbol not in self._symbols:
                kind = "u" if symbol.name.lstrip("z").startswith("u") else "s"
                count = sum(known.name[0] == kind for known in self._symbols.values())
                self._symbols[symbol] = sympy.Symbol(f"{kind}{count}", **symbol.assumptions0)
        return str(expression.xreplace(self._symbols))


def graph_text(
    module: fx.GraphModule,
    names: Mapping[fx.Node, str],
    weights: Mapping[str, Tensor],
    sections: Sections | None = None,
    remarks: Mapping[fx.Node, str] | None = None,
) -> str:
    """One line for each input and each call, in the graph's order or else in that of the `sections`.

    `names` has the weight of each placeholder that is not an input. A call's remark ends its line, as a comment.
    """
    return "\n".join(_Printer(names, weights, remarks or {}).lines(module, sections))


def _shape_text(tensor: Tensor) -> str:
    return f"[{', '.join(str(size) if isinstance(size, int) else 'n' for size in map(expression_of, tensor.shape))}]"


def type_of(node: fx.Node) -> str:
    """The types of a node's tensors for a message, such as `f32[n, 16]`, where n is any size that varies."""
    tensors = (leaf for leaf in tree_leaves(value(node)) if isinstance(leaf, Tensor))
    return ", ".join(_short_name(tensor.dtype) + _shape_text(tensor) for tensor in tensors)


def label_of(node: fx.Node) -> str:
    """A short name for a call in a report, such as `linear [n, 16] in Linear (head)`."""
    parts = operator_name(node.target).rpartition(".")[2], _shape_text(value(node)) if is_tensor(node) else None
    return " ".join(filter(None, (*parts, (module := module_of(node)) and f"in {module}")))


def operator_counts(targets: Sequence[object]) -> str:
    counts = Counter(getattr(target, "__name__", str(target)).partition(".")[0] for target in targets)
    return ", ".join(f"{name} x{count}" if count > 1 else name for name, count in counts.most_common())
