"""Under torch.compile, the modules of `DistributedModelParallel` keep their shards and collectives out of graphs."""

from typing import Any

from torchrec import KeyedTensor
from torchrec.distributed.types import Awaitable, ShardedModule

from recexport.capture.substitution import eagerly, stock, substitutes

_stock_forward = stock(ShardedModule.forward)


class _Arrived:
    """Stands in for an awaitable, on which a model may call `wait`."""

    def wait(self) -> Any:
        return self


class _ArrivedPooled(_Arrived, KeyedTensor):
    pass


class _ArrivedSequences(_Arrived, dict[str, Any]):
    pass


def _arrived(result: Any) -> Any:
    """A lazy awaitable waits inside whatever touches it first, where Dynamo would give up on the rest of a frame."""
    if isinstance(result, tuple):
        return tuple(map(_arrived, result))
    if not isinstance(result, Awaitable):
        return result
    found = result.wait()
    if isinstance(found, KeyedTensor):
        return _ArrivedPooled(found.keys(), found.length_per_key(), found.values(), found.key_dim())
    return _ArrivedSequences(found) if isinstance(found, dict) else found


def _forward_and_wait(module: Any, *args: Any, **kwargs: Any) -> Any:
    return _arrived(_stock_forward(module, *args, **kwargs))


@substitutes(ShardedModule, "forward", in_export=False)
def sharded_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    return eagerly(_forward_and_wait, self, *args, **kwargs)
