"""Batches made up from a schema, and from an example where there is one. They are flat, as `flatten` gives them."""

import itertools
import random
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from recexport.batch.schema import Polynomial, Port, Schema, Size, jagged_inputs, value_of
from recexport.batch.tree import rebuild
from recexport.verification.features import ExampleFeature, features_of, hold_to_example, loosen
from recexport.verification.padding import Padding, may_hold_sequences, padded

_RAGGED, _LONG = 4, 50  # the most ids in a bag of these kinds, unless the example has long ones
_LARGE_BATCH, _PROBE_BATCH = 131, 11
_HARDEST = ("empty sequences", "other strides", "another batch size", "batch of 1", "padded sequences", "no ids")


@dataclass(frozen=True)
class Recipe:
    """A kind of batch."""

    name: str = ""
    batch: int | None = None  # None: the example's
    bags: Literal["ragged", "shortest", "one id", "long", "moved", "like the example"] = "ragged"
    rows: Literal["like the example", "random", "one", "all"] = "like the example"  # of a variable batch's keys
    only: Collection[ExampleFeature] | None = None  # the other features' bags are ragged
    padding: Padding | None = None  # of the plain tensors that may hold sequences


class Impossible(Exception):
    """Raised, with the reason, when these inputs admit no batch of some kind."""


def is_batch(size: object) -> bool:
    return isinstance(size, Size) and re.fullmatch(r"batch(_\d+)?", size.name) is not None


def _is_integer(port: Port) -> bool:
    return not port.torch_dtype.is_floating_point and port.torch_dtype != torch.bool


def _clipped(number: int, bounds: Sequence[int | None]) -> int:
    least, most = bounds
    return max(least or 0, number if most is None else min(number, most))


def _numbers_of(inputs: Iterable[tuple[Port, Tensor]]) -> dict[str, int]:
    """The named sizes of these inputs."""
    sizes = (pair for port, tensor in inputs for pair in zip(port.shape, tensor.shape))
    return {size.name: (found - size.offset) // size.scale for size, found in sizes if isinstance(size, Size)}


def _quotients_of(derived: Mapping[str, Polynomial], numbers: dict[str, int]) -> dict[str, int]:
    """The named sizes that are no dimension, such as the candidates for each user."""
    found = {}
    for name, terms in derived.items():
        if len(unknown := {each for _, *names in terms for each in names} - numbers.keys()) == 1 and len(terms) == 1:
            found[min(unknown)] = numbers[name] // max(1, value_of(terms, numbers | dict.fromkeys(unknown, 1)))
    return found


def plain_example(schema: Schema, batch: int, length: int = 1, device: torch.device | None = None) -> list[Tensor]:
    """A stand-in for an example: bags of `length` ids, all 0. Keys that shared rows at export have one row."""
    numbers = {name: _clipped(batch, bounds) for name, bounds in schema.sizes.items()}
    made: dict[int, Tensor] = {}
    for roles in jagged_inputs(schema.inputs):
        values, samples = schema.inputs[roles["values"]], schema.inputs[roles.get("inverse", roles["lengths"])]
        size = samples.shape[-1]
        rows = size.at(numbers[size.name]) if isinstance(size, Size) else size or batch
        shared = {key for group in schema.shared_rows.get(samples.name, ()) for key in group}
        strides = torch.tensor([1 if key in shared else rows for key in range(len(values.keys) or 1)])
        lengths = torch.full((int(strides.sum()),), length)
        made[roles["lengths"]] = lengths.view(-1, rows) if values.keys and "strides" not in roles else lengths
        bags = {"strides": strides, "inverse": torch.arange(rows) % strides[:, None]}
        made.update({roles[role]: tensor for role, tensor in bags.items() if role in roles})
        for size in (schema.inputs[roles[role]].shape[0] for role in ("values", "weights") if role in roles):
            if isinstance(size, Size):
                numbers[size.name] = (len(lengths) * length - size.offset) // size.scale
    numbers |= {name: value_of(terms, numbers) for name, terms in schema.derived.items()}

    def filled(port: Port) -> Tensor:
        shape = [s.at(numbers[s.name]) if isinstance(s, Size) else s or 0 for s in port.shape]
        return torch.zeros(shape) if _is_integer(port) else torch.ones(shape)

    return [
        (made[at] if at in made else filled(port)).to("cpu" if port.role == "strides" else device, port.torch_dtype)
        for at, port in enumerate(schema.inputs)
    ]


def call_of(schema: Schema, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The args and kwargs that `flatten` turns into `tensors`."""
    given = rebuild(schema.arguments, iter(tensors))
    return tuple(given.pop(name) for name in itertools.takewhile(given.__contains__, schema.positional)), given


class Generator:
    """Draws batches like `example`, the same ones in every run. An id without a known range is one of its ids."""

    def __init__(
        self,
        ports: Sequence[Port],
        bounds: Mapping[str, Sequence[int | None]],
        example: Sequence[Tensor],
        max_batch: int | None = None,
        max_length: int | None = None,
        derived: Mapping[str, Polynomial] | None = None,
    ) -> None:
        self._ports, self._bounds, self._max_length = ports, bounds, max_length
        self._devices, self._example = [t.device for t in example], [t.detach().cpu() for t in example]
        self._random, self._torch_random = random.Random(0), torch.Generator().manual_seed(0)
        self._jagged = [
            (roles, features_of(ports[roles["values"]], {role: self._example[at] for role, at in roles.items()}))
            for roles in jagged_inputs(ports)
        ]
        self.features = [feature for _, features in self._jagged for feature in features]

        plain = [(port, tensor) for port, tensor in zip(ports, example) if port.role == "tensor"]
        sizes = [(s, n) for port, tensor in plain for s, n in zip(port.shape, tensor.shape) if isinstance(s, Size)]
        self._numbers = _numbers_of(plain)
        self._derived = derived or {}
        self._quotients = _quotients_of(self._derived, _numbers_of(zip(ports, example)))
        self._batch_names = {size.name for size, _ in sizes if is_batch(size)}
        self._first_dims = {size.name for port, _ in plain for size in port.shape[:1] if isinstance(size, Size)}
        batches = [self._numbers[name] for name in self._batch_names] + [
            max(feature.batch for feature in features)
            for roles, features in self._jagged
            if not isinstance(self._samples_size(roles), int)
        ]
        self._batch = max(1, min(batches, default=1))
        self._max_batch = max_batch and max(1, max_batch * self._batch // max([self._batch, *batches]))
        self._tied = self._tied_integers([port for port, _ in plain])
        self._fixed = "the batch size is fixed" if not batches else self._tied

    def _samples_size(self, roles: Mapping[str, int]) -> int | Size | None:
        """The size that counts a jagged container's samples, if a schema says. For one user it may be the number 1."""
        names = {size.name for at in roles.values() for size in self._ports[at].shape if isinstance(size, Size)}
        if not self._bounds or not names <= self._bounds.keys() or ("strides" in roles and "inverse" not in roles):
            return None
        return self._ports[roles.get("inverse", roles["lengths"])].shape[-1]

    def _tied_integers(self, plain: list[Port]) -> str | None:
        """Why the batch size cannot vary: integer tensors may describe each other, as ids and offsets do."""
        counts = [self._ports[roles["values"]].shape[0] for roles, _ in self._jagged]
        integers = [port for port in plain if _is_integer(port) and port.shape and port.shape[0] not in counts]
        own = [port.name for port in integers if isinstance(port.shape[0], Size) and not is_batch(port.shape[0])]
        if own and not all(port.id_limits for port in integers):
            return f"nothing says how {', '.join(own)} changes with the batch size"
        return None

    def without_range(self) -> list[str]:
        """The features whose ids can only be the example's."""
        return [f.name for f in self.features if f.id_limit is None and not f.ids.is_floating_point()]

    def edges(self) -> Iterator[Recipe]:
        """The batches that tracing tends to get wrong, the simplest first."""
        yield Recipe("other values")
        if self.features:
            yield Recipe("the same total, spread differently", bags="moved")
        yield Recipe("batch of 1", 1)
        yield Recipe("another batch size", 7 if self._batch != 7 else 6)
        if self.features:
            leaders = [feature for feature in self.features if feature.follows is None]
            halves = (leaders[0::2], leaders[1::2]) if len(leaders) > 1 else ()
            for which, half in zip(("odd", "even"), halves):
                yield Recipe(f"empty features ({which} ones)", 5, "shortest", only=half)
            yield Recipe("no ids", 3, "shortest")
            yield Recipe("one id", 2, "one id")
            yield Recipe("long bags", 3, "long")
        if not self._tied and any(map(may_hold_sequences, self._ports, self._example)):
            yield Recipe("padded sequences", 5, padding=Padding())
            yield Recipe("empty sequences", 6, padding=Padding(has_empty=True))
            yield Recipe("sequences padded with the last id", 6, padding=Padding(has_empty=True, by_last_id=True))
        if any("inverse" in roles for roles, _ in self._jagged):
            yield Recipe("one row for each key", 6, rows="one")
            yield Recipe("a row for each sample", 6, rows="all")
        if any("strides" in roles for roles, _ in self._jagged):
            yield Recipe("other strides", 9, rows="random")
        yield Recipe("large batch", _LARGE_BATCH)

    def hardest(self) -> list[Recipe]:
        """The edges, for a check that may stop early: the small ones on which rewrites tend to fail come first."""

        def place(recipe: Recipe) -> int:
            return _HARDEST.index(recipe.name) if recipe.name in _HARDEST else len(_HARDEST) + (recipe.batch is None)

        return sorted(self.edges(), key=place)

    def hold_to_example(self) -> None:
        """From now on, draw only such lengths as the example has."""
        hold_to_example(self.features)

    def fit(self, accepts: Callable[[list[Tensor]], bool]) -> None:
        """From now on, draw only such lengths as the model `accepts`. It may need one id in each bag, say."""

        def works(*recipes: Recipe) -> bool:
            return all(accepts(self._draw(recipe)) for recipe in recipes)

        self.hold_to_example()
        # With one sample, broadcasting would hide what the model needs.
        batch = _PROBE_BATCH if not self._fixed and self.features and works(Recipe(batch=_PROBE_BATCH)) else None
        ragged = [Recipe(batch=batch)] * 3
        loosen([feature for feature in self.features if feature.follows], "follows", None, lambda _: works(*ragged))
        leaders = [feature for feature in self.features if feature.follows is None]
        loosen(leaders, "longest", None, lambda some: works(Recipe("", batch, "long", only=some), *ragged))
        filled = [feature for feature in leaders if feature.shortest]
        loosen(filled, "shortest", 0, lambda some: works(Recipe("", batch, "shortest", only=some), *ragged))

    def draw(self, recipe: Recipe) -> list[Tensor]:
        chosen = [feature for feature in recipe.only or self.features if feature.follows is None]
        is_only_resized = not recipe.only and not recipe.padding and recipe.bags == "ragged"
        if self._fixed and recipe.batch not in (None, self._batch) and is_only_resized:
            raise Impossible(self._fixed)
        if recipe.bags in ("shortest", "one id") and all(feature.shortest for feature in chosen):
            raise Impossible("the model takes no empty bag there")
        if recipe.bags == "long" and all(feature.longest is not None for feature in chosen):
            raise Impossible("the model takes no bag longer than the example's")
        return self._draw(recipe)

    def batch_size(self, recipe: Recipe) -> int:
        """The batch size nearest to the recipe's that the inputs allow."""
        batch = self._batch if self._fixed or recipe.batch is None else _clipped(recipe.batch, (1, self._max_batch))
        for name in self._batch_names & self._bounds.keys():
            batch = _clipped(batch, self._bounds[name]) if self._numbers[name] == self._batch else batch
        return batch

    def _draw(self, recipe: Recipe) -> list[Tensor]:
        batch = self.batch_size(recipe)
        numbers = {name: self._number(name, batch, recipe) for name in sorted(self._numbers)}
        rows, lengths = self._bags(recipe, batch)
        made: dict[int, Tensor] = {}
        for roles, features in self._jagged:
            own = [feature.follows or feature for feature in features]
            values = torch.cat([self._ids(feature, sum(lengths[like])) for feature, like in zip(features, own)])
            flat = torch.tensor([length for like in own for length in lengths[like]])
            made[roles["values"]] = values
            made[roles["lengths"]] = flat.view(len(own), -1) if self._example[roles["lengths"]].dim() == 2 else flat
            if "weights" in roles:
                made[roles["weights"]] = self._varied(self._some(self._example[roles["weights"]], len(values)))
            if "strides" in roles:
                made[roles["strides"]] = torch.tensor([len(lengths[like]) for like in own])
            if "inverse" in roles:
                made[roles["inverse"]] = torch.tensor([rows[like] for like in own])
            if isinstance(count := self._ports[roles["values"]].shape[0], Size) and not is_batch(count):
                numbers[count.name] = len(values)
        known = self._quotients | _numbers_of((self._ports[at], tensor) for at, tensor in made.items()) | numbers
        numbers |= {name: value_of(terms, known) for name, terms in self._derived.items()}
        seed = self._random.getrandbits(32)
        for at, (port, tensor) in enumerate(zip(self._ports, self._example)):
            if at not in made:
                made[at] = self._plain(port, tensor, numbers, seed)
                if recipe.padding:
                    made[at] = padded(port, made[at], tensor, recipe.padding)
        return [
            made[at].to(device, tensor.dtype) for at, (tensor, device) in enumerate(zip(self._example, self._devices))
        ]

    def _number(self, name: str, batch: int, recipe: Recipe) -> int:
        """Choose a named size of the plain tensors. A padded length never grows, since the model may bound it."""
        own = self._numbers[name]
        if name in self._batch_names:
            return _clipped(self._scaled(own, batch), self._bounds.get(name, (0, None)))
        keeps_length = recipe.batch is None or recipe.padding or recipe.bags == "like the example"
        if name in self._first_dims or self._tied or keeps_length:
            return own
        return _clipped(self._random.randint(1, max(own, 1)), self._bounds.get(name, (0, None)))

    def _scaled(self, rows: int, batch: int) -> int:
        """Scale a batch size, so that inputs whose batch is a multiple of another's stay so."""
        return rows if batch == self._batch else batch * max(1, rows // self._batch)

    def _samples(self, roles: Mapping[str, int], in_example: int, batch: int) -> int:
        """How many samples a jagged container gets."""
        if isinstance(size := self._samples_size(roles), int):
            return size
        samples = self._scaled(in_example, batch)
        if size is None or size.scale != 1 or size.offset:
            return samples
        return _clipped(samples, self._bounds.get(size.name, (0, None)))

    def _bags(
        self, recipe: Recipe, batch: int
    ) -> tuple[dict[ExampleFeature, list[int]], dict[ExampleFeature, list[int]]]:
        """The inverse indices and the lengths of each feature that follows no other."""
        leaders = [feature for feature in self.features if feature.follows is None]
        if recipe.bags == "moved":
            return {feature: feature.inverse or [] for feature in leaders}, self._moved(leaders)
        inverse, lengths = {}, {}
        repeats: dict[tuple[int, ...], list[int]] = {}
        for roles, features in self._jagged:
            samples = self._samples(roles, max(feature.batch for feature in features), batch)
            for feature in (feature for feature in features if feature.follows is None):
                rows = self._stride(feature, recipe, samples) if "strides" in roles else samples
                inverse[feature] = self._random.sample([at % rows for at in range(samples)], samples)
                if recipe.rows == "like the example" and feature.inverse:
                    inverse[feature] = repeats.setdefault((rows, samples, *feature.inverse), inverse[feature])
                is_chosen = recipe.only is None or feature in recipe.only
                lengths[feature] = self._lengths(feature, recipe.bags if is_chosen else "ragged", rows)
        if recipe.bags == "one id":
            lengths[next(feature for feature in reversed(leaders) if not feature.shortest)][0] = 1
        return inverse, lengths

    def _stride(self, feature: ExampleFeature, recipe: Recipe, samples: int) -> int:
        if recipe.rows != "like the example":
            return {"one": 1, "all": samples, "random": self._random.randint(1, samples)}[recipe.rows]
        if len(feature.lengths) == 1 < feature.batch:
            return 1
        return _clipped(round(samples * len(feature.lengths) / max(feature.batch, 1)), (1, samples))

    def _longest(self, feature: ExampleFeature, wanted: int) -> int:
        most = self._max_length if feature.longest is None else feature.longest
        return _clipped(wanted, (feature.shortest, most))

    def _lengths(self, feature: ExampleFeature, bags: str, rows: int) -> list[int]:
        if bags in ("shortest", "one id"):
            return [feature.shortest] * rows
        if bags == "like the example":
            return self._random.choices(feature.lengths or [0], k=rows)
        seen = max(feature.lengths, default=0)
        most = self._longest(feature, max(_LONG, 2 * seen) if bags == "long" else max(_RAGGED, seen))
        least = max(feature.shortest, most // 2 if bags == "long" else 0)
        lengths = [self._random.randint(least, most) for _ in range(rows)]
        lengths[self._random.randrange(rows)] = most  # so that no feature is empty by chance
        return lengths

    def _moved(self, leaders: list[ExampleFeature]) -> dict[ExampleFeature, list[int]]:
        """The example's lengths, with ids moved from its fullest feature to the others, or else among its own bags."""
        lengths = {feature: list(feature.lengths) for feature in leaders}
        varying, followed = [f for f in leaders if f.shortest != f.longest], {f.follows for f in self.features}
        free = [feature for feature in varying if feature not in followed] or varying[:1]
        if free:
            giver = max(free, key=lambda feature: sum(feature.lengths) - feature.shortest * len(feature.lengths))
            takers = [(f, row) for f in free if f is not giver for row in range(len(f.lengths))]
            takers = takers or [(giver, giver.lengths.index(min(giver.lengths)))]
            spare = [row for row, length in enumerate(giver.lengths) for _ in range(length - giver.shortest)]
            spare = [row for row in spare if (giver, row) != takers[0]]
            for row in spare[: (len(spare) + 1) // 2]:
                taker, other = self._random.choice(takers)
                if self._longest(taker, lengths[taker][other] + 1) > lengths[taker][other]:
                    lengths[giver][row] -= 1
                    lengths[taker][other] += 1
        if all(lengths[feature] == feature.lengths for feature in leaders):
            raise Impossible("the example has no id that could be in another bag")
        return lengths

    def _some(self, rows: Tensor, count: int) -> Tensor:
        if not len(rows):
            return rows.new_zeros(count, *rows.shape[1:])
        return rows[torch.randint(len(rows), (count,), generator=self._torch_random)]

    def _in_range(self, limit: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        """Random ids of a table, with its first and last among them."""
        limit = min(limit, torch.iinfo(dtype).max + 1)
        ids = torch.randint(limit, tuple(shape), generator=self._torch_random)
        if ids.numel() > 2:
            ids.view(-1)[self._random.sample(range(ids.numel()), 2)] = torch.tensor([0, limit - 1])
        return ids.to(dtype)

    def _ids(self, feature: ExampleFeature, count: int) -> Tensor:
        if feature.id_limit is None:
            return self._varied(self._some(feature.ids, count))
        return self._in_range(feature.id_limit, feature.ids.dtype, (count, *feature.ids.shape[1:]))

    def _varied(self, tensor: Tensor) -> Tensor:
        """Other floats of the same sign and scale. Whole numbers may be a mask or counts, and stay."""
        if not tensor.is_floating_point() or not tensor.numel():
            return tensor
        tensor = tensor.float() if tensor.itemsize == 1 else tensor  # torch has no arithmetic in float8
        noise = torch.rand(tensor.shape, generator=self._torch_random).to(tensor.dtype)
        if (tensor == tensor.flatten()[0]).all() and tensor.flatten()[0] in (0, 1):
            return noise  # a placeholder, which would hide mixed-up rows
        return tensor if (tensor == tensor.round()).all() else tensor * (1 + noise) / 2

    def _plain(self, port: Port, example: Tensor, numbers: dict[str, int], seed: int) -> Tensor:
        shape = [
            size.at(numbers[size.name]) if isinstance(size, Size) else own
            for size, own in zip(port.shape, example.shape)
        ]
        if port.id_limits:
            return self._in_range(min(port.id_limits.values()), example.dtype, shape)
        if not example.numel():
            return example.new_zeros(shape)
        if self._tied and _is_integer(port):
            return example.clone()
        for dim, size in enumerate(shape):
            if dim == 0 and isinstance(port.shape[0], Size):
                # Tensors that share a seed take the same rows, so that padded ids keep their mask.
                picked = torch.randint(len(example), (size,), generator=torch.Generator().manual_seed(seed))
                example = example[picked]
            else:
                example = example.index_select(dim, torch.arange(size) % example.shape[dim])
        return self._varied(example.clone())
