"""The passes on sequences write only what the engine computes, so the planner never has to leave one out."""

import pytest
import torch
from natively import Function, natively
from torch import nn

import recexport
from recexport.backends.native.fuse.stage import fuse
from recexport.ir.nodes import argument, dtype_of, is_call, is_tensor, is_view
from recexport.ops import fused

DIM = 8
VARYING = torch.export.Dim.DYNAMIC


def ids_of(samples, width):
    return torch.randint(1, 30, (samples, width)) * (torch.arange(width) <= torch.randint(width, (samples, 1)))


# Each has the inputs for some ids, their sizes that vary, and the model's way from those to vectors and a mask.
SOURCES = {
    "matrix": (lambda ids: (ids,), ({0: VARYING, 1: VARYING},), lambda m, ids: (m.table(ids), ids > 0)),
    "flat": (
        lambda ids: (ids.flatten(), torch.ones(len(ids), 2)),
        None,
        lambda m, ids, dense: (m.table(ids).view(dense.shape[0], -1, DIM), ids.view(dense.shape[0], -1) > 0),
    ),
    "with_a_target": (
        lambda ids: (ids[:, 1:].contiguous(), ids[:, :1].contiguous()),
        ({0: VARYING, 1: VARYING}, {0: VARYING}),
        lambda m, *ids: (torch.cat([m.table(each) for each in ids], 1), torch.cat(ids, 1) > 0),
    ),
}
LAYERS = {
    "linear": lambda m, x, keep: m.linear(x).relu(),
    "encoder": lambda m, x, keep: m.encoder(x),
    "masked_encoder": lambda m, x, keep: m.encoder(x, src_key_padding_mask=~keep),
    "along_features": lambda m, x, keep: m.linear(m.linear(x).log_softmax(-1).cumsum(2).flip(-1)),
}
READOUTS = {
    "last": lambda x, keep: x[:, -1],
    "target_and_rest": lambda x, keep: x[:, -1] + x[:, :-1].sum(1),
    "last_two": lambda x, keep: x[:, -2:].sum(1),
    "every_other": lambda x, keep: x[:, ::2].amax(1),
    "masked_rest": lambda x, keep: (x[:, 1:] * keep[:, 1:, None]).sum(1),
    "at_the_length": lambda x, keep: x[torch.arange(x.shape[0]), keep.sum(1) - 1],
    "reversed": lambda x, keep: x.flip(1)[:, 0],
}


def kept_for_their_sizes(graph):
    """The vectors that are computed only so that a size can be read from them. A view costs nothing."""

    def is_read(node):
        return any(
            not is_call(user, torch.ops.aten.sym_size.int) and (not is_view(user) or is_read(user))
            for user in node.users
        )

    computed = [node for node in graph.nodes if node.op == "call_function" and is_tensor(node) and not is_view(node)]
    return [node for node in computed if dtype_of(node).is_floating_point and not is_read(node)]


def check(source, layer, readout):
    inputs_of, sizes, embed = SOURCES[source]

    def forward(m, *inputs):
        x, keep = embed(m, *inputs)
        return READOUTS[readout](LAYERS[layer](m, x, keep), keep)

    torch.manual_seed(0)
    encoder = nn.TransformerEncoderLayer(DIM, 2, DIM, batch_first=True)
    model = Function(forward, table=nn.Embedding(30, DIM), linear=nn.Linear(DIM, DIM), encoder=encoder).eval()
    program = recexport.export(model, inputs_of(ids_of(4, 7)), dynamic_shapes=sizes and {"inputs": sizes})
    fast = natively(program)
    assert [line for line in fast.explain().splitlines() if "torch" in line or "wholly" in line] == []
    for shape in (1, 4), (3, 9), (6, 20):
        inputs = inputs_of(ids_of(*shape))
        torch.testing.assert_close(fast(*inputs), model(*inputs).detach(), rtol=1e-3, atol=1e-4)
    fuse(graph := program._graph.copy(), {})
    assert kept_for_their_sizes(graph) == []


def test_flat_ids_that_are_viewed_by_another_inputs_samples():
    check("flat", "linear", "target_and_rest")


def test_an_encoder_that_is_read_at_its_last_position():
    check("matrix", "encoder", "last")


@pytest.mark.exhaustive
@pytest.mark.one_stack
@pytest.mark.parametrize(
    ("source", "layer", "readout"),
    [
        (source, list(LAYERS)[(row + column) // 2 % len(LAYERS)], readout)
        for row, source in enumerate(SOURCES)
        for column, readout in enumerate(READOUTS)
        if (row + column) % 2 == 0
    ],
)
def test_each_way_to_read_a_sequence_of_varying_width(source, layer, readout):
    check(source, layer, readout)


def _time_first(function):
    return lambda m, x: function(m, x.transpose(0, 1)).transpose(0, 1)


# Each of these is computed at the tokens, or moves them, by its row in the table of axes.
BY_THE_TABLE = {
    "cumsum": lambda m, x: x.cumsum(-1),
    "flipped_features": lambda m, x: x.flip(2),
    "diff": lambda m, x: x.diff(prepend=x[..., :1] * 2),
    "prod": lambda m, x: x * x.prod(-1, keepdim=True),
    "bias_by_position": lambda m, x: nn.functional.linear(x, m.linear.weight, m.positions),
    "matrix_of_its_own": lambda m, x: (x.unflatten(2, (4, 2)) @ x[:, :1, :4].unflatten(2, (2, 2))).flatten(2),
    "slice_scatter": lambda m, x: x.slice_scatter(m.token.expand(x.shape[0], 1, -1), 1, 0, 1),
    "reordered_time_first": _time_first(lambda m, x: x[m.order]),
    "flipped_from_the_end": lambda m, x: x.flip(-2),
}


@pytest.mark.exhaustive
@pytest.mark.one_stack
@pytest.mark.parametrize("name", BY_THE_TABLE)
def test_tokens_are_followed_through_each_operator_with_a_row(name):
    def forward(m, ids):
        x = m.table(ids)
        x = nn.functional.scaled_dot_product_attention(m.linear(x), x, x)
        return (BY_THE_TABLE[name](m, x) * (ids > 0)[..., None]).sum(1)

    torch.manual_seed(0)
    weights = {"token": torch.randn(DIM), "positions": torch.randn(9, DIM), "order": torch.randperm(9)}
    model = Function(forward, table=nn.Embedding(30, DIM), linear=nn.Linear(DIM, DIM), **weights)
    program = recexport.export(model, (ids_of(4, 9),))
    fast = natively(program)
    assert [line for line in fast.explain().splitlines() if "torch" in line or "wholly" in line] == []
    for ids in ids_of(1, 9), ids_of(7, 9):
        torch.testing.assert_close(fast(ids), model(ids).detach(), rtol=1e-3, atol=1e-4)
    fuse(graph := program._graph.copy(), {})
    assert [argument(node, "query_places") is not None for node in graph.calls(fused.attention)] == [True]
