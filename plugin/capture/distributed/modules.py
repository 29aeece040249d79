"""TorchRec's modules for distributed training, and the plain ones that stand for them. Private fields are read here."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.fp_embeddingbag import ShardedFeatureProcessedEmbeddingBagCollection
from torchrec.distributed.fused_embeddingbag import ShardedFusedEmbeddingBagCollection
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.quant_state import ShardedQuantEmbeddingModuleState
from torchrec.distributed.types import ShardedModule, ShardedTensor
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

from recexport.capture.distributed.collections import TrainedBags, TrainedSequences
from recexport.capture.distributed.model import COLLECTIONS, walk
from recexport.capture.distributed.sharding import Stated, follow, refuse_processed_means
from recexport.capture.distributed.wrappers import refuse_fsdp
from recexport.capture.errors.diagnosis import module_place
from recexport.capture.modules.float_collections import members_of
from recexport.ops.errors import ExportError

_KERNELS_WITH_TENSORS = ("dense", "fused", "fused_uvm", "fused_uvm_caching")
_BY_ROWS = ("row_wise", "table_row_wise")
_HOOKS = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)


def process_group_of(model: object) -> torch.distributed.ProcessGroup | None:
    """The group that trains `model`. None for any other model, such as one from `shard_quant_model`."""
    modules = [module for _, module in walk(model)] if isinstance(model, nn.Module) else []
    sharded = [module for module in modules if isinstance(module, ShardedModule)]
    for module in sharded or [module for module in modules if isinstance(module, DistributedModelParallel)]:
        group = getattr(getattr(module, "_env", None), "process_group", None)
        if group is not None and not isinstance(module, ShardedQuantEmbeddingModuleState):
            return group
    return None


def local_shards(weight: Tensor) -> dict[tuple[int, ...], Tensor]:
    """This rank's parts of a table in a sharded module's state, by their offsets."""
    if isinstance(weight, ShardedTensor):
        return {tuple(shard.metadata.shard_offsets): shard.tensor for shard in weight.local_shards()}
    if isinstance(weight, DTensor):
        held: Any = weight._local_tensor
        return {tuple(offsets): shard for offsets, shard in zip(held.local_offsets(), held.local_shards())}
    return {(0, 0): weight}  # a data-parallel table


def _statement(sharded: ShardedEmbeddingBagCollection | ShardedEmbeddingCollection) -> dict[str, list[str]]:
    if isinstance(sharded, ShardedEmbeddingBagCollection):
        names = sharded._embedding_names
    else:
        names = [name for part in sharded._sharding_type_to_sharding.values() for name in part.embedding_names()]
    by_rows = [name for name, plan in sharded.module_sharding_plan.items() if plan.sharding_type in _BY_ROWS]
    return {"order": list(dict.fromkeys(names)), "row_wise": by_rows}


def sharding_of(model: nn.Module) -> dict[str, Stated]:
    """What `export` must know of how `model` is sharded, as a dict that JSON can hold. Any one rank may call it."""
    if isinstance(model, ShardedEmbeddingBagCollection | ShardedEmbeddingCollection):
        return {"": _statement(model)}
    if isinstance(model, COLLECTIONS):
        return {"": False}
    wraps = isinstance(model, DistributedModelParallel | nn.parallel.DistributedDataParallel | FullyShardedDataParallel)
    return {
        ".".join(filter(None, ("" if wraps else name, path))): stated
        for name, child in model._modules.items()
        if child is not None
        for path, stated in sharding_of(child).items()
    }


def _plain_collection(sharded: ShardedModule, where: str, tables: dict[Tensor, Tensor]) -> nn.Module:
    for name, plan in sharded.module_sharding_plan.items():
        if plan.compute_kernel not in _KERNELS_WITH_TENSORS:
            raise ExportError(
                f"table {name!r} has the compute kernel {plan.compute_kernel!r}, whose rows are not in a tensor",
                where=where,
                hint=f"plan it on one of {', '.join(_KERNELS_WITH_TENSORS)}",
            )
    meta = torch.device("meta")
    if isinstance(sharded, ShardedEmbeddingBagCollection):
        plain, prefix = TrainedBags(sharded._embedding_bag_configs, sharded._is_weighted, meta), "embedding_bags"
    else:
        plain, prefix = TrainedSequences(sharded._embedding_configs, meta, sharded._need_indices), "embeddings"
    follow(plain, _statement(sharded))
    state = sharded.state_dict()
    tables.update({member.weight: state[f"{prefix}.{name}.weight"] for name, member in members_of(plain).items()})
    return plain


def _plain(sharded: ShardedModule, where: str, tables: dict[Tensor, Tensor]) -> nn.Module:
    if type(sharded) in (ShardedEmbeddingBagCollection, ShardedFusedEmbeddingBagCollection, ShardedEmbeddingCollection):
        plain = _plain_collection(sharded, where, tables)
    elif type(sharded) is ShardedFeatureProcessedEmbeddingBagCollection:
        processors = sharded._feature_processors if sharded._is_collection else dict(sharded._feature_processors)
        bags = _plain(sharded._embedding_bag_collection, where, tables)
        plain = FeatureProcessedEmbeddingBagCollection(bags, processors)
    else:
        raise ExportError(
            "this sharded module has no plain form that recexport knows",
            where=where,
            hint="save a checkpoint, and give it to recexport.training.export with the unsharded model",
        )
    vars(plain).update({name: vars(sharded)[name] for name in _HOOKS}, training=sharded.training)
    return plain


@contextlib.contextmanager
def unsharded(model: nn.Module) -> Iterator[tuple[nn.Module, dict[Tensor, Tensor]]]:
    """The model without its wrappers, and with plain collections on the meta device in place of the sharded ones.

    Also the sharded weight that each of their tables stands for.
    """
    tables: dict[Tensor, Tensor] = {}
    made: dict[nn.Module, nn.Module] = {}

    def convert(module: nn.Module, path: str) -> nn.Module:
        where = module_place(module, path)
        if isinstance(module, DistributedModelParallel):
            return convert(module._dmp_wrapped_module, path)
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return convert(module.module, path)
        if isinstance(module, ShardedModule):
            if module not in made:
                made[module] = _plain(module, where, tables)
            return made[module]
        refuse_fsdp(module, path)
        for name, child in list(module._modules.items()):
            if child is not None and (plain := convert(child, f"{path}.{name}".lstrip("."))) is not child:
                undo.callback(module._modules.__setitem__, name, child)
                module._modules[name] = plain
        return module

    with contextlib.ExitStack() as undo:
        refuse_processed_means(plain := convert(model, ""))
        yield plain, tables
