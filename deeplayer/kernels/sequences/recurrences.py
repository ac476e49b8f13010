"""A recurrent cell run along a batch of sequences, and back.

Only the product with the hidden state has to wait for the step before. The inputs' projection and
all weight gradients are single products over every step, on buffers that are (steps, batch, ...).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from deeplayer.backend.arrays import CACHE_LINE, Array, Shape
from deeplayer.compiler.dispatch import kernel
from deeplayer.kernels.formulas import assign, convert, copy, update
from deeplayer.kernels.products import linear_wrt_weight, matmul, product
from deeplayer.kernels.reductions import reduce_sum
from deeplayer.kernels.sequences.cells import Cell
from deeplayer.kernels.sequences.padding import get_tokens, make_token_mask
from deeplayer.kernels.sequences.scanning import empty, scan


class Trajectory(NamedTuple):
    """What the backward pass needs. `memory` and `hidden` have one more step, the first state."""

    inputs: Array
    gates: Array
    memory: Array
    hidden: Array
    lengths: Array | None


@kernel
def recur(
    cell: Cell,
    reverse: bool,
    keep: bool,
    state: Sequence[Any] | None,
    x: Array,
    lengths: Array | None,
    *weights: Array,
) -> tuple[Array, Trajectory | None, tuple[Array, ...]]:
    """Each step's hidden state, the trajectory if it is to be kept, and the final state.

    `x` is (batch, steps, features), and its padding must be finite. The result's is undefined.
    `state` has `cell.states` parts, with None for zeros. Without it the final state is empty.
    """
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    inputs = convert(x, weight_ih.dtype).swapaxes(0, 1)
    (steps, batch, _), (width, size), real = inputs.shape, weight_hh.shape, weight_hh.dtype
    tokens = get_tokens(inputs)
    gates = product(tokens, weight_ih.T, bias_ih, True).reshape(steps, batch, width)
    initial = [*(state or ()), None, None][:2]
    hidden, memory = (
        _allocate_states((steps, batch, size), real, reverse, part) for part in initial
    )

    def step(
        gates: Array,
        memory_before: Array,
        memory: Array,
        hidden_before: Array,
        hidden: Array,
        live: Array,
        weight: Array,
        bias: Array,
    ) -> None:
        shares = _split(product(hidden_before, weight, bias, True), cell)
        targets = [*_split(gates, cell), memory, hidden]
        update(cell.forward, targets, *shares, memory_before, hidden_before, live)

    states = *_before_and_after(memory, reverse), *_before_and_after(hidden, reverse)
    live = make_token_mask(lengths, batch, steps).T[..., None]
    scan(step, [gates, *states, live], [], [_pad_row_stride(weight_hh.T), bias_hh], width, reverse)
    trajectory = Trajectory(tokens, gates, memory, hidden, lengths) if keep else None
    final = [copy(part[0 if reverse else -1]) for part in (hidden, memory)[: len(state or ())]]
    return states[3].swapaxes(0, 1), trajectory, tuple(final)


@kernel
def recur_gradients(
    cell: Cell,
    gradient: Array,
    trajectory: Trajectory,
    weight_ih: Array,
    weight_hh: Array,
    reverse: bool,
    wrt_final: Sequence[Any] | None,
) -> tuple[Any, ...]:
    """The gradients for the first state, for x, and for both weights and both biases."""
    tokens, gates, memory, hidden, lengths = trajectory
    (steps, batch, width), size, real = gates.shape, weight_hh.shape[1], weight_hh.dtype
    timeline = _allocate_states(gates.shape, real, not reverse, None)
    later, wrt_hidden_share = _before_and_after(timeline, not reverse)
    carried = [empty((batch, size), real) for _ in range(cell.states)]
    for target, part in zip(carried, wrt_final or [None] * cell.states, strict=True):
        assign(target, 0.0 if part is None else part)
    wrt_shares = [*(empty(gates.shape, real) for _ in range(cell.shares - 1)), wrt_hidden_share]

    def step(gradient: Array, later: Array, gates: Array, *rest: Array) -> None:
        memory, memory_before, hidden_before, live, *carried, weight = rest[cell.shares :]
        targets = [part for share in rest[: cell.shares] for part in _split(share, cell)] + carried
        operands = *_split(gates, cell), memory, memory_before, hidden_before, live
        update(cell.backward, targets, product(later, weight, gradient, True), *operands)

    hidden_before = _before_and_after(hidden, reverse)[0]
    live = make_token_mask(lengths, batch, steps).T[..., None]
    sequences = [gradient.swapaxes(0, 1), later, gates, *wrt_shares]
    sequences += [*_before_and_after(memory, reverse)[::-1], hidden_before, live]
    scan(step, sequences, carried, [_pad_row_stride(weight_hh)], width, not reverse)
    carried[0] = product(timeline[-1 if reverse else 0], weight_hh, carried[0], True)
    flat = [get_tokens(share) for share in wrt_shares]
    wrt_biases = [reduce_sum(share, 0) for share in flat]
    return (
        tuple(carried[: len(wrt_final or ())]),
        matmul(flat[0], weight_ih).reshape(steps, batch, tokens.shape[1]).swapaxes(0, 1),
        linear_wrt_weight(flat[0], tokens),
        linear_wrt_weight(flat[-1], get_tokens(hidden_before)),
        wrt_biases[0],
        copy(wrt_biases[-1]),
    )


def _pad_row_stride(weight: Array) -> Array:
    """A copy whose rows lie an odd number of cache lines apart, and so use all the cache's sets."""
    (rows, columns), line = weight.shape, CACHE_LINE // weight.dtype.itemsize
    staggered = empty((rows, (-(-columns // line) | 1) * line), weight.dtype)[:, :columns]
    assign(staggered, weight)
    return staggered


def _allocate_states(shape: Shape, real: Any, reverse: bool, initial: Array | None) -> Array:
    """A buffer for every step, and `initial` or zeros for the one before the first."""
    timeline = empty((shape[0] + 1, *shape[1:]), real)
    assign(timeline[-1 if reverse else 0], 0.0 if initial is None else initial)
    return timeline


def _before_and_after(timeline: Array, reverse: bool) -> tuple[Array, Array]:
    return (timeline[1:], timeline[:-1]) if reverse else (timeline[:-1], timeline[1:])


def _split(gates: Array, cell: Cell) -> list[Array]:
    size = gates.shape[1] // cell.gates
    return [gates[:, gate * size : (gate + 1) * size] for gate in range(cell.gates)]
