"""The padding that convolutions and pools take by name."""

from __future__ import annotations

from typing import Any, Literal

from deeplayer.compiler.ir.window import Pair, Window
from deeplayer_protocols import LayerError

type PaddingName = Literal["same", "valid"]


def resolve_padding(padding: Any, kernel: Pair, stride: Pair, dilation: Pair = 1) -> Any:
    """A name as ((top, bottom), (left, right)), or any other `padding` unchanged.

    "same" keeps the size, with the odd element at the end. "valid" is no padding.
    """
    if not isinstance(padding, str):
        return padding
    if padding == "valid":
        return (0, 0), (0, 0)
    if padding != "same":
        raise LayerError(f"padding must be 'same', 'valid' or numbers, got {padding!r}")
    window = Window.of(kernel, stride, 0, 0, dilation)
    if any(axis.stride != 1 for axis in window):
        raise LayerError(f"padding='same' needs stride=1, got stride={stride}; give numbers")
    return tuple(((axis.reach - 1) // 2, axis.reach // 2) for axis in window)


def resolve_padding_1d(padding: Any, kernel: int, stride: int, dilation: int = 1) -> Any:
    """A name as (before, after), or any other `padding` unchanged."""
    resolved = resolve_padding(padding, kernel, stride, dilation)
    return resolved[1] if isinstance(padding, str) else padding
