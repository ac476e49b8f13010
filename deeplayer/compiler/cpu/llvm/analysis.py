"""What a formula costs, found by printing its code once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from deeplayer.compiler.cpu.llvm.code import Code
from deeplayer.compiler.cpu.llvm.target import lanes_of
from deeplayer.compiler.cpu.llvm.value import Value


@functools.lru_cache(4096)
def count_instructions(
    formula: Callable[..., Any], real: np.dtype[Any], dtypes: tuple[np.dtype[Any], ...]
) -> int:
    """About how many LLVM instructions a formula takes on operands of `dtypes`."""
    code = Code(0, real)
    operands = [
        Value(code, f"%operand{index}.", real if dtype.kind == "f" else dtype, lanes_of(real))
        for index, dtype in enumerate(dtypes)
    ]
    formula(*operands)
    return code.text("formula").count(" = ")
