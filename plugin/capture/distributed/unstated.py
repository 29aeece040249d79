"""Whether a model reads a collection's results by position. A plan reorders them, and no checkpoint says how."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torchrec import KeyedTensor

from recexport.batch.tree import Leaf, Path, describe, rebuild
from recexport.capture.distributed.model import COLLECTIONS, walk
from recexport.capture.scope import prepared_for_export
from recexport.capture.substitution import Options, substituted


def _rotated(collection: nn.Module, args: object, result: object) -> object:
    """The same results by key, each in another place."""
    if not isinstance(result, KeyedTensor | dict):
        return result
    keys = [*result.keys()][1:] + [*result.keys()][:1]
    parts = [result[key] for key in keys]
    return dict(zip(keys, parts)) if isinstance(result, dict) else KeyedTensor.from_tensor_list(keys, parts)


def _results(model: nn.Module, args: Sequence[object], kwargs: dict[str, object]) -> dict[Path, Tensor]:
    given: list[Leaf] = []
    tree = describe((tuple(args), kwargs), given, is_argument=True)
    args, kwargs = rebuild(tree, (leaf.tensor.clone() for leaf in given))  # the model may write to them
    with prepared_for_export(model), torch.no_grad():
        result = model(*args, **kwargs)
    results: list[Leaf] = []
    describe(pytree.tree_map_only(KeyedTensor, KeyedTensor.to_dict, result), results)
    return {leaf.path: leaf.tensor for leaf in results}


def warn_if_order_matters(
    model: nn.Module, args: Sequence[object], kwargs: dict[str, object], options: Options
) -> None:
    """Runs the example as it is, and again with each collection's results moved."""
    with substituted(options):
        try:
            expected = _results(model, args, kwargs)
        except Exception:
            return  # export asks only for the example's shapes, so it need not be a batch that runs
        for path, collection in walk(model):
            if isinstance(collection, COLLECTIONS):
                try:
                    with collection.register_forward_hook(_rotated):
                        found = _results(model, args, kwargs)
                    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5, equal_nan=True)
                except Exception:
                    warnings.warn(
                        f"the model reads the results of {path} by position, and a sharding plan can reorder them. "
                        "If it was trained sharded, export the live model, or list its tables in the plan's order",
                        stacklevel=3,
                    )
