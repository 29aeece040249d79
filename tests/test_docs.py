"""The manual is right: its ```python blocks run, and its links lead somewhere.

A page's blocks run in order, in one namespace and an empty folder, with `model` (a small DLRM), an example `dense`
and `kjt`, `torch` and `recexport` defined. A block that cannot run here is marked ```py.
"""

import importlib.util
import re
import sys
import types
from pathlib import Path

import pytest
import torch
from models import MODELS

import recexport

ROOT = Path(__file__).parent.parent
PAGES = {str(page.relative_to(ROOT)): page for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))}
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
USES_TENSORRT = re.compile(r"""tensorrt_plans\(|dense["']?\s*[=:]\s*["']tensorrt|import \w*tensorrt""")


def blocks(text):
    """Each one after as many empty lines as put it on its own, so that a traceback names the page's line."""
    return [
        "\n" * text.count("\n", 0, found.start(3)) + re.sub(f"(?m)^{found[1]}", "", found[3])
        for found in FENCED.finditer(text)
        if found[2] == "python"
    ]


def anchors(text):
    headings = re.findall(r"(?m)^#+ +(.*)", FENCED.sub("", text))
    return {re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text()))
    for link in re.findall(r"\]\(([^)\s]+)", prose):
        if re.match(r"\w+:", link):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target.read_text())):
            yield link


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if blocks(page.read_text())])
def test_the_code_runs(name, tmp_path, monkeypatch):
    code = blocks(PAGES[name].read_text())
    if any(map(USES_TENSORRT.search, code)) and importlib.util.find_spec("torch_tensorrt") is None:
        pytest.skip("needs Torch-TensorRT")
    page = types.ModuleType("manual")  # dataclasses and pickle look a class's module up
    page.torch, page.recexport, page.model = torch, recexport, MODELS["dlrm"].build()
    page.dense, page.kjt = MODELS["dlrm"].requests.example()
    monkeypatch.setitem(sys.modules, page.__name__, page)
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    for block in code:
        exec(compile(block, PAGES[name], "exec"), vars(page))


@pytest.mark.parametrize("name", PAGES)
def test_the_links_resolve(name):
    assert list(broken_links(PAGES[name])) == []


def test_blocks_and_broken_links_are_found(tmp_path):
    text = "# A `b`\n```py\nno\n```\n- [x](#a-b) [y](#c) [z](gone.md) [w](https://x.y)\n  ```python\n  f[0](x)\n  ```\n"
    (page := tmp_path / "page.md").write_text(text)
    assert blocks(text) == ["\n" * 6 + "f[0](x)\n"]
    assert list(broken_links(page)) == ["#c", "gone.md"]
