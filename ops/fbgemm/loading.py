"""Loading FBGEMM, with an error that says how to mend the install. Nothing here imports torch."""

import importlib
from importlib import metadata

FBGEMM_FOR_TORCH = {"2.14": "1.9", "2.13": "1.8", "2.12": "1.7", "2.11": "1.6"}
_NVIDIA_LIBRARIES = ("libnvidia", "libcuda", "libtorch_cuda", "libc10_cuda", "libnccl")


def installed_release(*distributions: str) -> str | None:
    """The major and minor version of the first of these distributions that is installed."""
    for name in distributions:
        try:
            return ".".join(metadata.version(name).split(".")[:2])
        except metadata.PackageNotFoundError:
            continue
    return None


def cause_of(error: BaseException) -> str:
    """Why importing FBGEMM raised `error`, in one line."""
    torch, found = installed_release("torch"), installed_release("fbgemm-gpu-cpu", "fbgemm-gpu")
    wanted = FBGEMM_FOR_TORCH.get(torch or "")
    said = " ".join(f"{type(error).__name__}: {error} {error.__cause__ or ''}".split())
    if isinstance(error, ModuleNotFoundError) and error.name == "fbgemm_gpu":
        return "it is not installed"
    if isinstance(error, ModuleNotFoundError) and not (error.name or "").startswith("fbgemm_gpu"):
        cause = f"it needs {error.name}, which is not installed"
    elif wanted and found and found != wanted:
        cause = f"FBGEMM {found} does not fit torch {torch}, which needs {wanted}"
    elif any(library in said for library in _NVIDIA_LIBRARIES):
        cause = "its CUDA build needs an NVIDIA driver and a CUDA build of torch"
    else:
        cause = "its files are damaged, or two builds overwrote each other"
    return f"{cause} ({said[:300]})"


def cure() -> str:
    """The commands that repair an install. FBGEMM's two builds write the same folder, so both must go first."""
    wanted = FBGEMM_FOR_TORCH.get(installed_release("torch") or "")
    pin = f"=={wanted}.*" if wanted else ""
    return f'pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu && pip install "fbgemm-gpu-cpu{pin}"'


def require_fbgemm() -> None:
    try:
        importlib.import_module("fbgemm_gpu")
    except Exception as error:
        raise ImportError(f"FBGEMM does not load: {cause_of(error)}.\nTo use its CPU build, run: {cure()}") from error
