"""A guard's comparisons as a table that one native call runs, at about a nanosecond a word.

The words are read from CPython's own structs. A match proves that nothing changed. A mismatch
proves nothing: the guard then compares in Python.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np

from deeplayer.compiler.cpu.llvm.code import Code
from deeplayer.compiler.cpu.llvm.interpreter import ARRAY_DATA, TUPLE_ITEMS, builtin, c_api
from deeplayer.compiler.cpu.llvm.pointer import Pointer
from deeplayer.compiler.cpu.llvm.value import FLOAT32, INT32

# Offsets in words: of PyObject, PyListObject, PyDictObject and PyTypeObject.
_HEAD = object.__basicsize__ // 8
_TYPE, _LIST_ITEMS, _VERSION_TAG = _HEAD - 1, _HEAD + 1, _HEAD + 46
_DICT_LENGTH, _DICT_KEYS, _DICT_VALUES = _HEAD, _HEAD + 2, _HEAD + 3
_MANAGED_DICT_OFFSETS = (-3, -1)  # With and without the global interpreter lock.
_MAX_SPLIT_WORDS = 32  # CPython shares at most 30 keys between instances.
_NOT_NULL = -1

_WordPointer = ctypes.POINTER(ctypes.c_int64)
_assign_version_tag = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object)(
    ("PyUnstable_Type_AssignVersionTag", ctypes.pythonapi)
)


def _get_words(address: int) -> Any:
    return ctypes.cast(address, _WordPointer)


class Table:
    """A pointer is compared before the memory that it points at, which is then known to exist."""

    def __init__(self) -> None:
        self._words: list[int] = []  # (address, expected word)
        self._ranges: list[int] = []  # (address, address of the expected bytes, byte count)
        self._items: list[int] = []  # (dict, key, expected value or 0)
        self._retained: list[Any] = []
        self._instances: dict[int, tuple[Any, set[str]]] = {}
        self._classes: dict[type, bool] = {}

    def add_memory(self, address: int, size: int) -> None:
        expected = np.frombuffer(ctypes.string_at(address, size), np.uint8)
        self._retained.append(expected)
        self._ranges += address, expected.ctypes.data, size

    def add_fields(self, holder: object) -> None:
        """The C struct of `holder`, such as a cell's contents or an instance's slots."""
        self._add_words(id(holder), range(_HEAD, type(holder).__basicsize__ // 8))

    def add_list(self, items: list[Any]) -> None:
        self.add_fields(items)
        if items:
            self.add_memory(_get_words(id(items))[_LIST_ITEMS], 8 * len(items))

    def add_class(self, cls: type) -> bool:
        """CPython resets the version tag when a class or a base changes. False if it has none."""
        if cls not in self._classes:
            self._classes[cls] = bool(_assign_version_tag(cls))
            if self._classes[cls]:
                self._add_words(id(cls), [_VERSION_TAG])
        return self._classes[cls]

    def add_item(self, mapping: dict[str, Any], key: str) -> None:
        self._items += id(mapping), id(key), id(mapping[key]) if key in mapping else 0

    def add_dict(self, mapping: dict[Any, Any], keys: Container[Any] | None = None) -> None:
        """Which keys `mapping` has, and the values under `keys`, by default all."""
        self._add_words(id(mapping), [_DICT_LENGTH, _DICT_KEYS, _DICT_VALUES])
        compared = {id(value) for key, value in mapping.items() if keys is None or key in keys}
        present = {id(value) for value in mapping.values()}
        start, count, limit = _get_words(id(mapping))[_DICT_VALUES], len(mapping), _MAX_SPLIT_WORDS
        if not start:  # The keys are not shared with other instances, and lie beside the values.
            start, count = _get_words(id(mapping))[_DICT_KEYS], 2 * count
            limit = sys.getsizeof(mapping) // 8
            compared.update(map(id, mapping))
            self._retained.append([key for key in mapping if type(key) is str])
        words = _get_words(start)
        for index in range(limit):
            if not count:
                return
            if (word := words[index]) in compared or word in present:
                self._words += start + 8 * index, word if word in compared else _NOT_NULL
                count -= 1
        self._words += id(mapping) + 8 * _TYPE, 0  # Another thread is changing it: never match.

    def add_attributes(self, instance: object, names: Iterable[str]) -> None:
        """The class of `instance`, all keys of its `__dict__`, and the values under `names`."""
        self._instances.setdefault(id(instance), (instance, set()))[1].update(names)

    def compile(self, weakly_held: Iterable[object], retained: object) -> Callable[[], bool]:
        """The comparison. Each object in it must be `weakly_held`, or reachable from `retained`.

        It fails without reading any object once a weakly held one has been freed.
        """
        for instance, names in self._instances.values():
            attributes, offset = vars(instance), type(instance).__dictoffset__
            offsets = _MANAGED_DICT_OFFSETS if offset < 0 else [offset // 8]
            index = next(i for i in offsets if _get_words(id(instance))[i] == id(attributes))
            self._add_words(id(instance), [_TYPE, index])
            self.add_dict(attributes, names)
        sections = self._words, self._ranges, self._items
        table = np.array([*map(len, sections), *self._words, *self._ranges, *self._items], np.int64)

        def invalidate(_: object) -> None:
            table[0] = -1

        self._retained += [weakref.ref(each, invalidate) for each in weakly_held]
        return _compile_comparison()((table, self._retained, retained))

    def _add_words(self, address: int, indices: Iterable[int]) -> None:
        words = _get_words(address)
        for index in indices:
            self._words += address + 8 * index, words[index]


@functools.cache
def _compile_comparison() -> Callable[[object], Callable[[], bool]]:
    code = Code(3, FLOAT32)
    table = Pointer.at(Pointer.at(Pointer.at(code.arguments[0])[TUPLE_ITEMS])[ARRAY_DATA])
    words = table + 3
    ranges = words + table[0]
    items = ranges + table[1]

    def fail_if(condition: Any) -> None:
        with code.when(condition):
            code.leave(c_api(code, "PyBool_FromLong", 0))

    fail_if(table[0] < 0)
    for i in code.loop(table[0], step=2):
        word, expected = Pointer.at(words[i])[0], words[i + 1]
        with code.when(word != expected):
            fail_if((expected != _NOT_NULL) | (word == 0))
    for i in code.loop(table[1], step=3):
        fail_if(c_api(code, "memcmp", ranges[i], ranges[i + 1], ranges[i + 2]).astype(INT32) != 0)
    for i in code.loop(table[2], step=3):
        fail_if(c_api(code, "PyDict_GetItem", items[i], items[i + 1]) != items[i + 2])
    code.leave(c_api(code, "PyBool_FromLong", 1))
    return builtin(code, "compare_guard_table")
