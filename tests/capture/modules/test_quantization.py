"""Quantization-aware training, and weights that are tensor subclasses as torchao's are."""

import pytest
import torch
from batches import assert_same
from routes import check_routes
from torch import nn, randn
from torch.ao import quantization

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
