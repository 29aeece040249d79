"""The tuned CPU path."""

from collections.abc import Callable, Sequence

from torch import Tensor

from recexport.graph import Graph


class NativeExecutable:
    def __init__(
        self,
        graph: Graph,
        shared_rows: dict[str, list[list[int]]] | None = None,
        precision: str = "fp32",
        saved: dict[str, bytes] | None = None,
    ) -> None:
        self._graph = graph.copy()

    def bind(self, weights: dict[str, Tensor]) -> Callable[..., Sequence[Tensor]]:
        return self._graph.bound(weights)

    def records(self) -> dict[str, bytes]:
        return {}

    def explain(self) -> list[str]:
        return []
