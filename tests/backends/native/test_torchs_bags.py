"""torch's own pooling and quantizing operators are wholly native."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from natively import Function, assert_all_native
from torch import nn
from torch.ao import quantization

import recexport

quantized, decomposed = torch.ops.quantized, torch.ops.quantized_decomposed


def bags(size):
    """Ids below 10, the offsets of bags of which some are empty, and a weight for each id."""
    lengths = torch.randint(4, (size,)) + (torch.arange(size) == size // 2) * 2
    ids = torch.randint(10, (int(lengths.sum()),))
    return ids, lengths.cumsum(0) - lengths, torch.randn(len(ids))


@pytest.mark.parametrize(
    ("width", "dim"),
    [("byte", 7), *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in (("4bit", 6), ("2bit", 72)))],
)
def test_quantized_rows(width, dim):
    pool = getattr(quantized, f"embedding_bag_{width}_rowwise_offsets")

    def each_option(m, ids, offsets, weights):
        closed = torch.cat([offsets, torch.ones_like(ids).sum(0, keepdim=True)])
        return (
            pool(m.rows, ids, offsets).relu(),
            pool(m.rows, ids.int(), closed.int(), per_sample_weights=weights, include_last_offset=True),
            pool(m.rows, ids, offsets, pruned_weights=True, compressed_indices_mapping=m.mapping),
            pool(m.rows, torch.stack([offsets % 10, offsets % 7], 1)),
        )

    rows = getattr(quantized, f"embedding_bag_{width}_prepack")(torch.randn(10, dim))
    mapping = torch.tensor([3, -1, 0, 9, -1, 2, 2, 5, -1, 1], dtype=torch.int32)
    assert_all_native(Function(each_option, rows=rows, mapping=mapping), bags)


@pytest.mark.parametrize("offsets", [[0, 9], [0, 3, 1], [-2, 1]])
def test_bad_offsets_never_reach_torchs_kernel(offsets):
    rows = quantized.embedding_bag_byte_prepack(torch.randn(10, 4))
    model = Function(
        lambda m, ids, at: quantized.embedding_bag_byte_rowwise_offsets(m.rows, ids, offsets=at), rows=rows
    )
    program = recexport.export(model.eval(), (torch.arange(5), torch.tensor([0, 2])))
    with pytest.raises(recexport.InputError, match="offsets"):
        program(torch.arange(5), torch.tensor(offsets))


@pytest.mark.parametrize("kept", [lambda x: x, lambda x: x[x > 0]], ids=["given", "selected"])
def test_too_few_weights_never_reach_torchs_kernel(kept):
    def pool(m, ids, at, weights):
        return quantized.embedding_bag_4bit_rowwise_offsets(m.rows, ids, at, per_sample_weights=kept(weights))

    model = Function(pool, rows=quantized.embedding_bag_4bit_prepack(torch.randn(10, 4))).eval()
    program = recexport.export(model, example := (torch.arange(5), torch.tensor([0, 2]), torch.ones(5)))
    for run in (program, program.compile()):
        torch.testing.assert_close(run(*example), model(*example))
        with pytest.raises(recexport.InputError):
            run(*example[:2], torch.ones(3))


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("qconfig", ["float_qparams_weight_only_qconfig", "float_qparams_weight_only_qconfig_4bit"])
def test_torch_aos_embeddings(qconfig):
    def both(m, ids, offsets, weights):
        return m.bag(ids, offsets, weights), m.table(offsets % 10)

    bag, table = nn.EmbeddingBag(10, 8, mode="sum"), nn.Embedding(10, 8)
    bag.qconfig, table.qconfig = getattr(quantization, qconfig), quantization.float_qparams_weight_only_qconfig
    model = quantization.convert(Function(both, bag=bag, table=table).eval())
    before = list(model.state_dict())
    assert_all_native(model, bags)
    assert list(model.state_dict()) == before


@pytest.mark.exhaustive
def test_float_bags_called_directly():
    def each_option(m, ids, offsets, weights):
        pooled = [
            torch.embedding_bag(m.table, ids, offsets, False, mode, False, None, False, 3)[0] for mode in range(3)
        ]
        table = offsets[:, None] * m.table[0]  # a row for each sample
        return *pooled, nn.functional.embedding_bag(ids * 0, table, offsets, mode="sum", per_sample_weights=weights)

    assert_all_native(Function(each_option, table=torch.randn(10, 5)), bags)


@pytest.mark.exhaustive
def test_quantizing_and_pretending_to():
    def each(m, x):
        codes = decomposed.quantize_per_tensor(x, 0.05, 3, -128, 127, torch.int8)
        by_channel = decomposed.quantize_per_channel(x, m.scales, m.zeros, 1, 0, 255, torch.uint8)
        return (
            decomposed.dequantize_per_tensor(codes, 0.05, 3, -128, 127, torch.int8),
            decomposed.dequantize_per_channel(by_channel, m.scales, m.zeros, 1, 0, 255, torch.uint8),
            torch.fake_quantize_per_tensor_affine(x, 0.01, 5, -100, 100),
            torch.fake_quantize_per_channel_affine(x, m.scales, m.zeros.int(), 1, 0, 255),
        )

    model = Function(each, scales=torch.tensor([0.01, 0.2, 0.003]), zeros=torch.tensor([100, 0, 128]))
    assert_all_native(model, lambda size: (torch.randn(size, 3),))
