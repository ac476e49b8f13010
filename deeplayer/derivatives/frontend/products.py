"""Products. Each is reduced to matrix multiplications by `_contract`."""

from __future__ import annotations

import math
import string
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from deeplayer.derivatives.arrays.dtypes import FLOAT64, get_common_dtype
from deeplayer.derivatives.arrays.operations import (
    as_operand,
    cast,
    lift_all,
    multiply_matrices,
)
from deeplayer.derivatives.frontend.registry import implements

type Labels = list[Hashable]


def _promote(*arrays: Any) -> list[Any]:
    operands = [as_operand(x) for x in arrays]
    return lift_all(operands, [get_common_dtype(operands)] * len(operands))


@implements(np.matmul, np.linalg.matmul)
def _matmul(a: Any, b: Any) -> Any:
    a, b = _promote(a, b)
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(
            f"matmul: shapes {a.shape} and {b.shape} are not (..., n, k) and (..., k, m)"
        )
    if b.ndim == 1:
        return _matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return _matmul(a[None], b)[..., 0, :]
    if b.ndim == 2 < a.ndim:  # One tall product, here and in the gradient of `b`.
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return _matmul(rows, b).reshape(*a.shape[:-1], b.shape[1])
    if a.ndim == 2 < b.ndim and b.shape[-1] == 1:
        return _matmul(b.mT, a.T).mT
    real = a.dtype if a.dtype.kind == "f" else FLOAT64
    return cast(_multiply_stacks(cast(a, real), cast(b, real)), a.dtype)


def _multiply_stacks(a: Any, b: Any) -> Any:
    """Where no element of a stack of matrices is used twice, a sum of element-wise products is as
    fast as tiles. It takes the whole stack in one loop, and fuses with its operands."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if batch and b.shape[-1] == 1 and a.shape[:-2] == batch:
        return (a * b.mT).sum(-1, keepdims=True)
    if batch and a.shape[-2] == 1 and b.shape[:-2] == batch:
        return (a.mT * b).sum(-2, keepdims=True)
    return multiply_matrices(a, b, None)


def _arrange(x: Any, labels: Labels, *groups: Labels) -> Any:
    """`x` with one axis for each group of labels."""
    sizes = dict(zip(labels, x.shape, strict=True))
    x = x.transpose([labels.index(label) for group in groups for label in group])
    return x.reshape([math.prod(sizes[label] for label in group) for group in groups])


def _contract(
    a: Any, left: Labels, b: Any, right: Labels, kept: set[Hashable]
) -> tuple[Any, Labels]:
    """The product of two labelled arrays, summed over the shared labels that are not `kept`."""
    sizes = dict(zip([*left, *right], a.shape + b.shape, strict=True))
    shared = [label for label in left if label in right]
    batch, summed = ([x for x in shared if (x in kept) is flag] for flag in (True, False))
    rows, columns = ([x for x in labels if x not in shared] for labels in (left, right))
    stacked = [[label] for label in batch]
    a = _arrange(a, left, *stacked, rows, summed)
    b = _arrange(b, right, *stacked, summed, columns)
    result = a @ b if summed else a * b
    labels = [*batch, *rows, *columns]
    return result.reshape([sizes[label] for label in labels]), labels


def _parse_subscripts(subscripts: str, arrays: Sequence[Any]) -> tuple[list[Labels], Labels]:
    """Each operand's labels and the result's. The axes of an ellipsis are −n to −1."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")

    def expand(term: str, ndim: int) -> Labels:
        before, ellipsis, after = term.partition("...")
        return [*before, *range(len(before + after) - ndim if ellipsis else 0, 0), *after]

    terms = [expand(term, x.ndim) for term, x in zip(inputs.split(","), arrays, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    extra = len({label for term in terms for label in term if isinstance(label, int)})
    return terms, expand(output, len(output.replace("...", "")) + extra)


def _format_sublists(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """`einsum(a, [0, 1], b, [1], [0])` in the form with subscripts."""
    letters = string.ascii_uppercase + string.ascii_lowercase

    def format_term(labels: Any) -> str:
        return "".join("..." if label is ... else letters[label] for label in labels)

    output = "->" + format_term(arguments[-1]) if len(arguments) % 2 else ""
    return ",".join(map(format_term, arguments[1::2])) + output, *arguments[:-1:2]


@implements(np.einsum)
def _einsum(*arguments: Any, optimize: Any = False) -> Any:
    subscripts, *operands = (
        arguments if isinstance(arguments[0], str) else _format_sublists(arguments)
    )
    arrays = _promote(*operands)
    np.einsum(subscripts, *(np.ones((1,) * x.ndim) for x in arrays))  # Validates the subscripts.
    terms, output = _parse_subscripts(subscripts, arrays)
    sizes: dict[Hashable, int] = {}
    for x, labels in zip(arrays, terms, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            if len({1, size, sizes.get(label, 1)}) > 2:
                raise ValueError(
                    f"einsum {subscripts!r}: operands with shapes {[x.shape for x in arrays]} "
                    f"could not be broadcast together along {label!r}"
                )
            sizes[label] = sizes.get(label, 1) if size == 1 else size

    def simplify(x: Any, labels: Labels, kept: set[Hashable]) -> tuple[Any, Labels]:
        """Take diagonals, and sum over the labels that nothing else uses or that broadcast."""
        for label in dict.fromkeys(labels):
            while len(axes := [i for i, other in enumerate(labels) if other == label]) > 1:
                x = np.diagonal(x, 0, *axes[:2])
                labels = [other for i, other in enumerate(labels) if i not in axes[:2]] + [label]
        axes = [i for i, k in enumerate(labels) if k not in kept or x.shape[i] != sizes[k]]
        remaining = [label for i, label in enumerate(labels) if i not in axes]
        return x.sum(tuple(axes), x.dtype) if axes else x, remaining

    def get_kept(*excluded: int) -> set[Hashable]:
        return {*output, *(k for i, (_, ks) in enumerate(pending) if i not in excluded for k in ks)}

    def count_elements(pair: tuple[int, int]) -> int:
        labels = {*pending[pair[0]][1], *pending[pair[1]][1]} & get_kept(*pair)
        return math.prod(sizes[label] for label in labels)

    pending = list(zip(arrays, terms, strict=True))
    for _ in range(2):  # Dropping a broadcast axis may leave its label to one operand.
        pending = [simplify(*operand, get_kept(i)) for i, operand in enumerate(pending)]
    while len(pending) > 1:  # Greedily, the pair with the smallest product.
        i, j = min(((i, j) for j in range(len(pending)) for i in range(j)), key=count_elements)
        pending[i] = _contract(*pending[i], *pending[j], get_kept(i, j))
        del pending[j]
    result, labels = pending[0]
    return result.transpose([labels.index(label) for label in output])


@implements(np.tensordot, np.linalg.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = _promote(a, b)
    first, second = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    first, second = normalize_axis_tuple(first, a.ndim), normalize_axis_tuple(second, b.ndim)
    if [a.shape[axis] for axis in first] != [b.shape[axis] for axis in second]:
        raise ValueError(
            f"shapes {a.shape} and {b.shape} not aligned for a sum over axes {first} and {second}"
        )
    right: Labels = [first[second.index(i)] if i in second else a.ndim + i for i in range(b.ndim)]
    return _contract(a, list(range(a.ndim)), b, right, set())[0]


@implements(np.dot, method="dot")
def _dot(a: Any, b: Any) -> Any:
    return _tensordot(a, b, (-1, -min(np.ndim(b), 2)) if np.ndim(a) and np.ndim(b) else 0)


@implements(np.inner)
def _inner(a: Any, b: Any) -> Any:
    return _tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0)


@implements(np.kron)
def _kron(a: Any, b: Any) -> Any:
    ndim = max(np.ndim(a), np.ndim(b))
    left, right = ((1,) * (ndim - np.ndim(x)) + np.shape(x) for x in (a, b))
    a = np.reshape(a, [n for size in left for n in (size, 1)])
    b = np.reshape(b, [n for size in right for n in (1, size)])
    return (a * b).reshape([m * n for m, n in zip(left, right, strict=True)])


@implements(np.cross, np.linalg.cross)
def _cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    (a0, a1, a2), (b0, b1, b2) = (np.moveaxis(x, axis, 0) for x in _promote(a, b))
    return np.stack([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0], axis)


implements(np.outer, np.linalg.outer)(lambda a, b: np.ravel(a)[:, None] * np.ravel(b))
implements(np.vdot)(lambda a, b: _dot(np.ravel(a), np.ravel(b)))
implements(np.vecdot, np.linalg.vecdot)(lambda a, b: _einsum("...i,...i", a, b))
implements(np.matvec)(lambda a, b: _einsum("...ij,...j->...i", a, b))
implements(np.vecmat)(lambda a, b: _einsum("...i,...ij->...j", a, b))
