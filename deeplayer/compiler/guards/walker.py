"""Resolves the names in the bytecode of each user function that runs, against reachable objects."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Collection, Container
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any, NamedTuple

from deeplayer.compiler.guards import checks
from deeplayer.compiler.guards.bytecode import (
    Reference,
    References,
    find_references,
    is_library_module,
)
from deeplayer.compiler.guards.classes import (
    AllNames,
)
from deeplayer.compiler.guards.errors import Origin
from deeplayer.compiler.guards.visitor import SCALAR_TYPES, AccessPath, Visitor
from deeplayer_protocols import Layer, Optimizer


class _Use(NamedTuple):
    """One function that has run."""

    origin: Origin
    references: References

    @property
    def is_reflective(self) -> bool:
        return self.references.reflection_line is not None

    def get_path(self, name: str) -> AccessPath:
        line, keys = self.references.attributes.get(name, (self.origin.line, None))
        origin = self.origin._replace(line=line, name=name)
        return AccessPath(origin, None if self.is_reflective else keys)


class Walker(Visitor):
    def __init__(
        self, roots: Collection[Any], traces_attributes: bool = False, includes_state: bool = True
    ) -> None:
        super().__init__(traces_attributes, includes_state)
        self.functions: dict[CodeType, list[FunctionType]] = {}
        """The user functions that were reached, by their code."""
        self.started: dict[CodeType, bool] = {}
        """Those that have run, and whether they ran under `strict`."""
        self._uses: list[_Use] = []
        self._assigned: set[str] = set()
        self._objects: dict[int, Any] = {}
        self._follow(roots, AccessPath())
        self._drain()

    def start(self, code: CodeType, is_strict: bool) -> None:
        """Add the checks for a user function that is about to run."""
        self.started[code] = is_strict
        references = find_references(code)
        line = references.reflection_line or code.co_firstlineno
        origin = Origin(code.co_filename, line, code.co_qualname, "", is_strict)
        use = _Use(origin, references)
        self._uses.append(use)
        self._assigned |= references.assigned
        for holder in list(self._objects.values()):
            self._resolve_attributes(holder, use)
        for function in self.functions.get(code, ()):
            self._resolve_variables(function)
        self._drain()

    def find_writer(self, check: checks.Check, key: Any) -> Origin | None:
        """The line of user code that changed `key`, or None if another thread must have."""
        name = key[1] if isinstance(check, checks.ClassAttributes) else key
        name = check.origin.name if check.origin and name == "cell_contents" else name
        is_named = check.names is not None and not any(use.is_reflective for use in self._uses)
        if check.origin is None or (is_named and name not in self._assigned):
            return None
        uses = (use for use in self._uses if use.origin is check.origin)
        return next((use.get_path(name).origin for use in uses), None) or check.origin

    def _add_function(self, function: FunctionType) -> None:
        functions = self.functions.setdefault(function.__code__, [])
        if function not in functions:
            functions.append(function)
            self._add_object(function)
            if function.__code__ in self.started:
                self._resolve_variables(function)

    def _add_object(self, holder: Any) -> None:
        if id(holder) not in self._objects:
            self._objects[id(holder)] = holder
            for use in self._uses:
                self._resolve_attributes(holder, use)

    def _resolve_attributes(self, holder: Any, use: _Use) -> None:
        reads_fields = use.references.reads_dataclasses and dataclasses.is_dataclass(type(holder))
        reads_all = use.is_reflective or (reads_fields and not isinstance(holder, Layer))
        names: Container[str] = AllNames() if reads_all else use.references.attributes
        if isinstance(holder, ModuleType):
            self._resolve_module_attributes(holder, use)
            return
        found: list[checks.Check] = []
        if isinstance(holder, type):
            found.append(checks.ClassAttributes(holder, names, use.origin))
        else:
            if type(holder).__dictoffset__:
                found.append(checks.Attributes(holder, names, use.origin))
            if slots := _find_slots(type(holder), names):
                found.append(checks.Fields(holder, slots, use.origin))
        self.checks += found
        getter_module = getattr(type(holder).__getattribute__, "__module__", "builtins")
        holds_attributes = isinstance(holder, Layer | Optimizer) and is_library_module(
            getter_module
        )
        for key, value in (item for check in found for item in check.snapshot.items()):
            name = key[1] if type(key) is tuple else key
            if type(value) in SCALAR_TYPES or name == "__class__":
                continue
            if not (name == "state" and isinstance(holder, Optimizer)):  # The plan writes to it.
                attribute = (holder, name) if holds_attributes and not use.is_reflective else None
                self._pending.append((value, use.get_path(name)._replace(attribute=attribute)))

    def _resolve_module_attributes(self, module: ModuleType, use: _Use) -> None:
        namespace = vars(module)
        for name in use.references.attributes:
            path = use.get_path(name)
            if not is_library_module(module.__name__):
                self._add(checks.Items(namespace, [name], path.origin), path)
            elif name in namespace:  # It may be patched, but the library's own state is trusted.
                self.checks.append(checks.Items(namespace, [name]))
                if callable(value := namespace[name]) or isinstance(value, ModuleType):
                    self._pending.append((value, path))
            if name in ("environ", "getenv") and module is os:
                self._pending.append((vars(os.environ)["_data"], AccessPath(path.origin)))

    def _resolve_variables(self, function: FunctionType) -> None:
        code = function.__code__
        references = find_references(code)
        is_strict = self.started[code]
        origin = Origin(code.co_filename, code.co_firstlineno, code.co_qualname, "", is_strict)

        def get_path(name: str, reference: Reference) -> AccessPath:
            return AccessPath(origin._replace(line=reference.line, name=name), reference.keys)

        path = AccessPath(origin._replace(name="a default argument"))
        fields = "__code__", "__defaults__", "__kwdefaults__"
        self.checks.append(checks.Fields(function, fields, path.origin))
        self._follow([function.__defaults__, function.__kwdefaults__], path)
        for name, reference in references.globals.items():
            path = get_path(name, reference)
            self._add(checks.Items(function.__globals__, [name], path.origin), path)
            if name in ("eval", "exec", "globals") and name not in function.__globals__:
                self._refuse(path.origin, "which can read any variable", "name the variables")
            value = function.__globals__.get(name)
            is_user_module = isinstance(value, ModuleType) and not is_library_module(value.__name__)
            if is_user_module and references.reflection_line and name.isidentifier():
                self._refuse(path.origin, "a module, with a computed getattr", "name the attribute")
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            path = get_path(name, references.cells.get(name, Reference(origin.line, None)))
            self._add(checks.Fields(cell, ["cell_contents"], path.origin), path)
        for name, reference in references.imports.items():
            modules = [sys.modules.get(each) for each in (name, name.partition(".")[0])]
            self._follow(modules, get_path(name, reference))


def _find_slots(cls: type, names: Container[str]) -> list[str]:
    bases = [base for base in cls.__mro__ if not is_library_module(base.__module__)]
    members = (item for base in bases for item in vars(base).items())
    return [
        name for name, member in members if type(member) is MemberDescriptorType and name in names
    ]
