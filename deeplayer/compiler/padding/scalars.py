"""Numbers that Python computed from the sizes while it was traced, such as a divisor."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence

from deeplayer.compiler.padding.extents import PaddingError, Sizes, fit_extent, iterate_monomials

_POWERS = 1, -1, 0.5, -0.5


def fit_scalar(
    numbers: Sequence[float], samples: Sequence[Sizes], tolerance: float
) -> Callable[[Sizes], float] | None:
    """The function of the sizes that gives `numbers[i]` at `samples[i]`, if it is a whole linear
    function or a multiple of a power."""
    if not all(map(math.isfinite, numbers)):
        return None
    if all(number == int(number) for number in numbers):
        with contextlib.suppress(PaddingError):
            return fit_extent(list(map(int, numbers)), samples).count_valid
        return None
    for variables, products in iterate_monomials(samples):
        for power in _POWERS:
            factors = [x / n**power for x, n in zip(numbers, products, strict=True)]
            if all(math.isclose(x, factors[0], rel_tol=tolerance) for x in factors):
                return lambda sizes: factors[0] * math.prod([sizes[i] for i in variables]) ** power
    return None
