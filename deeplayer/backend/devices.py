"""Where an array lives: NumPy's are on "cpu", and CuPy's are on "cuda"."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import DTypeLike

from deeplayer.backend.arrays import Array, Bundle, Shape, aligned_copy, aligned_zeros
from deeplayer_protocols import map_leaves

_DLPACK_CUDA = 2  # kDLCUDA


class DeviceError(ValueError):
    """There is no usable GPU, or arrays that must work together are on different devices."""


def two_devices(shape: Shape) -> DeviceError:
    return DeviceError(
        f"an array of shape {shape} is on the CPU, and others are on the GPU; move the model with "
        "dl.to(model, device=...) and the data with dl.to_device(x, ...), both to 'cuda' or 'cpu'"
    )


def cupy() -> Any:
    """CuPy, once it is known to have a GPU to work with."""
    try:
        import cupy as module
    except ImportError as error:
        raise DeviceError(
            "the GPU needs CuPy: in deeplayer's clone, pip install '.[cuda13]', or '.[cuda12]' if "
            f"nvidia-smi shows CUDA 12 ({error})"
        ) from error
    try:
        module.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise DeviceError(
            f"CuPy finds no GPU ({error}); check that nvidia-smi lists one, and that its CUDA "
            "version is no older than CuPy's: the extras are cuda12 and cuda13"
        ) from error
    return module


def has_gpu() -> bool:
    """Whether CuPy is installed and finds a GPU.

    >>> import deeplayer as dl
    >>> device = "cuda" if dl.has_gpu() else "cpu"
    """
    try:
        cupy()
    except DeviceError:
        return False
    return True


def on_gpu(x: object) -> bool:
    """Whether `x` is a CuPy array. Nobody can have one before CuPy is imported."""
    return isinstance(x, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_array(x: object) -> bool:
    return isinstance(x, ndarray) or on_gpu(x)


def device_of(x: object) -> str:
    """The device of an array, or of a `Parameter`. Plain numbers are on "cpu"."""
    return "cuda" if on_gpu(x) or getattr(x, "device", None) == "cuda" else "cpu"


def array_module(*arrays: object) -> Any:
    """`cupy` if one of the arrays is on the GPU, and otherwise `numpy`.

    >>> import deeplayer as dl, numpy as np
    >>> x = np.ones(3)
    >>> dl.array_module(x).zeros(x.shape)
    array([0., 0., 0.])
    """
    return sys.modules["cupy"] if any(device_of(x) == "cuda" for x in arrays) else np


def parse_device(device: object) -> str:
    if device == "cuda":
        cupy()
    elif device != "cpu":
        raise DeviceError(
            f"the device is 'cpu' or 'cuda', got {device!r}; to choose among several GPUs, set "
            "CUDA_VISIBLE_DEVICES"
        )
    return str(device)


def to_device[T](value: T, device: str) -> T:
    """An array, or any nesting of arrays, on "cpu" or "cuda". Those already there are not copied.

    Another library's array, such as a PyTorch tensor, is taken through DLPack.

    >>> import deeplayer as dl, numpy as np
    >>> dl.to_device({"x": np.ones(2)}, "cpu")
    {'x': array([1., 1.])}
    """
    if type(value) is ndarray and device == "cpu":
        return value
    device = parse_device(device)

    def moved(leaf: Any) -> Any:
        if isinstance(leaf, Bundle):
            bundle = object.__new__(type(leaf))
            vars(bundle).update(map_leaves(moved, vars(leaf)))
            return bundle
        if not is_array(leaf) and hasattr(leaf, "__dlpack__"):
            leaf = _import_foreign(leaf) if device == "cuda" or is_foreign_gpu_array(leaf) else leaf
        if not is_array(leaf) or device_of(leaf) == device:
            return leaf
        return leaf.get() if device == "cpu" else _upload(leaf)

    result: T = map_leaves(moved, value)
    return result


def to_host[T](value: T) -> T:
    return to_device(value, "cpu")


def move_to_same_device[T](value: T, other: object) -> T:
    """`value` on the device of the array `other`."""
    return to_device(value, device_of(other))


def is_foreign_gpu_array(x: Any) -> bool:
    return not on_gpu(x) and hasattr(x, "__dlpack__") and x.__dlpack_device__()[0] == _DLPACK_CUDA


def _import_foreign(x: Any) -> Any:
    library = cupy() if is_foreign_gpu_array(x) else np
    try:
        return library.from_dlpack(x)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        kind = f"{type(x).__module__}.{type(x).__name__}"
        raise DeviceError(f"a {kind} cannot be taken through DLPack: {error}") from error


def _upload(array: Array) -> Any:
    if array.dtype.kind not in "biuf" or np.ma.is_masked(array):
        raise DeviceError(f"only plain real numbers can go to the GPU, got dtype {array.dtype}")
    dtype = np.float64 if array.dtype.itemsize > 8 else array.dtype.newbyteorder("=")
    return cupy().asarray(np.asarray(array, dtype, order="C"))


def zeros_like(like: Any, shape: Shape | None = None, dtype: DTypeLike | None = None) -> Array:
    """Zeros for persistent state, on the device of `like`, which may be being traced."""
    shape, dtype = like.shape if shape is None else shape, like.dtype if dtype is None else dtype
    zeros = cupy().zeros if device_of(like) == "cuda" else aligned_zeros
    result: Array = zeros(shape, dtype)
    return result


def create_persistent_copy(array: Any, dtype: DTypeLike, device: str) -> Array:
    """A row-major copy on `device`, for weights or state."""
    if device == "cpu":
        return aligned_copy(to_host(array), dtype)
    result: Array = to_device(array, device).astype(dtype, order="C")
    return result


def migrate_state(state: dict[str, Array], name: str, like: Any, dtype: DTypeLike) -> Array:
    """`state[name]`, moved first if its model has moved to another device or dtype."""
    if (state[name].dtype, device_of(state[name])) != (dtype, device_of(like)):
        state[name] = create_persistent_copy(state[name], dtype, device_of(like))
    return state[name]


def overwrite(target: Array, values: Any) -> None:
    """`target[...] = values`, whichever devices they are on."""
    target[...] = move_to_same_device(values if is_array(values) else np.asarray(values), target)
