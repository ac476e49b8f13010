"""How far float32 products, convolutions and attention may round their operands."""

from __future__ import annotations

from typing import Literal

from deeplayer.backend import threads

type Precision = Literal["float32", "tf32", "bfloat16"]

_allowed = {"tf32": False, "bfloat16": False}


def allow_tf32(allowed: bool = True) -> None:
    """Let float32 products and convolutions on the GPU round their operands to TF32's 10 bits.

    That uses the tensor cores of Ampere and later cards, and leaves errors near 1 in 1,000. It is
    off until this is called, and the CPU takes no notice.

    >>> import deeplayer as dl
    >>> dl.allow_tf32(False)
    """
    _set_allowed("tf32", allowed)


def allow_bfloat16(allowed: bool = True) -> None:
    """Let float32 products, convolutions and attention round their operands to bfloat16's 7 bits.

    Their temporaries may be stored so too, which leaves errors near 1 in 100. Sums, weights,
    optimizer state and every array that you see stay float32. It is off until this is called, and
    takes effect on the tensor cores of Ampere and later cards, and on processors with bfloat16 dot
    products.

    >>> import deeplayer as dl
    >>> dl.allow_bfloat16(False)
    """
    _set_allowed("bfloat16", allowed)


def get_precision() -> Precision:
    """The lowest precision that is allowed. Plans are discarded when it changes."""
    return "bfloat16" if _allowed["bfloat16"] else "tf32" if _allowed["tf32"] else "float32"


def _set_allowed(name: str, allowed: bool) -> None:
    previous = get_precision()
    _allowed[name] = bool(allowed)
    if get_precision() != previous:
        threads.discard_plans()
