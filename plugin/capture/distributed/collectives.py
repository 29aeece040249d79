"""Under torch.compile, the modules of `DistributedModelParallel` keep their shards and collectives out of graphs."""

from torchrec import KeyedTensor
from torchrec.distributed.types import Awaitable, ShardedModule

from recexport.capture.tracing.substitution import eagerly, stock, substitutes

_stock_forward = stock(ShardedModule.forward)


class _Awaited:
    """Stands in for an awaitable, on which a model may call `wait`."""

    def wait(self) -> object:
        return self


class _AwaitedPooled(_Awaited, KeyedTensor):
    pass


class _AwaitedSequences(_Awaited, dict[str, object]):
    pass


def _awaited(result: object) -> object:
    """Wait for a lazy awaitable now. Otherwise it waits where it is first used, and Dynamo gives up on that frame."""
    if isinstance(result, tuple):
        return tuple(map(_awaited, result))
    if not isinstance(result, Awaitable):
        return result
    found = result.wait()
    if isinstance(found, KeyedTensor):
        return _AwaitedPooled(found.keys(), found.length_per_key(), found.values(), found.key_dim())
    return _AwaitedSequences(found) if isinstance(found, dict) else found


def _forward_and_wait(module: ShardedModule, *args: object, **kwargs: object) -> object:
    return _awaited(_stock_forward(module, *args, **kwargs))


@substitutes(ShardedModule, "forward", in_export=False)
def sharded_forward(self: ShardedModule, *args: object, **kwargs: object) -> object:
    return eagerly(_forward_and_wait, self, *args, **kwargs)
