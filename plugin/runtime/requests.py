"""From a call's arguments to a program's input tensors. This is on every call's path, so closures do the work.

It checks the arguments' structure and sizes. `batch/conform.py` converts types and key orders, and the graph checks
what the tensors hold.
"""

import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from recexport.batch.conform import Conformer
from recexport.batch.schema import Port, Schema, Size
from recexport.batch.spelled import Read, jagged_reader, keyed_jagged_reader, wrong_type
from recexport.batch.tree import Tree, one_level, plain
from recexport.ir.size_rules import size_rules
from recexport.ops.errors import InputError


class Reader:
    """Called with a call's arguments, it gives the flat inputs in the schema's form."""

    def __init__(self, schema: Schema) -> None:
        ports, arguments = iter(schema.inputs), schema.arguments
        self._schema, self._names = schema, arguments.names
        self._ports: list[list[Port]] = []  # of each tensor or jagged container, named by its path in the arguments
        self._reads = [self._read(tree, ports, name) for name, tree in zip(arguments.names, arguments.children)]
        self._all_positional = schema.positional[: len(self._names)] == self._names
        self._conform = Conformer(self._ports, schema.on_bad_id)
        self.check_sizes = _size_check(schema)

    def __call__(self, args: tuple[object, ...], kwargs: dict[str, object]) -> list[Tensor]:
        return self.conformed(self.as_spelled(args, kwargs))

    def as_spelled(self, args: tuple[object, ...], kwargs: dict[str, object]) -> list[Any]:
        """What the arguments hold for each input, unconverted. A wholly native program takes this as it is."""
        if kwargs or len(args) != len(self._reads) or not self._all_positional:
            args = self._bind(args, kwargs)
        flat: list[Any] = []
        for read, value in zip(self._reads, args):
            read(value, flat)
        return flat

    def conformed(self, fields: list[Any]) -> list[Tensor]:
        self.check_sizes(flat := self._conform(fields))
        return flat

    def _bind(self, args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[object, ...]:
        given = dict(zip(self._schema.positional, args)) | kwargs
        if len(given) != len(args) + len(kwargs) or given.keys() != set(self._names):
            got = [*self._schema.positional[: len(args)], *["?"] * (len(args) - len(self._schema.positional)), *kwargs]
            raise InputError(f"the program takes the arguments ({', '.join(self._names)}), not ({', '.join(got)})")
        return tuple(given[name] for name in self._names)

    def _read(self, tree: Tree, ports: Iterator[Port], where: str) -> Read:
        if tree.kind == "constant":
            return _constant(tree.detail, where)
        if tree.kind == "unread":
            return lambda value, flat: None
        if tree.kind in ("tensor", "keyed_tensor"):
            self._ports.append([dataclasses.replace(next(ports), name=where)])
            return _tensor if tree.kind == "tensor" else _keyed_tensor(tree, where)
        if tree.kind in ("keyed_jagged", "jagged"):
            own = {role: dataclasses.replace(next(ports), name=f"{where}.{role}") for role in tree.detail}
            self._ports.append(list(own.values()))
            return jagged_reader(own, where) if tree.kind == "jagged" else keyed_jagged_reader(own, where)
        reads = [self._read(child, ports, f"{where}.{name}") for name, child in zip(tree.names, tree.children)]
        one_by_one = _container(tree, reads, where)
        is_flat_dict = tree.kind == "dict" and all(child.kind in ("tensor", "unread") for child in tree.children)
        read = _dict_of_tensors(tree, one_by_one) if is_flat_dict else one_by_one
        return _without(list(tree.detail), read, where) if tree.kind == "dict" and tree.detail else read


def _without(absent: list[str], read_entries: Read, where: str) -> Read:
    """Also refuse the keys that the model looked for in this dict at export, and did not find."""

    def read(value: object, flat: list[Tensor]) -> None:
        for name in absent:
            if isinstance(value, dict) and value.get(name) is not None:
                raise InputError(
                    f"{where}.{name} was absent at export, which fixed it: export with it, or leave it out"
                )
        read_entries(value, flat)

    return read


def _dict_of_tensors(tree: Tree, one_by_one: Read) -> Read:
    """Read all entries in one call. With a tensor for each feature, `one_by_one` costs as much as a small batch."""
    names = [name for name, child in zip(tree.names, tree.children) if child.kind == "tensor"]
    if len(names) < 2:
        return one_by_one
    entries = operator.itemgetter(*names)

    def read(value: object, flat: list[Tensor]) -> None:
        try:
            flat.extend(entries(value)) if type(value) is dict else one_by_one(value, flat)
        except KeyError:
            one_by_one(value, flat)

    return read


def _tensor(value: Any, flat: list[Tensor]) -> None:
    flat.append(value)


def _constant(expected: object, where: str) -> Read:
    def read(value: object, flat: list[Tensor]) -> None:
        if isinstance(value, Tensor) or plain(value) != expected:
            raise InputError(f"{where} was {expected!r} at export, which fixed it, and is now {value!r}")

    return read


def _keyed_tensor(tree: Tree, where: str) -> Read:
    widths, key_dim = tree.detail

    def read(value: Any, flat: list[Tensor]) -> None:
        if not hasattr(value, "key_dim"):
            raise wrong_type(where, "a KeyedTensor", value)
        if value.keys() == tree.names and value.length_per_key() == widths and value.key_dim() == key_dim:
            return flat.append(value.values())
        found = dict(zip(value.keys(), value.length_per_key()))
        for key, width in zip(tree.names, widths):
            if found.get(key) != width or value.keys().count(key) > 1 or value.key_dim() != key_dim:
                raise InputError(f"{where} must hold feature {key!r} once, {width} wide along dimension {key_dim}")
        return flat.append(torch.cat([value[key] for key in tree.names], key_dim))

    return read


def _container(tree: Tree, reads: list[Read], where: str) -> Read:
    names = tree.names
    if tree.kind in ("dataclass", "dict"):  # an entry that the model never reads may be left out
        kept = [at for at, child in enumerate(tree.children) if child.kind != "unread"]
        names, reads = [names[at] for at in kept], [reads[at] for at in kept]

    def children(value: object) -> Sequence[object] | None:
        if tree.kind == "pytree":
            return one_level(value)[0]
        if isinstance(value, dict):
            return [value[name] for name in names]
        if tree.kind in ("dataclass", "dict"):
            return [getattr(value, name) for name in names]
        return value if isinstance(value, tuple | list) else None

    def read(value: object, flat: list[Tensor]) -> None:
        try:
            found = children(value)
        except (KeyError, AttributeError, TypeError):
            found = None
        if found is None or len(found) != len(reads):
            raise wrong_type(where, f"a {tree.kind} with the entries {names}", value)
        for read_child, child in zip(reads, found):
            read_child(child, flat)

    return read


def _size_check(schema: Schema) -> Callable[[list[Tensor]], None]:
    """Compile the ranks and the size rules into one function, which raises for the first that is broken."""
    index_of, rules = {port.name: index for index, port in enumerate(schema.inputs)}, list(size_rules(schema))

    def refusal(flat: list[Tensor], name: str, why: str) -> InputError:
        return InputError(f"{name} has shape {list(flat[index_of[name]].shape)}, but {why}")

    def wrong_rank(flat: list[Tensor], index: int) -> InputError:
        return refusal(flat, schema.inputs[index].name, f"must have {len(schema.inputs[index].shape)} dimensions")

    def broken(flat: list[Tensor], index: int) -> InputError:
        name, dim = rules[index].subject
        why = rules[index].complaint(lambda size: flat[index_of[size.input]].shape[size.dim])
        size = schema.inputs[index_of[name]].shape[dim]
        origin = schema.origins.get(size.name) if isinstance(size, Size) else None
        return refusal(flat, name, f"its dimension {dim} {why}" + (f"\n  Where: {origin}" if origin else ""))

    lines = ["def check(flat):", "pass"]
    for index, port in enumerate(schema.inputs):
        lines.append(f"if len(s{index} := flat[{index}].shape) != {len(port.shape)}: raise wrong_rank(flat, {index})")
    for index, rule in enumerate(rules):
        holds = rule.code(lambda size: f"s{index_of[size.input]}[{size.dim}]")
        lines.append(f"if not {holds}: raise broken(flat, {index})")
    scope: dict[str, Any] = {"wrong_rank": wrong_rank, "broken": broken}
    exec("\n    ".join(lines), scope)  # `code` writes only integers, so nothing of a file's text is in it
    return scope.pop("check")
