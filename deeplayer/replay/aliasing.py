"""Copies the arrays of a result that share memory with other values."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from deeplayer import kernels
from deeplayer.backend.arrays import Bundle
from deeplayer.backend.devices import is_array, on_gpu
from deeplayer.compiler.ir.structure import flatten_tree, unflatten_tree
from deeplayer.compiler.ir.tracer import Tracer
from deeplayer_protocols import flatten, unflatten

_MIN_PARALLEL_SIZE = 1 << 16  # NumPy copies fewer elements sooner than a kernel does.


def copy_aliases(result: Any, *others: Any) -> Any:
    """`result`, where each array shares memory with no other in it, and with none in `others`."""
    if type(result) is np.ndarray:  # Most calls of a lone layer end here.
        for other in others:
            if type(other) is np.ndarray:
                is_same = other is result or other is result.base or other.base is result
                if is_same or (result.base is not None and np.may_share_memory(result, other)):
                    return _copy(result)
            elif other is not None:
                break
        else:
            return result
    taken = [leaf for leaf in flatten_tree(others)[0] if _is_array_or_tracer(leaf)]
    leaves, structure = flatten(result)
    separated = [_separate_leaf(leaf, taken) for leaf in leaves]
    return result if all(map(operator.is_, leaves, separated)) else unflatten(structure, separated)


def _separate_leaf(leaf: Any, taken: list[Any]) -> Any:
    if isinstance(leaf, Bundle) and "buffer" in vars(leaf):
        # Its other arrays, such as lengths, are structure that nothing writes into.
        arrays, structure = flatten_tree(leaf)
        buffer = vars(leaf)["buffer"]
        if (own := _separate_leaf(buffer, taken)) is not buffer:
            return unflatten_tree(structure, [own if x is buffer else x for x in arrays])
    elif _is_array_or_tracer(leaf):
        if any(_may_share_memory(leaf, other) for other in taken):
            return _copy(leaf)
        taken.append(leaf)
    return leaf


def _copy(array: Any) -> Any:
    if isinstance(array, Tracer) or (array.size >= _MIN_PARALLEL_SIZE and array.dtype.char in "fd"):
        return kernels.copy(array)
    return array.copy("K")


def _is_array_or_tracer(value: Any) -> bool:
    return isinstance(value, Tracer) or is_array(value)


def _may_share_memory(a: Any, b: Any) -> bool:
    if isinstance(a, Tracer) or isinstance(b, Tracer):
        return isinstance(a, Tracer) and isinstance(b, Tracer) and a.base is b.base
    if on_gpu(a) or on_gpu(b):
        return on_gpu(a) and on_gpu(b) and a.data.mem.ptr == b.data.mem.ptr
    return np.may_share_memory(a, b)
