"""Reductions and cumulative operations."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from deeplayer.derivatives.arrays.dtypes import FLOAT32, FLOAT64, get_float_dtype
from deeplayer.derivatives.arrays.operations import (
    as_operand,
    cast,
    copy_array,
    cumulate,
    lift,
    lift_all,
    reduce_axes,
)
from deeplayer.derivatives.frontend.registry import implements

_FLOAT32_EXACT_COUNT = 2**24


def get_axes(x: Any, axis: Any) -> tuple[int, ...]:
    if axis is None or (not x.ndim and axis in (0, -1)):
        return tuple(range(x.ndim))
    return tuple(sorted(normalize_axis_tuple(axis, x.ndim)))


def _count(x: Any, axis: Any) -> int:
    return math.prod(x.shape[index] for index in get_axes(x, axis))


def _multiply_along(x: Any, axes: tuple[int, ...]) -> Any:
    """A product as a balanced tree, whose derivative is right at zeros."""
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    x = np.moveaxis(x, axes, range(len(axes))).reshape(_count(x, axes), *kept)
    if not len(x):
        return np.ones_like(x, shape=kept)
    while half := len(x) // 2:
        pairs = x[:half] * x[half : 2 * half]
        x = np.concatenate([pairs, x[-1:]]) if len(x) % 2 else pairs
    return copy_array(x[0])


def _reduce(
    ufunc: np.ufunc,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    axes, count = get_axes(a, axis), _count(a, axis)
    if ufunc.identity is None and initial is None and (not count or where is not True):
        ufunc.reduce(np.empty(min(count, 1)), where=np.ones(1, bool) if count else True)  # Raises.
    dtype = np.dtype(dtype or ufunc.reduce(np.zeros(1, a.dtype)).dtype)
    if where is not True:
        a = np.where(where, a, a.dtype.type(initial if ufunc.identity is None else ufunc.identity))
    if ufunc is np.multiply:
        result = _multiply_along(cast(a, dtype), axes)
    elif ufunc is np.logical_and:
        result = ~_reduce(np.logical_or, np.logical_not(a), axes, keepdims=True)
    elif not count and initial is not None:
        result = np.full_like(a, initial, dtype, shape=np.sum(a, axes, keepdims=True).shape)
        initial = None
    else:
        # Integers are reduced in floating point, which is exact up to 2**53.
        terms = cast(a, dtype) if dtype.kind in "bf" or a.dtype.kind == "f" else a
        is_exact = terms.dtype.kind == "b" and count <= _FLOAT32_EXACT_COUNT
        real = dtype if dtype.kind == "f" else FLOAT32 if is_exact else FLOAT64
        combine = np.add if ufunc is np.logical_or else ufunc
        result = cast(reduce_axes(combine, cast(terms, real), axes), dtype)
    if initial is not None:
        result = ufunc(result, dtype.type(initial))
    return result if keepdims else result.squeeze(axes)


_sum = partial(_reduce, np.add)
_FOLDS: list[tuple[str, Any, list[Any]]] = [
    ("sum", np.add, [np.sum]),
    ("prod", np.multiply, [np.prod]),
    ("max", np.maximum, [np.max, np.amax]),
    ("min", np.minimum, [np.min, np.amin]),
    ("any", np.logical_or, [np.any]),
    ("all", np.logical_and, [np.all]),
]
for _name, _ufunc, _functions in _FOLDS:
    implements(*_functions, method=_name)(partial(_reduce, _ufunc))
    implements((_ufunc, "reduce"))(partial(_reduce, _ufunc, axis=0))


@implements(np.mean, method="mean")
def _mean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    total = _sum(a, axis, dtype or get_float_dtype(a), keepdims=keepdims, where=where)
    return total / _count_terms(a, axis, keepdims, where, total.dtype)


def _count_terms(a: Any, axis: Any, keepdims: bool, where: Any, dtype: Any) -> Any:
    """As an array, so that the compiled code does not depend on the number."""
    if where is True:
        return lift(np.array(_count(a, axis), dtype), a)
    return _sum(np.broadcast_to(lift(where, a), a.shape), axis, dtype, keepdims=keepdims)


@implements(np.var, method="var")
def _var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
    correction: float = 0,
) -> Any:
    deviation = a - _mean(a, axis, dtype, keepdims=True, where=where)
    total = _sum(np.square(deviation), axis, dtype, keepdims=keepdims, where=where)
    count = _count_terms(a, axis, keepdims, where, total.dtype)
    return total / (np.maximum(count - ddof - correction, 0) if ddof or correction else count)


@implements(np.std, method="std")
def _std(a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
    return take_root(_var(a, axis, dtype, **options))


def take_root(x: Any, degree: float = 2) -> Any:
    """The root of a sum of powers. Its derivative at zero is the subgradient 0, not NaN."""
    safe = np.where(x == 0, 1, x)
    return np.where(x == 0, 0, np.sqrt(safe) if degree == 2 else safe ** (1 / degree))


def _find_extreme(ufunc: np.ufunc, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    if axis is None:
        index = _find_extreme(ufunc, a.reshape(-1), 0)
        return index.reshape((1,) * a.ndim) if keepdims else index
    axis = normalize_axis_index(axis, a.ndim)
    size = a.shape[axis]
    if not size:
        (np.argmax if ufunc is np.maximum else np.argmin)(np.empty(0))  # Raises.
    real = FLOAT32 if size <= _FLOAT32_EXACT_COUNT and a.dtype != FLOAT64 else FLOAT64
    indices = lift(np.arange(size, dtype=real), a).reshape(size, *[1] * (a.ndim - 1 - axis))
    is_best = (a == _reduce(ufunc, a, axis, keepdims=True)) | (a != a)
    return cast(np.where(is_best, indices, np.inf).min(axis, keepdims=keepdims), np.dtype(np.intp))


implements(np.argmax, method="argmax")(partial(_find_extreme, np.maximum))
implements(np.argmin, method="argmin")(partial(_find_extreme, np.minimum))


def _accumulate(ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None) -> Any:
    a = a.reshape(-1) if axis is None or not a.ndim else a
    a = cast(a, np.dtype(dtype or ufunc.accumulate(np.zeros(1, a.dtype)).dtype))
    return cumulate(ufunc, a, normalize_axis_index(axis or 0, a.ndim))


implements(np.cumsum, method="cumsum")(partial(_accumulate, np.add))
implements(np.cumprod, method="cumprod")(partial(_accumulate, np.multiply))
for _ufunc in (np.add, np.multiply, np.maximum, np.minimum, np.logaddexp):
    implements((_ufunc, "accumulate"))(partial(_accumulate, _ufunc, axis=0))


@implements((np.logaddexp, "reduce"))
def _logsumexp(a: Any, axis: Any = 0, *, keepdims: bool = False) -> Any:
    shift = np.nan_to_num(a.max(axis, keepdims=True, initial=-np.inf), posinf=0, neginf=0)
    result = np.log(np.exp(a - shift).sum(axis, keepdims=True)) + shift
    return result if keepdims else result.squeeze(get_axes(a, axis))


@implements(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return _mean(a, axis, keepdims=keepdims)
    operands = [as_operand(a), as_operand(weights)]
    a, weights = lift_all(operands, [get_float_dtype(*operands)] * 2)
    if weights.shape != a.shape:
        weights = np.reshape(weights, (a.shape[axis], *[1] * (a.ndim - 1 - axis % a.ndim)))
    return _sum(a * weights, axis, keepdims=keepdims) / _sum(
        np.broadcast_to(weights, a.shape), axis, keepdims=keepdims
    )


implements(np.ptp)(lambda a, axis=None, **kw: np.max(a, axis, **kw) - np.min(a, axis, **kw))
implements(np.count_nonzero)(lambda a, axis=None, **kw: np.sum(a != 0, axis, **kw))
