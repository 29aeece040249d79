"""The arguments of `update`, as a program and a `Predictor` both read them. Nothing here imports torch.

The schema's `state_dict` has the entries that are not weights under their own names: null for one that the model never
reads, a weight's name for one that is tied to it, and else a part of a weight, as a quantized table is.

An entry that a cache may have been computed from has a record instead. Its "cached_in" gives those caches, each with
its checksum at export if it is a weight. If the graph does not read the entry, "checksum" is the entry's own.
"""

import difflib
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from recexport.batch.cells import as_numpy, numpy_type
from recexport.ops.errors import InputError

# In place of an alias: a table that a portable program has stacked, and that its dense part reads too.
ALSO_STACKED = False
# Never read, though the schema may not say so: format version 1 records no aliases, and TorchRec's sharded modules
# make their routing buffers on their first call.
_UNREAD = re.compile(r"num_batches_tracked$|(^|\.)_(input|output)_dists?\.")


def is_bookkeeping(name: object) -> bool:
    return bool(_UNREAD.search(str(name)))


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    close = difflib.get_close_matches(str(name), list(known), n=5, cutoff=0)
    return InputError(f"the program has no {kind} {name!r}" + (f"; the nearest are {close}" if close else ""))


def unwrapped(value: Any) -> Any:
    """TorchRec wraps the bytes of an int4 or int2 table in a tensor subclass."""
    return getattr(value, "elem", value)


def shard_by_shard(state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The entries of a `state_dict`. A sharded table's is a ShardedTensor or a list, and gives one for each shard.

    A tensor subclass gives the tensors that it wraps.
    """
    for name, value in state.items():
        if hasattr(value, "local_shards"):
            yield from ((f"{name}{shard.metadata.shard_offsets}", shard.tensor) for shard in value.local_shards())
        elif isinstance(value, list) and str(name).endswith(("weight_qscale", "weight_qbias")):
            yield from ((f"{name}[{number}]", shard) for number, shard in enumerate(value))
        elif hasattr(value, "__tensor_flatten__") and not hasattr(value, "elem"):  # such as torchao's
            parts, _ = value.__tensor_flatten__()
            yield from shard_by_shard({f"{name}.{part}": getattr(value, part) for part in parts})
        else:
            yield name, value


def array_of(value: object, what: str) -> np.ndarray:
    try:
        array = np.asarray(as_numpy(unwrapped(value)))
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{what} is not an array of numbers: {error}") from None
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":  # torch has no long double
        raise InputError(f"{what} is not an array of numbers, but a {type(value).__name__} of {array.dtype}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def checksum(value: object) -> int:
    return zlib.crc32(np.ascontiguousarray(array_of(value, "a weight")).reshape(-1).view(np.uint8).data)


def caches_fed_by(name: str, aliases: Mapping[str, Any]) -> dict[str, int | None]:
    return record.get("cached_in", {}) if isinstance(record := aliases.get(name), dict) else {}


def stale_cache(cache: str, source: str) -> InputError:
    return InputError(
        f"{cache!r} may have been computed from {source!r} before export, and would go stale. If it is a tensor, "
        f"pass it too, recomputed or unchanged: weights=model.state_dict() | {{{cache!r}: value}}. If it is a Python "
        f"number, export again, or leave {source!r} out"
    )


def rows_and_values(
    tables: Mapping[str, Any] | None, rows: Mapping[str, Any] | None
) -> Iterator[tuple[str, np.ndarray | None, Any]]:
    """Each table's name, its row numbers in int64 or None for all of it, and their values."""
    for name, values in (tables or {}).items():
        yield name, None, values
    for name, pair in (rows or {}).items():
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"table {name!r}: rows are a pair of row numbers and values")
        numbers = array_of(pair[0], f"the row numbers of table {name!r}")
        if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
            raise InputError(f"table {name!r}: the row numbers must be a vector of integers")
        values = pair[1] if hasattr(pair[1], "shape") else array_of(pair[1], f"table {name!r}")
        if tuple(values.shape[:1]) != numbers.shape:
            raise InputError(f"table {name!r} takes floats of shape [{len(numbers)}, dim], not {list(values.shape)}")
        yield name, numbers.astype(np.int64), values


def _tied_values_differ(first: str, second: str) -> InputError:
    return InputError(f"{first!r} and {second!r} are one tensor in the model, but are given different values")


def _write_parts(whole: np.ndarray, parts: dict[str, tuple[dict[str, Any], np.ndarray]]) -> None:
    """Write each part into its view of `whole`. Parts that overlap must agree."""
    written = {}
    for name, (part, given) in parts.items():
        dtype = numpy_type(part["dtype"])
        if list(given.shape) != part["shape"] or not (given.dtype == dtype or given.dtype.kind == dtype.kind == "f"):
            raise InputError(f"weight {name!r} is {part['dtype']}{part['shape']}, not {given.dtype}{list(given.shape)}")
        strides = [stride * dtype.itemsize for stride in part["strides"]]
        view = np.ndarray(given.shape, dtype, whole, part["offset"] * whole.itemsize, strides)
        view[...] = given
        written[name] = view, given
    for name, (view, given) in written.items():
        if not np.array_equal(view, given.astype(view.dtype, copy=False), equal_nan=view.dtype.kind == "f"):
            other = next(
                (other for other, (its, _) in written.items() if other != name and np.may_share_memory(its, view)), name
            )
            raise _tied_values_differ(name, other)


def by_weight(
    given: Mapping[str, Any],
    known: Collection[str],
    aliases: Mapping[str, Any],
    current: Callable[[str], Any],
    has_rows: bool,
) -> dict[str, Any]:
    """The new value of each weight that `given` changes. `current` gives a weight's value now.

    has_rows: whether the same update also writes to tables by their names.
    """
    found: dict[str, tuple[str, Any]] = {}
    parts: dict[str, dict[str, Any]] = {}
    unread: dict[str, Any] = {}
    for name, value in shard_by_shard(given):
        alias = name if name in known else aliases.get(name, None if is_bookkeeping(name) else name)
        if alias is None or (isinstance(alias, dict) and "checksum" in alias):
            unread[name] = value
            continue
        alias = name if caches_fed_by(name, aliases) else alias
        if (weight := alias["weight"] if isinstance(alias, dict) else alias) not in known:
            if str(name).endswith("_extra_state"):
                raise InputError(f"{name!r} is a module's own state, which export has fixed: leave it out")
            raise unknown("weight", name, known)
        if isinstance(alias, dict):
            parts.setdefault(weight, {})[name] = alias, array_of(value, f"weight {name!r}")
            continue
        first, its_value = found.setdefault(weight, (name, unwrapped(value)))
        if first != name:
            pair = array_of(its_value, f"weight {first!r}"), array_of(value, f"weight {name!r}")
            if not np.array_equal(*pair, equal_nan=True):
                raise _tied_values_differ(first, name)
    for name, value in unread.items():
        for cache, at_export in caches_fed_by(name, aliases).items():
            is_as_exported = cache not in known or checksum(current(cache)) == at_export
            if cache not in found and not (is_as_exported and checksum(value) == aliases[name]["checksum"]):
                raise stale_cache(cache, name)
    if not (found or parts or has_rows) and (names := [name for name in unread if not is_bookkeeping(name)]):
        raise InputError(f"the program does not read {names[0]!r}, so this update would change nothing")
    held_twice = [weight for weight in found if aliases.get(weight) is ALSO_STACKED]
    if held_twice and not any(weight.startswith("stacked_") for weight in found):  # the stacked copy would go stale
        raise InputError(f"a portable program also holds {held_twice[0]!r} among its stacked tables: export it again")
    values = {weight: value for weight, (_, value) in found.items()}
    for weight, own in parts.items():
        whole = np.array(array_of(current(weight), f"weight {weight!r}"), order="C")
        if weight in found:
            strides = [stride // whole.itemsize for stride in whole.strides]
            all_of_it = {"dtype": str(whole.dtype), "shape": list(whole.shape), "strides": strides, "offset": 0}
            own = {found[weight][0]: (all_of_it, array_of(values[weight], f"weight {weight!r}"))} | own
        _write_parts(whole, own)
        values[weight] = whole
    return values
