"""CuPy's array. NumPy does the arithmetic, but only calls that CuPy has are let through."""

import ctypes
import functools
import inspect
import re
import sys

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tests.cuda.standin import state
from tests.cuda.standin.state import Memory, MemoryPointer


@functools.cache
def real_cupy():
    """The library itself, which imports without a driver. It is only ever looked at."""
    import cupy

    for name, module in list(sys.modules.items()):
        if name.startswith("cupy"):  # Its lazy modules must load before the stand-in has its name.
            getattr(module, "__file__", None)
    return cupy


def require_accepts(real, name, arguments, options):
    """Refuse arguments that CuPy's function of this name has no parameter for."""
    try:
        signature = inspect.signature(real)
    except (TypeError, ValueError):  # Cython gives the signature as the docstring's first line.
        line = (real.__doc__ or "").strip().partition("\n")[0]
        unknown = [option for option in options if not re.search(rf"\b{option}\b", line)]
        if unknown and "**" not in line:
            raise TypeError(f"CuPy's {name} takes no {unknown}") from None
    else:
        signature.bind(*arguments, **options)


def _map(function, value):
    if isinstance(value, dict):
        return {key: _map(function, part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_map(function, v) for v in value)
    return function(value)


def computed(function, arguments, options, takes_host_arrays=False):
    """`function` of the arrays' contents. Its arrays and NumPy scalars come back on the device."""
    given = []

    def unwrapped(value):
        if isinstance(value, np.ndarray) and not takes_host_arrays:
            raise TypeError("Unsupported type <class 'numpy.ndarray'>")
        if isinstance(value, ndarray):
            given.append(value)
            return value._host
        return value

    def wrapped(value):
        if not isinstance(value, np.ndarray | np.generic):
            return value
        value = np.asarray(value)
        for array in given:
            if value is array._host:
                return array
            memory = array.data.mem
            if value.size and 0 <= (offset := value.ctypes.data - memory.ptr) < memory.size:
                pointer = MemoryPointer(memory, offset)
                return ndarray(value.shape, value.dtype, pointer, value.strides)
        return uploaded(value)

    state.refuse_under_capture("CuPy's own arithmetic")
    arguments, options = _map(unwrapped, arguments), _map(unwrapped, options)
    with np.errstate(all="ignore"):
        return _map(wrapped, function(*arguments, **options))


def uploaded(values):
    if values.dtype.kind not in "biufc" or not values.dtype.isnative:
        raise ValueError(f"Unsupported dtype {values.dtype}")
    order = "F" if values.flags.f_contiguous and not values.flags.c_contiguous else "C"
    array = ndarray(values.shape, values.dtype, order=order)
    array._host[...] = values
    return array


class ndarray(NDArrayOperatorsMixin):
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        shape, dtype = tuple(np.atleast_1d(shape).astype(int).tolist()), np.dtype(dtype)
        size = int(np.prod(shape, dtype=np.int64))
        self.data = MemoryPointer(Memory(size * dtype.itemsize), 0) if memptr is None else memptr
        memory = self.data.mem
        if size:  # NumPy refuses a view that leaves the allocation.
            whole = (ctypes.c_char * memory.size).from_address(memory.ptr)
            self._host = np.ndarray(shape, dtype, whole, self.data.ptr - memory.ptr, strides, order)
        else:
            self._host = np.empty(shape, dtype)
        self.shape, self.dtype, self.size, self.ndim = shape, dtype, size, len(shape)
        self.strides, self.itemsize, self.nbytes = (
            self._host.strides,
            dtype.itemsize,
            self._host.nbytes,
        )

    def get(self, *, out=None):
        state.wait()
        if out is None:
            return self._host.copy()
        if type(out) is not np.ndarray or (out.shape, out.dtype) != (self.shape, self.dtype):
            raise TypeError("get fills a NumPy array of the same shape and dtype")
        out[...] = self._host
        return out

    def set(self, values):
        state.refuse_under_capture("a copy from the host")
        if type(values) is not np.ndarray or (values.shape, values.dtype) != (
            self.shape,
            self.dtype,
        ):
            raise TypeError("set takes a NumPy array of the same shape and dtype")
        if not (self._host.flags.c_contiguous or self._host.flags.f_contiguous):
            raise RuntimeError("Cannot set to non-contiguous array")
        state.counts["upload"] += 1
        self._host[...] = values

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def tobytes(self):
        return self.get().tobytes()

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())

    def __bool__(self):
        return bool(self.get())

    def __repr__(self):
        return repr(self.get())

    def __format__(self, specification):
        return format(self.get(), specification)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __reduce__(self):
        return uploaded, (self.get(),)

    def __deepcopy__(self, memo=None):
        return self.copy()

    __copy__ = __deepcopy__

    def __getitem__(self, index):
        parts = index if isinstance(index, tuple) else (index,)
        # In CuPy one element is a view too.
        parts = parts if any(part is ... for part in parts) else (*parts, ...)
        return computed(lambda x, at: x[at], (self, parts), {}, takes_host_arrays=True)

    def __setitem__(self, index, value):
        if not (isinstance(value, ndarray) or np.isscalar(value)):
            raise TypeError(f"an array on the device cannot be assigned a {type(value)}")
        computed(np.ndarray.__setitem__, (self, index, value), {}, takes_host_arrays=True)

    def __getattr__(self, name):
        real = None if name.startswith("_") else getattr(real_cupy().ndarray, name, None)
        if real is None or name in ("base", "flags", "device"):
            raise AttributeError(name)
        if not callable(real):
            return computed(getattr, (self, name), {})

        def method(*arguments, **options):
            require_accepts(real, name, (self, *arguments), options)
            return computed(getattr(np.ndarray, name), (self, *arguments), options)

        return method

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        real = getattr(real_cupy(), ufunc.__name__, None)
        known = (ndarray, np.ndarray, np.generic, bool, int, float)
        if real is None or not all(isinstance(x, known) for x in inputs):
            return NotImplemented
        if method != "__call__":
            require_accepts(getattr(real, method), f"{ufunc.__name__}.{method}", inputs, options)
        return computed(getattr(ufunc, method), inputs, options)

    def __array_function__(self, function, types, arguments, options):
        path = [*function.__module__.split(".")[1:], function.__name__]
        real = functools.reduce(lambda module, name: getattr(module, name, None), path, real_cupy())
        if real is None or real is function or not all(t in (ndarray, np.ndarray) for t in types):
            return NotImplemented
        require_accepts(real, function.__name__, arguments, options)
        return computed(function, arguments, options)
