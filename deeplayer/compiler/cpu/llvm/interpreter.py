"""Native functions that Python calls as built-ins.

A small kernel takes less time than ctypes needs to make a call, or than Python needs to read an
array's shape, strides and address. So those are read here, at the offsets that every extension
module compiles in (`PyTuple_GET_ITEM`, `PyArray_DATA`, `PyArray_DIMS`, `PyArray_STRIDES`).
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from deeplayer.compiler.cpu.llvm.code import Code
from deeplayer.compiler.cpu.llvm.compiler import address_of
from deeplayer.compiler.cpu.llvm.pointer import Pointer
from deeplayer.compiler.cpu.llvm.value import FLOAT32, INT32, INT64, Value

# In words of 8 bytes.
_HEAD, TUPLE_ITEMS = object.__basicsize__ // 8, tuple.__basicsize__ // 8
_TYPE, _LENGTH = _HEAD - 1, _HEAD
ARRAY_DATA, _RANK, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(_HEAD, _HEAD + 7)
_WRITEABLE = 0x400
_DTYPE_LETTERS = _HEAD + 1  # Its kind, its type character and its byte order.
_MOST_AXES = 64
_FASTCALL = 0x80


def c_api(code: Code, name: str, *arguments: Value | int) -> Value:
    """Call a function of Python's C API whose arguments and result are pointers or sizes."""
    return code.value(0).derive(code.call("i64", name, *(code.value(a).typed for a in arguments)))


def builtin(code: Code, name: str) -> Callable[[object], Callable[..., Any]]:
    """Compile `f(self, arguments, count)`. The result binds it to an object, as its `self`."""
    label = ctypes.create_string_buffer(name.encode())
    definition = (ctypes.c_int64 * 4)(ctypes.addressof(label), address_of(code, name), _FASTCALL, 0)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((label, definition)))  # Built-ins point at them.
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    create = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return lambda bound: create(definition, bound, None)


def _small(array: Pointer, field: int) -> Value:
    return Pointer.at((array + field).address, INT32)[0].astype(INT64)


@functools.cache
def compile_overlap_check() -> Callable[[tuple[Any, ...], tuple[int, ...]], bool]:
    """`suspect(values, places)`: false only if the values at those places are writable NumPy arrays
    that lie clear of all the others. Their strides are not negative."""
    code = Code(3, FLOAT32)
    values, places = (Pointer.at(Pointer.at(code.arguments[1])[i]) for i in range(2))

    def bounds(array: Pointer) -> tuple[Value, Any]:
        stop = code.variable(array[ARRAY_DATA] + 8)  # No element is wider.
        for axis in code.loop(_small(array, _RANK)):
            stop.value += (Pointer.at(array[_SHAPE])[axis] - 1) * Pointer.at(array[_STRIDES])[axis]
        return array[ARRAY_DATA], stop.value

    def suspect_if(condition: Any) -> None:
        with code.when(condition):
            code.leave(c_api(code, "PyBool_FromLong", 1))

    for index in code.loop(places[_LENGTH]):
        place = c_api(code, "PyLong_AsSsize_t", places[TUPLE_ITEMS + index])
        target = Pointer.at(values[TUPLE_ITEMS + place])
        suspect_if(target[_TYPE] != code.arguments[0])
        suspect_if(_small(target, _FLAGS) & _WRITEABLE == 0)
        low, high = bounds(target)
        for other in code.loop(values[_LENGTH]):
            value = Pointer.at(values[TUPLE_ITEMS + other])
            with code.when((other != place) & (value[_TYPE] == code.arguments[0])):
                start, stop = bounds(value)
                suspect_if((start < high) & (low < stop))
    code.leave(c_api(code, "PyBool_FromLong", 0))
    return builtin(code, "suspect")(np.ndarray)


@functools.cache
def compile_read_only_check() -> Callable[[tuple[Any, ...]], Callable[[], bool]]:
    """Bound to a tuple of NumPy arrays, it tells whether one of them is read-only now."""
    code = Code(3, FLOAT32)
    arrays, flags = Pointer.at(code.arguments[0]), code.variable(_WRITEABLE)
    for index in code.loop(arrays[_LENGTH]):
        flags.value &= _small(Pointer.at(arrays[TUPLE_ITEMS + index]), _FLAGS)
    code.leave(c_api(code, "PyBool_FromLong", flags.value ^ _WRITEABLE))
    return builtin(code, "has_read_only")


@functools.cache
def compile_layout_key() -> Callable[[tuple[Any, ...]], Hashable]:
    """`sign(values)`: the tuple, with each array replaced by the bytes of its dtype and layout."""
    code = Code(3, FLOAT32)
    values = Pointer.at(Pointer.at(code.arguments[1])[0])
    result = c_api(code, "PyTuple_New", values[_LENGTH])
    with code.when(result == 0):
        code.leave(0)
    words = Pointer(result, code.allocate(f"[{2 * _MOST_AXES + 1} x i64]"), INT64)
    for index in code.loop(values[_LENGTH]):
        value, entry = (
            Pointer.at(values[TUPLE_ITEMS + index]),
            Pointer.at(result) + TUPLE_ITEMS + index,
        )
        is_array = value[_TYPE] == code.arguments[0]
        with code.when(~is_array):
            c_api(code, "Py_IncRef", value.address)
            entry[0] = value.address
        with code.when(is_array):
            rank = _small(value, _RANK)
            words[0] = Pointer.at(value[_DTYPE])[_DTYPE_LETTERS] & 0xFFFFFF
            for axis in code.loop(rank):
                words[1 + 2 * axis] = Pointer.at(value[_SHAPE])[axis]
                words[2 + 2 * axis] = Pointer.at(value[_STRIDES])[axis]
            entry[0] = c_api(code, "PyBytes_FromStringAndSize", words.address, 8 + 16 * rank)
            with code.when(entry[0] == 0):
                c_api(code, "Py_DecRef", result)
                code.leave(0)
    code.leave(result)
    return builtin(code, "sign")(np.ndarray)
