"""Loading FBGEMM, with an error that says how to mend the install. Nothing here imports torch."""

import importlib
from importlib import metadata

FBGEMM_FOR_TORCH = {"2.14": "1.9", "2.13": "1.8", "2.12": "1.7", "2.11": "1.6"}


def installed_release(*distributions: str) -> str | None:
    """The major and minor version of the first of these distributions that is installed."""
    for name in distributions:
        try:
            return ".".join(metadata.version(name).split(".")[:2])
        except metadata.PackageNotFoundError:
            continue
    return None


def explain_failure(error: BaseException) -> str:
    torch, found = installed_release("torch"), installed_release("fbgemm-gpu-cpu", "fbgemm-gpu")
    wanted = FBGEMM_FOR_TORCH.get(torch or "")
    said = f"{type(error).__name__}: {error} {error.__cause__ or ''}".strip()
    if isinstance(error, ModuleNotFoundError):
        cause = "it is not installed"
    elif wanted and found and found != wanted:
        cause = f"FBGEMM {found} does not fit torch {torch}, which needs {wanted}"
    elif installed_release("fbgemm-gpu-cpu") is None or "libnvidia" in said or "libcuda" in said:
        cause = "its CUDA build needs an NVIDIA driver"
    else:
        cause = "its files are damaged, or two builds overwrote each other"
    pin = f"=={wanted}.*" if wanted else ""
    return (
        f"FBGEMM does not load: {cause} ({said}).\n"
        "To use its CPU build, run:\n"
        f'  pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu && pip install "fbgemm-gpu-cpu{pin}"'
    )


def require_fbgemm() -> None:
    try:
        importlib.import_module("fbgemm_gpu")
    except Exception as error:
        raise ImportError(explain_failure(error)) from error
