"""`recexport triton`."""

import argparse
import shlex
from pathlib import Path

from recexport.cli.console import CommandError, Outcome, step
from recexport.triton_server.config import interface_of
from recexport.triton_server.repository import BACKEND, Version, add_version, holds_backend


def _how_to_serve(version: Version, repository: Path, backend_directory: Path | None) -> list[str]:
    serve = f"Serve it with: tritonserver --model-repository {shlex.quote(str(repository))}"
    if version.backend == "python":
        return [serve]
    if holds_backend(version.folder.parent):
        return [serve, "To serve it from S3, GCS or Azure, write it with --backend-directory."]
    if backend_directory is None:
        return [
            serve,
            f"The model has no back end of its own: the server needs this release's recexport/{BACKEND.name}.",
        ]
    return [
        f"{serve} --backend-directory {shlex.quote(str(backend_directory))}",
        f"Or upload the repository, and put {backend_directory / 'recexport'} in the server's own backend directory.",
    ]


def run(options: argparse.Namespace) -> Outcome:
    if "://" in options.folder:
        raise CommandError(f"{options.folder} is not a local folder: write one with --backend-directory, and upload it")
    backend_directory = None if options.backend_directory is None else Path(options.backend_directory)
    file, repository = Path(options.file), Path(options.folder)
    name = file.stem if options.name is None else options.name
    with step(f"Adding {file} to {repository}"):
        version = add_version(file, repository, name, options.instances, backend_directory)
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
        *_how_to_serve(version, repository, backend_directory),
    ]
    data = {"model": name, "version": int(version.folder.name), "backend": version.backend}
    return Outcome("\n".join(lines), data | {"merges": version.why_alone is None} | interface)
