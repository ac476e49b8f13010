"""One step of an LSTM and of a GRU, as formulas. Gates are in PyTorch's order.

A step takes each gate's share from the input, and then its share from the hidden state before. It
leaves the gates' values in place of the former, and one more array, its `memory`, for the backward
pass. Where `live` is false the step is padding, which passes the state and its gradient on.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from deeplayer.compiler.ir.expressions import Formula
from deeplayer.kernels.special import logistic


class Cell(NamedTuple):
    """`shares` is 1 if a gate's two shares have the same gradient, and 2 if not. The state is
    the hidden array and, if `states` is 2, the memory."""

    gates: int
    shares: int
    states: int
    forward: Formula
    backward: Formula


def _live_and_large(live: Any, *gradients: Any) -> tuple[Any, ...]:
    """A vanishing gradient is cut off before its products turn subnormal, which is slow."""
    least = float(np.finfo(gradients[0].dtype).tiny) * 2.0**20
    return tuple(np.where(live & ~(abs(value) < least), value, 0) for value in gradients)


def _lstm(*operands: Any) -> tuple[Any, ...]:
    i, f, g, o, _, _, from_i, from_f, from_g, from_o, cell_before, hidden_before, live = operands
    i, f, o = logistic(i + from_i), logistic(f + from_f), logistic(o + from_o)
    g = np.tanh(g + from_g)
    cell = f * cell_before + i * g
    hidden = np.where(live, o * np.tanh(cell), hidden_before)
    return i, f, g, o, np.where(live, cell, cell_before), hidden


def _lstm_gradients(*operands: Any) -> tuple[Any, ...]:
    *_, skipped, carried, gradient, i, f, g, o, cell, cell_before, _, live = operands
    gradient, squashed = gradient + skipped, np.tanh(cell)
    wrt_cell = carried + gradient * o * (1 - squashed * squashed)
    *wrt_gates, wrt_before = _live_and_large(
        live,
        wrt_cell * g * i * (1 - i),
        wrt_cell * cell_before * f * (1 - f),
        wrt_cell * i * (1 - g * g),
        gradient * squashed * o * (1 - o),
        wrt_cell * f,
    )
    return *wrt_gates, np.where(live, 0, gradient), np.where(live, wrt_before, carried)


def _gru(*operands: Any) -> tuple[Any, ...]:
    r, z, n, _, _, from_r, from_z, from_n, _, hidden_before, live = operands
    r, z = logistic(r + from_r), logistic(z + from_z)
    n = np.tanh(n + r * from_n)
    return r, z, n, from_n, np.where(live, n + z * (hidden_before - n), hidden_before)


def _gru_gradients(*operands: Any) -> tuple[Any, ...]:
    *_, carried, gradient, r, z, n, from_n, _, hidden_before, live = operands
    gradient = gradient + carried
    wrt_n = gradient * (1 - z) * (1 - n * n)
    wrt_r, wrt_z = wrt_n * from_n * r * (1 - r), gradient * (hidden_before - n) * z * (1 - z)
    r, z, n, from_n, before = _live_and_large(live, wrt_r, wrt_z, wrt_n, wrt_n * r, gradient * z)
    return r, z, n, r, z, from_n, np.where(live, before, gradient)


LSTM = Cell(4, 1, 2, _lstm, _lstm_gradients)
GRU = Cell(3, 2, 1, _gru, _gru_gradients)
