"""From a request, flat or by column, to a program's inputs as NumPy arrays. Nothing here imports torch."""

import difflib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from recexport.batch.cells import Cells, Numbers, Place, bags_in, cells_of
from recexport.batch.fixed import Fields, FixedColumns
from recexport.ops.errors import InputError


class _Request:
    """The columns of a mapping or a table, and how many samples those that have been read hold."""

    def __init__(self, columns: Any) -> None:
        self._columns, self._counts = columns, dict[str, tuple[str, int]]()
        self.names: Collection[Any] = columns
        self._repeated: Collection[Any] = ()
        if not isinstance(columns, Mapping):
            names = columns.column_names if hasattr(columns, "column_names") else getattr(columns, "columns", None)
            if names is None:
                kind = type(columns).__name__
                raise InputError(
                    f"a request is a mapping from names to columns, or an Arrow or pandas table, not a {kind}"
                )
            self.names = Counter(list(names))
            self._repeated = [name for name, copies in self.names.items() if copies > 1]

    def find(self, names: Sequence[str]) -> str | None:
        for name in names:
            if name in self.names:
                return name
        return None

    def require(self, names: Sequence[str]) -> str:
        if not names:
            raise InputError("two of the program's inputs would have columns of one name: send the flat inputs")
        if (name := self.find(names)) is None:
            close = difflib.get_close_matches(names[0], [name for name in self.names if isinstance(name, str)], n=1)
            raise InputError(f"column {names[0]!r} is missing from the request" + f", which has {close}" * bool(close))
        return name

    def __getitem__(self, name: str) -> Any:
        if name in self._repeated:
            raise InputError(f"the request has several columns named {name!r}")
        return self._columns[name]

    def cells(self, name: str, size: str | None) -> Cells:
        """Columns with the same `size` must be equally long."""
        cells = column if type(column := self[name]) is list else cells_of(column, f"column {name!r}")
        if size is not None:
            first, count = self._counts.setdefault(size, (name, len(cells)))
            if len(cells) != count:
                raise InputError(f"column {name!r} has {len(cells)} samples, but column {first!r} has {count}")
        return cells

    def samples(self, size: str | None) -> int:
        return self._counts[size][1] if size in self._counts else 1


@dataclass(eq=False)
class _Column:
    """The names that a column may have, the usual one first. Any but `own` is dropped if another column has it too."""

    names: list[str]
    own: Collection[str] = ()


def _size_of(dimension: Any) -> str | None:
    return repr(dimension) if isinstance(dimension, dict) else None


def _feature_column(path: Sequence[str], stem: str, *key: str) -> _Column:
    qualified = [".".join((owner, *key)) for owner in (path[-1], ".".join(path), stem)]
    return _Column(list(dict.fromkeys([".".join(key)] * bool(key) + qualified)), own=qualified[2:])


def _sample_of(name: str, unit: str = "sample") -> Place:
    return lambda at: f"column {name!r}, {unit} {at}"


class _Port:
    def __init__(self, port: Fields, skips_bad_ids: bool) -> None:
        self.name, self.shape, has_limits = port["name"], port["shape"], bool(port["id_limits"])
        self.numbers = Numbers(port["dtype"], has_limits or port["role"] == "values", skips_bad_ids and has_limits)
        self.widths = [size if isinstance(size, int) else None for size in self.shape[1:]]

    def is_ready(self, column: object) -> bool:
        is_array = type(column) is np.ndarray
        return is_array and column.dtype == self.numbers.dtype and column.ndim == len(self.shape)  # type: ignore[attr-defined]

    def read_flat(self, request: _Request) -> np.ndarray:
        if self.is_ready(column := request[self.name]):
            return column
        cells = cells_of(column, f"column {self.name!r}")
        return self.numbers.rows(cells, self.widths, _sample_of(self.name, "position"))


class _Tensor:
    """A plain tensor, or a KeyedTensor, which may also come as a column for each key."""

    def __init__(self, path: Sequence[str], tree: Fields, port: Fields, schema: Fields) -> None:
        self._port, own = _Port(port, schema["on_bad_id"] == "skip"), (".".join(path), port["name"])
        self._size = _size_of(port["shape"][0]) if port["shape"] else None
        # A vector that no result runs along, such as the ids that offsets cut into bags, has no entry for each sample.
        results = [size for output in schema["outputs"] for size in output["shape"]]
        self._unit = "position" if len(port["shape"]) == 1 and port["shape"][0] not in results else "sample"
        self._limit = min(port["id_limits"].values(), default=None)
        self._whole = _Column(list(dict.fromkeys((*own, path[-1]))), own)
        widths, key_dim = tree["detail"] if tree["kind"] == "keyed_tensor" else ((), None)
        keys = zip(tree["names"], widths) if key_dim == 1 else ()
        self._parts = {_feature_column(path, port["name"], key): width for key, width in keys}
        self.columns = [self._whole, *self._parts]

    def read(self, request: _Request) -> list[np.ndarray]:
        port, name = self._port, request.find(self._whole.names)
        if name is None and self._parts:
            parts = [(request.require(column.names), width) for column, width in self._parts.items()]
            read = (self._rows(request, name, [width, *port.widths[1:]]) for name, width in parts)
            return [np.concatenate(list(read), 1)]
        name = name or request.require(self._whole.names)
        if not port.shape:
            return [port.numbers.rows([request[name]], (), lambda _: f"column {name!r}").reshape(())]
        return [self._rows(request, name, port.widths)]

    def _rows(self, request: _Request, name: str, widths: list[int | None]) -> np.ndarray:
        cells = request.cells(name, self._size)
        if self._port.is_ready(cells) and list(cells.shape[1:]) == widths:
            return cells
        return self._port.numbers.rows(cells, widths, _sample_of(name, self._unit))

    def ids(self, request: _Request) -> Iterator[tuple[np.ndarray, int, Place]]:
        if self._limit is not None and (name := request.find(self._whole.names)):
            (ids,) = self.read(request)
            place, width = _sample_of(name, self._unit), math.prod(ids.shape[1:])
            yield ids.reshape(-1), self._limit, lambda at: place(at // width)


class _Jagged:
    """A KeyedJaggedTensor, or a JaggedTensor, whose one column has the argument's name."""

    def __init__(self, path: Sequence[str], ports: dict[str, Fields], skips_bad_ids: bool) -> None:
        self.where = ".".join(path)
        self._ports = {role: _Port(port, skips_bad_ids) for role, port in ports.items()}
        self._flat_names = [port["name"] for port in ports.values()]
        values, stem = ports["values"], ports["values"]["name"].removesuffix("_values")
        self._keys, self._unread, self._limits = values["keys"], set(values["unread_keys"]), values["id_limits"]
        if self._keys:
            made = {key: [_feature_column(path, stem, key, *last) for last in ((), ["weights"])] for key in self._keys}
            pairs = [made[key] for key in self._keys]
        else:
            ids = _Column(list(dict.fromkeys((path[-1], ".".join(path), stem))), own=[stem])
            pairs = [[ids, _Column([f"{name}.weights" for name in ids.names], own=[f"{stem}.weights"])]]
        self._ids, self._weights = [ids for ids, _ in pairs], [weights for _, weights in pairs if "weights" in ports]
        self.columns = list(dict.fromkeys([*self._ids, *self._weights]))
        # The names of the columns for each field that the example lacked.
        self.lacking = {role: [f"{stem}_{role}"] for role in ("weights", "strides", "inverse") if role not in ports}
        for key, (_, weights) in itertools.zip_longest(self._keys, pairs):
            if "weights" in self.lacking and key not in self._unread:
                self.lacking["weights"] += weights.names
        # Without inverse indices, each key of a variable batch has its own number of bags.
        samples = ports.get("inverse", ports["lengths"])["shape"][-1]
        self._size = None if "strides" in ports and "inverse" not in ports else _size_of(samples) or stem

    def _is_flat(self, request: _Request) -> bool:
        given = [name in request.names for name in self._flat_names]
        return all(given) or (any(given) and not any(request.find(column.names) for column in self._ids))

    def read(self, request: _Request) -> list[np.ndarray]:
        found = self._read_flat(request) if self._is_flat(request) else self._read_columns(request)
        lengths, keys = found["lengths"], len(self._keys)
        if (
            keys
            and len(self._ports["lengths"].shape) == 2
            and lengths.shape[1:] in ((), (1,))
            and not lengths.size % keys
        ):
            found["lengths"] = lengths.reshape(keys, lengths.size // keys)
        return [found[role] for role in self._ports]

    def _read_flat(self, request: _Request) -> dict[str, np.ndarray]:
        for name in self._flat_names:
            request.require([name])
        return {role: port.read_flat(request) for role, port in self._ports.items()}

    def _names(self, request: _Request, columns: list[_Column]) -> list[str | None]:
        """None stands for an unread key that the request leaves out."""
        names = [request.find(column.names) for column in columns]
        if None in names:
            for key, column, ids in itertools.zip_longest(self._keys, columns, self._ids):
                if key not in self._unread or request.find(ids.names):
                    request.require(column.names)
        return names

    def _bags(
        self, request: _Request, role: str, names: Sequence[str | None]
    ) -> tuple[np.ndarray, np.ndarray, list[int]]:
        """The items of these columns, the length of each bag, and each column's number of bags."""
        given = [None if name is None else request.cells(name, self._size) for name in names]
        columns: list[Cells] = [[[]] * request.samples(self._size) if cells is None else cells for cells in given]
        counts = list(map(len, columns))

        def place_of_bag(bag: int) -> str:
            column = int(np.searchsorted(np.cumsum(counts), bag, "right"))
            return _sample_of(str(names[column]))(bag - sum(counts[:column]))

        def read(cells: Cells, first_bag: int) -> tuple[np.ndarray, np.ndarray]:
            (items, lengths), port = bags_in(cells, role == "weights"), self._ports[role]
            return port.numbers.rows(items, port.widths, _through(lengths, place_of_bag, first_bag)), lengths

        # Plain lists, as JSON gives them, are read all at once.
        if set(map(type, columns)) == {list} and set(map(type, joined := [*itertools.chain(*columns)])) <= {list, int}:
            return *read(joined, 0), counts
        items, lengths = zip(*map(read, columns, itertools.accumulate(counts, initial=0)))
        return np.concatenate(items), np.concatenate(lengths), counts

    def _read_columns(self, request: _Request) -> dict[str, np.ndarray]:
        names = self._names(request, self._ids)
        values, lengths, counts = self._bags(request, "values", names)
        found = {"values": values, "lengths": lengths}
        if self._weights:
            own = [name and weights for name, weights in zip(names, self._names(request, self._weights))]
            found["weights"], sizes, bags = self._bags(request, "weights", own)
            if bags != counts or (sizes != lengths).any():
                for ids, weights in zip(names, own):
                    self._refuse_unlike(request, ids, weights)
        if "strides" in self._ports:
            found["strides"] = np.array(counts)
        if "inverse" in self._ports:
            found["inverse"] = np.tile(np.arange(counts[0]), (len(counts), 1))
        ports, too_many = self._ports, lambda _: f"a count of ids or samples in {names}"
        return {role: ports[role].numbers.cast(array, too_many) for role, array in found.items()}

    def _refuse_unlike(self, request: _Request, ids: str | None, weights: str | None) -> None:
        lengths, sizes = self._bags(request, "values", [ids])[1], self._bags(request, "weights", [weights])[1]
        for sample, (length, size) in enumerate(itertools.zip_longest(lengths.tolist(), sizes.tolist())):
            if length != size:
                raise InputError(
                    f"column {weights!r}, sample {sample}: there are {size or 0} weights for {length or 0} ids"
                )

    def ids(self, request: _Request) -> Iterator[tuple[np.ndarray, int, Place]]:
        limits = [self._limits.get(key) for key in self._keys] or [min(self._limits.values(), default=None)]
        for column, limit in () if self._is_flat(request) else zip(self._ids, limits):
            if limit is not None and (name := request.find(column.names)):
                ids, lengths, _ = self._bags(request, "values", [name])
                yield ids, limit, _through(lengths, _sample_of(name), 0)


def _through(lengths: np.ndarray, place_of_bag: Place, first_bag: int) -> Callable[[int], str]:
    """The place of an item, from that of its bag."""
    return lambda at: place_of_bag(first_bag + int(np.searchsorted(np.cumsum(lengths), at, "right")))


def _arguments(tree: Fields, path: list[str], ports: Iterator[Fields], schema: Fields) -> Iterator[_Tensor | _Jagged]:
    if tree["kind"] in ("tensor", "keyed_tensor"):
        yield _Tensor(path, tree, next(ports), schema)
    elif tree["kind"] in ("keyed_jagged", "jagged"):
        yield _Jagged(path, {role: next(ports) for role in tree["detail"]}, schema["on_bad_id"] == "skip")
    for name, child in zip(tree["names"], tree["children"]):
        yield from _arguments(child, [*path, str(name)], ports, schema)


class ColumnReader:
    """Reads the requests of `predict`. It checks their types; the program checks their sizes and ids."""

    def __init__(self, schema: Fields) -> None:
        self._skips_bad_ids = schema["on_bad_id"] == "skip"
        self._arguments = list(_arguments(schema["arguments"], [], iter(schema["inputs"]), schema))
        columns = [column for argument in self._arguments for column in argument.columns]
        claims = Counter(name for column in columns for name in column.names)
        owners = Counter(name for column in columns for name in set(column.own))
        for column in columns:
            # Keys that hold dots can make two paths alike. In an older file, `A` has the flat name `a` beside `a`.
            own = [name for name in column.own if owners[name] == 1 or "." not in name]
            kept = [name for name in column.names if claims[name] == 1 or name in own]
            column.names = sorted(kept, key=lambda name: claims[name] > 1)
        read = {*self.column_names(), *(port["name"] for port in schema["inputs"])}
        self.fixed = FixedColumns(schema, read)
        for jagged in self._arguments:
            if isinstance(jagged, _Jagged):
                for role, names in jagged.lacking.items():
                    self.fixed.add_field(names, jagged.where, role)

    def column_names(self) -> dict[str, bool]:
        """Each name that a request by column may use, and whether its entries are bags."""
        return {
            name: isinstance(argument, _Jagged)
            for argument in self._arguments
            for column in argument.columns
            for name in column.names
        }

    def __call__(self, columns: object) -> list[np.ndarray]:
        request = _Request(columns)
        self.fixed.check(request.names, request.__getitem__)
        return [array for argument in self._arguments for array in argument.read(request)]

    def located(self, columns: object, error: InputError) -> InputError:
        """The program's refusal or, if an id is outside its table, one that names its column and sample."""
        request = _Request(columns)
        for argument in () if self._skips_bad_ids else self._arguments:
            for ids, limit, place in argument.ids(request):
                if (bad := (ids < 0) | (ids >= limit)).any():
                    at = int(bad.argmax())
                    return InputError(f"{place(at)}: id {ids[at]} is outside its table, of ids [0, {limit})")
        return error
