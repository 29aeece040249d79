"""A request that was read by column, as the flat inputs of each of its samples. Nothing here imports torch."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from recexport.batch.fixed import Fields

Arrays = dict[str, np.ndarray]


def containers(ports: Sequence[Fields]) -> Iterator[dict[str, Fields]]:
    """The ports of each plain tensor and of each jagged container, by role."""
    starts = [at for at, port in enumerate(ports) if port["role"] in ("tensor", "values")]
    for start, end in itertools.pairwise([*starts, len(ports)]):
        yield {port["role"]: port for port in ports[start:end]}


def _bags_of_each(ports: Mapping[str, Fields], flat: Arrays, count: int) -> dict[str, list[np.ndarray]]:
    lengths = flat[ports["lengths"]["name"]].reshape(-1, count)
    keys = len(lengths)
    # Within a sample, a stable sort keeps the ids key by key.
    order = np.repeat(np.tile(np.arange(count), keys), lengths.reshape(-1)).argsort(kind="stable")
    cuts, found = lengths.sum(0).cumsum()[:-1], {}
    for role, port in ports.items():
        array = flat[port["name"]]
        if role in ("values", "weights"):
            parts = np.split(array[order], cuts)
        elif role == "lengths":
            parts = list(np.ascontiguousarray(lengths.T).reshape(count, keys, *[1] * (array.ndim - 1)))
        else:
            parts = [np.ones(keys, array.dtype) if role == "strides" else np.zeros((keys, 1), array.dtype)] * count
        found[port["name"]] = parts
    return found


def each_sample(ports: Sequence[Fields], flat: Arrays, count: int) -> list[Arrays]:
    """`count` requests of one sample. Each key of `flat` must have a bag for each sample."""
    parts: dict[str, list[np.ndarray]] = {}
    for own in containers(ports):
        if "tensor" in own:
            parts[own["tensor"]["name"]] = list(flat[own["tensor"]["name"]][:, None])
        else:
            parts |= _bags_of_each(own, flat, count)
    return [dict(zip(parts, sample)) for sample in zip(*parts.values())]
