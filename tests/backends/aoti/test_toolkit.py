"""Finding the CUDA toolkit, and naming what is missing of it."""

import os
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

import recexport
from recexport.backends.aoti import toolkit
from recexport.cli import probes


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A toolkit as pip's torch brings it: with the runtime's headers, but not those that they include."""
    (include := tmp_path / "cuda" / "include").mkdir(parents=True)
    for name in toolkit._HEADERS:
        (include / name).write_text('#include "crt/of_the_test.h"\n')
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return include.parent


def complete(home):
    (home / "include" / "crt").mkdir()
    (home / "include" / "crt" / "of_the_test.h").touch()


def test_a_missing_header_is_named_with_its_cure(home, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(home))
    with pytest.raises(recexport.ExportError) as refusal, toolkit.cuda_toolkit():
        pass
    finding = probes.PROBES["CUDA toolkit"].check()
    for said in (str(refusal.value), f"{finding.detail} {finding.fix}"):
        assert f"$CUDA_HOME is set, and {home} lacks crt/of_the_test.h" in said
        assert "CUDA 13 toolkit" in said and "pip install" in said
    assert finding.status in ("absent", "warning")
    complete(home)
    assert probes.PROBES["CUDA toolkit"].check().status == "ok"


def test_a_missing_compiler_is_named(home, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert list(toolkit.missing_tools()) == ["a C++ compiler"]


def test_inductor_gets_the_toolkit_behind_a_link_to_nvcc_and_a_driver_to_link_with(home, tmp_path, monkeypatch):
    complete(home)
    (home / "bin").mkdir()
    (home / "bin" / "nvcc").touch(0o755)
    (tmp_path / "nvcc").symlink_to(home / "bin" / "nvcc")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    (driver := tmp_path / "libcuda.so.1").touch()
    monkeypatch.setattr(toolkit, "_driver", lambda: str(driver))
    guessed = cpp_extension.CUDA_HOME
    with toolkit.cuda_toolkit():
        assert str(home / "include") in cpp_extension.include_paths("cuda")
        assert driver in [Path(folder, "libcuda.so").resolve() for folder in cpp_extension.library_paths("cuda")]
    assert guessed == cpp_extension.CUDA_HOME
