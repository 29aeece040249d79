"""Runs one part of recexport's GPU kit, on a machine that has torch and CUDA. It needs no network.

  kernels    our Triton kernels, against their reference
  routes     each route against eager: files, updates, threads, precisions, packages, torch.compile
  models     compile() against eager, on each kind of model
  sanitizer  bad batches under compute-sanitizer
  race       speed, against the baselines that the machine has
  described  for a rehearsal with no GPU: compiles for an H100 that is only described to torch

The wheels that the machine lacks go into a temporary folder, so its own packages stay as they are. The part's log is
written as it goes. Arguments after `--` go to pytest, or for the race to benchmarks/gpu.py.
"""

import argparse
import contextlib
import os
import platform
import signal
import subprocess
import sys
import tempfile
import threading
import time
from importlib import metadata
from pathlib import Path
from typing import TextIO

KIT = Path(__file__).resolve().parent
TORCH, AOTI, EACH_MODEL = "2.11", "tests/backends/aoti", "tests/backends/test_gpu.py::test_each_model"
TESTS = {
    "kernels": ["-m", "kernels", f"{AOTI}/gpu"],
    "routes": ["tests/backends/test_gpu.py", "--deselect", EACH_MODEL],
    "models": [EACH_MODEL],
    "sanitizer": ["tests/backends/test_sanitizer.py"],
    "described": ["tests/ops/gpu", f"{AOTI}/test_cuda_build.py", f"{AOTI}/test_library_calls.py"],
}
MOST_WORKERS, SECONDS_TO_STOP = 14, 15


def version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def wheels_to_install() -> list[Path]:
    """recexport's, and each that the machine lacks. FBGEMM's CUDA build counts as its CPU build, and is then raced."""
    wheels = {wheel.name.partition("-")[0]: wheel for wheel in sorted((KIT / "wheels").glob("*.whl"))}
    present = {name for name in wheels if version(name) or version(name.removesuffix("_cpu"))} - {"recexport"}
    if not (torch := version("torch")):
        sys.exit(f"{sys.executable} has no torch: run the kit with the Python that has it")
    if {"fbgemm_gpu_cpu", "torchrec"} - present and not torch.startswith(f"{TORCH}."):
        sys.exit(f"the kit's TorchRec and FBGEMM are for torch {TORCH}: install those for torch {torch} first")
    return [wheel for name, wheel in wheels.items() if name not in present]


def environment(device: str, packages: str) -> dict[str, str]:
    usual = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}  # each of many workers would start a compiler for each core
    path = os.pathsep.join(filter(None, [packages, os.environ.get("PYTHONPATH")]))
    return usual | dict(os.environ) | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "RECEXPORT_TEST_DEVICE": device}


def command_for(options: argparse.Namespace) -> list[str]:
    if options.part == "race":
        own = [f"--device={options.device}", f"--minutes={0.9 * options.minutes}", f"--out={options.out / 'race.md'}"]
        return [sys.executable, "benchmarks/gpu.py", *own, *options.rest]
    workers = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    shared = [f"-n{workers}", "--dist=worksteal", "--max-worker-restart=99"]
    # Each failure is printed as it happens, since the part may be stopped. So is the place where a test hangs.
    shown = ["-v", "--instafail", "--tb=short", "-ofaulthandler_timeout=240", "--durations=10", "--disable-warnings"]
    plugins = [
        "--disable-plugin-autoload",
        "-pxdist.plugin",
        "-ppytest_instafail",
        "-pno:cacheprovider",
        "-pno:logging",
    ]
    return [sys.executable, "-m", "pytest", *plugins, *shared, *shown, *TESTS[options.part], *options.rest]


def logged(command: list[str], variables: dict[str, str], log: TextIO, seconds: float) -> int | None:
    """Runs `command`, and copies what it prints to `log`. Returns its exit status, or None if it had to be stopped."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    process = subprocess.Popen(command, cwd=KIT / "checks", env=variables, start_new_session=True, **pipes)

    def copy() -> None:
        for line in process.stdout:
            say(line.rstrip("\n"), log)

    (copier := threading.Thread(target=copy, daemon=True)).start()
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest then prints its summary
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_STOP)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        copier.join(2)


def say(line: str, log: TextIO) -> None:
    print(line, file=log, flush=True)
    print(line, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=[*TESTS, "race"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses the part")
    parser.add_argument("--out", type=lambda text: Path(text).resolve(), default="gpu-results", help="for the results")
    parser.add_argument("--minutes", type=float, default=7.5, help="what has not finished by then is stopped")
    own = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
    options = parser.parse_args(own, argparse.Namespace(rest=sys.argv[len(own) + 2 :]))
    deadline, wheels = time.monotonic() + 60 * options.minutes, wheels_to_install()
    options.out.mkdir(parents=True, exist_ok=True)
    with (
        (options.out / f"{options.part}.log").open("w", encoding="utf-8") as log,
        tempfile.TemporaryDirectory() as site,
    ):
        variables = environment(options.device, site)
        if options.device == "cpu" and options.part == "kernels":
            variables["TRITON_INTERPRET"] = "1"
        say(f"Python {platform.python_version()}, torch {version('torch')}, Triton {version('triton')}", log)
        install = ["install", "--no-index", "--no-deps", "--disable-pip-version-check", f"--target={site}"]
        commands = [[sys.executable, "-m", "pip", *install, *map(str, wheels)], command_for(options)]
        if options.device == "cuda":  # or each test would skip, and the part would pass
            commands.insert(1, [sys.executable, "-c", "import torch; print(torch.cuda.get_device_properties(0))"])
        for command in commands:
            if (status := logged(command, variables, log, deadline - time.monotonic())) != 0:
                break
        verdict = {0: "passed", None: f"was STOPPED after {options.minutes:g} minutes"}.get(status, "FAILED")
        say(f"{options.part} on {options.device} {verdict}. Its log is {log.name}", log)
    return int(status != 0)


if __name__ == "__main__":
    sys.exit(main())
