"""What the sizes of a request's tensors must satisfy. A file that runs without us has to check that itself."""

from collections.abc import Iterator
from dataclasses import dataclass

from recexport.batch.schema import Schema, Size
from recexport.ops.checks import BAD_BATCH


@dataclass(frozen=True)
class SizeRule:
    """A sum of sizes, each with a factor, and how it compares with a number."""

    terms: tuple[tuple[int, str, int], ...]  # factor, input, dimension
    relation: str  # "==", ">=" or "<="
    number: int
    otherwise: str


def size_rules(schema: Schema) -> Iterator[SizeRule]:
    first: dict[str, tuple[str, int, Size]] = {}
    for port in schema.inputs:
        for dim, size in enumerate(port.shape):
            own, subject = ((1, port.name, dim),), f"{BAD_BATCH}dimension {dim} of {port.name}"
            if isinstance(size, int):
                yield SizeRule(own, "==", size, f"{subject} must be {size}")
            elif size is not None and size.name in first:
                name, its_dim, other = first[size.name]
                terms = ((other.scale, port.name, dim), (-size.scale, name, its_dim))
                number = other.scale * size.offset - size.scale * other.offset
                yield SizeRule(terms, "==", number, f"{subject} does not fit dimension {its_dim} of {name}")
            elif size is not None:
                first[size.name] = (port.name, dim, size)
                for bound, relation, words in zip(schema.sizes[size.name], (">=", "<="), ("at least", "at most")):
                    if bound is not None and ((limit := size.scale * bound + size.offset) or relation == "<="):
                        yield SizeRule(own, relation, limit, f"{subject} must be {words} {limit}")
