"""Arrays as users have them, turned into arrays that the loops can read."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array, Bundle
from deeplayer.backend.devices import DeviceError, is_foreign_gpu_array, on_gpu
from deeplayer.backend.errors import BMLSError
from deeplayer.compiler.ir.allocations import make_address_view
from deeplayer.compiler.ir.tracer import Tracer

_COMMON = frozenset(np.dtype(name) for name in ("float32", "float64", "int64"))

_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__dlpack__", "__buffer__")
_NOT_FOREIGN = (np.ndarray, np.generic, bytes, Tracer, Bundle)

# CuPy's arrays cannot be marked read-only, so the copies made here are remembered instead.
_copies_on_gpu: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def as_array(values: Any, name: str = "the input") -> Array:
    """`values` itself if the loops can read it, or else a view or read-only copy that they can."""
    if type(values) is np.ndarray and values.dtype in _COMMON and values.flags.c_contiguous:
        return values
    if isinstance(values, Tracer):
        return values  # type: ignore[return-value]
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise BMLSError(f"{name} has masked values; fill them or leave them out")
    if type(values) in (tuple, list) and values and isinstance(values[0], Tracer):
        raise BMLSError(f"{name} must be one array, got {len(values)} in a {type(values).__name__}")
    gpu = type(values) is not np.ndarray and on_gpu(values)
    try:
        array: Array = values if gpu else np.asarray(values)
    except ValueError as error:
        raise BMLSError(f"{name} is not a rectangular array: {error}") from None
    except TypeError:
        if not is_foreign_gpu_array(values):
            raise
        raise DeviceError(
            f"{name} is a {type(values).__module__}.{type(values).__name__} on the GPU; "
            "dl.to_device(x, 'cuda') gives a CuPy view of it"
        ) from None
    dtype = array.dtype
    if dtype.kind not in "biuf":
        raise BMLSError(
            f"{name} must hold real numbers, got {type(values).__name__} of dtype {dtype}"
        )
    if dtype.kind == "f":
        dtype = np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    if not is_directly_readable(array):
        array = array.astype(dtype.newbyteorder("="), order="C")
    elif (
        gpu
        or isinstance(values, np.ndarray)
        or array.base is not None
        or hasattr(values, "__array__")
    ):
        return array
    # A kernel that would write here must fail, for its caller would never see the result.
    if gpu:
        _copies_on_gpu[id(array)] = array
    else:
        array.flags.writeable = False
    return array


def is_directly_readable(array: Array) -> bool:
    """Whether the loops read `array` in place, and so see each later write into it."""
    dtype = array.dtype
    is_supported = dtype.kind in "biu" or (dtype.kind == "f" and dtype.itemsize in (4, 8))
    return (
        is_supported
        and dtype.isnative
        and not any(stride < 0 or stride % array.itemsize for stride in array.strides)
    )


def is_foreign_array(value: Any) -> bool:
    """Whether `value` is another library's array, such as a torch tensor."""
    kind = type(value)
    is_array_like = any(hasattr(kind, name) for name in _ARRAY_PROTOCOLS)
    return is_array_like and not (issubclass(kind, _NOT_FOREIGN) or on_gpu(value))


def is_writable(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return array.flags.writeable
    repeats = any(n > 1 and not step for n, step in zip(array.shape, array.strides, strict=True))
    return not (repeats and array.size) and id(array) not in _copies_on_gpu


def check_writable(target: Array, others: Sequence[Array] = ()) -> None:
    """Raise unless `target` may be written, and shares no memory with `others`."""
    if not is_writable(target):
        raise BMLSError(
            f"cannot write into the array of shape {target.shape}: it must be a writable "
            "array, in native byte order, with positive strides"
        )
    if others and type(target) is not np.ndarray and on_gpu(target):
        target, *others = (
            make_address_view(x.shape, x.strides, x.dtype, x.data.ptr or 1)  # type: ignore[attr-defined]
            for x in (target, *others)
            if on_gpu(x)
        )
    for other in others:
        if np.may_share_memory(target, other) and np.shares_memory(target, other):
            raise BMLSError(
                f"the array to write, of shape {target.shape}, overlaps an operand of shape "
                f"{other.shape}"
            )


def is_plain_numbers(array: Array) -> bool:
    """Whether a host array is a scalar, or was made here from a list. Those go to any device."""
    return not array.ndim or (array.base is None and not array.flags.writeable)


def float_type(*operands: Any) -> np.dtype[Any]:
    """float64 if an operand is, and otherwise float32. Scalars count only when all are."""
    arrays = [x for x in operands if hasattr(x, "dtype")]
    voters = [x for x in arrays if x.shape] or arrays
    return np.dtype(np.float64 if any(x.dtype == np.float64 for x in voters) else np.float32)


def optional_array(values: Any, name: str) -> Array | None:
    return None if values is None else as_array(values, name)
