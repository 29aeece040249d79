"""Brings a request's tensors into the schema's form: its key order, its types, and lengths rather than offsets.

The rules are the C library's, in ops/native/runtime/request.cpp. Tensors that already have that form are only viewed,
so they stay on their device, and need no library.
"""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from recexport.batch.schema import Port, dtype_name
from recexport.batch.spelled import wrong_type
from recexport.ops.errors import InputError
from recexport.ops.native.library import Handle
from recexport.ops.native.tensors import CODES, Refused, Spelled, caller, is_describable

_SMALL = 1 << 12  # elements, which take less time to copy than Python takes to avoid the copy


def host_tensor(tensor: Tensor) -> Tensor:
    """The tensor as plain, contiguous memory on the CPU, which the library can read."""
    if type(tensor) is Tensor and tensor.is_cpu and not (tensor.is_neg() or tensor.is_conj()):
        return tensor.contiguous()
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


class _Converter:
    """Has the library convert the tensors of one argument: a plain tensor, or those of a jagged container."""

    def __init__(self, ports: list[Port], on_bad_id: str) -> None:
        self._ports, self._on_bad_id = ports, on_bad_id
        self._call: Callable[..., Sequence[Tensor]] | None = None

    def _opened(self) -> Callable[..., Sequence[Tensor]]:
        """A plan that returns its inputs, which the library has converted by then."""
        ports, count = self._ports, len(self._ports)
        outputs = [{"value": at, "dtype": port.dtype, "shape": [None]} for at, port in enumerate(ports)]
        function = {"inputs": count, "values": count, "batches": [], "calls": [], "outputs": outputs}
        plan = {"version": 1, "weights": [], "constants": [], "tables": [], "functions": [function]}
        schema = json.dumps({"inputs": ports, "outputs": ports, "on_bad_id": self._on_bad_id}, default=vars)
        return caller(Handle.of_plan(json.dumps(plan).encode(), b"", schema, [], None), 0, outputs)

    def __call__(self, fields: Sequence[Any]) -> Sequence[Tensor]:
        if self._call and type(fields[0]) is Tensor and fields[0].numel() < _SMALL:
            try:
                return self._call(*fields)
            except (InputError, AttributeError, TypeError):
                pass  # the request is bad, or is not on the CPU
        tensors = [field.tensor if type(field) is Spelled else field for field in fields]
        for port, tensor in zip(self._ports, tensors):
            if not isinstance(tensor, Tensor):
                raise wrong_type(port.name, "a tensor", tensor)
            if not (is_describable(tensor) and port.torch_dtype in CODES):
                raise InputError(f"{port.name} must be {port.dtype} as at export, not {dtype_name(tensor.dtype)}")
        # Where only the lengths change, the library gets no rows of the values and weights, which may be large.
        kept = self._unchanged(fields)
        on_host = [host_tensor(tensor[:0] if at < kept else tensor) for at, tensor in enumerate(tensors)]
        given = [field._replace(tensor=own) if type(field) is Spelled else own for field, own in zip(fields, on_host)]
        self._call = self._call or self._opened()
        try:
            results = self._call(*given)
        except Refused as error:
            raise InputError(*error.args) from None
        moved = [new.to(old.device) for new, old in zip(results[kept:], tensors[kept:])]
        return [tensor.contiguous() for tensor in tensors[:kept]] + moved

    def _unchanged(self, fields: Sequence[Any]) -> int:
        """How many of the first fields, the values and any weights, need no conversion: all of them, or none."""
        count = sum(port.role in ("values", "weights") for port in self._ports)
        found = [(field.dtype, field.dim(), field.shape[:1]) for field in fields[:count]]
        wanted = [(port.torch_dtype, len(port.shape), fields[0].shape[:1]) for port in self._ports[:count]]
        return count if count and found == wanted and fields[count].keys is None else 0


class Conformer:
    """`arguments` has the ports of each argument, under the names that errors should use."""

    def __init__(self, arguments: Sequence[list[Port]], on_bad_id: str) -> None:
        self._inputs: list[tuple[int, Any, str, slice, _Converter]] = []
        for ports in arguments:
            span, convert = slice(start := len(self._inputs), start + len(ports)), _Converter(ports, on_bad_id)
            for at, port in enumerate(ports, start):
                self._inputs.append((at, port.torch_dtype, port.role, span, convert))

    def __call__(self, fields: list[Any]) -> list[Tensor]:
        flat: list[Tensor] = []
        for at, dtype, role, span, convert in self._inputs:
            if at < len(flat):  # it was converted with the rest of its container
                continue
            if type(tensor := fields[at]) is Spelled:
                tensor, keys, holds_offsets, shape = tensor
                is_a_view = keys is None and not holds_offsets and tensor.numel() == math.prod(shape)
                tensor = tensor.reshape(*shape) if is_a_view else None
            fits = getattr(tensor, "dtype", None) is dtype
            if fits and (role != "weights" or tensor.shape[:1] == flat[-1].shape[:1]):
                flat.append((tensor.reshape(-1) if role == "strides" else tensor).contiguous())
            else:
                flat[span.start :] = convert(fields[span])
        return flat
