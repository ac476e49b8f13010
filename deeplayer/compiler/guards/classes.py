"""What the guards need to know about a class."""

from __future__ import annotations

import functools
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

from deeplayer.compiler.guards.bytecode import is_library_module

_NATIVE_TYPE_FLAGS = 1 << 7 | 1 << 8  # Py_TPFLAGS_DISALLOW_INSTANTIATION and IMMUTABLETYPE.
_TRANSPARENT_BASES = (object, SimpleNamespace, tuple, list, dict, BaseException)


class AllNames:
    """The names that a computed attribute access may read."""

    def __contains__(self, name: object) -> bool:
        return not str(name).startswith(("__", "_abc_"))


def has_hidden_state(value: object) -> bool:
    """Whether `value` keeps state outside its `__dict__` and slots, as extension types do."""
    cls = type(value)
    native = next(base for base in cls.__mro__ if _is_native(base) and base.__module__ != "typing")
    is_foreign_array = hasattr(cls, "__dlpack__") or hasattr(cls, "__buffer__")
    is_table = hasattr(cls, "__arrow_c_stream__")
    return is_foreign_array or is_table or native not in _TRANSPARENT_BASES


def _is_native(cls: type) -> bool:
    """The types that Cython and PyO3 create are mutable, but have a native constructor."""
    has_constructor = isinstance(vars(cls).get("__new__"), BuiltinFunctionType)
    return has_constructor or bool(cls.__flags__ & _NATIVE_TYPE_FLAGS)


def get_descriptor_functions(member: Any) -> list[Any]:
    """The functions behind a method, static method, class method or property."""
    if isinstance(member, property):
        return [member.fget, member.fset]
    if isinstance(member, staticmethod | classmethod):
        return [member.__func__]
    if isinstance(member, functools.cached_property | functools.partialmethod):
        return [member.func]
    return [member] if callable(member) and not isinstance(member, type) else []


def find_library_names(cls: type) -> frozenset[str]:
    """The attributes that library code may read from an instance of `cls`, and its methods."""
    names: set[str] = set()
    for base in cls.__mro__[:-1]:
        if is_library_module(base.__module__):
            names |= _find_own_names(base)
        else:
            names.update(name for name, member in vars(base).items() if _is_method(member))
    return frozenset(names)


def _is_method(member: Any) -> bool:
    return bool(get_descriptor_functions(member))


@functools.cache
def _find_own_names(cls: type) -> set[str]:
    names = {name for name, member in vars(cls).items() if name in AllNames() or _is_method(member)}
    is_abstract_base = cls.__module__.startswith("deeplayer_protocols") and "__init__" not in names
    for member in () if is_abstract_base else vars(cls).values():  # Those keep only layers.
        for function in get_descriptor_functions(member):
            function = getattr(function, "__wrapped__", function)
            if isinstance(function, FunctionType):
                names |= set(function.__code__.co_names) - function.__globals__.keys()
    return {name for name in names if name in AllNames() or name in vars(cls)}
