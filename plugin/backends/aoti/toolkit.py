"""What Inductor needs on the machine to build a library for a GPU. Running a saved one needs none of it.

That is a C++ compiler, CUDA's headers, Python's for Triton, and the driver to link with. Triton brings its own
assembler, so nvcc is never run.
"""

import contextlib
import ctypes
import functools
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch

from recexport.ops.errors import ExportError

_HEADERS = ("cuda.h", "cuda_runtime.h", "cuda_bf16.h", "cuda_fp16.h", "cuda_fp8.h")  # those of AOTInductor's runtime
_VARIABLES = ("CUDA_HOME", "CUDA_PATH")


def _compiler() -> str | None:
    return shutil.which(os.environ.get("CXX", "g++"))


def _major() -> str:
    return (torch.version.cuda or "").partition(".")[0]


def _named_home() -> tuple[str, Path] | None:
    return next(((name, Path(os.environ[name])) for name in _VARIABLES if os.environ.get(name)), None)


def _homes() -> list[Path]:
    """Where the toolkit may be. torch looks only beside nvcc, which is wrong where that is a link or a script."""
    if named := _named_home():
        return [named[1]]
    nvcc = shutil.which("nvcc")
    homes = [Path(nvcc).resolve().parent.parent] if nvcc else []
    homes += [Path(f"/usr/local/cuda-{torch.version.cuda}"), Path("/usr/local/cuda"), Path("/opt/cuda"), Path("/usr")]
    homes.append(Path(torch.__file__).parent.parent / "nvidia" / f"cu{_major()}")  # pip's
    homes += Path(os.environ["CONDA_PREFIX"]).glob("targets/*") if "CONDA_PREFIX" in os.environ else []
    return [home for home in homes if (home / "include" / _HEADERS[0]).exists()]


def _missing_header(home: Path) -> str | None:
    """The first header that the compiler cannot find. It is asked, since each includes others from elsewhere."""
    command = [_compiler() or "", "-xc++", "-M", f"-I{home / 'include'}", "-"]
    source = "".join(f"#include <{name}>\n" for name in _HEADERS)
    done = subprocess.run(command, input=source, capture_output=True, text=True, env=os.environ | {"LC_ALL": "C"})
    if done.returncode == 0:
        return None
    return found[1] if (found := re.search(r"fatal error: '?([\w./]+)", done.stderr)) else "headers that compile"


def _cuda_home() -> Path | None:
    return next((home for home in _homes() if _missing_header(home) is None), None)


def _toolkit_cure() -> str:
    cure = f"install the CUDA {_major()} toolkit, and set CUDA_HOME to the folder that holds its include/cuda.h"
    if int(_major()) < 13:  # whose wheels share no folder
        return cure
    wheels = f'"cuda-toolkit[crt,cccl]=={torch.version.cuda}.*"'
    return f"{cure}; or leave CUDA_HOME unset, and pip install {wheels}"


def missing_tools() -> dict[str, str]:
    """What a build for a GPU lacks here, each with its cure."""
    if not torch.version.cuda:
        return {"a CUDA build of torch": "install one"}
    if _compiler() is None:
        return {"a C++ compiler": "install g++ or clang++, or name one in $CXX"}
    missing = {}
    if _cuda_home() is None:
        places = [f"{home} lacks {_missing_header(home)}" for home in _homes()]
        found = f"${named[0]} is set, and {places[0]}" if (named := _named_home()) else "; ".join(places)
        missing[f"the CUDA toolkit's headers ({found or 'none were found'})"] = _toolkit_cure()
    folders = (sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY"))
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        missing["Python.h, for Triton"] = "install Python's headers, as Debian's python3-dev has them"
    return missing


@functools.cache
def _driver() -> str | None:
    """The path of the driver's library, as the dynamic loader finds it."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    found = re.search(r"/.*/libcuda\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return found[0] if found else None


@contextlib.contextmanager
def cuda_toolkit() -> Iterator[None]:
    """Have Inductor build with the toolkit and the driver that are here, or raise for what is missing."""
    from torch.utils import cpp_extension

    if missing := missing_tools():
        raise ExportError(f"compiling for a GPU needs {', and '.join(missing)}", hint="; ".join(missing.values()))
    library_paths = cpp_extension.library_paths
    with (
        tempfile.TemporaryDirectory() as links,
        mock.patch.object(cpp_extension, "CUDA_HOME", str(_cuda_home())),
        mock.patch.object(cpp_extension, "library_paths", lambda *a, **k: [*library_paths(*a, **k), links]),
    ):
        # The linker wants libcuda.so. A container often has only libcuda.so.1, in a folder that it does not search.
        if driver := _driver():
            Path(links, "libcuda.so").symlink_to(driver)
        yield
