"""Any file that `export` writes, opened so that it is called like the model."""

import zipfile
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import recexport
from recexport.batch.schema import SCHEMA_FILE, Schema
from recexport.batch.tree import rebuild
from recexport.cli.console import CommandError
from recexport.runtime.requests import Reader
from recexport.runtime.runnable import Runnable


class Foreign:
    """A file that another runtime runs, on flat tensors."""

    def __init__(self, run: Callable[..., Sequence[Tensor] | Tensor], schema: Schema) -> None:
        self._run, self._schema, self._read = run, schema, Reader(schema)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        results = self._run(*self._read(args, kwargs))
        return rebuild(self._schema.result, iter([results] if isinstance(results, Tensor) else results))


def kind_of(path: str) -> str:
    """Tell from a file's contents whether it is "torchscript", "onnx" or "pt2". `load` explains any other."""
    with open(path, "rb") as file:
        if file.read(1) == b"\x08":  # the tag of ONNX's first field
            return "onnx"
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(name.partition("/")[2] == "constants.pkl" for name in archive.namelist()):
                return "torchscript"
    return "pt2"


def _schema(text: str | bytes | None, path: str) -> Schema:
    if not text:
        raise CommandError(f"{path} is not a recexport file: it does not describe its inputs")
    return Schema.loads(text)


def _torchscript(path: str) -> Foreign:
    extra = {SCHEMA_FILE: ""}
    module = torch.jit.load(path, _extra_files=extra)
    return Foreign(module, _schema(extra[SCHEMA_FILE], path))


def _onnx(path: str, threads: int | None) -> Foreign:
    try:
        import onnxruntime
    except ImportError as error:
        raise CommandError('an ONNX file needs ONNX Runtime: pip install "recexport[onnx]"') from error
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads or torch.get_num_threads()  # its own default ignores a CPU quota
    settings.log_severity_level = 4  # errors are raised too
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]

    def run(*tensors: Tensor) -> list[Tensor]:
        feed = {name: tensor.numpy() for name, tensor in zip(names, tensors)}
        return [torch.from_numpy(array) for array in session.run(None, feed)]

    return Foreign(run, _schema(session.get_modelmeta().custom_metadata_map.get(SCHEMA_FILE), path))


def open_artifact(path: str, threads: int | None = None) -> Runnable | Foreign:
    kind = kind_of(path)
    if kind == "pt2":
        return recexport.load(path)
    return _onnx(path, threads) if kind == "onnx" else _torchscript(path)


def device_of(artifact: Runnable | Foreign) -> torch.device:
    """The device on which an artifact expects its inputs."""
    weights = artifact._graph.weights.values() if isinstance(artifact, Runnable) else ()
    return next((weight.device for weight in weights if not weight.is_cpu), torch.device("cpu"))
