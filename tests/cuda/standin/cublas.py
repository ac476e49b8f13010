"""Stands for the cuBLAS library: column-major, and called through C prototypes."""

import ctypes
import functools
from types import SimpleNamespace

import numpy as np

from tests.cuda.standin import state
from tests.cuda.standin.host import Fault
from tests.cuda.standin.operands import BFLOAT16, Operand, overwrite_workspace

_HANDLE = 0xC0FFEE
DATA_TYPES = {0: np.dtype(np.float32), 1: np.dtype(np.float64), 14: BFLOAT16}
# From the manual's table: the compute type, and the types of A and of C.
_SUPPORTED_TYPES = {(68, 0, 0), (68, 14, 0), (68, 14, 14), (77, 0, 0), (70, 1, 1)}
handle = SimpleNamespace(stream=0, workspace=None, math=0)


class Function:
    """Python's arguments become what C would see, by the `argtypes` that the caller has set."""

    argtypes = restype = None

    def __init__(self, body):
        self._body = body

    def __call__(self, *arguments):
        if len(arguments) != len(self.argtypes):
            raise Fault(f"cuBLAS got {len(arguments)} arguments for {len(self.argtypes)}")
        seen = []
        ctypes.CFUNCTYPE(None, *self.argtypes)(lambda *given: seen.extend(given))(*arguments)
        return self._body(*[value or 0 for value in seen]) or 0


def _create(place):
    state.refuse_under_capture("making a cuBLAS handle")
    if state.pool_is_full.is_set():
        return 3  # CUBLAS_STATUS_ALLOC_FAILED
    ctypes.c_void_p.from_address(place).value = _HANDLE
    return 0


def _set(name, given, value):
    if given != _HANDLE:
        raise Fault("this is not the cuBLAS handle")
    setattr(handle, name, value)


def _set_stream(given, stream):
    _set("stream", given, stream)
    handle.workspace = None


def _set_workspace(given, address, size):
    if address % 256:
        raise Fault("the workspace must be aligned to 256 bytes")
    _set("workspace", given, (address, size))


def _view_stack(name, address, data_type, leading, stride, rows, columns, count):
    """The matrices, each column-major with `leading` between its columns."""
    if leading < max(1, rows) or stride < 0 or address % DATA_TYPES[data_type].itemsize:
        raise Fault(f"{name} has {rows} rows, leading dimension {leading} and stride {stride}")
    return Operand(
        name, address, DATA_TYPES[data_type], (count, rows, columns), (stride, 1, leading)
    )


def _multiply(given, turn_a, turn_b, m, n, k, alpha, *rest):
    a, b, beta, c, (count, compute_type, algorithm) = (
        rest[:4],
        rest[4:8],
        rest[8],
        rest[9:13],
        rest[13:],
    )
    if given != _HANDLE or {turn_a, turn_b} - {0, 1} or min(m, n, k, count) < 1 or algorithm != -1:
        raise Fault("cuBLAS got a bad handle, operation, size or algorithm")
    if (compute_type, a[1], c[1]) not in _SUPPORTED_TYPES or a[1] != b[1]:
        raise Fault(f"cuBLAS has no compute type {compute_type} for types {a[1], b[1], c[1]}")
    if handle.stream != state.get_current_stream().ptr:
        raise Fault("cuBLAS is on another stream than the kernels around it")
    if handle.workspace is None:
        state.refuse_under_capture("cuBLAS's allocation of a workspace")
    if count > 1 and c[3] < (n - 1) * c[2] + m:
        raise Fault("the results of a batch overlap")
    left = _view_stack("A", *a, *((k, m) if turn_a else (m, k)), count)
    right = _view_stack("B", *b, *((n, k) if turn_b else (k, n)), count)
    target, workspace = _view_stack("C", *c, m, n, count), handle.workspace
    real = np.dtype(np.float64 if compute_type == 70 else np.float32)
    alpha, beta = (np.frombuffer(ctypes.string_at(x, real.itemsize), real) for x in (alpha, beta))

    def step():
        if workspace:
            overwrite_workspace(*workspace)
        if any(np.may_share_memory(target.view(), x.view()) for x in (left, right)):
            raise Fault("C overlaps an operand")
        x, y = (each.read(tf32=compute_type == 77) for each in (left, right))
        with np.errstate(all="ignore"):
            product = alpha * ((x.mT if turn_a else x) @ (y.mT if turn_b else y))
            target.write(product + beta * target.read() if beta else product)

    state.submit("product", step)


def library():
    bodies = {
        "cublasCreate_v2": _create,
        "cublasSetStream_v2": _set_stream,
        "cublasSetWorkspace_v2": _set_workspace,
        "cublasSetMathMode": functools.partial(_set, "math"),
        "cublasGemmStridedBatchedEx": _multiply,
    }
    return SimpleNamespace(**{name: Function(body) for name, body in bodies.items()})
