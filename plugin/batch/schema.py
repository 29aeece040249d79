"""What a program takes and returns. Every artifact carries this as JSON; docs/reference.md gives the layout."""

import dataclasses
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from zlib import crc32

import torch

from recexport.batch.names import identifier, joined
from recexport.batch.tree import Tree

SCHEMA_FILE = "recexport.json"
Polynomial = list[list[Any]]  # a sum of terms, each a whole factor and then the names of the sizes that it multiplies


def value_of(polynomial: Polynomial, numbers: Mapping[str, Any]) -> Any:
    return sum(int(factor) * math.prod(numbers[name] for name in names) for factor, *names in polynomial)


def dtype_name(dtype: torch.dtype) -> str:
    """A type as files write it, such as "float32"."""
    return str(dtype).removeprefix("torch.")


@dataclass
class Size:
    """A dimension that varies: `scale * name + offset`, where `name` stands for the same number everywhere."""

    name: str
    scale: int = 1
    offset: int = 0

    def at(self, number: int) -> int:
        """The size when `name` is this number."""
        return self.scale * number + self.offset

    def __str__(self) -> str:
        return f"{self.scale}*" * (self.scale != 1) + self.name + f"{self.offset:+}" * (self.offset != 0)


@dataclass
class Condition:
    """`sum(terms) <relation> 0`, which the named sizes of each call must satisfy."""

    terms: Polynomial
    relation: str  # "==", "!=" or ">="


@dataclass
class Port:
    """One tensor that goes in or comes out."""

    name: str
    dtype: str
    shape: list[int | Size | None]  # None: an output's size that depends on the data
    role: str = "tensor"  # or "values", "weights", "lengths", "strides", "inverse" of a jagged container
    keys: list[str] = field(default_factory=list)
    id_limits: dict[str, int] = field(default_factory=dict)  # a key's ids must be in [0, limit)
    unread_keys: list[str] = field(default_factory=list)

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)


def jagged_inputs(ports: Sequence[Port]) -> Iterator[dict[str, int]]:
    """For each jagged container, where its tensors are among the ports, by role."""
    for start, port in enumerate(ports):
        if port.role == "values":
            rest = (at for at in range(start + 1, len(ports)) if ports[at].role in ("tensor", "values"))
            yield {ports[at].role: at for at in range(start, next(rest, len(ports)))}


@dataclass
class Schema:
    inputs: list[Port]
    outputs: list[Port]
    sizes: dict[str, list[int | None]]  # the least and the most of each named size
    arguments: Tree  # a dict, by parameter name
    positional: list[str]  # the parameters that may be given by position, in order
    result: Tree
    on_bad_id: str = "raise"
    expand_sequences: bool = False
    shared_rows: dict[str, list[list[int]]] = field(default_factory=dict)  # see `sharing.py`
    derived: dict[str, Polynomial] = field(default_factory=dict)  # the named sizes that others determine
    conditions: list[Condition] = field(default_factory=list)
    origins: dict[str, str] = field(default_factory=dict)  # the model's line that restricts a named size, or fixes one
    state_dict: dict[str, Any] = field(default_factory=dict)  # its entries that are not weights: `runtime/changes.py`
    table_formats: dict[str, str] = field(default_factory=dict)  # by table name, for those that are not fp32
    narrowed: list[str] = field(default_factory=list)  # a note for each size of which the model may take more values

    def size_notes(self) -> Iterator[str]:
        """Lines for `explain()`: the sizes that are bounded, tied to others or fixed, each with the model's line."""
        for name, where in self.origins.items():
            least, most = self.sizes.get(name, (None, None))
            span = f"from {least} to {most}" if most is not None else f"at least {least}" if least else None
            what = "fixed" if name not in self.sizes else f"restricted, and {span}" if span else "restricted"
            yield f"{name} is {what}: {where}"
        yield from self.narrowed

    def dumps(self) -> str:
        def encode(part: object) -> dict[str, object]:
            return part.to_json() if isinstance(part, Tree) else vars(part)

        optional = ("derived", "conditions", "origins", "state_dict", "table_formats", "narrowed")
        unused = [name for name in optional if not getattr(self, name)]
        return json.dumps({name: part for name, part in vars(self).items() if name not in unused}, default=encode)

    @staticmethod
    def loads(text: str | bytes) -> "Schema":
        def port(shape: list[Any], **fields: Any) -> Port:
            return Port(shape=[Size(**size) if isinstance(size, dict) else size for size in shape], **fields)

        found = Schema(**json.loads(text))
        raw: Any = found
        return dataclasses.replace(
            found,
            inputs=[port(**fields) for fields in raw.inputs],
            outputs=[port(**fields) for fields in raw.outputs],
            arguments=Tree.from_json(raw.arguments),
            result=Tree.from_json(raw.result),
            conditions=[Condition(**fields) for fields in raw.conditions],
        )


def identifiers(paths: Iterable[Iterable[object]], taken: Iterable[str] = ()) -> list[str]:
    """A distinct `identifier` for each path, whatever their order. Only equal paths are numbered as they come.

    Of several paths with one identifier, as "a-b", "a.b" and "a_b" have, the one that spells it exactly keeps it. Each
    other gets its own checksum.
    """
    texts = [(identifier(path), joined(path), ascii(path)) for path in map(tuple, paths)]
    sharing = Counter(stem for stem, _, _ in set(texts))
    exact = Counter(stem for stem, spelled, _ in set(texts) if stem == spelled)
    stems = [
        stem if sharing[stem] == 1 or (stem == spelled and exact[stem] == 1) else f"{stem}_{crc32(path.encode()):08x}"
        for stem, spelled, path in texts
    ]
    used, wanted, names = set(taken), set(stems), []
    for stem in stems:
        name, count = stem, 1
        while name in used or (count > 1 and name in wanted):
            count += 1
            name = f"{stem}_{count}"
        used.add(name)
        names.append(name)
    return names
