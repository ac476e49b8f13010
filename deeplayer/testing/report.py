"""How a broken law is put into words."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from deeplayer.backend.arrays import Array


class LawError(AssertionError):
    """A layer breaks a law. `law` names it, `layer` is the layer's `repr`, `path` its location."""

    def __init__(self, law: str, detail: str, layer: str = "", path: str = "") -> None:
        super().__init__(law, detail, layer, path)
        self.law, self.detail, self.layer, self.path = law, detail, layer, path

    def __str__(self) -> str:
        location = f" at stage {self.path}" if self.path else ""
        detail = self.detail.replace("\n", "\n  ")
        return f'{self.layer}{location} breaks the law "{self.law}":\n  {detail}'


def part_name(whole: str, path: str) -> str:
    return f"{whole} {path!r}" if path else whole


def element_name(shape: tuple[int, ...], flat_index: int) -> str:
    index = [int(i) for i in np.unravel_index(flat_index, shape)]
    return f", worst element {index}" if shape else ""


def require_equal(
    law: str,
    what: str,
    first: tuple[str, Mapping[str, Array]],
    second: tuple[str, Mapping[str, Array]],
    tolerance: float = 1e-8,
) -> None:
    """Raise `LawError` unless two labelled sets of coordinates agree.

    `tolerance` is relative to the largest finite number in either set, since a part whose true
    value is zero holds the rounding errors of the others.
    """
    (first_label, ones), (second_label, others) = first, second
    for path in [*ones, *others]:
        one, other = (_describe_shape(values.get(path)) for values in (ones, others))
        if one != other:
            detail = f"{part_name(what, path)}: {first_label} {one}, {second_label} {other}"
            raise LawError(law, detail)
    arrays = [np.abs(array.astype(np.float64)) for array in (*ones.values(), *others.values())]
    largest = max((np.max(a, where=np.isfinite(a), initial=0) for a in arrays), default=0)
    allowed = tolerance * (largest + 1e-3)
    for path in ones:
        a, b = (values[path].astype(np.float64) for values in (ones, others))
        with np.errstate(invalid="ignore"):
            gap = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
        if not np.all(gap <= allowed):
            worst = int(np.argmax(gap))
            raise LawError(
                law,
                f"{part_name(what, path)}{element_name(a.shape, worst)}: "
                f"{first_label} {a.flat[worst]:.8g}, {second_label} {b.flat[worst]:.8g}",
            )


def _describe_shape(array: Array | None) -> str:
    return "nothing" if array is None else f"shape {array.shape}"
