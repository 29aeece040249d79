"""Sizes that a model turns into Python numbers stay symbolic, and NumPy may make its constants."""

import math

import numpy as np
import pytest
import torch
from routes import Forward, artifacts, check_routes, package
from torch import nn, randn
from torch.nn.utils.rnn import pad_sequence

import recexport


def masked(steps, lengths, width):
    return steps[:, :width] * (torch.arange(width) < lengths[:, None])


WIDTHS = {
    "int": lambda lengths: int(lengths.max()),
    "int of item": lambda lengths: int(torch.max(lengths).item()),
    "a tensor": lambda lengths: lengths.max(),
    "max": lambda lengths: max(lengths),
    "max of a list": lambda lengths: max(lengths.tolist()),
    "at most": lambda lengths: min(int(lengths.max()), 4),
    "rounded up": lambda lengths: math.ceil(float(lengths.max()) / 3) * 3,
}


def request(*lengths):
    return randn(len(lengths), 9), torch.tensor(lengths)


@pytest.mark.parametrize("name", WIDTHS)
def test_the_longest_length_as_a_width(name, tmp_path):
    model = Forward(lambda self, steps, lengths: masked(steps, lengths, WIDTHS[name](lengths)))
    check_routes(model, request(2, 3), [request(1), request(7, 0, 2), request(0, 0)], tmp_path)
    assert not {"int", "float", "max", "min"} & globals().keys()


def counts_its_rows(self, steps, lengths):
    assert isinstance(len(self.names), int) and np.zeros(1, dtype=float).dtype == np.float64
    return steps.view(len(steps), 3, 3) * torch.ones(int(lengths.shape[0]), 1, 1) / float(len(lengths))


def test_the_batch_size_as_a_number(tmp_path):
    check_routes(Forward(counts_its_rows, names=["a"]), request(2, 3), [request(1), request(7, 0, 2)], tmp_path)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_the_pieces_of_a_split(side, tmp_path):
    def function(self, rows, lengths):
        return pad_sequence(torch.split(rows, lengths.tolist()), batch_first=True, padding_side=side)

    def jagged(*lengths):
        return randn(sum(lengths), 2), torch.tensor(lengths)

    check_routes(Forward(function), jagged(2, 3), [jagged(1), jagged(4, 0, 2)], tmp_path)


CONSTANTS = {
    "from_numpy": lambda self, x: x @ torch.from_numpy(np.triu(np.ones((9, 9), "float32"))),
    "tensor": lambda self, x: x * torch.tensor(np.cos(np.arange(x.size(1)))).float() / np.sqrt(x.size(1)),
    "legacy": lambda self, x: x[:, torch.LongTensor(np.arange(9)[::-1].copy())] + torch.FloatTensor(np.ones(9)),
    "index": lambda self, x: x.view(-1, 3, 3)[(slice(None), *np.triu_indices(3, 1))],
    "of a tensor": lambda self, x: x * torch.from_numpy(np.log1p(torch.arange(9.0).numpy())),
    "of an attribute": lambda self, x: x * torch.as_tensor(np.sort(self.plain.cpu().numpy())),
    "as an operand": lambda self, x: (x * np.linspace(0, 1, 9)).float() * np.float32(2),
    "for each sample": lambda self, x: x * torch.LongTensor(np.tile(np.array(range(x.shape[1])), [x.shape[0], 1])),
    "of the batch's size": lambda self, x: x + torch.from_numpy(np.arange(x.shape[0])).float()[:, None],
}


@pytest.mark.parametrize("name", CONSTANTS)
def test_numpy_makes_a_constant(name, tmp_path):
    check_routes(Forward(CONSTANTS[name], plain=randn(9)), (randn(2, 9),), [(randn(1, 9),), (randn(5, 9),)], tmp_path)


def test_the_data_attribute_is_the_tensor(tmp_path):
    def function(self, steps, lengths):
        steps = steps.masked_fill(lengths.data.eq(0)[:, None], -1) @ self.layer.weight.data.t()
        steps.data.clamp_(min=0)
        return steps

    check_routes(Forward(function, layer=nn.Linear(9, 2)), request(2, 3), [request(1), request(7, 0, 2)], tmp_path)


def test_a_loop_over_an_array_is_refused_as_reading_data():
    def function(self, steps, lengths):
        return torch.tensor([list(row[:length]) for row, length in zip(steps.numpy(), lengths.numpy())])

    with pytest.raises(recexport.ExportError, match=r"(?s)reads a tensor's values.*torch\.compile"):
        recexport.export(Forward(function), request(2, 2))


def test_numpy_that_torch_cannot_trace_is_refused():
    model = Forward(lambda self, x: torch.from_numpy(np.apply_along_axis(sorted, 1, x.numpy())))
    with pytest.raises(recexport.ExportError, match=f"(?s)as NumPy does.*{__file__}"):
        recexport.export(model, (randn(2, 3),))


def raises_on_an_empty_history(self, steps, lengths):
    if lengths.min() <= 0:
        raise ValueError("a history is empty")
    return steps


def asserts_a_width(self, steps, lengths):
    width = int(lengths.min())
    assert width > 0
    return steps[:, :width]


@pytest.mark.parametrize("function", [raises_on_an_empty_history, asserts_a_width])
def test_a_check_on_data_runs_on_each_call_and_names_its_line(function, tmp_path):
    program = check_routes(Forward(function), request(2, 3), [request(4)], tmp_path)
    for run in (program, recexport.load(tmp_path / "compiled.pt2"), program.portable()):
        with pytest.raises(recexport.InputError, match=f"{__file__}.*(<= 0:|width > 0)"):
            run(*request(0, 1))


def test_two_unpaddings_by_the_same_offsets_can_be_split():
    def function(self, steps, lengths):
        offsets = [torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)]
        early, late = (torch.ops.fbgemm.dense_to_jagged(x[..., None], offsets)[0] for x in (steps, self.mix(steps)))
        return self.last(early) * late

    model, given = Forward(function, mix=nn.Linear(9, 9), last=nn.Linear(1, 2)), request(4, 0, 9)
    sparse, dense = (half.module() for half in recexport.export(model, request(2, 3)).split())
    torch.testing.assert_close(dense(*sparse(*given))[0], model(*given))


SECOND_MASKS = {
    "index": lambda rows: rows[rows > 0],
    "masked_select": lambda rows: rows.masked_select(rows > 0),
    "nonzero": lambda rows: (rows > 0).nonzero(),
}


@pytest.mark.parametrize(
    ("name", "files"),
    [*((name, artifacts) for name in SECOND_MASKS), pytest.param("index", package, marks=pytest.mark.slow)],
)
def test_a_mask_of_masked_rows_has_no_bound_past_int64(name, files, tmp_path):
    model = Forward(lambda self, x: SECOND_MASKS[name](x[x[:, 0] > 0]) * 2)
    requests = [(randn(11, 9),), (torch.ones(1, 9),), (-torch.ones(3, 9),)]
    program = check_routes(model, (randn(6, 9),), requests, tmp_path, files=files)
    bounds = program.exported_program.range_constraints
    assert all(span.upper < 2**63 for symbol, span in bounds.items() if str(symbol).startswith("u"))


def test_a_bound_past_int64_that_the_graph_holds_is_written(tmp_path):
    def forward(self, x):
        rows = x[x[:, 0] > 0]
        torch._check(rows.numel() * 4 + x.size(0) <= 2**65)
        return rows * 2

    check_routes(Forward(forward), (randn(6, 9),), [(randn(11, 9),)], tmp_path)
