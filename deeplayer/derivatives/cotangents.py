"""Sums of cotangents. Slices are kept apart until the sum is read, and then written once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from deeplayer.compiler.ir.graph import Value
from deeplayer.derivatives.arrays.operations import make_zeros
from deeplayer.derivatives.rules.table import Slice, add_all

type Box = tuple[range, ...]


class Cotangents:
    def __init__(self) -> None:
        self._terms: dict[Value, list[Any]] = defaultdict(list)

    def __contains__(self, value: Value) -> bool:
        return value in self._terms

    def add(self, value: Value, term: Any) -> None:
        if term is not None:
            self._terms[value].append(term)

    def take(self, value: Value) -> Any:
        """The sum for `value`, or None if it is zero."""
        terms = self._terms.pop(value, [])
        slices = [term for term in terms if isinstance(term, Slice)]
        whole = [term for term in terms if not isinstance(term, Slice)]
        return add_all([*whole, _assemble_slices(value, slices) if slices else None])


def _find_box(key: Sequence[Any], shape: tuple[int, ...]) -> Box:
    parts = [part for part in key if part is not None]
    start = parts.index(...) if ... in parts else len(parts)
    parts[start : start + 1] = [slice(None)] * (len(shape) - len(parts) + (... in parts))
    return tuple(
        range(size)[part] if isinstance(part, slice) else range(size)[part % size : part % size + 1]
        for part, size in zip(parts, shape, strict=True)
    )


def _assemble_slices(value: Value, slices: Sequence[Slice]) -> Any:
    blocks: dict[Box, Any] = {}
    for key, values in slices:
        box = _find_box(key, value.shape)
        if values.size:
            blocks[box] = add_all([blocks.get(box), values.reshape([*map(len, box)])])
    axes = {
        axis for box in blocks for axis, size in enumerate(value.shape) if len(box[axis]) < size
    }
    if not axes:
        return add_all(blocks.values())
    like, axis = slices[0].values, min(axes)
    boxes = sorted(blocks, key=lambda box: box[axis][0])
    spans = [range(-1, 0), *(box[axis] for box in boxes), range(value.shape[axis], 1 << 62)]
    gaps = [after[0] - before[-1] - 1 for before, after in pairwise(spans)]
    if len(axes) == 1 and min(gaps) >= 0 and all(x[-1] - x[0] < len(x) for x in spans):
        before, after = value.shape[:axis], value.shape[axis + 1 :]
        parts = [make_zeros(like, (*before, gap, *after), value.dtype) for gap in gaps]
        pairs = zip(parts, boxes, strict=False)
        return np.concatenate(
            [*(x for gap, box in pairs for x in (gap, blocks[box])), parts[-1]], axis
        )
    total = np.zeros_like(like, shape=value.shape)
    for box, values in blocks.items():
        target = total[tuple(slice(x.start, x.stop, x.step) for x in box)]
        target += values
    return total
