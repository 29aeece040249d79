"""Reads a saved file's JSON records without opening its program. Nothing here imports torch."""

import json
import os
import zipfile
from typing import Any

PLAN = "recexport/native/plan.json"


def json_record(path: str | os.PathLike[str], name: str) -> dict[str, Any]:
    """Empty if the file has no such record."""
    with zipfile.ZipFile(path) as file:
        return json.loads(file.read(f"model/{name}")) if f"model/{name}" in file.namelist() else {}


def torch_note(path: str | os.PathLike[str]) -> str | None:
    """Why the file's plan is not wholly native. None if it is, or if the file has no plan."""
    cause = json_record(path, PLAN).get("in_torch")
    return f"the program needs torch for {cause}" if cause else None
