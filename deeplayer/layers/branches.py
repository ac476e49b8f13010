"""Ready-made ways to combine branches: a skip connection, a sum, a product and a concatenation."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, Generic

import numpy as np

from deeplayer import kernels
from deeplayer.kernels.formulas import convert
from deeplayer.layers.broadcasting import broadcast_batches, sum_to_batch
from deeplayer_protocols import Fork, Layer, ShapeError, Wrapper, add, calls, map_leaves, scale
from deeplayer_protocols.errors import locate
from deeplayer_protocols.layer import require_layer
from deeplayer_protocols.trees import outline
from deeplayer_protocols.variables import A, I, O, dI, dO
from deeplayer_protocols.widths import (
    Layout,
    Widths,
    find_common_layout,
    widths_in_parallel,
    widths_of,
)
from deeplayer_protocols.wrapping import fuse_pass


class Residual(Wrapper[I, I, A, Any, dI, dI], Generic[I, A, dI], replayable=True):
    """y = x + inner(x). The adjustment is `inner`'s.

    >>> import deeplayer as dl, numpy as np
    >>> dl.Residual(dl.ReLU())(np.array([-1.0, 2.0]))
    array([-1.,  4.])
    """

    def __init__(self, inner: Layer[I, I, A, Any, dI, dI]) -> None:
        require_layer(inner)
        self.inner = inner
        own = widths_of(inner)
        given, made = own.input, None if own.is_transposed else own.output
        if None not in (given, made) and given != made:
            raise locate(ShapeError(f"cannot add width {made} to the input's width {given}"), self)

    def widths(self) -> Widths:
        own = widths_of(self.inner)
        if own.input is None and own.output is not None and not own.is_transposed:
            return Widths(own.output, own.output, True, own.result_layout, None)
        return Widths(own.input, own.input, True, own.input_layout, None)

    @fuse_pass
    def apply(self, x: I, /) -> I:
        return self._plus_input(calls.apply(self.inner, "", x), x)

    @fuse_pass
    def inspectable_apply(self, x: I, /) -> tuple[I, Any]:
        change, aux = calls.inspectable_apply(self.inner, "", x)
        return self._plus_input(change, x), aux

    @fuse_pass
    def adjustment(self, x: I, aux: Any, gradient: dI, /) -> tuple[A, dI]:
        adjustment, through_inner = calls.adjustment(self.inner, "", x, aux, gradient)
        return adjustment, _add_in_model_dtype(through_inner, gradient)

    @fuse_pass
    def parameter_adjustment(self, x: I, aux: Any, gradient: dI, /) -> A:
        adjustment: A = calls.parameter_adjustment(self.inner, "", x, aux, gradient)
        return adjustment

    @fuse_pass
    def backprop(self, x: I, aux: Any, gradient: dI, /) -> dI:
        through_inner: dI = calls.backprop(self.inner, "", x, aux, gradient)
        total: dI = _add_in_model_dtype(through_inner, gradient)
        return total

    def _plus_input(self, change: I, x: I) -> I:
        try:
            total: I = _add_in_model_dtype(change, x)
        except ValueError as error:
            raise locate(error, self)  # noqa: B904 (locate keeps the cause)
        return total


def _add_in_model_dtype(made: Any, given: Any) -> Any:
    """The sum in the model's precision, which an array that came through the model has."""
    plain = type(made) is type(given) is np.ndarray and made.dtype.char in "fd"
    if plain and (made.shape, made.dtype) == (given.shape, given.dtype):
        return kernels.add(made, given)
    made = _to_float(made)
    return add(made, convert(given, made.dtype) if getattr(made, "ndim", 0) else given)


def _to_float(x: Any) -> Any:
    """Whole numbers that no layer has converted yet, such as pixels, would overflow."""
    is_whole = getattr(x, "ndim", 0) and x.dtype.kind in "biu"
    return convert(x, np.dtype(np.float32)) if is_whole else x


class _Alike(Fork[I, O, dI, dO], Generic[I, O, dI, dO]):
    """Branches whose outputs have one type and shape, unless `broadcast` stretches them to one."""

    broadcast = False

    def __init__(self, *branches: Layer[I, O, Any, Any, dI, dO], broadcast: bool = False) -> None:
        if broadcast:  # Otherwise the default stays out of checkpoints, as in earlier files.
            self.broadcast = True
        super().__init__(*branches)

    def widths(self) -> Widths:
        if self.broadcast:
            return super().widths()
        width = widths_in_parallel(self.branches, "output")
        layout = find_common_layout(self.branches, "output")
        return super().widths()._replace(output=width, output_layout=layout)

    def _align(self, outputs: tuple[Any, ...]) -> Sequence[Any]:
        reals: tuple[Any, ...] = map_leaves(_to_float, outputs)
        return broadcast_batches(reals) if self.broadcast else reals

    def _reduce_gradients(self, outputs: tuple[Any, ...], gradients: list[Any]) -> list[Any]:
        if not self.broadcast:
            return gradients
        return [sum_to_batch(*pair) for pair in zip(outputs, gradients, strict=True)]


class Sum(_Alike[I, O, dI, dO], replayable=True):
    """y = f(x) + g(x) + .... The shapes must be equal, unless `broadcast` is true.

    Then axes of size 1 are repeated, and (batch, channels) covers all the pixels of images.

    >>> import deeplayer as dl, numpy as np
    >>> with_time = dl.Sum(dl.Select(0), dl.Select(1) >> dl.Dense(16, 8), broadcast=True)
    >>> with_time((np.ones((5, 8, 7, 7)), np.ones((5, 16)))).shape
    (5, 8, 7, 7)
    """

    def combine(self, outputs: tuple[Any, ...], /) -> O:
        total: O = reduce(add, self._align(outputs))
        return total

    def distribute(self, outputs: tuple[Any, ...], gradient: dO, /) -> Sequence[Any]:
        return self._reduce_gradients(outputs, [gradient] * len(outputs))


class Product(_Alike[I, O, dI, dO], replayable=True):
    """y = f(x) · g(x) · ..., element by element. `broadcast` is as in `Sum`.

    >>> import deeplayer as dl, numpy as np
    >>> excite = dl.GlobalAvgPool2d() >> dl.Dense(8, 8) >> dl.Sigmoid()
    >>> dl.Product(dl.Identity(), excite, broadcast=True)(np.ones((5, 8, 7, 7))).shape
    (5, 8, 7, 7)
    """

    def combine(self, outputs: tuple[Any, ...], /) -> O:
        product: O = reduce(_multiply, self._align(outputs))
        return product

    def distribute(self, outputs: tuple[Any, ...], gradient: dO, /) -> Sequence[Any]:
        factors = list(self._align(outputs))
        others = (factors[:index] + factors[index + 1 :] for index in range(len(factors)))
        return self._reduce_gradients(
            outputs, [reduce(_multiply, rest, gradient) for rest in others]
        )


def _multiply(first: Any, second: Any) -> Any:
    def multiply(a: Any, b: Any) -> Any:
        if getattr(a, "shape", ()) != getattr(b, "shape", ()):
            raise ShapeError(f"cannot multiply {outline(a)} and {outline(b)}: the shapes differ")
        return scale(b, a)

    return map_leaves(multiply, first, second)


class Concatenate(Fork[I, O, dI, O], Generic[I, O, dI], replayable=True):
    """The branches' arrays side by side along `axis`: features, or the channels of images.

    >>> import deeplayer as dl, numpy as np
    >>> dl.Concatenate(dl.Dense(3, 2), dl.Dense(3, 4))(np.ones((5, 3))).shape
    (5, 6)
    """

    def __init__(self, *branches: Layer[I, O, Any, Any, dI, O], axis: int = 1) -> None:
        self.axis = operator.index(axis)
        super().__init__(*branches)

    def widths(self) -> Widths:
        made = [widths_of(branch) for branch in self.branches]
        known = [own.output for own in made if own.output is not None and not own.is_transposed]
        layout = find_common_layout(self.branches, "output")
        # Along axis 1, sequences get more steps and no more features.
        adds_widths = self.axis == 1 and layout is not Layout.FEATURES_LAST
        total = sum(known) if adds_widths and len(known) == len(made) else None
        return super().widths()._replace(output=total, output_layout=layout)

    def combine(self, outputs: tuple[Any, ...], /) -> Any:
        return kernels.concatenate(outputs, self.axis)

    def distribute(self, outputs: tuple[Any, ...], gradient: Any, /) -> Sequence[Any]:
        sizes = [output.shape[self.axis] for output in outputs]
        return kernels.concatenate_wrt_parts(gradient, sizes, self.axis)
