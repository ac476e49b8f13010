"""`Window`: the geometry that convolutions and pooling share, validated once."""

from __future__ import annotations

from typing import Any, NamedTuple

from deeplayer.backend.arrays import Shape
from deeplayer.backend.errors import BMLSError
from deeplayer.backend.validation import whole_number

type Pair = int | tuple[int, int]
type Padding = int | tuple[Pair, Pair]


class Axis(NamedTuple):
    """A window along the height or the width.

    Tap t of output p reads p·stride + t·dilation − before.
    """

    kernel: int
    stride: int
    before: int
    after: int
    dilation: int

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def outputs(self, size: int) -> int:
        return (size + self.before + self.after - self.reach) // self.stride + 1


class Window(NamedTuple):
    height: Axis
    width: Axis

    @staticmethod
    def of(kernel: Pair, stride: Pair, hpad: Pair, wpad: Pair, dilation: Pair = 1) -> Window:
        kernels, strides = pair(kernel, "kernel", 1), pair(stride, "stride", 1)
        pads = pair(hpad, "padding", 0), pair(wpad, "padding", 0)
        dilations = pair(dilation, "dilation", 1)
        return Window(*(Axis(kernels[i], strides[i], *pads[i], dilations[i]) for i in (0, 1)))

    @staticmethod
    def for_pooling(kernel: Pair, stride: Pair, hpad: Pair, wpad: Pair) -> Window:
        window = Window.of(kernel, stride, hpad, wpad)
        if any(max(axis.before, axis.after) >= axis.kernel for axis in window):
            raise BMLSError(
                f"padding {window.padding} must be smaller than the kernel {window.kernel}, "
                "or a window would hold nothing but padding"
            )
        return window

    @property
    def kernel(self) -> tuple[int, int]:
        return self.height.kernel, self.width.kernel

    @property
    def padding(self) -> tuple[tuple[int, int], tuple[int, int]]:
        return (self.height.before, self.height.after), (self.width.before, self.width.after)

    def outputs(self, shape: Shape) -> tuple[int, int]:
        """The output's height and width for images of `shape`."""
        if len(shape) != 4:
            raise BMLSError(
                f"images have 4 axes (batch, channels, height, width), got shape {shape}"
            )
        height, width = self.height.outputs(shape[2]), self.width.outputs(shape[3])
        if min(height, width, *shape[2:]) < 1:
            raise BMLSError(
                f"a window that spans {(self.height.reach, self.width.reach)} does not fit images "
                f"of size {shape[2:]} with padding {self.padding}"
            )
        return height, width


def _unpack_pair(value: Any, name: str) -> tuple[Any, Any]:
    if not (isinstance(value, tuple | list) or getattr(value, "shape", None)):
        return value, value
    if len(value) != 2:
        raise BMLSError(f"{name} is one number or two, got {value!r}")
    return value[0], value[1]


def pair(value: Pair, name: str, least: int) -> tuple[int, int]:
    first, second = _unpack_pair(value, name)
    return whole_number(first, name, least), whole_number(second, name, least)


def sides(padding: Padding) -> tuple[tuple[int, int], tuple[int, int]]:
    """`p`, `(h, w)` or `((top, bottom), (left, right))`, in the last form."""
    height, width = _unpack_pair(padding, "padding")
    return pair(height, "padding", 0), pair(width, "padding", 0)
