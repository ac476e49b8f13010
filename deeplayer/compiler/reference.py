"""The reference mode: each primitive runs at once, as plain NumPy or CuPy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array, is_byte_buffer_view
from deeplayer.backend.devices import is_array, on_gpu, to_device, two_devices
from deeplayer.compiler.ir.inputs import check_writable
from deeplayer.compiler.ir.primitive import AnyPrimitive
from deeplayer.compiler.ir.recording import RECORDING
from deeplayer.compiler.ir.structure import flatten_tree, map_arrays


class Reference:
    """Takes the role of a `Trace`, and records nothing."""

    traces = False

    def __init__(self, device: str = "cpu") -> None:
        self.device = device

    def apply(self, primitive: AnyPrimitive, arguments: Sequence[Any]) -> Any:
        with np.errstate(all="ignore"):
            if self.device == "cuda" or any(map(on_gpu, flatten_tree(tuple(arguments))[0])):
                return _run_on_gpu(primitive.reference, arguments)
            return primitive.reference(*arguments)

    def run_kernel(
        self, function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]
    ) -> Any:
        arrays = [v for v in flatten_tree((arguments, options))[0] if is_array(v)]
        if options.get("out") is not None:
            index = [v is options["out"] for v in arrays].index(True)
            check_writable(options["out"], arrays[:index] + arrays[index + 1 :])
        token = RECORDING.set(Reference("cuda") if any(map(on_gpu, arrays)) else self)
        try:
            return function(*arguments, **options)
        finally:
            RECORDING.reset(token)


def _run_on_gpu(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """CuPy takes no NumPy operand, so constants and counters are uploaded, as in a program."""
    uploads: list[tuple[Array, Any]] = []

    def upload(array: Array) -> Any:
        if on_gpu(array):
            return array
        if is_byte_buffer_view(array):
            raise two_devices(array.shape)
        uploads.append((array, to_device(array, "cuda")))
        return uploads[-1][1]

    result = function(*map_arrays(upload, tuple(arguments)))
    changed = [
        (host, now) for host, copy in uploads if (now := copy.get()).tobytes() != host.tobytes()
    ]
    for host, now in changed:
        host[...] = now
    return to_device(result, "cuda")


@contextmanager
def reference() -> Iterator[None]:
    """Run every kernel in the block as plain NumPy, one at a time, with nothing fused or replayed.

    >>> from deeplayer import kernels
    >>> with kernels.reference():
    ...     kernels.matmul([[1.0, 2.0]], [[3.0], [4.0]])
    array([[11.]])
    """
    token = RECORDING.set(Reference())
    try:
        yield
    finally:
        RECORDING.reset(token)
