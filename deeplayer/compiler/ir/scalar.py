"""The scalar operations that a formula may use, and the rules for their types.

`Expression` gives them NumPy's syntax. Each subclass is one consumer: the recorder in `formula.py`,
and the printers for LLVM and CUDA C.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from deeplayer.backend.errors import BMLSError
from deeplayer.compiler.ir.decompositions import DECOMPOSITIONS, Function, erfc

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

BITWISE: set[Function] = {
    np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.left_shift, np.right_shift,
}  # fmt: skip
ARITHMETIC = BITWISE | {np.add, np.subtract, np.multiply, np.floor_divide, np.remainder}
COMPARISONS: set[Function] = {
    np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal,
}  # fmt: skip
PREDICATES = COMPARISONS | {
    np.logical_and, np.logical_or, np.logical_xor, np.logical_not, np.isnan, np.isinf, np.isfinite,
}  # fmt: skip
# Functions of floats that the C library has, by their names there.
C_FUNCTIONS: dict[Function, str] = {
    function: function.__name__.replace("arc", "a")
    for function in (
        np.sqrt, np.cbrt, np.floor, np.ceil, np.trunc, np.rint, np.fabs, np.copysign, np.hypot,
        np.fmod, np.exp, np.exp2, np.expm1, np.log, np.log1p, np.log2, np.log10, np.sin, np.cos,
        np.sinh, np.cosh, np.tanh, np.arcsin, np.arccos, np.arctan, np.arctan2, np.arcsinh,
        np.arccosh, np.arctanh, erfc,
    )
}  # fmt: skip
ON_FLOATS: set[Function] = {*C_FUNCTIONS, np.divide, np.tan, np.logaddexp}
_OTHERS: set[Function] = {np.where, np.maximum, np.minimum, np.negative, np.full_like}
# All of NumPy that a formula may use.
FUNCTIONS = sorted(
    _OTHERS.union(ARITHMETIC, PREDICATES, ON_FLOATS - {erfc}, DECOMPOSITIONS),
    key=lambda function: function.__name__,
)
_PROMOTING = ARITHMETIC | COMPARISONS | ON_FLOATS


class Expression(NDArrayOperatorsMixin):
    """One element's number, or `lanes` of them. `code` is the function that it belongs to: it has
    the float type `real`, and `value(x, dtype, lanes)` converts a number or an expression."""

    operations: ClassVar[dict[Function, Function]]
    code: Any
    dtype: np.dtype[Any]
    lanes = 0

    def apply(self, function: Function, *operands: Any, **options: Any) -> Any:
        """Use the target's own rule for `function`, or else its decomposition."""
        rule = self.operations.get(function) or DECOMPOSITIONS.get(function)
        if rule is None:
            raise make_unsupported_error(function)
        if function in _PROMOTING:
            return rule(*promote(*operands, real=function in ON_FLOATS))
        return rule(*operands, **options)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return self.apply(np.clip, self, min, max)

    def __bool__(self) -> bool:
        raise BMLSError("a formula cannot branch on its operands; use np.where, & and |")

    def __float__(self) -> float:
        raise BMLSError("a formula's operands are arrays; use NumPy's functions, not math's")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        options.pop("out", None)  # From `x += y`, which here only rebinds the name.
        if method != "__call__" or options:
            raise BMLSError(f"a formula is element-wise, and calls np.{ufunc.__name__} plainly")
        return self.apply(ufunc, *inputs)

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        return self.apply(function, *inputs, **options)


def make_unsupported_error(function: Function) -> BMLSError:
    known = ", ".join(each.__name__ for each in FUNCTIONS)
    return BMLSError(f"a formula cannot use {function.__name__}; it can use {known}")


def require_number(constant: Any) -> None:
    if type(constant) not in (int, float) and np.ndim(constant):
        raise BMLSError(
            f"a formula cannot hold an array (of shape {np.shape(constant)}); pass it as an operand"
        )


def find_common_dtype(operands: Sequence[Any], real: np.dtype[Any], floats: bool) -> np.dtype[Any]:
    """As in NumPy, a plain number takes the expressions' type. Integers that meet a float constant,
    or a function of `floats`, become `real`."""
    dtypes = [operand.dtype for operand in operands if isinstance(operand, Expression)]
    if candidates := [dtype for dtype in dtypes if dtype.kind == "f"]:
        return max(candidates, key=lambda dtype: dtype.itemsize)
    if floats or any(isinstance(operand, float | np.floating) for operand in operands):
        return real
    if candidates := [dtype for dtype in dtypes if dtype.kind in "iu"]:
        return max(candidates, key=lambda dtype: (dtype.itemsize, dtype.kind))
    return BOOL if all(isinstance(x, Expression | bool | np.bool) for x in operands) else INT64


def promote(*operands: Any, real: bool = False, among: Expression | None = None) -> list[Any]:
    """The operands as expressions of one type, with as many lanes as any of them or `among`."""
    present = [x for x in (*operands, among) if isinstance(x, Expression)]
    code, lanes = present[0].code, max([x.lanes for x in present])
    dtype = find_common_dtype(operands, code.real, real)
    return [code.value(operand, dtype, lanes) for operand in operands]
