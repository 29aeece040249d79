"""A portable program is made on the CPU, and must hold only calls that CUDA's kernels take too."""

import pytest
import torch
from batches import Requests, assert_same
from models import bag_collection, pooled, quantized
from torchrec import PoolingType

import recexport
from recexport.backends.torchscript import scripted_module
from recexport.ir.nodes import operand, shape_of
from recexport.passes.tables.bags import find_bags

INT8_BAGS = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default
KEYS_FOR_CUDA = ("CUDA", "CompositeImplicitAutograd", "CompositeExplicitAutograd")
KEYS_FOR_CUDA += ("CompositeExplicitAutogradNonFunctional",)
FORMATS = {"user_table": torch.int8, "item_table": torch.quint4x2, "tags_table": torch.float16}


def int8_tables(dim, requests, **fields):
    model = quantized(pooled(bag_collection(requests.weighted, dim=dim, **fields)))
    return model, recexport.export(model, requests.example()).portable()


@pytest.mark.parametrize(
    ("dim", "requests", "pooling"),
    [(6, Requests(weighted=True), PoolingType.SUM), (2, Requests(vbe=True), PoolingType.MEAN)],
    ids=["weighted", "variable"],
)
def test_int8_rows_of_any_width_have_a_multiple_of_4_codes(dim, requests, pooling):
    model, program = int8_tables(dim, requests, pooling=pooling)
    assert {shape_of(operand(bags))[1] % 4 for bags in program._graph.calls(INT8_BAGS)} == {0}
    for given, plain in zip(requests.edges(), requests.edges(expand=True)):
        assert_same(program(*given), model(*plain))
    if not requests.vbe:  # back ends still write the samples first
        (found,) = find_bags(program._graph.copy())
        assert shape_of(found.result)[1] == len(requests.keys)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="only a CUDA build lists CUDA's kernels")
def test_each_operator_has_a_cuda_kernel():
    model = quantized(pooled(bag_collection()), FORMATS)
    graph = recexport.export(model, Requests().example()).portable()._graph
    names = {node.target.name() for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)}
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    assert INT8_BAGS.name() in names
    assert [name for name in names if not any(has(name, key) for key in KEYS_FOR_CUDA)] == []


def test_torchscript_makes_its_tensors_where_its_weights_are():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    model.forward = lambda x: model[0](x) + torch.arange(x.shape[0])[:, None]
    program = recexport.export(model, (torch.randn(3, 4),)).portable()
    scripted = scripted_module(program._graph, program._schema).to("meta")
    assert scripted(torch.empty(5, 4, device="meta"))[0].shape == (5, 4)
