"""Rewrites as rules: a pattern, conditions, and a replacement."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx

from recexport.ir.builder import Builder, CannotBuild, binds_a_size
from recexport.ir.graph import CHECKS, Graph
from recexport.ir.layouts import read_by_strides
from recexport.ir.nodes import Target, arguments, is_call, is_tensor, outputs_of, shape_of, tensor_of

aten = torch.ops.aten
Captures = dict[str, Any]
# A node, or one for each result of an operator with several. None leaves the node as it is.
Replacement = fx.Node | Sequence[fx.Node] | None
Rule = TypeVar("Rule", bound=Callable[..., Replacement])

_COMMUTATIVE = (aten.add.Tensor, aten.mul.Tensor, aten.maximum.default, aten.minimum.default)
_MOST_REWRITES_PER_NODE = 100  # ends a cycle of rules. Each state of one is a valid graph.


class Miss(Exception):
    """Raised by a rule whose pattern matched and whose condition did not hold. `explain()` shows the message."""


def note_miss(node: fx.Node, name: str, reason: str) -> None:
    """Record why the pass `name` left `node` alone."""
    node.meta["near_misses"] = node.meta.get("near_misses", {}) | {name: reason}


class Call:
    """The pattern of a call of one of `targets`, with patterns for its first arguments.

    A string captures an argument under that name, and must capture the same one each time. A list matches item by
    item. Anything else must be equal. `name` captures the call itself, `alone` asks that it has a single user,
    and `when` is any other test of it.
    """

    def __init__(
        self,
        targets: Target | tuple[Target, ...],
        *args: object,
        name: str = "",
        alone: bool = False,
        when: Callable[[fx.Node], bool] | None = None,
    ) -> None:
        self.targets = targets if isinstance(targets, tuple) else (targets,)
        self._args, self._name, self._alone, self._when = args, name, alone, when

    def matches(self, node: object, found: Captures) -> Iterator[Captures]:
        if not isinstance(node, fx.Node) or not is_call(node, *self.targets):
            return
        if (self._alone and len(node.users) > 1) or (self._when and not self._when(node)):
            return
        found = found | {self._name: node} if self._name else found
        given = list(arguments(node).values()) if self._args else []
        yield from _match_all(self._args, given[: len(self._args)], found)
        if self._args and node.target in _COMMUTATIVE and node.kwargs.get("alpha", 1) == 1:
            yield from _match_all(self._args, [given[1], given[0], *given[2:]][: len(self._args)], found)


def _match(pattern: object, given: object, found: Captures) -> Iterator[Captures]:
    if isinstance(pattern, Call):
        yield from pattern.matches(given, found)
    elif isinstance(pattern, str):
        if found.get(pattern, given) == given:
            yield found | {pattern: given}
    elif isinstance(pattern, list):
        if isinstance(given, list | tuple):
            yield from _match_all(pattern, given, found)
    elif pattern == given:
        yield found


def _match_all(patterns: Sequence[object], given: Sequence[object], found: Captures) -> Iterator[Captures]:
    if not patterns and not given:
        yield found
    elif len(patterns) == len(given):
        for more in _match(patterns[0], given[0], found):
            yield from _match_all(patterns[1:], given[1:], more)


def match(pattern: Call, node: object) -> Captures | None:
    """What `pattern` captures at `node`, if it matches there."""
    return next(pattern.matches(node, {}), None)


class _Rule(NamedTuple):
    pattern: Call | Callable[[fx.Node], bool]
    replace: Callable[..., Replacement]

    def matches(self, node: fx.Node) -> Iterator[Captures]:
        return self.pattern.matches(node, {}) if isinstance(self.pattern, Call) else iter([{}] * self.pattern(node))


def _stands_for(new: fx.Node, old: fx.Node) -> bool:
    if not is_tensor(new):
        return not is_tensor(old)
    ours, theirs = tensor_of(new), tensor_of(old)
    return (ours.dtype, ours.device) == (theirs.dtype, theirs.device) and shape_of(new) == shape_of(old)


def _erase_unused(graph: Graph, nodes: Sequence[fx.Node]) -> None:
    """Erase these nodes and their operands where nothing uses them. It cannot wait, since rules count users."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node.op == "call_function" and not node.users and not node._erased and not is_call(node, *CHECKS):
            pending += node.all_input_nodes
            graph.module.graph.erase_node(node)


class Rules:
    """A pass that applies its rules until none does. It also merges equal calls.

    A rule is a function of a `Builder`, the matched node and the captures. It returns the replacement, which counts
    only if it has the node's shape, type and device.
    """

    def __init__(self, name: str, summary: str = "", is_final: bool = False, rebinds_sizes: bool = False) -> None:
        """With `rebinds_sizes`, rules also get the nodes that read a size from the data, and must keep its symbol."""
        self._is_final, self._rebinds_sizes = is_final, rebinds_sizes
        self.__name__, self.__doc__ = name, summary
        self._by_target: dict[object, list[_Rule]] = defaultdict(list)
        self._for_any: list[_Rule] = []

    def rule(self, pattern: Call | Callable[[fx.Node], bool]) -> Callable[[Rule], Rule]:
        """Register a rule for the nodes that match a pattern, or that pass a test."""

        def register(replace: Rule) -> Rule:
            lists = (
                [self._by_target[each] for each in pattern.targets] if isinstance(pattern, Call) else [self._for_any]
            )
            for rules in lists:
                rules.append(_Rule(pattern, replace))
            return replace

        return register

    def __call__(self, graph: Graph) -> int:
        build, strided, count = Builder(graph, self._is_final), read_by_strides(graph), 0
        pending = graph.nodes[::-1]
        most = _MOST_REWRITES_PER_NODE * len(pending)
        while pending and count < most:
            node = pending.pop()
            if node._erased or node.op != "call_function" or node in strided:
                continue
            if (first := build.visit(node)) is not node:
                node.replace_all_uses_with(first)
                graph.module.graph.erase_node(node)
            elif binds_a_size(node) and not self._rebinds_sizes:
                continue
            elif build.unranked.isdisjoint([node, *node.all_input_nodes]):
                count += self._rewrite(build, node)
                pending += build.added[::-1]
        return count

    def _rewrite(self, build: Builder, node: fx.Node) -> bool:
        for rule in (*self._by_target.get(node.target, ()), *self._for_any):
            for captures in rule.matches(node):
                pairs = self._attempt(build, node, rule, captures)
                for old, new in pairs:
                    old.replace_all_uses_with(new)
                _erase_unused(build.graph, [*build.added, *(old for old, _ in pairs)])
                if pairs:
                    return True
        return False

    def _attempt(self, build: Builder, node: fx.Node, rule: _Rule, captures: Captures) -> list[tuple[fx.Node, fx.Node]]:
        """Each node that the rule replaces, with its replacement."""
        users = len(node.users)
        try:
            found = rule.replace(build, node, **captures)
        except Miss as miss:
            note_miss(node, self.__name__, str(miss))
            return []
        except CannotBuild:
            return []
        if found is None or found is node or len(node.users) > users:
            return []
        if isinstance(found, fx.Node):
            pairs = [(node, found)]
        elif len(outputs_of(node)) == users and all(index < len(found) for index in outputs_of(node)):
            pairs = [(picked, found[index]) for index, picked in outputs_of(node).items()]
        else:
            return []
        return pairs if all(_stands_for(new, old) for old, new in pairs) else []
