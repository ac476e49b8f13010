"""Element-wise formulas, written once as NumPy expressions and compiled to vector loops.

A formula is a plain function of arrays that uses operators, NumPy's element-wise functions and
`np.where`. Run on arrays it is its own reference. It is compiled again when a value that it refers
to changes, so pass whatever changes often as an operand.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from deeplayer.backend.arrays import Array, Shape
from deeplayer.backend.errors import BMLSError
from deeplayer.compiler.dispatch import kernel
from deeplayer.compiler.ir.expressions import Formula, unchanged
from deeplayer.compiler.ir.formula import trace_formula
from deeplayer.compiler.ir.inputs import as_array, float_type
from deeplayer.compiler.ir.primitives import elementwise as primitives
from deeplayer.compiler.ir.primitives.elementwise import as_computed
from deeplayer.compiler.ir.primitives.elementwise import positions as positions
from deeplayer.compiler.ir.recording import is_tracing
from deeplayer.compiler.ir.tracer import Tracer


@kernel
def elementwise(
    formula: Formula, *operands: ArrayLike, dtype: DTypeLike | None = None, out: Array | None = None
) -> Any:
    """`formula(*operands)` in one pass, with broadcasting. A tuple of results gives a tuple.

    Floats are float64 if an operand with an axis is, and float32 otherwise. Integer operands stay
    integers until they meet a float. The results are floats, or `dtype`.

    >>> import numpy as np
    >>> from deeplayer import kernels
    >>> kernels.elementwise(lambda x, y: np.maximum(x, y) + 1, [1.0, 5.0], 3)
    array([4., 6.])
    """
    arrays = arrays_of(operands)
    real = float_type(*arrays)
    result = real if dtype is None else np.dtype(dtype)
    real = result if result == np.float64 else real
    formula, several, count = prepare_formula(formula, arrays, real)
    results = primitives.evaluate(formula, arrays, broadcast_shape(arrays), real, [result] * count)
    return tuple(results) if several else deliver(results[0], out)


@kernel
def update(
    formula: Formula, targets: Sequence[Array], *operands: ArrayLike, rows: Array | None = None
) -> tuple[Array, ...]:
    """`*targets, *extra = formula(*targets, *operands)`, in place. Returns the extra results.

    With `rows`, which must be distinct, only those rows of the targets take part, and the operands
    have one row for each. A row number out of range is skipped, and its extra results are
    undefined.

    >>> import numpy as np
    >>> from deeplayer import kernels
    >>> average = np.zeros(2)
    >>> _ = kernels.update(lambda a, x: 0.5 * a + 0.5 * x, [average], [2.0, 4.0])
    >>> average
    array([1., 2.])
    """
    targets, arrays = arrays_of(targets), arrays_of(operands)
    shapes = {target.shape for target in targets}
    if len(shapes) != 1:
        raise BMLSError(
            f"the arrays to update must have one shape, got {[t.shape for t in targets]}"
        )
    [shape] = shapes
    shape = shape if rows is None else (len(rows), *shape[1:])
    if broadcast_shape([*arrays, np.broadcast_to(0, shape)]) != shape:
        raise BMLSError(f"cannot update shape {shape} from shapes {[x.shape for x in arrays]}")
    real = float_type(*targets)
    formula, _, count = prepare_formula(formula, [*targets, *arrays], real)
    if count < len(targets):
        raise BMLSError(f"the formula gives {count} results for {len(targets)} arrays to update")
    return tuple(primitives.update(formula, targets, arrays, real, rows, count - len(targets)))


@kernel
def assign(target: Array, source: ArrayLike) -> None:
    """`target[...] = source`, with broadcasting."""
    [values] = arrays_of([source])
    if broadcast_shape([target, values]) != target.shape:
        raise BMLSError(f"cannot write shape {values.shape} into shape {target.shape}")
    primitives.assign(target, values)


@kernel
def copy(x: Array, dtype: DTypeLike | None = None) -> Array:
    """A copy of `x` in the same layout, as `dtype` if that is given."""
    return primitives.copy(x, None, x.dtype if dtype is None else np.dtype(dtype))


def convert(x: Any, dtype: np.dtype[Any]) -> Array:
    """`x` as an array of `dtype`: itself, if it is one."""
    array = as_array(x)
    return array if array.dtype == dtype else copy(array, dtype)


def floats(*operands: Any) -> list[Array]:
    """The operands as arrays of one float type. `None` stays `None`."""
    arrays = [None if x is None else as_array(x) for x in operands]
    real = float_type(*arrays)
    return [x if x is None else convert(x, real) for x in arrays]  # type: ignore[misc]


def number(x: Array) -> float:
    """A scalar result as a Python float, unless it is being traced and has no value yet."""
    return x if isinstance(x, Tracer) else float(x)


def deliver(result: Array, out: Array | None) -> Array:
    """How a kernel ends: with its result, written into `out` if the caller gave one."""
    if out is None:
        return result
    if (out.shape, out.dtype) != (result.shape, result.dtype):
        raise BMLSError(
            f"out must have shape {result.shape} and dtype {result.dtype}, "
            f"got {out.shape} and {out.dtype}"
        )
    primitives.assign(out, result)
    return out


def arrays_of(operands: Sequence[Any]) -> list[Array]:
    return [as_array(operand) for operand in operands]


def broadcast_shape(arrays: Sequence[Array]) -> Shape:
    try:
        return np.broadcast_shapes(*(x.shape for x in arrays))
    except ValueError:
        shapes = " and ".join(str(x.shape) for x in arrays)
        raise BMLSError(f"shapes {shapes} do not broadcast") from None


def prepare_formula(
    formula: Formula, operands: Sequence[Array], real: np.dtype[Any]
) -> tuple[Formula, bool, int]:
    """The formula for a primitive, whether it returns a tuple, and its number of results.

    A trace gets its instructions as they are now, so that no cache depends on its identity.
    """
    if formula is unchanged and len(operands) == 1:
        return formula, False, 1
    if is_tracing():
        traced = trace_formula(formula, [x.dtype for x in operands], real, fusible=False)
        return traced, traced.returns_tuple, len(traced.results)
    with np.errstate(all="ignore"):
        results = formula(*as_computed([np.ones(1, x.dtype) for x in operands], real))
    return (formula, True, len(results)) if isinstance(results, tuple) else (formula, False, 1)
