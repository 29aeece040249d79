"""CPU kernels that a library carries in its own code, for what ATen does slowly: linear layers and embedding bags.

Each is an operator that exists only while Inductor compiles, and a C function in the header of the same name.
"""

import re
from importlib import resources

import torch
from torch import Tensor, fx

from recexport.ir.graph import Graph
from recexport.ir.nodes import argument, dtype_of, is_call, operand, rank_of, tensor_of
from recexport.ops.tables.formats import TORCH_INT8
from recexport.passes.fold_constants import copyable, foldable
from recexport.passes.tables.bags import drop_unused_sizes, find_bags

aten = torch.ops.aten

_library = torch.library.Library("recexport_aoti", "DEF")
for _schema in (
    "packed_linear(Tensor input, Tensor panels, Tensor bias, int outputs, bool rectifies) -> Tensor",
    "sum_bags(Tensor table, Tensor ids, Tensor starts, Tensor lengths, Tensor? weights, bool quantized) -> Tensor",
):
    _library.define(_schema, tags=[torch.Tag.needs_contiguous_strides])
_PACKED_LINEAR, _SUM_BAGS = torch.ops.recexport_aoti.packed_linear.default, torch.ops.recexport_aoti.sum_bags.default
_FOLDERS = (
    resources.files("recexport.backends.aoti") / "kernels",
    resources.files("recexport.ops.native") / "kernels",
)


@torch.library.register_fake(_PACKED_LINEAR, lib=_library)
def _(input: Tensor, panels: Tensor, bias: Tensor, outputs: int, rectifies: bool) -> Tensor:
    return input.new_empty(input.shape[0], outputs)


@torch.library.register_fake(_SUM_BAGS, lib=_library)
def _(table: Tensor, ids: Tensor, starts: Tensor, lengths: Tensor, weights: Tensor | None, quantized: bool) -> Tensor:
    dim = table.shape[1] - TORCH_INT8.scale_bias_bytes * quantized
    return table.new_empty(starts.shape[1], starts.shape[0], dim, dtype=torch.float32)


def _header(name: str, included: set[str]) -> str:
    """A header's text, with our other headers written out in it."""
    if name in included:
        return ""
    included.add(name)
    text = next(folder / name for folder in _FOLDERS if (folder / name).is_file()).read_text()
    return re.sub(r'#include "(.*)"', lambda found: _header(found[1], included), text.replace("#pragma once", ""))


def shims_of(module: fx.GraphModule) -> tuple[dict[torch._ops.OpOverload, list[str]], str]:
    """The C declaration of each kernel that `module` calls, and the C++ that defines them."""
    declarations, source = {}, ""
    included: set[str] = set()
    for kernel in (_PACKED_LINEAR, _SUM_BAGS):
        if module.graph.find_nodes(op="call_function", target=kernel):
            source += (text := _header(f"{kernel.overloadpacket.__name__}.h", included))
            declarations[kernel] = [f"AOTITorchError {found}" for found in re.findall(r"^SHIM ([^)]*\))", text, re.M)]
    return declarations, source


def _is_cpu_fp32(node: fx.Node) -> bool:
    return tensor_of(node).is_cpu and dtype_of(node) == torch.float32


def _as_linear(node: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node | None] | None:
    """The input, the matrix and the bias of a product."""
    if is_call(node, aten.linear.default):
        return operand(node), operand(node, "weight"), argument(node, "bias")
    if is_call(node, aten.addmm.default):
        plain = argument(node, "alpha") == argument(node, "beta") == 1
        return (operand(node, "mat1"), operand(node, "mat2"), operand(node)) if plain else None
    return operand(node), operand(node, "mat2" if is_call(node, aten.mm.default) else "other"), None


def _packed_product(graph: Graph, node: fx.Node, input: fx.Node, weight: fx.Node, bias: fx.Node, relu: bool) -> fx.Node:
    """`weight` is [outputs, inputs]. It is packed by operators, which are then folded."""
    outputs, inputs = tensor_of(weight).shape
    width = 64 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 16
    width = min(width, outputs + -outputs % 16)
    spare = -outputs % width
    padded = graph.call(node, aten.constant_pad_nd.default, weight, [0, 0, 0, spare])
    blocks = graph.call(node, aten.reshape.default, padded, [-1, width, inputs])
    panels = graph.call(node, aten.permute.default, blocks, [0, 2, 1])
    panels = graph.call(node, aten.clone.default, panels, memory_format=torch.contiguous_format)
    bias = graph.call(node, aten.constant_pad_nd.default, bias, [0, spare])
    rows = graph.call(node, aten.reshape.default, input, [-1, inputs])
    product = graph.call(node, _PACKED_LINEAR, rows, panels, bias, outputs, relu)
    leading = [graph.call(node, aten.sym_size.int, input, dim) for dim in range(rank_of(input) - 1)]
    return graph.call(node, aten.view.default, product, [*leading, outputs])


def pack_linears(graph: Graph) -> int:
    """Packed the weights of linear layers for the library's own product."""
    known, count = copyable(graph), 0
    for node in graph.calls(aten.linear.default, aten.addmm.default, aten.mm.default, aten.matmul.default):
        if node in known or not _is_cpu_fp32(node) or (found := _as_linear(node)) is None:
            continue
        input, weight, bias = found
        if weight not in known or rank_of(weight) != 2:
            continue
        outputs = tensor_of(node).shape[-1]
        if not tensor_of(weight).numel() or (bias is not None and tensor_of(bias).shape != (outputs,)):
            continue
        if not is_call(node, aten.linear.default):
            weight = graph.call(node, aten.t.default, weight)
        bias = bias or graph.call(node, aten.new_zeros.default, weight, [outputs])
        last = node
        if outputs == 1:  # Inductor fuses a sum with what comes before and after it
            terms = graph.call(node, aten.mul.Tensor, input, graph.call(node, aten.select.int, weight, 0, 0))
            result = graph.call(node, aten.add.Tensor, graph.call(node, aten.sum.dim_IntList, terms, [-1], True), bias)
        else:
            if len(node.users) == 1 and is_call(user := next(iter(node.users)), aten.relu.default):
                last = user
            result = _packed_product(graph, node, input, weight, bias, last is not node)
        last.replace_all_uses_with(result)
        count += 1
    return count


def sum_bags(graph: Graph) -> int:
    """Pooled fp32 and int8 rows with the library's own kernel."""
    count, known = 0, foldable(graph)
    for bags in find_bags(graph):
        floats = (bags.result, *filter(None, [bags.weights]))
        if bags.result not in known and not bags.maximum and all(map(_is_cpu_fp32, floats)):
            given = bags.table, bags.ids, bags.starts, bags.lengths, bags.weights, bags.quantized
            bags.replace(graph, graph.call(bags.result, _SUM_BAGS, *given))
            count += 1
    drop_unused_sizes(graph)
    return count
