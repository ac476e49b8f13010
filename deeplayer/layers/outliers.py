"""A layer that pads a `Ragged` runs on its short and its long sequences separately."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from deeplayer.kernels.sequences.outliers import (
    merge_outliers,
    merge_rows,
    split_outliers,
    split_rows,
)
from deeplayer.kernels.sequences.padding import parse_gradient
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer.layers.chunks import CHUNK
from deeplayer_protocols import add


class SplitAux(NamedTuple):
    short: Any
    long: Any


def has_outliers(x: Any) -> bool:
    """A stream's caches and positions have a row for each sequence, so its batch stays whole."""
    return isinstance(x, Ragged) and x.outliers is not None and CHUNK.get() is None


def apply_split(run: Callable[..., tuple[Any, Any]], x: Any, *options: Any) -> tuple[Any, Any]:
    results, aux = zip(*(run(part, *options) for part in split_outliers(x)), strict=True)
    return merge_outliers(x, results), SplitAux(*aux)


def adjust_split(
    adjust: Callable[..., Any], x: Any, aux: SplitAux, gradient: Any
) -> tuple[Any, Any]:
    gradients = split_outliers(parse_gradient(gradient, x))
    adjustments, backprops = zip(*map(adjust, split_outliers(x), aux, gradients), strict=True)
    return add(*adjustments), merge_outliers(x, backprops)


def split_states(x: Any, state: Sequence[Any] | None) -> list[Any]:
    """The short and the long sequences' rows of a recurrent state, in which None is zeros."""
    pairs = [(None, None) if part is None else split_rows(x, part) for part in state or ()]
    return list(zip(*pairs, strict=True)) or [None, None]


def merge_states(x: Any, states: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    return tuple([merge_rows(x, pair) for pair in zip(*states, strict=True)])
