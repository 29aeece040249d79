"""`recexport triton`."""

import argparse
import shlex
from pathlib import Path

from recexport.cli.console import Outcome, step
from recexport.triton_server.config import interface_of
from recexport.triton_server.repository import add_version


def run(options: argparse.Namespace) -> Outcome:
    file, repository = Path(options.file), Path(options.folder)
    name = file.stem if options.name is None else options.name
    with step(f"Adding {file} to {repository}"):
        version = add_version(file, repository, name, options.instances)
    interface = interface_of(version.schema)
    how = "as one call" if version.why_alone is None else f"one by one, since {version.why_alone}"
    lines = [
        f"Wrote {version.folder}, for the {version.backend} backend.",
        f"Requests that arrive together run {how}.",
        *(
            f"  {side[:-1]:7}{port['name']}: {port['dtype']}{[1, *(port['shape'] or [1])]}"
            + f", for the keys {', '.join(port['keys'])}" * bool(port["keys"] and port["name"].endswith("values"))
            for side, ports in interface.items()
            for port in ports
        ),
        f"Serve it with: tritonserver --model-repository {shlex.quote(str(repository))}",
    ]
    data = {"model": name, "version": int(version.folder.name), "backend": version.backend}
    return Outcome("\n".join(lines), data | {"merges": version.why_alone is None} | interface)
