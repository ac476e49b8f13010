"""Stands in `sys.modules` for CuPy."""

import ctypes
import math
import threading
from types import SimpleNamespace

import numpy as np

from tests.cuda.standin import host, state
from tests.cuda.standin.arrays import computed, ndarray, real_cupy, require_accepts
from tests.cuda.standin.host import Fault

TYPES = {
    **{"bool": "?", "float": "f4", "double": "f8", "signed char": "i1", "unsigned char": "u1"},
    **{"short": "i2", "int": "i4", "long long": "i8"},
    **{"unsigned short": "u2", "unsigned int": "u4", "unsigned long long": "u8"},
}
MOST_PARAMETER_BYTES = 4096
_COMPILER_LOCK = threading.Lock()

__version__ = "0"
on_compile = []  # Each is called with the text of every module.
free_bytes = 1 << 30


class RawKernel:
    """CuPy passes whatever it is given. This checks it against the kernel's signature."""

    def __init__(self, kernel):
        self._kernel = kernel

    def __call__(self, grid, block, args):
        kernel = self._kernel
        if not all(type(given) is tuple for given in (grid, block, args)):
            raise Fault("the grid, the block and the arguments are tuples")
        [blocks], [threads] = grid, block
        if not (0 < blocks < 2**31 and 0 < threads <= kernel.most_threads and threads % 32 == 0):
            raise Fault(f"{kernel.name} cannot run as {blocks} blocks of {threads} threads")
        if len(args) != len(kernel.parameters) or 8 * len(args) > MOST_PARAMETER_BYTES:
            raise Fault(f"{kernel.name} has {len(kernel.parameters)} parameters, got {len(args)}")
        values = [_passed(*pair) for pair in zip(kernel.parameters, args, strict=True)]
        spans = [(x.data.ptr, x.nbytes) for x in args if isinstance(x, ndarray)]

        def step():
            for address, size in spans:
                state.require_memory(address, size, f"an argument of {kernel.name}")
            kernel.run(blocks, threads, values)

        state.submit("launch", step)


def _passed(parameter, value):
    wanted = ndarray if parameter.pointer else np.generic
    if not isinstance(value, wanted) or value.dtype != TYPES[parameter.type]:
        given = f"{type(value).__module__}.{type(value).__name__} {getattr(value, 'dtype', '')}"
        raise Fault(f"a parameter of type {parameter.type}{'*' * parameter.pointer} got {given}")
    if not parameter.pointer:
        return value.tobytes()
    if not value._host.flags.c_contiguous or value.data.ptr % value.itemsize:
        raise Fault("a kernel gets a bare pointer, so an array must be dense and aligned")
    return bytes(ctypes.c_void_p(value.data.ptr))


class RawModule:
    def __init__(self, *, code):
        state.refuse_under_capture("loading a module")
        state.allocate_outside_pool()
        for listener in on_compile:
            listener(code)
        with _COMPILER_LOCK:
            self._kernels = host.kernels_in(code)

    def get_function(self, name):
        return RawKernel(self._kernels[name])


cuda = SimpleNamespace(
    Stream=state.Stream,
    MemoryPointer=state.MemoryPointer,
    get_current_stream=state.get_current_stream,
    runtime=SimpleNamespace(
        getDeviceCount=lambda: 1,
        getDevice=lambda: 0,
        getDeviceProperties=lambda number: {"name": b"stand-in", "major": 9},
        setDevice=lambda number: None,
        runtimeGetVersion=lambda: 13000,
        deviceSynchronize=state.synchronize_device,
        memGetInfo=lambda: (free_bytes, 1 << 30),
    ),
)


special = SimpleNamespace(erfc=lambda x: computed(np.vectorize(math.erfc, [x.dtype]), (x,), {}))


def get_default_memory_pool():
    return SimpleNamespace(
        free_bytes=lambda: 0, used_bytes=state.used_bytes, free_all_blocks=state.pool_is_full.clear
    )


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def from_dlpack(x):
    """A test's foreign array exports one of ours."""
    return x.__dlpack__()


def asnumpy(array):
    return array.get() if isinstance(array, ndarray) else np.asarray(array)


def __getattr__(name):
    """The rest of CuPy's namespace, where NumPy has the same."""
    if name.startswith("_"):
        raise AttributeError(name)
    real, ours = getattr(real_cupy(), name), getattr(np, name)
    if isinstance(ours, type | np.ufunc) or not callable(ours):
        return ours
    converts = name in ("array", "asarray")

    def function(*arguments, **options):
        require_accepts(real, name, arguments, options)
        state.counts["upload"] += converts and not isinstance(arguments[0], ndarray)
        return computed(ours, arguments, options, takes_host_arrays=converts)

    return function
