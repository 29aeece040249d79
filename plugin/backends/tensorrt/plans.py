"""Serialized TensorRT plans, which the RTX flavour builds without a GPU."""

import hashlib
import warnings
from collections.abc import Sequence

import torch

from recexport.backends.base import NATIVE_ONLY, Settings
from recexport.backends.split.cut import Cut
from recexport.backends.tensorrt.bounds import Bound, bounds_of, extremes
from recexport.backends.tensorrt.library import Library, opened
from recexport.backends.tensorrt.lowering import decomposed, partitioned
from recexport.batch.schema import Schema
from recexport.ir.graph import Graph
from recexport.ir.nodes import value
from recexport.ops.errors import ExportError


def _shapes(engine: Graph, bounds: Sequence[Bound]) -> list[tuple[list[int], list[int]]]:
    return [extremes(bounds, value(node).shape) for node in engine.inputs]


def build_plan(library: Library, engine: Graph, bounds: Sequence[Bound]) -> bytes:
    return library.build(engine.module, _shapes(engine, bounds))


def fingerprint(library: Library, engine: Graph, bounds: Sequence[Bound]) -> str:
    """A hash of all that a plan depends on: the network, its weights, its shapes and the machine."""
    settings = library.settings.disable_tf32, library.settings.use_fp32_acc
    digest = hashlib.sha256(repr((library.version, settings, _shapes(engine, bounds))).encode())
    digest.update(engine.module.code.encode())
    for node in engine.module.graph.find_nodes(op="get_attr"):
        constant = getattr(engine.module, node.target).detach()
        digest.update(repr((constant.dtype, constant.shape)).encode())
        digest.update(constant.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def build_plans(graph: Graph, schema: Schema, settings: Settings) -> list[bytes]:
    if settings.precision in NATIVE_ONLY:
        raise ExportError(f"TensorRT plans are built in fp32, tf32, fp16 or bf16, and not in {settings.precision}")
    cut, plans = Cut(graph, schema, optimize=not settings.portable), []
    with opened(settings.precision) as library:
        for stage in filter(lambda stage: stage.is_delegated, cut.stages()):
            bounds = bounds_of(stage.graph, stage.inputs, cut.sizes, settings)
            lowered = decomposed(library, stage.graph, settings.precision, cut.tables)
            partition = partitioned(library, lowered, {}, cut.tables)
            for line in partition.in_torch():
                warnings.warn(f"the plans leave out part of the dense side: {line}", stacklevel=3)
            plans += [build_plan(library, subgraph.graph, bounds) for subgraph in partition.engines]
    return plans
