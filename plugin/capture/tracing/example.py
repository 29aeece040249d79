"""The structure of an example call, from which other calls of the model are built for checks."""

from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

from recexport.batch.schema import Port, Schema, Size, dtype_name, identifiers
from recexport.batch.tree import Leaf, rebuild
from recexport.capture.sizes.given import batch_dim
from recexport.capture.tracing.call import ModelCall


class Example:
    """An example call. Generated calls keep its key order, since quantized modules depend on that."""

    def __init__(
        self, model: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object], schema: Schema | None
    ) -> None:
        call = ModelCall(model, args, kwargs)
        self._tree, self._by_position, self._leaves = call.tree, len(args), call.leaves
        self.tensors = [leaf.tensor for leaf in call.leaves]
        known = {(port.name, port.role, len(port.shape)): port for port in schema.inputs} if schema else {}
        self.ports = []
        # A wrapper of the model may not have its parameters' names, by which the schema knows its inputs.
        renamed: dict[Hashable, str] = dict(zip(call.positional[: len(args)], schema.positional if schema else ()))
        names = identifiers((renamed.get(leaf.path[0], leaf.path[0]), *leaf.path[1:]) for leaf in call.leaves)
        for name, leaf in zip(names, call.leaves):
            port = known.get((name, leaf.role, leaf.tensor.dim()))
            shape, limits = (port.shape, port.id_limits) if port else (self._shape(leaf), {})
            dtype = dtype_name(leaf.tensor.dtype)
            self.ports.append(Port(name, dtype, shape, leaf.role, list(leaf.keys), limits))

    def _shape(self, leaf: Leaf) -> list[int | Size | None]:
        """Without a schema, first dimensions vary, and those that are equal in the example stay equal."""
        sizes = [(each.role, each.tensor.shape[dim]) for each in self._leaves if (dim := batch_dim(each)) is not None]
        batches = {size for role, size in sizes if role != "tensor"} or {next((n for _, n in sizes if n != 1), 1)}
        shape: list[int | Size | None] = list(leaf.tensor.shape)
        if leaf.role == "tensor" and shape and shape[0] in batches:
            shape[0] = Size(f"batch_{shape[0]}")
        elif shape and shape[0] != 1:
            shape[0] = Size(f"size_{shape[0]}")
        return shape

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[tuple[object, ...], dict[str, object]]:
        """The args and kwargs of a call that holds copies of `tensors`, since a model may write to its inputs."""
        given = list(rebuild(self._tree, (tensor.clone() for tensor in tensors)).items())
        return tuple(argument for _, argument in given[: self._by_position]), dict(given[self._by_position :])
