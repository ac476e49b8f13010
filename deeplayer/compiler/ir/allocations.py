"""The memory behind a captured array, and the layout of a view of it."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from deeplayer.backend.arrays import Array, Shape
from deeplayer.backend.devices import on_gpu


class Layout(NamedTuple):
    """A strided view of some memory. `steps` and `start` count elements."""

    shape: Shape
    steps: Shape
    dtype: np.dtype[Any]
    start: int = 0

    def __str__(self) -> str:
        return f"(steps={self.steps}, start={self.start})"


def normalize_steps(shape: Shape, steps: Sequence[int]) -> Shape:
    """The canonical steps of a view: 0 along an axis of one element."""
    return tuple([step if size > 1 else 0 for size, step in zip(shape, steps, strict=True)])


def get_layout(array: Array, start: int = 0) -> Layout:
    steps = [stride // array.itemsize for stride in array.strides]
    return Layout(array.shape, normalize_steps(array.shape, steps), array.dtype, start)


def make_address_view(
    shape: Shape, strides: Sequence[int], dtype: np.dtype[Any], address: int
) -> Array:
    """A NumPy array at any address but 0, to compute overlaps with. Never read it."""
    layout = {"shape": shape, "strides": tuple(strides), "typestr": dtype.str}
    interface = {"version": 3, "data": (address, True), **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


class Allocation(NamedTuple):
    """Memory that several arrays may view. `array` keeps it alive, `key` identifies it, `size`
    counts bytes, and `layout` covers all of it."""

    key: int
    array: Array
    size: int
    layout: Layout


def locate_array(array: Array) -> tuple[Allocation, Layout]:
    """The allocation that `array` views, and its layout there."""
    if type(array) is not np.ndarray and on_gpu(array):
        pointer: Any = array.data
        block = pointer.mem
        whole = Layout((block.size,), (1,), np.dtype(np.uint8))
        start = (pointer.ptr - block.ptr) // array.itemsize
        return Allocation(block.ptr, array, block.size, whole), get_layout(array, start)
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    offset = 0 if owner is array else array.ctypes.data - owner.ctypes.data
    if offset % array.itemsize or min(owner.strides, default=0) < 0:
        owner, offset = array, 0
    size = owner.nbytes
    if not owner.flags.forc:
        low, high = np.lib.array_utils.byte_bounds(owner)
        size = high - low
    allocation = Allocation(id(owner), owner, size, get_layout(owner))
    return allocation, get_layout(array, offset // array.itemsize)
