"""Packed sequences, as the padded steps and the lengths that they were made from. Packing would fix both sizes."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import rnn

from recexport.capture.python.conversions import Listed
from recexport.capture.tracing.substitution import stock, substitutes_in_export
from recexport.decomps.jagged import as_size
from recexport.ops.checks import require

_pad_sequence = stock(rnn.pad_sequence)
_SATURATED = 1e4  # its sigmoid is exactly 1


class Pieces(Sequence[Tensor]):
    """`values.split(lengths.tolist())` for a count of lengths that varies, on its way to `pad_sequence`."""

    def __init__(self, values: Tensor, lengths: Tensor) -> None:
        self.values, self.lengths = values, lengths

    def __len__(self) -> int:
        return int(self.lengths.shape[0])

    def __getitem__(self, index: Any) -> Any:
        return self.values.split(list(Listed(self.lengths)))[index]


def _live(steps: Tensor, lengths: Tensor) -> Tensor:
    return torch.arange(steps.shape[0], device=steps.device)[:, None] < lengths


def _where_live(steps: Tensor, lengths: Tensor, otherwise: float) -> Tensor:
    return steps.masked_fill(~_live(steps, lengths).view(*steps.shape[:2], *[1] * (steps.dim() - 2)), otherwise)


class Packed(rnn.PackedSequence):
    """`steps` is [time, batch, ...], in the batch's order. A field of the real one is computed if it is read."""

    steps: Tensor
    lengths: Tensor
    is_sorted: bool

    def __new__(cls, steps: Tensor, lengths: Tensor, is_sorted: bool) -> "Packed":
        self = tuple.__new__(cls, (None,) * 4)
        self.steps, self.lengths, self.is_sorted = steps, lengths, is_sorted
        return self

    @functools.cached_property
    def _real(self) -> tuple[Any, ...]:
        order = None if self.is_sorted else self.lengths.argsort(descending=True)
        steps, lengths = (self.steps, self.lengths) if order is None else (self.steps[:, order], self.lengths[order])
        counts = (torch.arange(as_size(lengths.max()), device=lengths.device)[:, None] < lengths).sum(1).cpu()
        return steps[_live(steps, lengths)], counts, order, None if order is None else order.argsort()

    def __getitem__(self, index: Any) -> Any:
        return self._real[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._real)


for _index, _field in enumerate(rnn.PackedSequence._fields):
    setattr(Packed, _field, property(operator.itemgetter(_index)))


def _unpacked(sequence: rnn.PackedSequence) -> Packed:
    """A packed sequence in padded form, even if the model has built it from another's fields."""
    if isinstance(sequence, Packed):
        return sequence
    data, counts, _, order = sequence
    counts = counts.to(data.device)
    samples = torch.arange(as_size(counts.max()) if order is None else order.shape[0], device=data.device)
    places = samples if order is None else order
    live = places < counts[:, None]
    index = torch.where(live, (counts.cumsum(0) - counts)[:, None] + places, 0)
    return Packed(data[index], live.sum(0), order is None)


@substitutes_in_export(rnn, "pack_padded_sequence")
def pack(input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True) -> Packed:
    lengths = getattr(lengths, "tensor", lengths)  # of a list or an array that stands for one
    lengths = (lengths if isinstance(lengths, Tensor) else torch.tensor(lengths)).to(input.device, torch.int64)
    steps = input.transpose(0, int(batch_first))
    torch._check(lengths.shape[0] == steps.shape[1])
    require((lengths > 0) & (lengths <= steps.shape[0]), "a packed sequence's length is 0, or more than its steps")
    if enforce_sorted:
        require(lengths[:-1] >= lengths[1:], "the lengths of a packed sequence must not rise")
    return Packed(steps, lengths, enforce_sorted)


@substitutes_in_export(rnn, "pad_packed_sequence")
def unpack(
    sequence: rnn.PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: Any = None
) -> tuple[Tensor, Tensor]:
    packed = _unpacked(sequence)
    steps, lengths = packed.steps, packed.lengths
    if total_length is not None:
        require(lengths <= total_length, "a packed sequence is longer than total_length")
    width = as_size(lengths.max()) if total_length is None else total_length
    steps = steps.index_select(0, torch.arange(width, device=steps.device).clamp(max=steps.shape[0] - 1))
    return _where_live(steps, lengths, padding_value).transpose(0, int(batch_first)), lengths.cpu()


@substitutes_in_export(rnn, "pad_sequence")
def pad_sequence(
    sequences: Any, batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    if not isinstance(sequences, Pieces):
        return _pad_sequence(sequences, batch_first, padding_value, padding_side)
    values, lengths = sequences.values, sequences.lengths
    if padding_side == "right":
        padded = torch.ops.recexport.to_padded(values, lengths, None, float(padding_value))
    else:
        padded = torch.ops.recexport.to_padded(values.flip(0), lengths.flip(0), None, float(padding_value)).flip(0, 1)
    return padded if batch_first else padded.transpose(0, 1)


def _at(steps: Tensor, times: Tensor) -> Tensor:
    """Each sample's steps at `times`, which is [time, batch]."""
    return steps.gather(0, times.clamp(0, steps.shape[0] - 1)[..., None].expand(-1, -1, steps.shape[2]))


def _one_way(mode: str, steps: Tensor, lengths: Tensor, state: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    """The outputs of one layer in one direction, and its state after each sample's last step."""
    options = (len(weights) > 3, 1, 0.0, False, False, False)
    if mode != "LSTM":
        outputs, *cells = getattr(torch, mode.lower())(steps, state[0], weights, *options)[:1]
    else:
        # No output holds the cell, so it must last through the padding. There, one more input shuts the input gate
        # and opens the forget gate.
        gates = torch.arange(weights[0].shape[0], device=steps.device) // (weights[0].shape[0] // 4)
        holding = ((gates == 1).to(steps.dtype) - (gates == 0).to(steps.dtype)) * _SATURATED
        steps = torch.cat([steps, (~_live(steps, lengths)).to(steps.dtype)[..., None]], 2)
        weights = [torch.cat([weights[0], holding[:, None]], 1), *weights[1:]]
        outputs, _, *cells = torch.lstm(steps, state, weights, *options)
    return [outputs, _at(outputs, lengths[None] - 1), *cells]


def _on_packed(layers: nn.RNNBase, packed: Packed, given: Any) -> tuple[Packed, Any]:
    steps, lengths = _where_live(packed.steps, packed.lengths, 0), packed.lengths
    directions, weights = 1 + layers.bidirectional, layers.all_weights
    widths = [layers.proj_size or layers.hidden_size, layers.hidden_size][: 1 + (layers.mode == "LSTM")]
    if given is None:
        given = [steps.new_zeros(len(weights), steps.shape[1], width) for width in widths]
    states, finals = [given] if isinstance(given, Tensor) else list(given), []
    backwards = lengths - 1 - torch.arange(steps.shape[0], device=steps.device)[:, None]
    for layer in range(layers.num_layers):
        outputs = []
        for direction in range(directions):
            at, read = layer * directions + direction, _at(steps, backwards) if direction else steps
            own = [state[at : at + 1] for state in states]
            output, *final = _one_way(layers.mode, read, lengths, own, list(weights[at]))
            outputs.append(_at(output, backwards) if direction else output)
            finals.append(final)
        steps = torch.cat(outputs, 2)
        if layers.training and layers.dropout and layer + 1 < layers.num_layers:
            steps = functional.dropout(steps, layers.dropout)
    last = tuple(torch.cat(parts) for parts in zip(*finals))
    return Packed(steps, lengths, packed.is_sorted), last if layers.mode == "LSTM" else last[0]


def _substitute(kind: type[nn.RNNBase]) -> None:
    usual = stock(kind.forward)

    @substitutes_in_export(kind, "forward")
    def forward(self: nn.RNNBase, input: Any, hx: Any = None) -> Any:
        return (
            _on_packed(self, _unpacked(input), hx) if isinstance(input, rnn.PackedSequence) else usual(self, input, hx)
        )


for _kind in (nn.GRU, nn.LSTM, nn.RNN):
    _substitute(_kind)
