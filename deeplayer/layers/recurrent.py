"""Recurrent layers."""

from __future__ import annotations

from typing import Any, ClassVar, Generic

import numpy as np

from deeplayer.backend.parameter import Parameter
from deeplayer.backend.validation import require_shape, whole_number
from deeplayer.kernels.formulas import convert
from deeplayer.kernels.sequences import cells
from deeplayer.kernels.sequences.outliers import merge_outliers, split_outliers
from deeplayer.kernels.sequences.padding import (
    pad,
    pad_gradient,
    parse_gradient,
    parse_sequences,
    unpad,
)
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer.kernels.sequences.recurrences import Trajectory, recur, recur_gradients
from deeplayer.layers.chunks import CHUNK
from deeplayer.layers.outliers import SplitAux, merge_states, split_states
from deeplayer.layers.per_token import S
from deeplayer.layers.weights import Weights, by_fan_in, move_parameters
from deeplayer_protocols import Layer, StructureError, add
from deeplayer_protocols.trees import outline
from deeplayer_protocols.values import is_nothing
from deeplayer_protocols.widths import Layout

_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def split_pair(value: Any, name: str, parts: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise StructureError(f"{name} must be the pair {parts}, not {outline(value)}")
    return value[0], value[1]


def split_state(x: Any) -> tuple[Any, Any]:
    """The sequences and the state of an input that may have no state."""
    return split_pair(x, "the input", "(x, state)") if isinstance(x, tuple) else (x, None)


class _Recurrent(Layer[S, S, Weights, Trajectory], Generic[S], replayable=True):
    _cell: ClassVar[cells.Cell]
    _input_layout, _output_layout = Layout.FEATURES_LAST, None
    return_state = False

    def __init__(
        self, inputs: int, hidden: int, *, reverse: bool = False, return_state: bool = False
    ) -> None:
        self.inputs = self.input_width = whole_number(inputs, "inputs", 1)
        self.hidden = whole_number(hidden, "hidden", 1)
        self.output_width = None if return_state else self.hidden
        self.reverse = bool(reverse)
        if return_state:  # It changes no weight, so the default stays out of checkpoints.
            self.return_state = True
        rows, initializer = self._cell.gates * self.hidden, by_fan_in(hidden)
        self.weight_ih = Parameter((rows, inputs), initializer)
        self.weight_hh = Parameter((rows, hidden), initializer)
        self.bias_ih = Parameter((rows,), initializer)
        self.bias_hh = Parameter((rows,), initializer)

    def apply(self, x: S, /) -> S:
        return self._run(x, keep=False)[0]  # type: ignore[no-any-return]

    def inspectable_apply(self, x: S, /) -> tuple[S, Trajectory]:
        return self._run(x, keep=True)

    def _run(self, x: Any, keep: bool) -> tuple[Any, Any]:
        x, given = split_state(x) if self.return_state else (x, None)
        x, chunk, state = parse_sequences(x, self.inputs), CHUNK.get(), None
        if self.return_state or chunk is not None:
            state = self._list_state(given, len(x), "the state")
        if chunk is not None:  # A given state, such as an encoder's, starts the stream.
            state = chunk.read_state() or state
        y, trajectory, final = self._recur(x, state, keep)
        if chunk is not None:
            chunk.write_state(final)
        return (y, _pack_state(final)) if self.return_state else y, trajectory

    def _recur(self, x: Any, state: Any, keep: bool) -> tuple[Any, Any, Any]:
        if isinstance(x, Ragged) and x.outliers:
            parts = map(self._recur, split_outliers(x), split_states(x, state), [keep] * 2)
            results, trajectories, finals = zip(*parts, strict=True)
            return merge_outliers(x, results), SplitAux(*trajectories), merge_states(x, finals)
        weights = [getattr(self, name).value for name in _NAMES]
        y, trajectory, final = recur(self._cell, self.reverse, keep, state, *pad(x), *weights)
        return unpad(y, x), trajectory, final

    def _list_state(self, state: Any, batch: int, name: str) -> tuple[Any, ...]:
        parts: tuple[Any, ...] = (state,) * self._cell.states
        if len(parts) == 2 and not is_nothing(state):
            parts = split_pair(state, name, "(h, c)")
        parts = tuple(None if is_nothing(p) else convert(p, self.weight_hh.dtype) for p in parts)
        for part in parts:
            if part is not None:
                require_shape(part, (batch, self.hidden), name)
        return parts

    def adjustment(self, x: S, trajectory: Trajectory, gradient: S, /) -> tuple[Weights, Any]:
        sequences, state = split_state(x) if self.return_state else (x, None)
        wrt_final = None
        if self.return_state:
            gradient, wrt_final = split_pair(gradient, "the gradient", "(y, state)")
            wrt_final = self._list_state(wrt_final, np.shape(sequences)[0], "the state's gradient")
        adjustment, backprop, wrt_state = self._recur_back(
            sequences, trajectory, gradient, wrt_final
        )
        if sequences is not x:
            backprop = backprop, None if state is None else _pack_state(wrt_state)
        return adjustment, backprop

    def _recur_back(self, x: Any, trajectory: Any, gradient: Any, wrt_final: Any) -> Any:
        if isinstance(trajectory, SplitAux):
            gradients = split_outliers(parse_gradient(gradient, x)), split_states(x, wrt_final)
            parts = map(self._recur_back, split_outliers(x), trajectory, *gradients)
            adjustments, backprops, wrt_states = zip(*parts, strict=True)
            return add(*adjustments), merge_outliers(x, backprops), merge_states(x, wrt_states)
        wrt_state, backprop, *wrt_weights = recur_gradients(
            self._cell,
            pad_gradient(gradient, x, self.hidden, self.weight_hh.dtype),
            trajectory,
            self.weight_ih.value,
            self.weight_hh.value,
            self.reverse,
            wrt_final,
        )
        return dict(zip(_NAMES, wrt_weights, strict=True)), unpad(backprop, x), wrt_state

    def move(self, adjustment: Weights, /) -> None:
        move_parameters(self, adjustment)


def _pack_state(parts: tuple[Any, ...]) -> Any:
    return parts if len(parts) == 2 else parts[0]


class LSTM(_Recurrent[S]):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997).

        i, f, g, o = the four parts of x · weight_ihᵀ + bias_ih + h · weight_hhᵀ + bias_hh
        c ← σ(f) c + σ(i) tanh(g)
        h ← σ(o) tanh(c)

    It takes (batch, steps, inputs), or a `Ragged`, to each step's h: (batch, steps, hidden). With
    `reverse` each sequence is read from its own end. Parameters start uniform within ±1 / √hidden.

    With `return_state` it takes `(x, state)` to `(y, state)`. The state is `(h, c)`, each (batch,
    hidden). `None`, or `x` alone, starts from zeros.

    >>> import deeplayer as dl, numpy as np
    >>> dl.LSTM(3, 8)(np.ones((2, 5, 3))).shape
    (2, 5, 8)
    """

    _cell = cells.LSTM


class GRU(_Recurrent[S]):
    """A gated recurrent unit (Cho et al., 2014), in PyTorch's form. It is used as `LSTM` is,
    and its state is h alone.

        r, z, n = the three parts of x · weight_ihᵀ + bias_ih
        r′, z′, n′ = the three parts of h · weight_hhᵀ + bias_hh
        h ← σ(z + z′) h + (1 − σ(z + z′)) tanh(n + σ(r + r′) n′)

    >>> import deeplayer as dl, numpy as np
    >>> dl.GRU(3, 8)(dl.Ragged(np.ones((7, 3)), lengths=[5, 2])).values.shape
    (7, 8)
    """

    _cell = cells.GRU
