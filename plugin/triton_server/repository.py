"""Writing a file into a model repository, as a new model or as the next version of one."""

import contextlib
import filecmp
import os
import re
import secrets
import shutil
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import recexport
from recexport.files.atomic import replacing
from recexport.files.records import PLAN, json_record, torch_note
from recexport.ops.errors import ExportError
from recexport.ops.native.library import PATH
from recexport.triton_server.config import Fields, config_text, interface_in, interface_of

BACKEND = PATH.with_name("libtriton_recexport.so")
_PYTHON_MODEL = "from recexport.triton_server.python_model import TritonPythonModel  # noqa: F401\n"


class Version(NamedTuple):
    folder: Path
    schema: Fields
    backend: str  # "recexport" or "python"
    why_alone: str | None  # why requests run one by one


def _is_native(file: Path, verify_tables: bool) -> bool:
    try:
        recexport.Predictor(file, verify_tables=verify_tables)
    except ExportError:
        return False
    return True


def _is_for_a_gpu(file: Path) -> bool:
    """Whether the file is undamaged and compiled for a GPU. It may be deployed from a machine that cannot load it."""
    try:
        device = json_record(file, "extra/recexport_manifest.json")["compiled"]["device"]
        with zipfile.ZipFile(file) as archive:
            return str(device).startswith("cuda") and archive.testzip() is None
    except (zipfile.BadZipFile, LookupError, ValueError):  # `load` says what is wrong
        return False


def _save_compiled(source: Path, target: Path) -> None:
    """Save `source` again, compiled unless it is portable. A file that an earlier release compiled gains a plan."""
    from recexport.runtime.program import Program  # imports torch, which a native file does without

    program = recexport.load(source, verify_tables=True)
    (program.compile() if isinstance(program, Program) and not program._is_portable else program).save(target)


def _write_model(source: Path, folder: Path) -> Version:
    with replacing(file := folder / "model.pt2") as draft:
        if _is_native(source, verify_tables=True) or _is_for_a_gpu(source):
            shutil.copyfile(source, draft)
        else:
            _save_compiled(source, draft)
    schema = json_record(file, "extra/recexport.json")
    if not _is_native(file, verify_tables=False):  # either branch has checked the source's tables
        return Version(folder, schema, "python", torch_note(file) or "the program needs torch")
    plan = json_record(file, PLAN)
    return Version(folder, schema, "recexport", None if "merge" in plan else plan.get("alone", "its plan is too old"))


@contextlib.contextmanager
def _appearing(folder: Path) -> Iterator[Path]:
    """A folder to fill, which takes this name once it is whole. A server may be polling for it."""
    draft = folder.with_name(f".{secrets.token_hex(6)}")
    draft.mkdir(parents=True)
    try:
        yield draft
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _install_backend(backend_directory: Path, model: Path) -> None:
    """Triton would prefer a copy in the model's folder, which it cannot open from S3, GCS or Azure."""
    (folder := backend_directory / "recexport").mkdir(parents=True, exist_ok=True)
    with replacing(folder / BACKEND.name) as draft:  # a server may have the old one mapped
        shutil.copyfile(BACKEND, draft)
    for place in (model, *(model / str(number) for number in _versions_in(model))):
        (place / BACKEND.name).unlink(missing_ok=True)


def holds_backend(model: Path) -> bool:
    """Whether the model has a copy of our back end, as against the one in the server's backend directory."""
    return any(model.glob(BACKEND.name)) or any(model.glob(f"[0-9]*/{BACKEND.name}"))


def _add_runner(backend: str, model: Path, version: Path, backend_directory: Path | None) -> None:
    """Triton looks for a back end beside the version first, then beside the config, then in its backend directory."""
    if backend == "python":
        (version / "model.py").write_text(_PYTHON_MODEL)
    elif not BACKEND.exists():
        raise ExportError(f"{BACKEND} is missing", hint="install recexport on Linux, which Triton needs")
    elif backend_directory is not None:
        _install_backend(backend_directory, model)
    elif _versions_in(model) and not holds_backend(model):
        return  # its versions run on an installed one, which a copy would hide
    elif not (shared := model / BACKEND.name).exists():
        shutil.copyfile(BACKEND, shared)
    elif not filecmp.cmp(BACKEND, shared, shallow=False):  # an older one may not read this file
        shutil.copyfile(BACKEND, version / BACKEND.name)


def _first_version(source: Path, model: Path, instances: int | None, backend_directory: Path | None) -> Version:
    with _appearing(model / "1") as draft:
        version = _write_model(source, draft)
        _add_runner(version.backend, model, draft, backend_directory)
        with replacing(model / "config.pbtxt") as config:
            config.write_text(config_text(version.schema, version.backend, version.why_alone is None, instances))
    return version._replace(folder=model / "1")


def _versions_in(model: Path) -> list[int]:
    return [int(name) for name in os.listdir(model) if name.isdecimal()] if model.is_dir() else []


def _next_version(source: Path, model: Path, backend_directory: Path | None) -> Version:
    """The config stays as it is, with whatever the user has changed in it."""
    config = (model / "config.pbtxt").read_text(errors="replace")
    number = max(_versions_in(model), default=0) + 1
    with _appearing(model / str(number)) as draft:
        version = _write_model(source, draft)
        if interface_of(version.schema) != interface_in(config):
            raise ValueError(f"{source} has other tensors or keys than the model in {model}: give it another --name")
        if re.search(r"""(?m)^\s*backend\s*:\s*["']python["']""", config):
            version = version._replace(backend="python", why_alone="the model's config names the Python backend")
        elif version.backend == "python":
            raise ValueError(f"{source} needs torch, and the model in {model} runs without: give it another --name")
        elif not re.search(r"(?m)^\s*dynamic_batching\b", config):
            version = version._replace(why_alone=version.why_alone or "the model's config has no dynamic_batching")
        _add_runner(version.backend, model, draft, backend_directory)
    if re.search(r"(?m)^[^#\n]*\bspecific\b", config):
        warnings.warn(f"the config names the versions to serve: add {number} to its version_policy", stacklevel=2)
    return version._replace(folder=model / str(number))


def add_version(
    source: Path, repository: Path, name: str, instances: int | None = None, backend_directory: Path | None = None
) -> Version:
    """With `backend_directory`, our back end is installed there, and taken out of the model's folder."""
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise ValueError(f"{name!r} cannot be in a model's URL: give a --name of letters, digits, _, . and -")
    if (repository / "config.pbtxt").exists():
        raise ValueError(f"{repository} is one model's folder: give the repository that holds it")
    if backend_directory is not None and (backend_directory / "recexport").resolve().is_relative_to(
        repository.resolve()
    ):
        raise ValueError(
            f"Triton would take a back end in {repository} for a model: give a --backend-directory outside it"
        )
    model = repository / name
    if not model.exists():
        with _appearing(model) as draft:
            return _first_version(source, draft, instances, backend_directory)._replace(folder=model / "1")
    if not (model / "config.pbtxt").exists() and not _versions_in(model):
        return _first_version(source, model, instances, backend_directory)
    if instances is not None:
        raise ValueError(f"{model} has a config already: change its instance_group, and leave out --instances")
    return _next_version(source, model, backend_directory)
