"""Quantization-aware training, and weights that are tensor subclasses as torchao's are."""

import pytest
import torch
from batches import assert_same
from routes import Forward, check_routes
from torch import nn, randn
from torch.ao import quantization
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor

import recexport
from recexport.capture.modules.fake_quantize import quantization_parameters

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def trained(version):
    """Version 1 has the fused quantizers."""
    torch.manual_seed(0)
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 2), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    quantization.prepare_qat(model, inplace=True)(randn(64, 4))
    return model.eval()


@pytest.mark.exhaustive
@pytest.mark.parametrize("version", [0, 1])
def test_qat_exports_by_every_route_once_its_observers_are_off(version, tmp_path):
    model = trained(version)
    with pytest.raises(recexport.ExportError, match="disable_observer"):
        recexport.export(model, (randn(3, 4),))
    model.apply(quantization.disable_observer)
    check_routes(model, (randn(3, 4),), [(3 * randn(9, 4),)], tmp_path)


def test_an_update_brings_a_quantizers_new_range_and_may_not_switch_it():
    model, x = trained(1).apply(quantization.disable_observer), randn(9, 4)
    program = recexport.export(model, (x,))
    model.apply(quantization.enable_observer)(100 * x)
    program.update(weights=model.apply(quantization.disable_observer).state_dict())
    assert_same(program(x), model(x))
    with pytest.raises(recexport.InputError, match="fake_quant_enabled"):
        program.update(weights=model.apply(quantization.disable_fake_quant).state_dict())


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("codes", [(0, 255), (-128, 127), (0, 127), (-8, 7)])
def test_the_scale_and_zero_point_are_the_fused_kernels(codes, symmetric):
    torch.manual_seed(0)
    ranges = randn(2, 500) * 10.0 ** torch.randint(-7, 3, (500,)) * (torch.rand(2, 500) > 0.1)
    (low, high), off, on = ranges.sort(0).values, torch.tensor([0]), torch.tensor([1])
    want = torch.ones(500), torch.zeros(500, dtype=torch.int32)
    torch.fused_moving_avg_obs_fake_quant(randn(500, 1), off, on, low, high, *want, 0.01, *codes, 0, True, symmetric)
    torch.testing.assert_close(quantization_parameters(low, high, *codes, symmetric), want, rtol=0, atol=0)


class Scaled(torch.Tensor):
    """Codes and a scale for each row. Like torchao's tensors, it knows only the few operators that it implements."""

    def __new__(cls, codes, scales):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scales.dtype)

    def __init__(self, codes, scales):
        self.codes, self.scales = codes, scales

    def __tensor_flatten__(self):
        return ["codes", "scales"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Scaled(**parts)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.embedding.default:
            return func(args[0].codes * args[0].scales, *args[1:])
        assert func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default), func
        return Scaled(args[0].codes, args[0].scales)


def with_scaled_tables():
    sparse = EmbeddingCollection([EmbeddingConfig(9, 4, "catalog", feature_names=["item"])])
    model = Forward(
        lambda self, kjt: self.table(kjt.values()) + self.sparse(kjt)["item"].values(),
        sparse=sparse,
        table=nn.Embedding(9, 4),
    )
    for table in (model.table, sparse.embeddings["catalog"]):
        table.weight = nn.Parameter(Scaled(torch.randint(-8, 8, (9, 4), dtype=torch.int8), randn(9, 1)), False)
    return model


def test_a_table_may_be_a_tensor_subclass_and_be_updated_as_one():
    model, other = with_scaled_tables(), with_scaled_tables()
    example, request = (
        KeyedJaggedTensor(["item"], torch.arange(sum(lengths)), lengths=torch.tensor(lengths))
        for lengths in ([1, 2], [4, 0, 3])
    )
    fast = recexport.export(model, (example,)).compile()
    assert_same(fast(request), model(request))
    fast.update(weights=other.state_dict())
    assert_same(fast(request), other(request))
