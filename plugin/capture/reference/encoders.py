"""Whether a result reads the padded positions of an `nn.TransformerEncoder`.

A program computes them as training does, and eager's fast path gives zeros. To find whether that matters, the model is
run on a batch with padding, and again with other values at those positions.
"""

import contextlib
import functools
import inspect
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recexport.batch.schema import Port, Schema, jagged_inputs
from recexport.batch.tree import Leaf, describe
from recexport.capture.reference.eager import as_reference, drops_padding
from recexport.capture.tracing.example import Example
from recexport.ops.segments import positions_in_runs, run_of_each

_FAR = 20.0  # times the largest real value: it wins a maximum, and does not outweigh a mask


def _padding(encoder: nn.TransformerEncoder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The [batch, length] padding mask of a call, unless the call is one that eager's fast path does not take."""
    given = inspect.signature(nn.TransformerEncoder.forward).bind_partial(encoder, *args).arguments | kwargs
    mask = given.get("src_key_padding_mask")
    if mask is None or mask.dim() != 2 or given.get("mask") is not None:
        return None
    padding = mask != 0
    is_on_the_right = bool((padding[:, :-1] <= padding[:, 1:]).all())
    return padding if is_on_the_right or not getattr(encoder, "mask_check", True) else None


def _beside_tokens(padding: Tensor) -> Tensor:
    """The padded positions of the sequences that are not empty. Any model reads those of an empty one."""
    return padding & ~padding.all(1, keepdim=True)


def _with_shorter_bags(fields: dict[str, int], tensors: list[Tensor], length: int) -> None:
    """Cut the bags that fill `length` positions, but for the last, on which the padded length may depend."""
    lengths = tensors[fields["lengths"]]
    flat, count = lengths.flatten(), tensors[fields["values"]].shape[0]
    full = (lengths >= length).view(-1, lengths.shape[-1])
    cut = full & ((full.cumsum(1) < full.sum(1, keepdim=True)) | (full.sum(1, keepdim=True) == 1))
    shorter = torch.where(cut.flatten(), length // 2, flat).to(lengths.dtype)
    kept = positions_in_runs(flat, count) < shorter[run_of_each(flat, count)]
    for role in fields.keys() & {"values", "weights"}:
        tensors[fields[role]] = tensors[fields[role]][kept]
    tensors[fields["lengths"]] = shorter.view_as(lengths)


def _with_padding(ports: Sequence[Port], example: Sequence[Tensor], row: int, length: int, pad_id: int) -> list[Tensor]:
    """The example with half of a full sequence left out, in each of the usual ways of saying where one ends."""
    tensors, half = [tensor.clone() for tensor in example], length // 2
    for port, tensor in zip(ports, tensors):
        if port.role != "tensor" or not tensor.dim() or row >= tensor.shape[0]:
            continue
        if tensor.dim() > 1 and tensor.shape[1] == length:
            tail = tensor[row, half:]
            if tensor.is_floating_point():
                tail.fill_(0 if tail.any() else -torch.inf)
            else:
                is_mask = bool(((tensor == 0) | (tensor == 1)).all())
                tail.fill_(int(not tail.any()) if is_mask else pad_id)
        elif not tensor.is_floating_point() and tensor[row].numel() == 1 and int(tensor[row]) in (length - 1, length):
            tensor[row] -= length - half
    for fields in jagged_inputs(ports):
        _with_shorter_bags(fields, tensors, length)
    return tensors


class _Probe:
    def __init__(self, model: nn.Module, encoder: nn.TransformerEncoder, example: Example, schema: Schema) -> None:
        self._model, self._encoder, self._example = model, encoder, example
        self._schema = schema

    def _run(self, tensors: Sequence[Tensor], change: str = "") -> tuple[list[Tensor], list[Tensor]]:
        """The results, and the padding of each of the encoder's calls. `change` is "padding" or "last position"."""
        paddings, results, thread = [], list[Leaf](), threading.get_ident()

        def hook(encoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
            if threading.get_ident() != thread or (padding := _padding(encoder, args, kwargs)) is None:
                return output
            paddings.append(padding)
            if not change or not isinstance(output, Tensor) or output.shape[:2] != padding.shape:
                return output
            last = torch.arange(padding.shape[1], device=padding.device) == padding.shape[1] - 1
            places = _beside_tokens(padding if change == "padding" else last.expand_as(padding))
            noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(output)
            return torch.where(places[..., None], noise * _FAR * output.nan_to_num(0).abs().max(), output)

        args, kwargs = self._example.arguments(tensors)
        with contextlib.ExitStack() as scope:
            scope.enter_context(torch.no_grad())
            call = scope.enter_context(as_reference(self._model, self._schema.inputs, self._schema.expand_sequences))
            scope.enter_context(torch.random.fork_rng(devices=[]))  # each run makes the same draws
            scope.enter_context(self._encoder.register_forward_hook(hook, prepend=True, with_kwargs=True))
            describe(call(*args, **kwargs), results)
        return [leaf.tensor for leaf in results], paddings

    def _changes(self, tensors: Sequence[Tensor], results: list[Tensor], change: str) -> bool:
        same = functools.partial(torch.allclose, rtol=1e-4, atol=1e-6, equal_nan=True)
        return any(a.shape != b.shape or not same(a, b) for a, b in zip(results, self._run(tensors, change)[0]))

    def _variants(self, padding: Tensor) -> Iterator[list[Tensor]]:
        tables = [module for module in self._model.modules() if isinstance(module, nn.Embedding)]
        own = [table.padding_idx for table in tables if table.padding_idx is not None]
        row = int(padding.sum(1).argmin())
        for pad_id in dict.fromkeys([*own, 0, -1, *(table.num_embeddings - 1 for table in tables)]):
            yield _with_padding(self._example.ports, self._example.tensors, row, padding.shape[1], pad_id)

    def reads_padding(self) -> bool:
        example = self._example.tensors
        results, paddings = self._run(example)
        if any(_beside_tokens(padding).any() for padding in paddings):
            return self._changes(example, results, "padding")
        if not paddings or paddings[0].shape[1] < 2:
            return False
        for variant in self._variants(paddings[0]):
            with contextlib.suppress(Exception):  # the model may refuse a batch that is made up
                found, padded = self._run(variant)
                if not padded:  # the model pads on the left, where eager too computes every position
                    return False
                if any(_beside_tokens(padding).any() for padding in padded):
                    return self._changes(variant, found, "padding")
        return self._changes(example, results, "last position")


def warn_if_padding_is_read(model: nn.Module, example: Example, schema: Schema) -> None:
    """Warn if a result depends on an nn.TransformerEncoder's padded positions. `model` must run on the example."""
    for path, encoder in model.named_modules() if isinstance(model, nn.Module) else ():
        if drops_padding(encoder) and _Probe(model, encoder, example, schema).reads_padding():  # type: ignore[arg-type]
            warnings.warn(
                f"a result reads the padded positions of {path or 'the model'}, an nn.TransformerEncoder. The program "
                "gives them the values of training, where eager under no_grad gives zeros. To make the two agree, "
                "mask those positions, or build the encoder with enable_nested_tensor=False",
                stacklevel=2,
            )
