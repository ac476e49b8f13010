"""Hypothesis strategies for arrays, window geometries, layers and whole pipelines.

Cases are small and of odd sizes, and shrink towards fewer stages and smaller shapes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st
from numpy.typing import DTypeLike

import deeplayer as dl
from deeplayer.backend.arrays import Array, Shape
from deeplayer.compiler.ir.window import Window
from deeplayer.testing.subject import isolated

_SEEDS = st.integers(0, 2**32 - 1)
_WIDTHS = st.integers(1, 7)
_ACTIVATIONS: list[Callable[[], dl.Layer]] = [
    dl.ReLU,
    dl.Tanh,
    dl.Sigmoid,
    dl.GELU,
    dl.SELU,
    dl.LeakyReLU,
    dl.SiLU,
    dl.Softplus,
]


class Geometry(NamedTuple):
    """A window, in the form that `Conv2d` and the pools take, and an image `size` that it fits."""

    size: tuple[int, int]
    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[tuple[int, int], tuple[int, int]]
    dilation: tuple[int, int]

    @property
    def output_size(self) -> tuple[int, int]:
        window = Window.of(self.kernel, self.stride, *self.padding, self.dilation)
        return window.outputs((1, 1, *self.size))


class Case(NamedTuple):
    """A layer, and an input that it accepts."""

    layer: dl.Layer
    example: Array


@st.composite
def arrays(
    draw: st.DrawFn, shape: Shape | st.SearchStrategy[Shape] | None = None, dtype: DTypeLike = "f4"
) -> Array:
    """Finite arrays of about unit size. Some are rounded, to hold exact zeros and ties.

    >>> from hypothesis import given
    >>> from deeplayer.testing import arrays
    >>> @given(arrays((2, 3)))
    ... def has_its_shape(x):
    ...     assert x.shape == (2, 3)
    >>> has_its_shape()
    """
    if shape is None:
        shape = st.lists(_WIDTHS, min_size=1, max_size=4).map(tuple)
    size = draw(shape) if isinstance(shape, st.SearchStrategy) else shape
    values = np.random.default_rng(draw(_SEEDS)).standard_normal(size)
    return np.asarray(np.round(values) if draw(st.integers(0, 3)) == 3 else values, dtype)


@st.composite
def windows(
    draw: st.DrawFn, size: tuple[int, int] | None = None, *, pooling: bool = False
) -> Geometry:
    """Valid windows with uneven padding. Those for `pooling` have no dilation, and less padding."""
    size = size or (draw(st.integers(1, 9)), draw(st.integers(1, 9)))

    def axis(length: int) -> tuple[int, int, tuple[int, int], int]:
        dilation = 1 if pooling else draw(st.integers(1, 2))
        kernel = draw(st.integers(1, min(4, length + 1)))
        missing = (kernel - 1) * dilation + 1 - length
        most = kernel - 1 if pooling else max(2, missing)
        before = draw(st.integers(0, most))
        after = draw(st.integers(max(0, missing - before), most))
        return kernel, draw(st.integers(1, 3)), (before, after), dilation

    parts: list[Any] = list(zip(axis(size[0]), axis(size[1]), strict=True))
    return Geometry(size, *parts)


@st.composite
def layers(draw: st.DrawFn, dtype: DTypeLike = "f4") -> Case:
    """One built-in layer on matrices or images, with any valid settings, and an input for it."""
    return _case(draw, None, dtype, lambda shape: _leaf(draw, shape)[0])


@st.composite
def pipelines(
    draw: st.DrawFn,
    shape: Shape | None = None,
    dtype: DTypeLike = "f4",
    *,
    min_stages: int = 1,
    max_stages: int = 6,
    keep_shape: bool = False,
) -> Case:
    """A well-formed `Chain` of built-in layers and combinators, and an input for it.

    `shape` is the input's, of rank 2 or 4. With `keep_shape` every stage gives that shape again.

    >>> from hypothesis import given, settings
    >>> from deeplayer.testing import pipelines
    >>> @settings(max_examples=3, deadline=None)
    ... @given(pipelines())
    ... def keeps_the_batch(case):
    ...     assert len(case.layer(case.example)) == len(case.example)
    >>> keeps_the_batch()
    """

    def build(shape: Shape) -> dl.Layer:
        stages = []
        for _ in range(draw(st.integers(min_stages, max_stages))):
            if draw(st.integers(0, 3)) == 3:
                stage = _combinator(draw, shape)
            else:
                stage, shape = _leaf(draw, shape, keep_shape)
            stages.append(stage)
        return dl.Chain(stages)

    return _case(draw, shape, dtype, build)


def _case(
    draw: st.DrawFn, shape: Shape | None, dtype: DTypeLike, build: Callable[[Shape], dl.Layer]
) -> Case:
    if shape is None:
        image = [draw(st.integers(1, 9)) for _ in range(2)] if draw(st.booleans()) else []
        shape = (draw(st.integers(2, 5)), draw(_WIDTHS), *image)
    if len(shape) not in (2, 4):
        raise ValueError(f"a pipeline takes matrices or images, not shape {shape}")
    with isolated():
        dl.seed(draw(_SEEDS))
        layer = dl.to(build(shape), dtype=dtype)
    return Case(layer, draw(arrays(shape, dtype)))


def _leaf(draw: st.DrawFn, shape: Shape, keep_shape: bool = False) -> tuple[dl.Layer, Shape]:
    batch, width, *image = shape
    kinds = ["linear", "activation", "other"]
    kind = draw(st.sampled_from(kinds + ["pool", "flatten"] * bool(image and not keep_shape)))
    if kind == "activation":
        return draw(st.sampled_from(_ACTIVATIONS))(), shape
    if kind == "other":
        return _normalizer(draw, shape), shape
    if kind == "flatten":
        size = width * image[0] * image[1]
        options = [(dl.Flatten(), size), (dl.Reshape(size), size), (dl.GlobalAvgPool2d(), width)]
        flatten, size = options[draw(st.integers(0, len(options) - 1))]
        return flatten, (batch, size)
    outputs = width if keep_shape else draw(_WIDTHS)
    if not image:
        return dl.Dense(width, outputs, bias=draw(st.booleans())), (batch, outputs)
    if keep_shape:
        return dl.Conv2d(width, width, 3, padding=1), shape
    window = draw(windows((image[0], image[1]), pooling=kind == "pool"))
    layer: dl.Layer
    if kind == "pool":
        pool = dl.AvgPool2d if draw(st.booleans()) else dl.MaxPool2d
        layer, outputs = pool(window.kernel, window.stride, window.padding), width
    else:
        groups = draw(st.sampled_from([n for n in (1, 2, 3) if width % n == 0]))
        outputs = -(-outputs // groups) * groups
        geometry = window.kernel, window.stride, window.padding, window.dilation
        layer = dl.Conv2d(width, outputs, *geometry, groups=groups, bias=draw(st.booleans()))
    return layer, (batch, outputs, *window.output_size)


def _normalizer(draw: st.DrawFn, shape: Shape) -> dl.Layer:
    makers: list[Callable[[], dl.Layer]] = [
        lambda: dl.Softmax(draw(st.integers(1, len(shape) - 1))),
        lambda: dl.LogSoftmax(draw(st.integers(1, len(shape) - 1))),
        lambda: dl.Dropout(draw(st.sampled_from([0.25, 0.5]))),
        lambda: dl.BatchNorm(shape[1]),
        lambda: dl.LayerNorm(shape[-1]),
    ]
    if len(shape) == 4:
        makers.append(lambda: dl.LocalResponseNorm(draw(st.integers(1, 4)), alpha=0.5))
    return draw(st.sampled_from(makers))()


def _combinator(draw: st.DrawFn, shape: Shape) -> dl.Layer:
    """A stage with layers inside it, which keeps `shape`."""

    def part() -> dl.Layer:
        return _leaf(draw, shape, keep_shape=True)[0]

    def tied() -> dl.Layer:
        layer = part()
        return dl.Chain(layer, part(), layer)

    def concatenated() -> dl.Layer:
        width = shape[1]
        back = dl.Dense(2 * width, width) if len(shape) == 2 else dl.Conv2d(2 * width, width, 1)
        return dl.Chain(dl.Concatenate(part(), part()), back)

    makers: list[Callable[[], dl.Layer]] = [
        lambda: part().frozen(),
        lambda: dl.Residual(part() >> part()),
        lambda: dl.Repeat(part(), draw(st.integers(1, 3))),
        lambda: dl.Many([part(), part()]),
        lambda: dl.Sum(part(), part()),
        lambda: dl.Product(part(), part()),
        lambda: dl.Checkpointed(part() >> part()),
        concatenated,
        tied,
    ]
    return draw(st.sampled_from(makers))()
