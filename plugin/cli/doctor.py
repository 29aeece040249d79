"""`recexport doctor`. Nothing here imports torch."""

import argparse
import json
import signal
import subprocess
import sys

from recexport.cli import probes
from recexport.cli.console import Outcome, step
from recexport.cli.probes import MARK, PROBES, Finding


class _Prober:
    """The process that runs the probes, started again after each that kills it."""

    def __init__(self, verbose: bool) -> None:
        self._errors = None if verbose else subprocess.DEVNULL
        self._process: subprocess.Popen[str] | None = None

    def run(self, name: str) -> Finding:
        if self._process is None:
            # Unlike -m, this leaves the current folder off the path, where a file may hide a library.
            start = f"import sys; sys.path[:] = {sys.path!r}; import {probes.__name__} as probes; probes.serve()"
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(
                [sys.executable, "-c", start], stdin=pipe, stdout=pipe, stderr=self._errors, text=True, errors="replace"
            )
        assert self._process.stdin and self._process.stdout
        print(name, file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith(MARK):
                return Finding(*json.loads(line.removeprefix(MARK)))
        status = self._process.wait()
        self.close()
        how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        return Finding("failed", f"crashes Python ({how})", PROBES[name].fix())

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
        self._process = None


def run(options: argparse.Namespace) -> Outcome:
    findings: dict[str, Finding] = {}
    prober = _Prober(options.verbose)
    try:
        for name, probe in PROBES.items():
            if unmet := [need for need in probe.needs if findings[need].status in ("failed", "skipped")]:
                findings[name] = Finding("skipped", f"needs {', '.join(unmet)}")
                continue
            with step(f"Checking {name}"):
                findings[name] = prober.run(name)
    finally:
        prober.close()

    lines = []
    for name, (status, detail, fix) in findings.items():
        lines += [f"{name:10}{status:9}{detail}", *[f"{'':19}Fix: {fix}"] * bool(fix)]
    failed = [name for name, finding in findings.items() if finding.status == "failed"]
    lines.append(f"To mend: {', '.join(failed)}." if failed else "recexport works here.")
    checks = [{"name": name, **finding._asdict()} for name, finding in findings.items()]
    return Outcome("\n".join(lines), {"ok": not failed, "checks": checks}, not failed)
