"""The globals, closure variables and attributes that a function's bytecode refers to."""

from __future__ import annotations

import dis
import functools
import itertools
import os
import sys
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

_LIBRARY_PACKAGES = {"deeplayer", "deeplayer_protocols", "numpy", "cupy", "typing_extensions"}
_STANDARD_DIRECTORY = os.path.dirname(os.__file__)

_ATTRIBUTE_FUNCTIONS = {"getattr", "hasattr", "setattr", "delattr"}
# These read attributes that the caller's bytecode does not name.
_REFLECTIVE_NAMES = {"vars", "__dict__", "__getattribute__", "attrgetter", "methodcaller"}
# These read the fields of dataclasses.
_TREE_FUNCTIONS = {"asdict", "astuple", "replace", "flatten", "map_leaves", "named_leaves"}
_LITERALS = ("LOAD_CONST", "LOAD_SMALL_INT")


class Reference(NamedTuple):
    """All uses of one name. `keys` are its literal subscripts, if it has no other use."""

    line: int
    keys: frozenset[str] | None


@dataclass
class References:
    globals: dict[str, Reference] = field(default_factory=dict)
    cells: dict[str, Reference] = field(default_factory=dict)
    attributes: dict[str, Reference] = field(default_factory=dict)
    imports: dict[str, Reference] = field(default_factory=dict)
    assigned: set[str] = field(default_factory=set)
    reflection_line: int | None = None
    """The line of a computed attribute access, which may read any attribute."""

    @property
    def reads_dataclasses(self) -> bool:
        return not _TREE_FUNCTIONS.isdisjoint([*self.globals, *self.attributes])


@functools.lru_cache(1024)
def is_library_module(name: str | None) -> bool:
    """Whether the module's globals are trusted not to change what its functions compute."""
    package = str(name).partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _LIBRARY_PACKAGES
    filename = getattr(sys.modules.get(package), "__file__", None)  # A user's module may shadow it.
    return filename is None or filename.startswith(_STANDARD_DIRECTORY)


def find_references(code: CodeType) -> References:
    """The references of `code` and of the functions that are defined inside it."""
    references = References()
    _add_references(code, references)
    return references


def _add_references(code: CodeType, references: References) -> None:
    instructions = _disassemble(code)
    for index, instruction in enumerate(instructions):
        operation, name = instruction.opname, instruction.argval
        line = (instruction.positions and instruction.positions.lineno) or code.co_firstlineno
        if operation.endswith(("_GLOBAL", "_NAME")) and operation != "IMPORT_NAME":
            table = references.globals
        elif operation.endswith("_DEREF"):
            table = references.cells
        elif operation.endswith("_ATTR") or operation == "IMPORT_FROM":
            table = references.attributes
        elif operation == "IMPORT_NAME":
            table = references.imports
        else:
            if operation == "MATCH_CLASS":
                references.reflection_line = line
            continue
        following = instructions[index + 1 : index + 9]
        is_load = operation.startswith(("LOAD", "IMPORT")) and name not in ("setattr", "delattr")
        if name in _ATTRIBUTE_FUNCTIONS and (literal := _find_literal_attribute(following)):
            table, name = references.attributes, literal
        elif name in _ATTRIBUTE_FUNCTIONS or name in _REFLECTIVE_NAMES:
            references.reflection_line = line
        keys = _find_literal_key(following)
        if not is_load:
            references.assigned.add(name)
        if (previous := table.get(name)) is not None:
            keys = None if keys is None or previous.keys is None else keys | previous.keys
            line = previous.line if is_load else line  # An assignment is the line to report.
        table[name] = Reference(line, keys if is_load else None)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _add_references(constant, references)


@functools.lru_cache(1024)
def _disassemble(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def _is_string_literal(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_CONST" and type(instruction.argval) is str


def _find_literal_key(following: list[dis.Instruction]) -> frozenset[str] | None:
    """The key in `name["key"]`, given the instructions after the load of `name`."""
    match following:
        case [key, subscript, *_] if _is_string_literal(key) and (
            subscript.opname == "BINARY_SUBSCR" or subscript.argrepr == "[]"
        ):
            return frozenset([key.argval])
    return None


def _find_literal_attribute(following: list[dis.Instruction]) -> str | None:
    """The name in `getattr(a.b, "name")`, given the instructions after the load of `getattr`."""
    match list(itertools.dropwhile(lambda each: each.opname == "LOAD_ATTR", following[1:])):
        case [name, *rest] if _is_string_literal(name):
            operations = [each.opname for each in rest[:2]]
            if operations[:1] == ["CALL"] or operations in ([n, "CALL"] for n in _LITERALS):
                return str(name.argval)
    return None
