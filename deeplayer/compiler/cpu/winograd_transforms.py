"""The matrices of Winograd's minimal filtering (Lavin and Gray, 2016), and loops that apply them.

Along one axis, the correlation of a patch d with a kernel g is Aᵀ[(G g) ⊙ (Bᵀ d)].
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from deeplayer.compiler.cpu.llvm.instructions import where
from deeplayer.compiler.cpu.llvm.pointer import Pointer
from deeplayer.compiler.cpu.llvm.value import BOOL, Value
from deeplayer.compiler.cpu.routine import Routine

type Matrix = Sequence[Sequence[float]]

# The interpolation points for each patch size, beside infinity. Pairs ±p share their sums. With
# 3/4 and 3/2 the rounding error is half that with 1 and 2, and Aᵀ and Bᵀ are exact in float32.
POINTS = {4: (0, 1, -1), 6: (0, 0.75, -0.75, 1.5, -1.5)}


class Transforms(NamedTuple):
    input: Matrix  # Bᵀ
    kernel: Matrix  # G
    output: Matrix  # Aᵀ


@functools.cache
def build_transforms(patch_size: int, kernel_size: int) -> Transforms:
    """The Toom-Cook matrices that give `patch_size - kernel_size + 1` results."""
    points = POINTS[patch_size]

    def evaluate_powers(count: int) -> Any:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    others = [[other for other in points if other != point] for point in points]
    scales = [math.prod(p - q for q in rest) for p, rest in zip(points, others, strict=True)]
    lagrange = [[*np.poly(rest)[::-1], 0.0] for rest in others]
    return Transforms(
        np.vstack([lagrange, np.poly(points)[::-1]]).tolist(),
        (evaluate_powers(kernel_size) / np.array([*scales, 1])[:, None]).tolist(),
        evaluate_powers(patch_size - kernel_size + 1).T.tolist(),
    )


def multiply_matrix(matrix: Matrix, vectors: Sequence[Value]) -> list[Value]:
    """`matrix @ vectors`, written so that LLVM finds the sums that rows share."""

    def add_terms(terms: Sequence[tuple[float, Any]]) -> Any:
        ordered = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
        return functools.reduce(operator.add, [x if c == 1 else c * x for c, x in ordered])

    def multiply_row(row: Sequence[float]) -> Any:
        terms: list[tuple[float, Any]] = list(zip(row, vectors, strict=True))
        if any(other != row and np.array_equal(np.abs(other), np.abs(row)) for other in matrix):
            # The rows of ±p are the sum and the difference of their even and odd terms.
            sign = math.copysign(1, next(c for c in row[1::2] if c))
            even, odd = add_terms(terms[::2]), add_terms([(sign * c, x) for c, x in terms[1::2]])
            return even + odd if sign > 0 else even - odd
        for index in range(1, len(row) - 1, 2):  # And so are the columns of ±p.
            (a, x), (b, y) = terms[index : index + 2]
            if a and abs(a) == abs(b):
                terms[index : index + 2] = (a, x + y if a == b else x - y), (0, None)
        return add_terms(terms)

    return [multiply_row(row) for row in matrix]


def transform_runs(
    code: Routine,
    matrix: Matrix,
    length: Value,
    sources: Sequence[Pointer],
    targets: Sequence[Pointer],
    is_inside: Sequence[Value] = (),
) -> None:
    """`targets = matrix @ sources` for runs of `length` elements, which may share their memory.
    A source for which `is_inside` is false counts as zeros."""
    masks = [code.value(condition, BOOL, code.lanes) for condition in is_inside]
    for index, tail in code.vectors(length, code.lanes):
        vectors = [(pointer + index).load(code.lanes, tail) for pointer in sources]
        if masks:
            vectors = [where(mask, x, 0.0) for mask, x in zip(masks, vectors, strict=True)]
        for pointer, result in zip(targets, multiply_matrix(matrix, vectors), strict=True):
            (pointer + index).store(result, tail)
