"""From a call's arguments to a program's input tensors. This is on every call's path, so closures do the work.

It checks structure, types and sizes. What the tensors hold is checked inside the graph.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from recexport.batch.conform import check_start, conformed_ids, conformed_jagged, conformed_kjt, converted, wrong_type
from recexport.batch.jagged import fields_of
from recexport.batch.schema import Port, Schema, Size
from recexport.batch.spelled import Spell, native_conformer, spelled_jagged, spelled_kjt
from recexport.batch.tree import Tree, one_level, plain
from recexport.ir.size_rules import size_rules
from recexport.ops.errors import InputError

Read = Callable[[Any, list[Tensor]], None]


class Reader:
    """With `as_spelled`, it leaves key order, types and sizes to the C library, and may raise any of `NOT_TAKEN`."""

    def __init__(self, schema: Schema, as_spelled: bool = False) -> None:
        ports, arguments = iter(schema.inputs), schema.arguments
        self._schema, self._names, self._as_spelled = schema, arguments.names, as_spelled
        self._reads = [self._read(tree, ports, name) for name, tree in zip(arguments.names, arguments.children)]
        self._all_positional = schema.positional[: len(self._names)] == self._names
        self.check_sizes = (lambda flat: None) if as_spelled else _size_check(schema)

    def __call__(self, args: tuple[object, ...], kwargs: dict[str, object]) -> list[Tensor]:
        if kwargs or len(args) != len(self._reads) or not self._all_positional:
            args = self._bind(args, kwargs)
        flat: list[Tensor] = []
        for read, value in zip(self._reads, args):
            read(value, flat)
        self.check_sizes(flat)
        return flat

    def _bind(self, args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[object, ...]:
        given = dict(zip(self._schema.positional, args)) | kwargs
        if len(given) != len(args) + len(kwargs) or given.keys() != set(self._names):
            got = [*self._schema.positional[: len(args)], *["?"] * (len(args) - len(self._schema.positional)), *kwargs]
            raise InputError(f"the program takes the arguments ({', '.join(self._names)}), not ({', '.join(got)})")
        return tuple(given[name] for name in self._names)

    def _read(self, tree: Tree, ports: Iterator[Port], where: str) -> Read:
        skip = self._schema.on_bad_id == "skip"
        if tree.kind == "tensor":
            return _any_tensor(next(ports)) if self._as_spelled else _tensor(next(ports), where, skip)
        if tree.kind == "constant":
            return _constant(tree.detail, where)
        if tree.kind == "unread":
            return lambda value, flat: None
        if tree.kind == "keyed_tensor":
            return _keyed_tensor(tree, _tensor(next(ports), where, skip), where)
        if tree.kind in ("keyed_jagged", "jagged"):
            own = {role: next(ports) for role in tree.detail}
            if self._as_spelled:
                return _all_of(spelled_jagged(own) if tree.kind == "jagged" else spelled_kjt(own))
            if tree.kind == "jagged":
                return lambda value, flat: flat.extend(conformed_jagged(value, own, where, skip))
            return _keyed_jagged(tree.names, own, where, self._schema.on_bad_id)
        reads = [self._read(child, ports, f"{where}.{name}") for name, child in zip(tree.names, tree.children)]
        one_by_one = _container(tree, reads, where)
        is_flat_dict = tree.kind == "dict" and all(child.kind in ("tensor", "unread") for child in tree.children)
        read = _dict_of_tensors(tree, one_by_one) if self._as_spelled and is_flat_dict else one_by_one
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


def _all_of(spell: Spell) -> Read:
    return lambda value, flat: flat.extend(spell(value))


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


def _any_tensor(port: Port) -> Read:
    def read(value: object, flat: list[Tensor]) -> None:
        if not isinstance(value, Tensor):
            raise wrong_type(port.name, "a tensor", value)
        flat.append(value)

    return read


def _tensor(port: Port, where: str, skip: bool) -> Read:
    dtype = port.torch_dtype

    def read(value: object, flat: list[Tensor]) -> None:
        if not isinstance(value, Tensor):
            raise wrong_type(where, "a tensor", value)
        if value.dtype is not dtype:
            value = conformed_ids(value, port, where, skip) if port.id_limits else converted(value, port, where)
        flat.append(value.contiguous())

    return read


def _constant(expected: object, where: str) -> Read:
    def read(value: object, flat: list[Tensor]) -> None:
        if isinstance(value, Tensor) or plain(value) != expected:
            raise InputError(f"{where} was {expected!r} at export, which fixed it, and is now {value!r}")

    return read


def _keyed_tensor(tree: Tree, read_values: Read, where: str) -> Read:
    widths, key_dim = tree.detail

    def read(value: Any, flat: list[Tensor]) -> None:
        if not hasattr(value, "key_dim"):
            raise wrong_type(where, "a KeyedTensor", value)
        if value.keys() == tree.names and value.length_per_key() == widths and value.key_dim() == key_dim:
            return read_values(value.values(), flat)
        found = dict(zip(value.keys(), value.length_per_key()))
        for key, width in zip(tree.names, widths):
            if found.get(key) != width or value.keys().count(key) > 1 or value.key_dim() != key_dim:
                raise InputError(f"{where} must hold feature {key!r} once, {width} wide along dimension {key_dim}")
        return read_values(torch.cat([value[key] for key in tree.names], key_dim), flat)

    return read


def _keyed_jagged(keys: list[str], ports: dict[str, Port], where: str, on_bad_id: str) -> Read:
    """The reader of a KeyedJaggedTensor. One with the example's keys and types passes through unconverted."""
    count, dtypes = len(keys), [port.torch_dtype for port in ports.values()]
    weighted, variable = "weights" in ports, "strides" in ports
    natively = native_conformer(ports, on_bad_id)

    def as_is(kjt: object) -> list[Tensor] | None:
        found, values, weights, lengths, offsets, strides, inverse = fields_of(kjt)
        if found != keys or lengths is None or (weights is not None) != weighted or lengths.dim() != 1:
            return None
        if offsets is not None and offsets.is_cpu:
            check_start(offsets, where)  # the lengths may be a cache of these
        tensors = [values, weights] if weighted else [values]
        if not variable:
            if strides is not None or inverse is not None or not count or lengths.shape[0] % count:
                return None
            return [*tensors, lengths.view(count, -1)]
        if strides is None or inverse is None or inverse[0] != keys or strides.shape != (count, 1):
            return None
        return [*tensors, lengths, strides.view(count), inverse[1]]

    def read(value: object, flat: list[Tensor]) -> None:
        try:
            tensors: Sequence[Tensor] | None = as_is(value)
            types = [tensor.dtype for tensor in tensors or ()]
        except AttributeError:
            raise wrong_type(where, "a KeyedJaggedTensor of tensors", value) from None
        if tensors is None or types != dtypes:
            tensors = natively(value) or conformed_kjt(value, keys, ports, where, on_bad_id == "skip")
        for tensor in tensors:
            flat.append(tensor.contiguous())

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
