"""An example's jagged inputs, feature by feature, and which lengths its model can take for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from recexport.batch.schema import Port


@dataclass(eq=False)
class ExampleFeature:
    """One key of a KeyedJaggedTensor, or a JaggedTensor, as the example has it."""

    name: str
    ids: Tensor
    lengths: list[int]
    inverse: list[int] | None
    id_limit: int | None
    shortest: int = 0  # of the bags that may be drawn
    longest: int | None = None
    follows: "ExampleFeature | None" = field(
        default=None, repr=False
    )  # has this one's lengths, as an item's category does

    @property
    def batch(self) -> int:
        return len(self.lengths if self.inverse is None else self.inverse)

    def restriction(self) -> str | None:
        if self.follows is not None:
            return f"the lengths of {self.follows.name!r}"
        if self.shortest == self.longest:
            return f"bags of exactly {self.longest}"
        if self.longest is not None:
            return f"bags of {self.shortest} to {self.longest}"
        return f"bags of at least {self.shortest}" if self.shortest else None


def features_of(values: Port, tensors: dict[str, Tensor]) -> list[ExampleFeature]:
    names, lengths = values.keys or [values.name], tensors["lengths"].flatten()
    rows = tensors["strides"].tolist() if "strides" in tensors else [len(lengths) // len(names)] * len(names)
    bags = [run.tolist() for run in lengths.split(rows)]
    ids = tensors["values"].split([sum(own) for own in bags])
    inverse = tensors["inverse"].tolist() if "inverse" in tensors else [None] * len(names)
    return [ExampleFeature(*parts, values.id_limits.get(parts[0])) for parts in zip(names, ids, bags, inverse)]


def hold_to_example(features: Sequence[ExampleFeature]) -> None:
    """Allow only such lengths as the example has: in its range, and equal where two features' are."""
    first: dict[tuple[object, ...], ExampleFeature] = {}
    for feature in features:
        feature.shortest, feature.longest = min(feature.lengths, default=0), max(feature.lengths, default=0)
        leader = first.setdefault((*feature.lengths, None, *(feature.inverse or ())), feature)
        feature.follows = leader if leader is not feature and feature.shortest != feature.longest else None


def loosen(
    features: list[ExampleFeature], limit: str, to: int | None, works: Callable[[list[ExampleFeature]], bool]
) -> None:
    """Set the field `limit` to `to` in as many of `features` as the model still `works` with, by bisection."""
    before = [getattr(feature, limit) for feature in features]
    for feature in features:
        setattr(feature, limit, to)
    if not features or works(features):
        return
    for feature, held in zip(features, before):
        setattr(feature, limit, held)
    if half := len(features) // 2:
        loosen(features[:half], limit, to, works)
        loosen(features[half:], limit, to, works)
