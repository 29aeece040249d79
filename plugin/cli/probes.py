"""What `doctor` checks. They run in a process of their own, since a library that does not fit may crash it."""

import importlib.util
import json
import os
import platform
import shutil
import subprocess
import sys
import traceback
from collections.abc import Callable
from importlib import metadata
from typing import Any, NamedTuple

import recexport
from recexport.backends.base import backend_named
from recexport.cli.console import describe_error
from recexport.ops.fbgemm import loading
from recexport.ops.fbgemm.loading import FBGEMM_FOR_TORCH, installed_release

MARK = "recexport-finding "  # starts the lines that are for `doctor`, among whatever the libraries print


class Finding(NamedTuple):
    status: str  # "ok"; "absent" or "warning", with which recexport works; "failed"; or "skipped"
    detail: str
    fix: str = ""


class Probe(NamedTuple):
    check: Callable[[], Finding]
    needs: tuple[str, ...]
    fix: Callable[[], str]  # for a check that raises or crashes


def _torch() -> Finding:
    import torch

    if installed_release("torch") not in FBGEMM_FOR_TORCH:
        return Finding("failed", f"{torch.__version__} is none of {', '.join(FBGEMM_FOR_TORCH)}", _install_torch())
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    build = f"CUDA {torch.version.cuda}, {', '.join(gpus) or 'no GPU'}" if torch.version.cuda else "CPU build"
    return Finding("ok", f"{torch.__version__}, {build}, Python {platform.python_version()}")


def _install_torch() -> str:
    found = installed_release("fbgemm-gpu-cpu", "fbgemm-gpu")
    fitting = [torch for torch, release in FBGEMM_FOR_TORCH.items() if release == found]
    return f'pip install --force-reinstall "torch=={(fitting or list(FBGEMM_FOR_TORCH))[0]}.*"'


def _wanted_release() -> str:
    """FBGEMM and TorchRec are released together, under one number."""
    return FBGEMM_FOR_TORCH[installed_release("torch") or ""]


def _fitting(version: str, detail: str, fix: str) -> Finding:
    if version.startswith(f"{_wanted_release()}."):
        return Finding("ok", detail)
    why = f"{detail} loads, but torch {installed_release('torch')} needs {_wanted_release()}"
    return Finding("failed", why, fix)


def _fbgemm() -> Finding:
    try:
        module = importlib.import_module("fbgemm_gpu")
    except Exception as error:
        return Finding("failed", f"does not load: {loading.cause_of(error)}", loading.cure())
    build = getattr(module, "__variant__", "unknown").upper()
    return _fitting(module.__version__, f"{module.__version__}, {build} build", loading.cure())


def _install_torchrec() -> str:
    """Without --no-deps, pip would put FBGEMM's CUDA build over its CPU one."""
    return f'pip install --force-reinstall --no-deps "torchrec=={_wanted_release()}.*"'


def _torchrec() -> Finding:
    importlib.import_module("torchrec")
    return _fitting(version := metadata.version("torchrec"), version, _install_torchrec())


def _reinstall() -> str:
    return "install recexport again; from source, that takes a C++17 compiler"


def _library() -> Finding:
    from recexport.ops.native.library import LibraryError, instruction_set

    try:
        return Finding("ok", f"loads, with the {instruction_set()} kernels")
    except LibraryError as error:
        why = str(error).partition("\n")[0]
        return Finding("warning", f"compile() takes a slower way, since {why}", _reinstall())


def _install_compiler() -> str:
    return "install g++ or clang++ with OpenMP, or name one in $CXX"


def _compiler() -> Finding:
    if (compiler := shutil.which(os.environ.get("CXX", "g++"))) is None:
        return Finding("absent", "only Inductor needs one", _install_compiler())
    version = subprocess.run([compiler, "--version"], capture_output=True, text=True).stdout.partition("\n")[0]
    return Finding("ok", version or compiler)


def _install_toolkit() -> str:
    return "install the CUDA toolkit, and set CUDA_HOME to it"


def _toolkit() -> Finding:
    import torch

    if not (missing := backend_named("inductor").missing_tools("cuda")):
        return Finding("ok", "has the headers that compiling for a GPU needs")
    status = "warning" if torch.cuda.is_available() else "absent"
    return Finding(status, f"only compiling for a GPU needs {', and '.join(missing)}", "; ".join(missing.values()))


def _small_model() -> tuple[Any, tuple[Any, ...]]:
    from recexport.capture.smallest import smallest_model

    return smallest_model()


def _round_trip() -> Finding:
    model, example = _small_model()
    report = recexport.verify(recexport.export(model, example).compile(), model, example)
    if not report:
        return Finding("failed", str(report).partition("\n")[0], _report_it())
    return Finding("ok", f"a small model exports, compiles, and is right on {len(report.batches)} batches")


def _report_it() -> str:
    return "mend what is above; if nothing is, report this with the output of `recexport doctor --verbose`"


def _install_onnx() -> str:
    return "pip install --upgrade onnx onnx-ir onnxruntime"


def _onnx() -> Finding:
    names = ("onnx", "onnx_ir", "onnxruntime")
    if missing := [name for name in names if importlib.util.find_spec(name) is None]:
        return Finding("absent", f"only save_onnx needs {', '.join(missing)}", _install_onnx())
    return Finding("ok", ", ".join(f"{name} {importlib.import_module(name).__version__}" for name in names))


def _install_tensorrt() -> str:
    return f'pip install "torch-tensorrt-rtx=={installed_release("torch")}.*", with a CUDA build of torch'


def _tensorrt() -> Finding:
    import torch

    flavours = [name for name in ("torch-tensorrt-rtx", "torch-tensorrt") if installed_release(name)]
    if not flavours:
        return Finding("absent", 'only dense="tensorrt" and tensorrt_plans need it', _install_tensorrt())
    if len(flavours) > 1:
        why = "torch-tensorrt and torch-tensorrt-rtx overwrote each other"
        return Finding("failed", why, f"pip uninstall -y {' '.join(flavours)}, and install one of them")
    found = f"{flavours[0]} {metadata.version(flavours[0])}"
    if installed_release(flavours[0]) != installed_release("torch") or not torch.version.cuda:
        return Finding("failed", f"{found} does not fit torch {torch.__version__}", _install_tensorrt())
    if flavours == ["torch-tensorrt"] and not torch.cuda.is_available():
        return Finding("warning", f"{found} builds nothing without a GPU; the RTX flavour does", _install_tensorrt())
    recexport.export(*_small_model()).tensorrt_plans(max_batch=8)
    for index in range(torch.cuda.device_count()):
        for why, cure in backend_named("tensorrt").unsupported(torch.device("cuda", index)).items():
            return Finding("warning", f"{why}, so compile() uses Inductor there", cure)
    return Finding("ok", f"{found} builds plans" + ", which need a GPU to run" * (not torch.cuda.is_available()))


PROBES = {
    "torch": Probe(_torch, (), _install_torch),
    "FBGEMM": Probe(_fbgemm, ("torch",), loading.cure),
    "TorchRec": Probe(_torchrec, ("FBGEMM",), _install_torchrec),
    "library": Probe(_library, (), _reinstall),
    "compiler": Probe(_compiler, (), _install_compiler),
    "CUDA toolkit": Probe(_toolkit, ("torch",), _install_toolkit),
    "export": Probe(_round_trip, ("TorchRec",), _report_it),
    "ONNX": Probe(_onnx, ("torch",), _install_onnx),
    "TensorRT": Probe(_tensorrt, ("export",), _install_tensorrt),
}


def serve() -> None:
    """Run the probe named on each line of stdin."""
    for line in sys.stdin:
        probe = PROBES[line.strip()]
        try:
            finding = probe.check()
        except Exception as error:
            traceback.print_exc()
            finding = Finding("failed", " ".join(describe_error(error).split()), probe.fix())
        print(f"\n{MARK}{json.dumps(finding)}", flush=True)
