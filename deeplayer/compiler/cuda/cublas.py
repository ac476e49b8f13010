"""The few functions of cuBLAS that are used, on a handle of our own.

CuPy's products refuse to be captured in a graph. These are called through ctypes, so that nothing
beyond CuPy and its CUDA libraries need be installed.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from typing import Any

import numpy as np

from deeplayer.backend.devices import DeviceError
from deeplayer.compiler.buffers.copies import laid_out
from deeplayer.compiler.buffers.graph import graph
from deeplayer.compiler.buffers.symbol import Symbol
from deeplayer.compiler.cuda.gpu import gpu
from deeplayer.compiler.cuda.library import LibraryCall, UnsupportedError, create_workspace

PLAIN, TRANSPOSED = 0, 1  # cublasOperation_t
FULL_PRECISION_SUMS = 16  # cublasMath_t
DEFAULT_ALGORITHM = -1  # cublasGemmAlgo_t
# By precision: the cudaDataType of the matrices, and the cublasComputeType_t.
TYPES = {"float64": (1, 70), "float32": (0, 68), "tf32": (0, 77), "bfloat16": (14, 68)}
# cuBLAS's manual asks for 32 MiB on Hopper. Most of that is for partial sums of the result, so a
# call gets room for one of those for every so many terms.
_SMALLEST_WORKSPACE, _LARGEST_WORKSPACE, _PARTIAL_SUM_TERMS = 4 << 20, 32 << 20, 256
_LARGEST_INT = 2**31 - 1

_MATRIX = (c_void_p, c_int, c_int, c_longlong)
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cublasCreate_v2": (c_void_p,),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasSetMathMode": (c_void_p, c_int),
    "cublasGemmStridedBatchedEx": (
        *(c_void_p, *[c_int] * 5, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, *[c_int] * 3),
    ),
}


def load_library() -> Any:
    from cuda import pathfinder  # It comes with CuPy, which finds its own libraries this way.

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    except pathfinder.DynamicLibNotFoundError as error:
        raise DeviceError(
            "cuBLAS is not installed: in deeplayer's clone, pip install '.[cuda13]' or '.[cuda12]'"
        ) from error


class Cublas:
    def __init__(self) -> None:
        library = load_library()
        self._functions = {name: getattr(library, name) for name in SIGNATURES}
        for name, function in self._functions.items():
            function.argtypes, function.restype = SIGNATURES[name], c_int
        self._handle = c_void_p()
        self._call("cublasCreate_v2", ctypes.byref(self._handle))
        self.call("cublasSetMathMode", FULL_PRECISION_SUMS)

    def call(self, name: str, *arguments: Any) -> None:
        self._call(name, self._handle, *arguments)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            raise RuntimeError(f"{name} failed with cuBLAS status {status}")


@functools.cache
def get_cublas() -> Cublas:
    return gpu().retry_after_freeing(Cublas)


def get_pitch(x: Symbol) -> int | None:
    """The step from row to row, if each row is dense and no two overlap."""
    (rows, columns), (down, along) = x.shape[-2:], x.steps[-2:]
    pitch = down if rows > 1 else columns
    return pitch if (along == 1 or columns == 1) and columns <= pitch <= _LARGEST_INT else None


def record_product(a: Symbol, b: Symbol, c: Symbol) -> None:
    """`c = a @ b` for stacks of matrices. Each matrix of `c` is row-major."""
    count, rows, columns = c.shape
    if max(rows, columns, a.shape[2], count) > _LARGEST_INT:
        raise UnsupportedError(f"shapes {a.shape} and {b.shape} have an axis too long for cuBLAS")
    a, b = (x if get_pitch(x) or get_pitch(x.mT) else laid_out(x, range(3)) for x in (a, b))
    precision = gpu().precision if c.dtype == np.float32 else "float64"
    data_type, compute_type = TYPES[precision]
    scalar = ctypes.c_float if c.dtype == np.float32 else ctypes.c_double
    # A row-major matrix is its own transpose to cuBLAS, which is asked for cᵀ = bᵀ · aᵀ.
    operations = [PLAIN if get_pitch(x) else TRANSPOSED for x in (b, a)]
    layouts = [(data_type, get_pitch(x) or get_pitch(x.mT), x.steps[0]) for x in (a, b, c)]

    def launch(addresses: Sequence[int], workspace: int, workspace_size: int) -> None:
        cublas = get_cublas()
        # Setting the stream resets the workspace. Without one, cuBLAS would allocate.
        cublas.call("cublasSetStream_v2", gpu().cupy.cuda.get_current_stream().ptr)
        cublas.call("cublasSetWorkspace_v2", workspace, workspace_size)
        left, right, result = ((x, *layout) for x, layout in zip(addresses, layouts, strict=True))
        # cuBLAS reads these two during the call, also when it is being captured.
        alpha, beta = ctypes.byref(scalar(1)), ctypes.byref(scalar(0))
        cublas.call(
            "cublasGemmStridedBatchedEx",
            *(*operations, columns, rows, a.shape[2], alpha, *right, *left, beta, *result),
            *(count, compute_type, DEFAULT_ALGORITHM),
        )

    size = c.size * c.dtype.itemsize * (a.shape[2] // _PARTIAL_SUM_TERMS)
    size = min(max(size, _SMALLEST_WORKSPACE), _LARGEST_WORKSPACE)
    rounded = range(3 if precision == "bfloat16" else 0)
    graph().add(LibraryCall(launch, [a, b], [c], create_workspace(size), rounded))
