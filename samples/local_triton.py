"""Runs Triton Inference Server on this machine's loopback address, for the length of a `with` block."""

import contextlib
import http.client
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

HOST = "127.0.0.1"
# NVIDIA's container has the server on the PATH. `make triton` installs it here.
PROGRAM = shutil.which("tritonserver") or shutil.which(
    Path(__file__).resolve().parents[1] / "build/triton/pytriton/tritonserver/bin/tritonserver"
)


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


class LocalTriton:
    def __init__(self, repository: Path | str, *flags: str, backend_directory: Path | None = None) -> None:
        if PROGRAM is None:
            raise SystemExit("There is no tritonserver: run `make triton`, on x86-64 Linux.")
        self.http_port, self.grpc_port, self.metrics_port = ports = free_ports(3)
        self._command = [PROGRAM, f"--model-repository={repository}", "--exit-timeout-secs=5", *flags]
        self._command += [f"--backend-directory={backend_directory or Path(PROGRAM).resolve().parents[1] / 'backends'}"]
        self._command += ["--allow-sagemaker=false", "--allow-vertex-ai=false"]
        for service, port in zip(("http", "grpc", "metrics"), ports):
            self._command += [f"--{service}-address={HOST}", f"--{service}-port={port}"]

    def __enter__(self) -> "LocalTriton":
        # The Python backend embeds the Python that it finds here.
        first = {"PATH": os.path.dirname(sys.executable), "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR")}
        paths = {name: os.pathsep.join(filter(None, (own, os.environ.get(name)))) for name, own in first.items()}
        with contextlib.ExitStack() as stack:
            self._log = stack.enter_context(tempfile.NamedTemporaryFile())
            self.process = subprocess.Popen(self._command, env=os.environ | paths, stdout=self._log, stderr=self._log)
            stack.callback(self._stop)
            self.wait_until(lambda: self.get("/v2/health/live")[0] == 200)
            self._leave = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._leave.close()

    def _stop(self) -> None:
        self.process.send_signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        self.process.kill()
        self.process.wait()

    @property
    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def get(self, path: str, port: int | None = None) -> tuple[int, bytes]:
        with contextlib.closing(http.client.HTTPConnection(HOST, port or self.http_port, timeout=60)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read()

    def wait_until(self, holds, seconds: float = 300) -> None:
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(ConnectionError):
                if holds():
                    return
            time.sleep(0.05)
        raise RuntimeError(f"The server stopped, or took too long. Its log ends:\n{self.log[-3000:]}")
