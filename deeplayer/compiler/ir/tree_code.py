"""Generated code that flattens or builds trees of one structure, without the general walk.

A step that calls each protocol method from Python passes three trees in and takes three out.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from numpy import ndarray

from deeplayer.compiler.ir.structure import WALKER


class Flattener:
    """`flatten_tree` for trees that usually have the structure of the last one with that `key`."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[Any, Callable[[Any], list[Any] | None]]] = {}

    def flatten(self, tree: Any, key: int = 0) -> tuple[list[Any], Any]:
        if (last := self._last.get(key)) and (leaves := last[1](tree)) is not None:
            return leaves, last[0]
        leaves, structure = WALKER.flatten(tree)
        self._last[key] = structure, _compile_flatten(structure)
        return leaves, structure


class _Function:
    """The source of a function of `v0`, and the constants that it names."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._constants: dict[str, Any] = {"ndarray": ndarray, "walker": WALKER}
        self.variables = map("v{}".format, itertools.count(1))

    def add_constant(self, value: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def compile(self, result: str) -> Any:
        exec("\n    ".join(["def run(v0):", *self.lines, f"return {result}"]), self._constants)
        return self._constants.pop("run")


@functools.lru_cache(256)
def _compile_flatten(structure: Any) -> Callable[[Any], list[Any] | None]:
    """A function that gives a tree's leaves, or None if the tree may not have `structure`."""
    function, leaves = _Function(), []

    def reject_if(condition: str) -> None:
        function.lines.append(f"if {condition}: return None")

    def visit(node: Any, name: str) -> None:
        if node is None:
            reject_if(f"type({name}) is not ndarray and walker[type({name})] is not None")
            leaves.append(name)
            return
        if not node:
            reject_if(f"{name} is not None")
            return
        kind, keys, *children = node
        reject_if(f"type({name}) is not {function.add_constant(kind)}")
        if kind is tuple:
            reject_if(f"len({name}) != {len(children)}")
            parts = name
        elif kind is dict:
            reject_if(f"{name}.keys() != {function.add_constant(set(keys))}")
            parts = f"[{', '.join(f'{name}[{function.add_constant(key)}]' for key in keys)}]"
        else:
            container = function.add_constant(WALKER[kind])
            reject_if(f"{container}.keys({name}) != {function.add_constant(keys)}")
            parts = f"{container}.parts({name})"
        names = [next(function.variables) for _ in children]
        function.lines.append(f"[{', '.join(names)}] = {parts}")
        for child, child_name in zip(children, names, strict=True):
            visit(child, child_name)

    visit(structure, "v0")
    flatten: Callable[[Any], list[Any] | None] = function.compile(f"[{', '.join(leaves)}]")
    return flatten


@functools.lru_cache(256)
def compile_unflatten(structure: Any) -> Callable[[Sequence[Any]], Any]:
    """A function that builds a tree of `structure` from its leaves."""
    function, indices = _Function(), itertools.count()

    def visit(node: Any) -> str:
        if not node:
            return f"v0[{next(indices)}]" if node is None else "None"
        kind, keys, *children = node
        parts, name = [visit(child) for child in children], next(function.variables)
        if kind is tuple:
            tree = f"({''.join(f'{part}, ' for part in parts)})"
        elif kind is dict:
            items = zip(map(function.add_constant, keys), parts, strict=True)
            tree = f"{{{', '.join(map(': '.join, items))}}}"
        else:
            container = function.add_constant(WALKER[kind])
            tree = f"{container}.build({function.add_constant(keys)}, [{', '.join(parts)}])"
        function.lines.append(f"{name} = {tree}")
        return name

    unflatten: Callable[[Sequence[Any]], Any] = function.compile(visit(structure))
    return unflatten
