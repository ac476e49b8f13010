"""The reference pages list every public kernel, layer and initialiser, with its real arguments."""

import inspect
import re
from pathlib import Path

import pytest

import deeplayer as dl
from deeplayer import kernels
from deeplayer.backend import initializers

DOCS = Path(__file__).parents[1] / "docs"
# These are for subclassing.
BASES = {"Composite", "Fork", "Function", "Layer", "Learner", "Loss", "Stages", "Wrapper"}
BASES |= {"Derived", "Preserving", "PreservingFunction"}
LAYERS = [
    name
    for name in sorted(set(dl.__all__) - BASES)
    if isinstance(kind := getattr(dl, name), type)
    and (issubclass(kind, dl.Layer) or kind.__module__ == initializers.__name__)
]
pages = pytest.mark.parametrize(
    ("page", "module", "names"),
    [("kernels.md", kernels, kernels.__all__), ("layers.md", dl, LAYERS)],
    ids=["kernels", "layers"],
)


def prose(page):
    return re.sub(r"```.*?```", "", (DOCS / page).read_text(encoding="utf-8"), flags=re.DOTALL)


@pages
def test_every_name_is_listed(page, module, names):
    listed = re.findall(r"`(?:with |@)?(?:kernels\.)?(\w+)[(`]", prose(page))
    assert sorted(set(names) - set(listed)) == []


@pages
def test_the_listed_arguments_exist_in_that_order(page, module, names):
    wrong = []
    for name, arguments in re.findall(r"`(\w+)\(([^`]*)\)`", prose(page)):
        if name in names:
            listed = re.findall(
                r"\b[a-z_]+\b", re.sub(r"=(\([^)]*\)|[^,]*)|\*\*\w+", "", arguments)
            )
            real = iter(inspect.signature(getattr(module, name)).parameters)
            if not all({"g": "gradient"}.get(each, each) in real for each in listed):
                wrong.append(f"{name}({arguments})")
    assert wrong == []
