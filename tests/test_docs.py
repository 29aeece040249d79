"""The manual is right: its ```python blocks run, its links lead somewhere, and it stays short.

A page's blocks run in order, in one namespace and an empty folder. Nothing is defined for them, unless the page links
to the tutorial's model: then the tutorial's first block runs before them. A ```text block right after a ```python one
is what that prints. A block that cannot run here is marked ```py.
"""

import importlib.util
import re
import sys
import types
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
PAGES = {str(page.relative_to(ROOT)): page for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))}
TUTORIAL, CONTINUES = PAGES["docs/tutorial.md"], "](tutorial.md#the-model)"
GENERATED, MOST_PAGES, MOST_WORDS = "docs/operators.md", 12, 11_000
OUTPUT = re.compile(r"\s*```text\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
USES_TENSORRT = re.compile(r"""tensorrt_plans\(|dense["']?\s*[=:]\s*["']tensorrt|import \w*tensorrt""")


def blocks(text):
    """Each one's code, and its output or None. Empty lines before the code make a traceback name the page's line."""
    return [
        (
            "\n" * text.count("\n", 0, found.start(3)) + re.sub(f"(?m)^{found[1]}", "", found[3]),
            output[1] if (output := OUTPUT.match(text, found.end())) else None,
        )
        for found in FENCED.finditer(text)
        if found[2] == "python"
    ]


def on_any_cpu(output):
    return re.sub(r"\d+-bit vectors", "vectors", output).strip()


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
def test_the_code_runs(name, tmp_path, monkeypatch, capsys):
    text = PAGES[name].read_text()
    first = [(TUTORIAL, *blocks(TUTORIAL.read_text())[0])] if CONTINUES in text else []
    examples = [*first, *((PAGES[name], *block) for block in blocks(text))]
    if (
        any(USES_TENSORRT.search(code) for _, code, _ in examples)
        and importlib.util.find_spec("torch_tensorrt") is None
    ):
        pytest.skip("needs Torch-TensorRT")
    page = types.ModuleType("manual")  # dataclasses and pickle look a class's module up
    monkeypatch.setitem(sys.modules, page.__name__, page)
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    for path, code, output in examples:
        exec(compile(code, path, "exec"), vars(page))
        printed = capsys.readouterr().out
        assert output is None or on_any_cpu(printed) == on_any_cpu(output)


@pytest.mark.parametrize("name", PAGES)
def test_the_links_resolve(name):
    assert list(broken_links(PAGES[name])) == []


def test_the_manual_stays_short():
    words = {name: len(page.read_text().split()) for name, page in PAGES.items() if name != GENERATED}
    assert len(words) <= MOST_PAGES
    assert sum(words.values()) <= MOST_WORDS, words


def test_blocks_and_broken_links_are_found(tmp_path):
    text = "# A `b`\n```py\nno\n```\n- [x](#a-b) [y](#c) [z](gone.md) [w](https://x.y)\n  ```python\n  f[0](x)\n  ```\n"
    (page := tmp_path / "page.md").write_text(text)
    assert blocks(text) == [("\n" * 6 + "f[0](x)\n", None)]
    assert blocks("```python\nprint(1)\n```\n\n```text\n1\n```\n") == [("\nprint(1)\n", "1\n")]
    assert list(broken_links(page)) == ["#c", "gone.md"]
