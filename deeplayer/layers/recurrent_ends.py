"""What goes around a recurrent layer: its final state, and both directions at once."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Generic

import numpy as np

from deeplayer import kernels
from deeplayer.backend.validation import require_shape
from deeplayer.compiler.ir.inputs import as_array
from deeplayer.kernels.sequences.outliers import (
    merge_outliers,
    merge_rows,
    split_outliers,
    split_rows,
)
from deeplayer.kernels.sequences.padding import last_step, last_step_wrt_x, pad, unpad
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer.layers.outliers import has_outliers
from deeplayer.layers.per_token import S
from deeplayer.layers.recurrent import GRU, LSTM, split_pair, split_state
from deeplayer_protocols import Fork, Function, Layer, LayerError, Matrix, add, calls, ties
from deeplayer_protocols.errors import brief
from deeplayer_protocols.values import is_nothing
from deeplayer_protocols.widths import Layout, Widths, widths_of


class LastStep(Function[S, Matrix, None], Generic[S], replayable=True):
    """Each sequence's last token, as (batch, features). An empty sequence gives zeros.

    With `reverse` it is the first token, where a reversed layer ends.

    >>> import deeplayer as dl
    >>> dl.LastStep()(dl.Ragged([[2.0], [4.0], [9.0]], lengths=[2, 0, 1])).ravel()
    array([4., 0., 9.])
    """

    keeps_width = True
    _input_layout = Layout.FEATURES_LAST

    def __init__(self, *, reverse: bool = False) -> None:
        self.reverse = bool(reverse)

    def inspectable_apply(self, x: Any, /) -> tuple[Matrix, None]:
        if has_outliers(x):
            parts = [last_step(*pad(part), self.reverse) for part in split_outliers(x)]
            return merge_rows(x, parts), None
        return last_step(*pad(x), self.reverse), None

    def backprop(self, x: Any, aux: None, gradient: Matrix, /) -> Any:
        if has_outliers(x):
            require_shape(gradient := as_array(gradient), np.shape(x)[::2], "the gradient")
            parts = map(self.backprop, split_outliers(x), [None] * 2, split_rows(x, gradient))
            return merge_outliers(x, list(parts))
        return unpad(last_step_wrt_x(gradient, *pad(x), self.reverse), x)


class Bidirectional(Fork[S, S], Generic[S], replayable=True):
    """Two layers' features side by side at each step. The second is made with `reverse=True`.

    If the layers have `return_state`, which `return_state=True` gives them, it takes `(x, states)`
    to `(y, states)`, with a pair of the two layers' states, or `None` for zeros.

    >>> import deeplayer as dl, numpy as np
    >>> dl.Bidirectional(dl.GRU(3, 8), dl.GRU(3, 8, reverse=True))(np.ones((2, 5, 3))).shape
    (2, 5, 16)
    """

    def __init__(
        self, forward: Layer[S, S], backward: Layer[S, S], *, return_state: bool = False
    ) -> None:
        super().__init__(
            *map(_with_state, (forward, backward)) if return_state else (forward, backward)
        )
        if (reverse := getattr(forward, "reverse", False)) == getattr(backward, "reverse", None):
            raise LayerError(
                f"both layers have reverse={reverse}; make the second with reverse=True"
            )
        if len(set(map(_returns_state, self.branches))) > 1:
            raise LayerError("one layer has return_state=True; both or neither must")

    def widths(self) -> Widths:
        first, second = (widths_of(branch).output for branch in self.branches)
        total = first + second if first and second else None
        return super().widths()._replace(output=total, output_layout=Layout.FEATURES_LAST)

    def apply(self, x: S, /) -> Any:
        return self.combine(self._call_branches(calls.apply, x))

    def inspectable_apply(self, x: S, /) -> tuple[Any, Any]:
        outputs, auxiliaries = zip(*self._call_branches(calls.inspectable_apply, x), strict=True)
        return self.combine(outputs), (outputs, auxiliaries)

    def adjustment(self, x: S, aux: Any, gradient: S, /) -> tuple[Any, Any]:
        adjustments, gradients = zip(
            *self._backward(calls.adjustment, x, aux, gradient), strict=True
        )
        return adjustments, self._join_gradients(x, gradients)

    def backprop(self, x: S, aux: Any, gradient: S, /) -> Any:
        return self._join_gradients(x, self._backward(calls.backprop, x, aux, gradient))

    def _backward(self, call: Callable[..., Any], x: S, aux: Any, gradient: S) -> list[Any]:
        return list(self._call_branches(call, x, aux[1], self.distribute(aux[0], gradient)))

    def _takes_states(self, x: Any) -> bool:
        return isinstance(x, tuple) and _returns_state(self.branches[0])

    def _list_inputs(self, x: Any) -> list[Any]:
        if not self._takes_states(x):
            return [x, x]
        sequences, states = split_state(x)
        return [(sequences, state) for state in _split_states(states)]

    def _call_branches(self, call: Callable[..., Any], x: Any, *columns: Any) -> tuple[Any, ...]:
        rows = zip(self.named_children(), self._list_inputs(x), *columns, strict=True)
        return tuple(call(layer, name, *arguments) for (name, layer), *arguments in rows)

    def _join_gradients(self, x: Any, gradients: Sequence[Any]) -> Any:
        if not self._takes_states(x):
            return add(*gradients)
        sequences, states = zip(*gradients, strict=True)
        return add(*sequences), None if x[1] is None else states

    def combine(self, outputs: tuple[Any, ...], /) -> Any:
        if isinstance(outputs[0], tuple):
            sequences, states = zip(*outputs, strict=True)
            return self.combine(sequences), states
        return _wrap_buffer(outputs[0], kernels.concatenate([_get_buffer(x) for x in outputs], -1))

    def distribute(self, outputs: tuple[Any, ...], gradient: Any, /) -> Sequence[Any]:
        if isinstance(outputs[0], tuple):
            gradient, states = split_pair(gradient, "the gradient", "(y, states)")
            parts = self.distribute(tuple(y for y, _ in outputs), gradient)
            return list(zip(parts, _split_states(states), strict=True))
        sizes = [output.shape[-1] for output in outputs]
        parts = kernels.concatenate_wrt_parts(_get_buffer(gradient), sizes, -1)
        return [_wrap_buffer(gradient, part) for part in parts]


def _returns_state(layer: Layer) -> bool:
    """Wrappers, such as a frozen layer's, share its path."""
    return any(getattr(x, "return_state", False) for path, x in ties.walk(layer) if not path)


def _with_state(layer: Layer) -> Layer:
    """A layer that shares the weights."""
    if not isinstance(layer, LSTM | GRU):
        raise LayerError(f"return_state=True needs an LSTM or a GRU, got {brief(layer)}")
    twin = copy.copy(layer)
    twin.return_state, twin.output_width = True, None
    return twin


def _split_states(states: Any) -> tuple[Any, Any]:
    return (
        (None, None) if is_nothing(states) else split_pair(states, "the states", "of both layers'")
    )


def _get_buffer(x: Any) -> Any:
    return x.buffer if isinstance(x, Ragged) else x


def _wrap_buffer(x: Any, array: Any) -> Any:
    return x.with_buffer(array) if isinstance(x, Ragged) else array
