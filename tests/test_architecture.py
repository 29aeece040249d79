"""The layout, and which parts may import which. This reads the source, so an import inside a function counts too."""

import ast
import graphlib
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import recexport

ROOT = Path(__file__).parent.parent
PACKAGES = {"ops": "recexport.ops", "decomps": "recexport.decomps", "plugin": "recexport"}

# A part imports only from its own layer and those before it. Every part of the package has a place here.
LAYERS = [
    {"ops"},
    {"decomps"},
    {"internals", "backports"},
    {"batch"},
    {"ir"},
    {"passes", "files"},
    {"backends"},
    {"verification"},
    {"runtime"},
    {"capture"},
    {"exporting", "training", "verifying", "testing", "dynamo"},
    {"__init__"},
    {"triton_server"},
    {"cli", "__main__"},
]
LAYER_OF = {part: number for number, layer in enumerate(LAYERS) for part in layer}
# What all back ends may use. Anything else in backends/ is a back end, and private to itself.
SHARED = {"base", "registry", "devices", "choice", "split", "verdicts"}
# But the staged executable is chosen directly, and each route to a file is a method of a program.
ENTRIES = {
    ("recexport.backends.choice", "staged"),
    *(("recexport.runtime.program", route) for route in ("onnx", "torchscript", "tensorrt")),
}
FRONT_DOOR = {"__init__", "__main__", "exporting", "testing", "training", "verifying", "internals", "backports"}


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


def back_end_of(name):
    parts = name.split(".")
    return parts[2] if parts[:2] == ["recexport", "backends"] and parts[2:] and parts[2] not in SHARED else None


def faults(module, source):
    part = module.split(".")[1]
    for name, line in imported(module, source):
        top, other, *_ = *name.split("."), None
        if top == "torchrec" and part not in ("batch", "capture"):
            yield f"{module}:{line} imports TorchRec, which only batch and capture know"
        # A public name counts as the module that defines it.
        defined_in = recexport._MODULES.get(other, other or "").partition(".")[0]
        if top == "recexport" and LAYER_OF.get(defined_in, 0) > LAYER_OF[part]:
            yield f"{module}:{line} imports {name}, which is above it"
        elif back_end_of(name) not in (None, back_end_of(module)) and (module, back_end_of(name)) not in ENTRIES:
            yield f"{module}:{line} imports {name}, and back ends meet only through their base class"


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
        ("recexport.passes.canonicalize.simplify", "from ...backends import choice"),
        ("recexport.backends.choice", "from recexport import Program"),
        ("recexport.runtime.program", "from recexport.capture.tracing.trace import capture"),
        ("recexport.backends.staged.executable", "from recexport.backends.native.executable import NativeExecutable"),
        ("recexport.backends.aoti.stage", "from ..tensorrt import bounds"),
        ("recexport.backends.split.cut", "from recexport.backends import torchscript"),
        ("recexport.runtime.compiled", "import recexport.backends.native.executable"),
        ("recexport.dynamo.backend", "from torchrec import KeyedJaggedTensor"),
    ],
)
def test_a_wrong_import_is_noticed(module, source):
    assert len(list(faults(module, source))) == 1


def test_no_modules_import_each_other():
    """Not even through others, inside a function, or for annotations alone."""
    sources = {module.removesuffix(".__init__"): path.read_text() for module, path in MODULES.items()}

    def module_of(name):
        return name if name in sources else name.rpartition(".")[0]

    needs = {
        module: {module_of(name) for name, _ in imported(module, source)} - {module}
        for module, source in sources.items()
    }
    graphlib.TopologicalSorter(needs).prepare()  # its error lists a cycle


def test_no_two_public_classes_share_a_name():
    modules = defaultdict(list)
    for module, path in MODULES.items():
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                modules[node.name].append(module)
    assert {name: own for name, own in modules.items() if len(own) > 1} == {}


def test_the_top_of_the_package_holds_only_the_front_door():
    assert {path.stem for path in (ROOT / "plugin").glob("*.py")} == FRONT_DOOR


def test_no_folder_holds_a_family_of_prefixed_files():
    """`lower_a.py` and `lower_b.py`, or either with `lower.py`, belong in a folder `lower`."""
    tests = (ROOT / "tests").rglob("*.py")
    prefixes = Counter(
        (str(path.parent.relative_to(ROOT)), path.stem.removeprefix("test_").strip("_").partition("_")[0])
        for path in (*MODULES.values(), *tests)
    )
    assert [family for family, count in prefixes.items() if count > 1] == []


def test_each_folder_of_tests_mirrors_one_of_the_source():
    folders = {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")}
    assert [
        folder for folder in folders if not (ROOT / "plugin" / folder).is_dir() and not (ROOT / folder).is_dir()
    ] == []


@pytest.mark.slow
def test_importing_the_package_imports_no_torch():
    script = "import sys, recexport; print(sorted({'torch', 'torchrec', 'fbgemm_gpu', 'numpy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
