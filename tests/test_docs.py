"""Every example in the manual and in the docstrings runs."""

import doctest
import importlib
import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
MODULES = [
    ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
    for package in (ROOT / "deeplayer", ROOT / "protocols" / "deeplayer_protocols")
    for path in sorted(package.rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")


def blocks(text):
    """Each Python block, after enough blank lines for a traceback to give its line on the page."""
    return [
        "\n" * text.count("\n", 0, found.start(2)) + textwrap.dedent(found[2])
        for found in BLOCK.finditer(text)
    ]


def test_blocks_are_found_with_their_lines():
    page = "```sh\nls\n```\n```python\na = 1\n```\n- item\n  ```python\n  b = 2\n  ```\n"
    assert blocks(page) == ["\n" * 4 + "a = 1\n", "\n" * 8 + "b = 2\n"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs_and_its_links_lead_somewhere(page, monkeypatch):
    text = page.read_text(encoding="utf-8")
    assert len(blocks(text)) == text.count("```python"), "a block is not closed"
    module = types.ModuleType("page")  # dataclasses and pickle look a class's module up by name
    monkeypatch.setitem(sys.modules, "page", module)
    for block in blocks(text):
        exec(compile(block, str(page), "exec"), vars(module))
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text, flags=re.DOTALL)
    links = re.findall(r"\]\(([^)#:\s]+)(?:#[^)]*)?\)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples(name):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    # No globals are lent: an example has to work when it is pasted into a new interpreter.
    for example in doctest.DocTestFinder().find(importlib.import_module(name), globs={}):
        runner.run(example)
    assert runner.tries > 0, "the module has an example that doctest does not find"
    assert runner.failures == 0
