"""Digests of a user's functions.

Bytecode differs between Python versions, and source is not always available, so both are digested.
"""

from __future__ import annotations

import ast
import functools
import linecache
import os
import platform
import sys
from collections import defaultdict
from types import CodeType
from typing import Any

from deeplayer.training.identity.digests import compute_digest

type CodeDigest = dict[str, str | None]

_PACKAGE_DIRECTORIES = {"site-packages", "dist-packages"}
_IGNORED_FIELDS = {"annotation", "returns", "decorator_list", "type_params"}


@functools.cache
def is_library(module_name: str | None) -> bool:
    """Whether a module is deeplayer's, Python's or an installed package's. Its code is then
    identified by name, so that an upgrade does not invalidate checkpoints."""
    package = (module_name or "").partition(".")[0]
    if package in ("deeplayer", "deeplayer_protocols"):
        return True
    path = getattr(sys.modules.get(package), "__file__", None)
    if package in sys.stdlib_module_names:
        return path is None or path.startswith(os.path.dirname(os.__file__))
    return package != "__main__" and not _PACKAGE_DIRECTORIES.isdisjoint((path or "").split(os.sep))


@functools.lru_cache(maxsize=1024)
def list_used_names(code: CodeType) -> frozenset[str]:
    """The globals, attributes and string constants that `code` and its inner functions mention."""
    inner = [list_used_names(each) for each in code.co_consts if isinstance(each, CodeType)]
    strings = [each for each in code.co_consts if isinstance(each, str)]
    return frozenset(code.co_names).union(strings, *inner)


@functools.lru_cache(maxsize=1024)
def compute_code_digest(code: CodeType) -> CodeDigest:
    node = _find_definition(code)
    return {
        "python": platform.python_version(),
        "bytecode": compute_digest(_serialize_bytecode(code)),
        "source": node and compute_digest(_serialize_syntax([node.args, node.body])),
    }


def is_same_code(first: CodeDigest, second: CodeDigest) -> bool:
    """Whether two digests may be of one function. Without source, only one version can tell."""
    if first["bytecode"] == second["bytecode"]:
        return True
    if first["source"] and second["source"]:
        return first["source"] == second["source"]
    return first["python"] != second["python"]


def _serialize_bytecode(value: Any) -> Any:
    if not isinstance(value, CodeType):
        return value
    return value.co_code, value.co_names, list(map(_serialize_bytecode, value.co_consts))


def _serialize_syntax(node: Any) -> Any:
    """A syntax tree without docstrings, annotations, or the empty fields that versions add."""
    if isinstance(node, list):
        return [_serialize_syntax(each) for each in node if not _is_docstring(each)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return node
    fields = sorted((n, v) for n, v in ast.iter_fields(node) if v and n not in _IGNORED_FIELDS)
    return type(node).__name__, [(name, _serialize_syntax(value)) for name, value in fields]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _find_definition(code: CodeType) -> Any:
    """The `def` or `lambda` that `code` was compiled from, or `None` if that is uncertain."""
    if code.co_filename.startswith("<"):
        return None
    linecache.checkcache(code.co_filename)
    definitions = _index_definitions("".join(linecache.getlines(code.co_filename)))
    nodes = definitions.get((code.co_name, code.co_firstlineno), [])
    if len(nodes) > 1:  # Several lambdas on one line.
        end = max((line or 0, column or 0) for _, line, _, column in code.co_positions())
        nodes = [node for node in nodes if (node.end_lineno, node.end_col_offset) >= end]
        nodes = [node for node in nodes if (node.lineno, node.col_offset) < end]
    return nodes[0] if len(nodes) == 1 else None


@functools.lru_cache(maxsize=16)
def _index_definitions(source: str) -> dict[tuple[str, int], list[Any]]:
    definitions = defaultdict(list)
    try:
        tree = ast.parse(source)
    except SyntaxError:  # The file has been edited since it was imported.
        return {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda | ast.FunctionDef):
            line = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
            definitions[getattr(node, "name", "<lambda>"), line].append(node)
    return definitions
