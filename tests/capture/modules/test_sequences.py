"""Attention and recurrent layers over a length that varies: padded to the longest, packed, or an input's."""

import pytest
import torch
from routes import Forward, check_routes, package
from torch import nn, randn
from torch.export import Dim
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torchrec import JaggedTensor

import recexport

pytestmark = pytest.mark.exhaustive


def jagged(*lengths):
    return randn(sum(lengths), 4), torch.tensor(lengths)


def longest(rows, lengths):
    steps = JaggedTensor(rows, lengths=lengths).to_padded_dense()
    return steps, torch.arange(int(lengths.max())) >= lengths[:, None]


def encoder(self, steps, padding):
    return self.layer(steps, src_key_padding_mask=padding).masked_fill(padding[..., None], 0)


def causal(self, steps, padding):
    mask = nn.Transformer.generate_square_subsequent_mask(steps.size(1))
    return self.layer(steps.transpose(0, 1), mask)[-1]


def transformer(**options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, **options), 1)


LAYERS = {
    "encoder": (encoder, lambda: transformer(batch_first=True)),
    "causal": (causal, lambda: transformer(norm_first=True)),
    "attention": (
        lambda self, x, padding: self.layer(x[:, :1], x, x, key_padding_mask=padding),
        lambda: nn.MultiheadAttention(4, 2, batch_first=True),
    ),
    "sdpa": (lambda self, x, _: nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True), nn.Identity),
    "gru": (lambda self, x, _: self.layer(x), lambda: nn.GRU(4, 3, 2, batch_first=True)),
    "lstm": (lambda self, x, _: self.layer(x.transpose(0, 1))[0][-1], lambda: nn.LSTM(4, 3, bidirectional=True)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_padded_to_the_longest(name, tmp_path):
    function, layer = LAYERS[name]
    model = Forward(lambda self, rows, lengths: function(self, *longest(rows, lengths)), layer=layer())
    check_routes(model, jagged(2, 3), [jagged(1), jagged(1, 1), jagged(5, 1, 2)], tmp_path)


@pytest.mark.parametrize("name", ["causal", "attention", "gru"])
def test_a_length_of_the_input(name, tmp_path):
    def request(samples, steps):
        return randn(samples, steps, 4), torch.arange(steps) > torch.randint(steps, (samples, 1))

    function, layer = LAYERS[name]
    both, requests = {0: Dim.AUTO, 1: Dim.DYNAMIC}, [request(1, 1), request(3, 7)]
    check_routes(Forward(function, layer=layer()), request(2, 3), requests, tmp_path, dynamic_shapes=(both, both))


RECURRENT = {
    "gru": lambda: nn.GRU(4, 3, batch_first=True),
    "deep gru": lambda: nn.GRU(4, 3, 2, bias=False, bidirectional=True),
    "lstm": lambda: nn.LSTM(4, 3, 2, bidirectional=True),
    "rnn": lambda: nn.RNN(4, 3, nonlinearity="relu"),
}


def padded(*lengths):
    return randn(len(lengths), 6, 4), torch.tensor(lengths)


@pytest.mark.parametrize("name", RECURRENT)
def test_packed(name, tmp_path):
    def function(self, steps, lengths):
        outputs, state = self.layer(
            pack_padded_sequence(steps, lengths.cpu().numpy() if name == "gru" else lengths, True, enforce_sorted=False)
        )
        return *pad_packed_sequence(outputs, batch_first=True, padding_value=-1), state

    model = Forward(function, layer=RECURRENT[name]())
    check_routes(model, padded(2, 3), [padded(1), padded(1, 6, 4)], tmp_path, [padded(2, 0), padded(7)])


def test_packed_in_order_with_a_first_state_and_a_step_on_the_data(tmp_path):
    def function(self, steps, lengths):
        packed = pack_padded_sequence(steps.transpose(0, 1), lengths.tolist())
        packed = PackedSequence(packed.data.tanh(), packed.batch_sizes)
        first = steps[None, :, 0, :3].contiguous()
        outputs, state = self.layer(packed, (first, -first))
        return pad_packed_sequence(outputs, total_length=6)[0], *state

    model = Forward(function, layer=nn.LSTM(4, 3))
    check_routes(model, padded(3, 2), [padded(1), padded(6, 4, 4)], tmp_path, [padded(2, 3)])


def test_a_recurrent_layer_is_one_node():
    program = recexport.export(nn.GRU(4, 3, 2, batch_first=True).eval(), (randn(2, 500, 4),))
    for graph in (program._graph, program.portable()._graph):
        assert len(list(graph.calls(torch.ops.aten.gru.input))) == 1 and len(graph.nodes) < 25


def test_verify_compares_an_encoder_as_it_was_trained():
    model = Forward(
        lambda self, x, padding: self.layer(x, src_key_padding_mask=padding), layer=transformer(batch_first=True)
    )
    example = randn(3, 4, 4), torch.arange(4) >= torch.tensor([[1], [4], [2]])
    report = recexport.verify(recexport.export(model, example), model, example)
    assert report and "padded positions" in repr(report)
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.slow
def test_a_package_takes_any_length(tmp_path):
    def function(self, rows, lengths):
        steps = encoder(self, *longest(rows, lengths))
        packed = self.packed(pack_padded_sequence(steps, lengths, True, enforce_sorted=False))[1]
        return *self.gru(steps), self.lstm(steps.transpose(0, 1)), self.rnn(steps), packed

    layers = {
        "gru": nn.GRU(4, 3, 2, bias=False, batch_first=True),
        "lstm": nn.LSTM(4, 3, bidirectional=True, proj_size=2),
        "rnn": nn.RNN(4, 3, nonlinearity="relu", batch_first=True),
        "packed": nn.LSTM(4, 3),
    }
    model = Forward(function, layer=transformer(batch_first=True), **layers)
    check_routes(model, jagged(2, 3), [jagged(1), jagged(5, 1, 2)], tmp_path, files=package)
