"""What is known of a pipeline's widths and axis orders before any data reaches it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from enum import Flag
from typing import TYPE_CHECKING, Literal, NamedTuple

from .errors import ShapeError, brief

if TYPE_CHECKING:
    from .layer import Layer


class Layout(Flag):
    """A set of axis orders that a value may have."""

    ROWS = 1
    CHANNELS_FIRST = 2
    FEATURES_LAST = 4
    ANY = 7

    def describe(self) -> str:
        shapes = {
            1: "(batch, features)",
            2: "(batch, channels, ...)",
            4: "(batch, steps, features)",
        }
        return " or ".join(shapes[member.value] for member in self)


_SWAPPED = {
    Layout.CHANNELS_FIRST: Layout.FEATURES_LAST,
    Layout.FEATURES_LAST: Layout.CHANNELS_FIRST,
}


class Widths(NamedTuple):
    """A layer's `input_width`, `output_width` and `keeps_width`, and their layouts."""

    input: int | None = None
    output: int | None = None
    kept: bool = False
    input_layout: Layout = Layout.ANY
    output_layout: Layout | None = Layout.ANY
    """`None` if it is always the input's."""
    swaps: Layout = Layout(0)
    """The input layouts whose width this layer moves between axis 1 and the last axis."""
    is_transposed: bool = False
    """Whether the output was just transposed, so that the next layer may act on either axis."""

    @property
    def result_layout(self) -> Layout:
        return self.output_layout or self.input_layout


# By the layer's id. Without it, each enclosing layer would derive the same widths again.
_cache: dict[int, tuple[Widths, object]] = {}


def widths_of(layer: Layer) -> Widths:
    cached = _cache.get(id(layer))
    return cache_widths(layer, _derive_widths(layer)) if cached is None else cached[0]


def cache_widths(layer: Layer, widths: Widths) -> Widths:
    key, cache = id(layer), _cache
    cache[key] = widths, weakref.ref(layer, lambda _: cache.pop(key, None))
    return widths


def invalidate_widths(layer: Layer) -> None:
    """Call it when `layer` changes. Any cached entry may have been derived from the layer's."""
    if id(layer) in _cache:
        _cache.clear()


def _derive_widths(layer: Layer) -> Widths:
    if not layer._keeps_forward:  # a subclass's own forward pass may give any width
        return Widths()
    if isinstance(layer, DerivedWidths):
        widths = layer.widths()
    else:
        widths = Widths(input_layout=layer._input_layout, output_layout=layer._output_layout)
    given, output, kept = layer.input_width, layer.output_width, layer.keeps_width
    output = given if output is None and kept else output
    return widths._replace(input=given, output=output, kept=kept)


def join_widths(first: Widths, second: Widths) -> Widths | None:
    """Return the widths of two layers in series, or `None` if they cannot fit."""
    width, layout = first.output, first.result_layout & second.input_layout
    is_transposed = first.is_transposed
    is_axis_unknown = second.input is not None and second.input_layout is Layout.ANY
    if is_transposed and (not layout or is_axis_unknown):
        width, layout, is_transposed = None, second.input_layout, False
    if not layout or (width is not None and second.input not in (None, width)):
        return None
    keeps_layout = first.output_layout is None
    joined = Widths(
        second.input if first.kept and first.input is None else first.input,
        width if second.kept and second.output is None else second.output,
        first.kept and second.kept,
        layout if keeps_layout else first.input_layout,
        second.output_layout or (None if keeps_layout else layout),
        is_transposed=second.is_transposed or (is_transposed and second.output_layout is None),
    )
    source = layout & ~Layout.ROWS
    if source in _SWAPPED and source in second.swaps:
        return joined._replace(output=width, output_layout=_SWAPPED[source], is_transposed=True)
    return joined


def widths_in_series(layers: Sequence[Layer]) -> Widths:
    """Return the widths of `layers` applied in turn, and refuse neighbours that cannot fit."""
    total, source = Widths(kept=True, output_layout=None), 0
    for index, layer in enumerate(layers):
        own = widths_of(layer)
        joined = join_widths(total, own)
        if joined is None:
            taker = f"{brief(layer)} at stage {index} takes"
            giver = f"{brief(layers[source])} at stage {source} gives"
            if total.result_layout & own.input_layout:
                raise ShapeError(f"{taker} width {own.input}, but {giver} width {total.output}")
            raise ShapeError(
                f"{taker} {own.input_layout.describe()}, but {giver} "
                f"{total.result_layout.describe()}; put Transpose between them, such as "
                "Transpose(0, 2, 1), or else Flatten or Reshape"
            )
        if own.output is not None or not (own.kept or own.swaps):
            source = index
        total = joined
    return total


def widths_in_parallel(layers: Sequence[Layer], side: Literal["input", "output"]) -> int | None:
    """Return the width that all `layers` have on one `side`, and refuse two that differ."""
    known = [(getattr(widths_of(layer), side), layer) for layer in layers]
    known = [(width, layer) for width, layer in known if width is not None]
    if any(widths_of(layer).is_transposed for _, layer in known) and side == "output":
        return None  # The widths may be those of different axes.
    for width, layer in known[1:]:
        if width != known[0][0]:
            raise ShapeError(
                f"the branches must have one {side} width, but {brief(known[0][1])} has "
                f"{known[0][0]} and {brief(layer)} has {width}"
            )
    return known[0][0] if known else None


def find_common_layout(layers: Sequence[Layer], side: Literal["input", "output"]) -> Layout:
    """Return the layout that all `layers` allow on one `side`, or any if they differ."""
    common = Layout.ANY
    for own in map(widths_of, layers):
        if side == "input":
            common &= own.input_layout
        elif not own.is_transposed:
            common &= own.result_layout
    return common or Layout.ANY


class _DerivedAttribute:
    # No __set__, so that an instance can still state a width of its own.
    def __init__(self, index: int) -> None:
        self.index = index

    def __get__(self, layer: DerivedWidths | None, owner: type | None = None) -> object:
        return Widths()[self.index] if layer is None else layer.widths()[self.index]


class DerivedWidths:
    """A mixin for layers whose widths follow from their children's."""

    def widths(self) -> Widths:
        """Return what the children's widths imply. By default that is nothing."""
        return Widths()

    if not TYPE_CHECKING:  # to a checker these stay the plain attributes that Layer declares
        input_width, output_width, keeps_width = map(_DerivedAttribute, range(3))
