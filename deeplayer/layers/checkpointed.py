"""Trade time for memory: keep no auxiliary data, and compute it again when it is needed."""

from __future__ import annotations

from typing import Any, Generic, NamedTuple

import numpy as np

from deeplayer.backend.devices import is_array, to_host
from deeplayer.backend.random import get_stream, preserve_stream
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer_protocols import (
    Array,
    Layer,
    LayerError,
    Wrapper,
    calls,
    flatten,
    is_replayable,
    is_training,
    recomputing,
    training,
)
from deeplayer_protocols.errors import locate
from deeplayer_protocols.layer import require_layer
from deeplayer_protocols.variables import A, I, O, dI, dO
from deeplayer_protocols.widths import Widths, widths_of

_SAMPLE_SIZE = 257


class Conditions(NamedTuple):
    """All that a forward pass depends on, besides its input and the weights."""

    training: bool
    stream: Array
    sample: list[Array]
    """Some of the result's numbers, which the second pass must reproduce."""


class Checkpointed(Wrapper[I, O, A, Conditions, dI, dO], Generic[I, O, A, dI, dO]):
    """`inner`, without its intermediate results: the backward pass runs the forward pass again.

    The repeat has the same mode and the same numbers from the library's stream (`Dropout`,
    `dl.generator()`), and it leaves running statistics alone. If its result differs, as with draws
    from `np.random`, the backward pass raises `LayerError`.

    >>> import deeplayer as dl, numpy as np
    >>> block = dl.Checkpointed(dl.Dense(4, 1000) >> dl.Tanh() >> dl.Dense(1000, 4))
    >>> block(np.ones((2, 4))).shape
    (2, 4)
    """

    def __init__(self, inner: Layer[I, O, A, Any, dI, dO]) -> None:
        require_layer(inner)
        self.inner = inner

    @property
    def _differentiable_form(self) -> Layer:
        """What forward mode and higher derivatives call, since they need a layer's operations."""
        return self.inner

    def widths(self) -> Widths:
        return widths_of(self.inner)

    def inspectable_apply(self, x: I, /) -> tuple[O, Conditions]:
        with preserve_stream() as stream:
            start = stream.copy()
            result = calls.apply(self.inner, "", x)
            draw_count = stream[1:] - start[1:]
        get_stream()[1:] += draw_count
        return result, Conditions(is_training(), start, self._take_sample(result))

    def adjustment(self, x: I, aux: Conditions, gradient: dO, /) -> tuple[A, dI]:
        return calls.adjustment(self.inner, "", x, self._recompute_aux(x, aux), gradient)

    def parameter_adjustment(self, x: I, aux: Conditions, gradient: dO, /) -> A:
        kept = self._recompute_aux(x, aux)
        adjustment: A = calls.parameter_adjustment(self.inner, "", x, kept, gradient)
        return adjustment

    def backprop(self, x: I, aux: Conditions, gradient: dO, /) -> dI:
        result: dI = calls.backprop(self.inner, "", x, self._recompute_aux(x, aux), gradient)
        return result

    def _recompute_aux(self, x: I, conditions: Conditions) -> Any:
        with preserve_stream(conditions.stream), training(conditions.training), recomputing():
            result, aux = calls.inspectable_apply(self.inner, "", x)
        for first, second in zip(conditions.sample, self._take_sample(result), strict=False):
            tolerance = 1e-3 * np.abs(first).max(initial=0, where=np.isfinite(first))
            if not np.allclose(first, second, rtol=0, atol=tolerance, equal_nan=True):
                error = LayerError(
                    "the recomputed forward pass gave another result, so its gradient would be "
                    "wrong; draw random numbers from dl.generator(), and update a layer's state "
                    "only when dl.is_recomputing() is false"
                )
                raise locate(error, self)
        return aux

    def _take_sample(self, result: Any) -> list[Array]:
        if is_replayable(self.inner):  # It has no source of randomness but the stream.
            return []
        leaves = (leaf.values if isinstance(leaf, Ragged) else leaf for leaf in flatten(result)[0])
        return [_sample_array(x) for x in leaves if is_array(x) and x.dtype.kind == "f" and x.size]


def _sample_array(array: Array) -> Array:
    indices = np.random.default_rng(0).integers(array.size, size=_SAMPLE_SIZE)
    return to_host(array.take(indices))
