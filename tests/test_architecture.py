"""Imports go one way. This reads the source, so an import inside a function counts too."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import recexport

ROOT = Path(__file__).parent.parent
PACKAGES = {"ops": "recexport.ops", "decomps": "recexport.decomps", "plugin": "recexport"}

# A part imports only from its own layer and those before it. Every part of the package has a place here.
LAYERS = [
    {"ops"},
    {"decomps"},
    {"internals"},
    {"batch"},
    {"ir"},
    {"passes", "files"},
    {"backends"},
    {"runtime"},
    {"capture"},
    {"exporting", "training", "verification", "testing", "dynamo"},
    {"__init__"},
    {"cli", "__main__"},
]
LAYER_OF = {part: number for number, layer in enumerate(LAYERS) for part in layer}


def _modules():
    for folder, package in PACKAGES.items():
        for path in sorted((ROOT / folder).rglob("*.py")):
            yield ".".join((package, *path.relative_to(ROOT / folder).with_suffix("").parts)), path


MODULES = dict(_modules())


def imported(module, source):
    """The full name of each thing that `source` imports, with its line."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, node.lineno) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = module.split(".")[: -node.level] if node.level else []
            yield from ((".".join(filter(None, [*base, node.module, at.name])), node.lineno) for at in node.names)


def faults(module, source):
    part = module.split(".")[1]
    for name, line in imported(module, source):
        top, other, *_ = *name.split("."), None
        if top == "torchrec" and part not in ("batch", "capture"):
            yield f"{module}:{line} imports TorchRec, which only batch and capture know"
        home = recexport._MODULES.get(other, other or "").partition(".")[
            0
        ]  # a public name counts as where it is written
        if top == "recexport" and LAYER_OF.get(home, 0) > LAYER_OF[part]:
            yield f"{module}:{line} imports {name}, which is above it"


def test_every_part_has_a_layer():
    assert {module.split(".")[1] for module in MODULES} == set(LAYER_OF)


def test_imports_go_one_way():
    placed = {module: path for module, path in MODULES.items() if module.split(".")[1] in LAYER_OF}
    assert [fault for module, path in placed.items() for fault in faults(module, path.read_text())] == []


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("recexport.ops.tables.rows", "from recexport.decomps import decompositions"),
        ("recexport.decomps.lookup", "from recexport import ir"),
        ("recexport.ir.graph", "def lazily():\n    import recexport.passes.canonicalize.simplify"),
        ("recexport.passes.canonicalize.simplify", "from ..backends import choice"),
        ("recexport.backends.choice", "from recexport import Program"),
        ("recexport.runtime.program", "from recexport.capture.trace import capture"),
        ("recexport.dynamo.backend", "from torchrec import KeyedJaggedTensor"),
    ],
)
def test_a_wrong_import_is_noticed(module, source):
    assert len(list(faults(module, source))) == 1


@pytest.mark.slow
def test_importing_the_package_imports_no_torch():
    script = "import sys, recexport; print(sorted({'torch', 'torchrec', 'fbgemm_gpu', 'numpy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
