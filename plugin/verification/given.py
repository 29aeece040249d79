"""A user's own batches, from the forms that a list, a generator or a DataLoader gives them in."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from recexport.batch.tree import Leaf, describe
from recexport.ops.errors import InputError

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _is_pair(batch: Sequence[object]) -> bool:
    return len(batch) == 2 and isinstance(batch[0], tuple | list) and isinstance(batch[1], Mapping)


def _arguments(name: str, batch: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> Arguments:
    if type(batch) in (tuple, list) or (isinstance(batch, tuple) and len(args) > 1):
        is_pair = _is_pair(batch) and (kwargs or not _is_pair(args))
        return (tuple(batch[0]), dict(batch[1])) if is_pair else (tuple(batch), {})
    is_alone = len(args) == 1 and not kwargs
    if isinstance(batch, Mapping) and not (is_alone and isinstance(args[0], Mapping)):
        return (), dict(batch)
    if is_alone:
        return (batch,), {}
    raise InputError(
        f"{name} must be a tuple of the model's arguments, or (args, kwargs), not a {type(batch).__name__}"
    )


def given_batches(
    batches: Iterable[object], args: Sequence[object], kwargs: Mapping[str, object], title: str = "batches"
) -> Iterator[tuple[str, Arguments]]:
    """Each batch's name and arguments, for a model whose example is `args` and `kwargs`.

    A batch is a tuple or list of arguments, a pair (args, kwargs), a dict of keywords, or the model's only argument.
    """
    if isinstance(batches, Tensor | str) or hasattr(batches, "keys") or not hasattr(batches, "__iter__"):
        raise TypeError(f"{title} must be a list or another iterable of batches, not a {type(batches).__name__}")
    name = None
    for number, batch in enumerate(batches):
        arguments = _arguments(name := f"{title}[{number}]", batch, args, kwargs)
        if (count := sum(map(len, arguments))) != len(args) + len(kwargs):
            raise InputError(
                f"{name} has {count} argument{'s' * (count != 1)}, but the example has {len(args) + len(kwargs)}"
            )
        leaves: list[Leaf] = []
        describe(arguments, leaves, is_argument=True)
        if not any(leaf.tensor.numel() for leaf in leaves):
            raise InputError(f"{name} holds no samples" if leaves else f"{name} holds no tensors")
        yield name, arguments
    if name is None:
        raise ValueError(f"{title} is empty" + ": an iterator can be read only once" * isinstance(batches, Iterator))
