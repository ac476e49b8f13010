"""Decides, from the shapes that a function has seen, which axes of its arguments vary.

A shape keeps its first decision, so a function gives the same bits for it on every call.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from deeplayer.compiler.padding.extents import Sizes

EXACT_SHAPE_COUNT = 8  # Shapes that must fit a pattern before further ones are padded.
_MOST_SHAPES, _MOST_FAMILIES = 64, 256
_LARGEST_EXACT_SIZE = 8

# For each axis of each argument, its fixed size, or `~i` where that is variable `i`.
type Pattern = tuple[int, ...]

_is_padding_allowed = ContextVar("is_padding_allowed", default=True)


@contextmanager
def use_exact_plans() -> Iterator[None]:
    """New shapes in the block get exact plans, whose bits do not depend on earlier shapes."""
    token = _is_padding_allowed.set(False)
    try:
        yield
    finally:
        _is_padding_allowed.reset(token)


class PlanningPolicy:
    """For a plan that no bucket can stand for. After the first few shapes, one gets its plan only
    once it has been asked for `least_request_count` times. Counts keep that choice repeatable."""

    def __init__(self, least_request_count: int) -> None:
        self._least_request_count = least_request_count
        self._first: set[Hashable] = set()
        self._request_counts: dict[Hashable, int] = {}

    def should_plan(self, shapes: Hashable) -> bool:
        if len(self._first) < EXACT_SHAPE_COUNT:
            self._first.add(shapes)
        if shapes in self._first or not _is_padding_allowed.get():
            return True
        count = self._request_counts[shapes] = self._request_counts.pop(shapes, 0) + 1
        if len(self._request_counts) > _MOST_SHAPES:
            del self._request_counts[next(iter(self._request_counts))]
        return count > self._least_request_count


class ShapeHistory:
    """A family is the calls that differ only in the sizes of their arguments."""

    def __init__(self, most_variables: int) -> None:
        self._most_variables = most_variables
        self._families: dict[int, tuple[list[Sizes], list[Pattern]]] = {}

    def find_pattern(self, family: Hashable, dimensions: Sizes) -> tuple[Pattern, Sizes] | None:
        """The pattern of a call with its variables' values, or None if its plan is to be exact."""
        key = hash(family)  # The family itself would keep its settings alive.
        if key not in self._families and len(self._families) >= _MOST_FAMILIES:
            self._families.pop(next(iter(self._families)), None)
        exact, patterns = self._families.setdefault(key, ([], []))
        if dimensions in exact:
            return None
        for pattern in patterns if _is_padding_allowed.get() else ():
            if (sizes := _match_pattern(pattern, dimensions)) is not None:
                return pattern, sizes
        if len(exact) >= EXACT_SHAPE_COUNT and _is_padding_allowed.get():
            candidates = Counter(_generalize(dimensions, other) for other in exact)
            for pattern, _ in candidates.most_common(3):
                if 0 < -min(pattern, default=0) <= self._most_variables:
                    matches = [x for x in exact if _match_pattern(pattern, x) is not None]
                    if len(matches) >= EXACT_SHAPE_COUNT:
                        patterns.append(pattern)
                        return self.find_pattern(family, dimensions)
        exact[:] = [*exact[1 - _MOST_SHAPES :], dimensions]
        return None


def _generalize(first: Sizes, second: Sizes) -> Pattern:
    variables: dict[tuple[int, int], int] = {}
    pairs = list(zip(first, second, strict=True))
    # Capacities, such as that of a `Ragged`, are rounded to powers of two already.
    if any(a != b and a.bit_count() == b.bit_count() == 1 for a, b in pairs):
        return ()
    return tuple(a if a == b else ~variables.setdefault((a, b), len(variables)) for a, b in pairs)


def _match_pattern(pattern: Pattern, dimensions: Sizes) -> Sizes | None:
    sizes: dict[int, int] = {}
    for expected, size in zip(pattern, dimensions, strict=True):
        if size != (expected if expected >= 0 else sizes.setdefault(expected, size)):
            return None
    return tuple(sizes.values())


def find_bucket(sizes: Sizes) -> tuple[Sizes, Sizes]:
    """The smallest and the largest sizes of the bucket that holds `sizes`.

    An octave has eight buckets, or four for each of two variables. Padding adds 5% or 20% of work
    on average.
    """
    bits = 4 if len(sizes) == 1 else 3
    steps = [
        max(1 << max((size - 1).bit_length() - bits, 0), 4) if size > _LARGEST_EXACT_SIZE else 1
        for size in sizes
    ]
    largest = tuple([-(-size // step) * step for size, step in zip(sizes, steps, strict=True)])
    return tuple([size - step + 1 for size, step in zip(largest, steps, strict=True)]), largest
