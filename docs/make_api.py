"""Write docs/api.md from the docstrings of the public names: `python docs/make_api.py`."""

import importlib
import inspect
import re
from pathlib import Path
from typing import Any

MODULES = [
    "deeplayer",
    "deeplayer.datasets",
    "deeplayer.graph",
    "deeplayer.interop.onnx",
    "deeplayer.interop.pytorch",
    "deeplayer.interop.sklearn",
    "deeplayer.rbm",
    "deeplayer.testing",
]
HEAD = """# API reference

Made from the docstrings by `python docs/make_api.py`. `help(name)` has each one's example.
The kernels have [their own page](kernels.md).
"""


def call(name: str, value: Any) -> str:
    """The name with its parameters and their plain defaults."""
    function = value.__init__ if inspect.isclass(value) else value
    if not inspect.isfunction(function) or function.__module__.startswith("typing"):
        return name
    shown = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return name + re.sub(r"<[^>]*>", "...", str(inspect.Signature(shown)))


def prose(value: Any) -> str:
    """A docstring up to its first example or table."""
    text = re.split(r"^(?:>>> |.*\n-{4,}$)", inspect.cleandoc(value.__doc__), flags=re.MULTILINE)
    return text[0].strip()


def methods(kind: type) -> list[str]:
    return [
        f"- `.{call(name, member)}`: {' '.join(prose(member).split())}"
        for name, member in vars(kind).items()
        if not name.startswith("_") and inspect.isfunction(member) and member.__doc__
    ]


def page() -> str:
    parts, seen = [HEAD], set()
    for module in map(importlib.import_module, MODULES):
        parts.append(f"## `{module.__name__}`\n")
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            ours = str(getattr(value, "__module__", "")).startswith("deeplayer")
            if ours and callable(value) and value.__doc__ and id(value) not in seen:
                seen.add(id(value))
                parts.append(f"### `{call(name, value)}`\n\n{prose(value)}\n")
                if inspect.isclass(value) and (listed := methods(value)):
                    parts.append("\n".join(listed) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
