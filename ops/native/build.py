"""Compiling the kernels for this machine's CPU, once."""

import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

_FOLDERS = _RUNTIME, _KERNELS = Path(__file__).with_name("runtime"), Path(__file__).with_name("kernels")
_FLAGS = ("-std=c++17", "-O3", "-shared", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-math-errno")


class BuildError(RuntimeError):
    """The kernels cannot be built or loaded here."""


def find_compiler() -> list[str] | None:
    for command in [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]:
        if shutil.which((words := shlex.split(command))[0]):
            return words
    return None


def _target_flags() -> list[str]:
    own = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
    return shlex.split(os.environ.get("RECEXPORT_CXXFLAGS", own))


@functools.cache
def _cpu() -> str:
    """A description of this CPU's instruction sets."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return f"{platform.processor()} {platform.node()}"
    return " ".join(sorted({line for line in lines if line.startswith(("flags", "Features", "isa", "cpu\t"))}))


def fingerprint() -> str:
    """A hash that is equal on two machines only if they can run each other's build."""
    paths = sorted((path for folder in _FOLDERS for path in folder.iterdir()), key=lambda path: path.name)
    sources = [path.read_bytes() for path in paths if path.suffix in (".h", ".cpp")]
    machine = (platform.system(), platform.machine(), platform.libc_ver(), _cpu(), _FLAGS, _target_flags())
    return hashlib.sha256(repr((sources, machine)).encode()).hexdigest()[:24]


@functools.cache
def private_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="recexport-", ignore_cleanup_errors=True)


def cached_path() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("RECEXPORT_CACHE") or Path(caches, "recexport"), f"kernels-{fingerprint()}.so")


def _compile(compiler: list[str], target: Path) -> None:
    includes = [f"-I{folder}" for folder in _FOLDERS]
    command = [*compiler, *_FLAGS, *_target_flags(), *includes, str(_RUNTIME / "engine.cpp"), "-o", str(target)]
    # A compiler without OpenMP still gives kernels, on one thread.
    for threads in (["-fopenmp"], []):
        done = subprocess.run([*command, *threads], capture_output=True, text=True, check=False)
        if done.returncode == 0:
            return
    errors = [line for line in done.stderr.splitlines() if "error" in line] or [f"exit status {done.returncode}"]
    raise BuildError(f"{compiler[0]} failed: {errors[0]}")


def built() -> Path:
    """The shared library, from the cache where it has been built before."""
    path = cached_path()
    if path.exists():
        return path
    if (compiler := find_compiler()) is None:
        raise BuildError("there is no C++ compiler: install g++ or clang++, or name one in CXX")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        work = tempfile.TemporaryDirectory(dir=path.parent)
    except OSError:
        path = Path(private_folder().name, path.name)
        work = tempfile.TemporaryDirectory(dir=path.parent)
    with work as folder:
        if not path.exists():
            _compile(compiler, Path(folder, path.name))
            os.replace(Path(folder, path.name), path)
    return path
