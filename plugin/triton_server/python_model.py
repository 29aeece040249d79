"""The model that Triton's Python backend runs, for a program that needs torch or a GPU."""

import contextlib
import json
from pathlib import Path
from typing import Any

import torch
import triton_python_backend_utils as triton

import recexport
from recexport.ops.native.library import LibraryError, usable_cpus
from recexport.triton_server.config import interface_of


class TritonPythonModel:
    """Tensors cross by DLPack, since the backend's own arrays are wrong under NumPy 2."""

    def initialize(self, args: dict[str, str]) -> None:
        if not hasattr(triton.InferenceRequest, "is_cancelled"):  # the backend has checked the server's API version
            raise RuntimeError("recexport needs a Python backend with cancellation: use Triton 23.10 or later")
        path = Path(args["model_repository"], args["model_version"], "model.pt2")
        parameters = {
            name: each["string_value"] for name, each in json.loads(args["model_config"])["parameters"].items()
        }
        self._program = recexport.load(path, verify_tables=True)
        self._interface = interface_of(self._program.schema)
        if self._interface != json.loads(parameters.get("interface", "null")):
            raise ValueError(f"{path} has other tensors or keys than config.pbtxt: {json.dumps(self._interface)}")
        _set_threads(int(parameters.get("threads", 0)))

    def execute(self, requests: list[Any]) -> list[Any]:
        """One by one: torch's kernels round a sample's scores differently in another batch."""
        return list(map(self._response, requests))

    def _response(self, request: Any) -> Any:
        if request.is_cancelled():
            cancelled = triton.TritonError("the request was cancelled", triton.TritonError.CANCELLED)
            return triton.InferenceResponse(error=cancelled)
        try:
            results = self._program.predict({port["name"]: _input(request, port) for port in self._interface["inputs"]})
            return triton.InferenceResponse(
                [_output(results[port["name"]], port) for port in self._interface["outputs"]]
            )
        except Exception as error:  # or every request in this batch would fail with it
            is_bad = isinstance(error, recexport.InputError)
            code = triton.TritonError.INVALID_ARG if is_bad else triton.TritonError.INTERNAL
            return triton.InferenceResponse(error=triton.TritonError(str(error) if is_bad else repr(error), code))


def _set_threads(threads: int) -> None:
    """torch's own default ignores a container's CPU quota."""
    with contextlib.suppress(LibraryError):  # a portable program runs without the library
        if threads or (threads := usable_cpus()) < torch.get_num_threads():
            torch.set_num_threads(threads)


def _input(request: Any, port: dict[str, Any]) -> torch.Tensor:
    given = triton.get_input_tensor_by_name(request, port["name"])
    count, *shape = given.shape()
    if count != 1:
        raise recexport.InputError(f"{port['name']} must have a first dimension of 1, before its own shape")
    return torch.from_dlpack(given.to_dlpack()).reshape(shape if port["shape"] else ())


def _output(array: Any, port: dict[str, Any]) -> Any:
    tensor = torch.from_numpy(array).to(getattr(torch, port["dtype"])).reshape(1, *array.shape or [1])
    return triton.Tensor.from_dlpack(port["name"], torch.utils.dlpack.to_dlpack(tensor))
