"""The statistics of contrastive divergence, gathered a block of rows at a time."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.compiler.dispatch import kernel
from deeplayer.kernels.boltzmann.states import hidden_states, visible_states, weight_correction
from deeplayer.kernels.boltzmann.units import UnitKind
from deeplayer.kernels.formulas import assign, convert, elementwise
from deeplayer.kernels.reductions import reduce

# A large batch goes through in blocks, whose states stay in the cache and share their memory.
# Each block is traced, so there must not be many.
_BLOCK_ROWS = 512
_MOST_BLOCKS = 128


class Statistics(NamedTuple):
    """Means over the examples and over the model's samples."""

    correction: Array
    """⟨h vᵀ⟩ of the model minus that of the data."""
    visible: Array
    hidden: Array
    model_visible: Array
    model_hidden: Array
    error: Array
    """The mean squared difference between the data and its reconstruction."""


@kernel
def contrast(
    visible: Array,
    parameters: tuple[Array, Array, Array],
    units: UnitKind,
    steps: int,
    sample_visible: bool,
    chains: Array | None,
) -> Statistics:
    """Take `steps` Gibbs steps from the examples, or else from the hidden states in `chains`,
    which are advanced in place. `parameters` are the weight, visible bias and hidden bias."""
    weight, visible_bias, hidden_bias = parameters
    counts = len(visible), len(visible if chains is None else chains)

    def block(data: Array, own_chains: Array | None) -> Statistics:
        data = convert(data, weight.dtype)
        hidden, states = hidden_states(data, weight, hidden_bias)
        means, sample = visible_states(states, weight, visible_bias, units)
        error = reduce(np.add, _squared_error, means, data, 1 / visible.size)
        for step in range(steps):
            if step or own_chains is not None:
                start = states if step or own_chains is None else own_chains
                means, sample = visible_states(start, weight, visible_bias, units)
            dream = sample if sample_visible else means
            dream_hidden, states = hidden_states(dream, weight, hidden_bias)
        if own_chains is not None:
            assign(own_chains, states)
        return Statistics(
            weight_correction(data, hidden, dream, dream_hidden, counts),
            _sum_scaled_rows(data, counts[0]),
            _sum_scaled_rows(hidden, counts[0]),
            _sum_scaled_rows(dream, counts[1]),
            _sum_scaled_rows(dream_hidden, counts[1]),
            error,
        )

    blocks = min(-(-max(counts) // _BLOCK_ROWS), _MOST_BLOCKS, *counts)

    def part(rows: Any, index: int) -> Any:
        if rows is None:
            return None
        return rows[len(rows) * index // blocks : len(rows) * (index + 1) // blocks]

    total = block(part(visible, 0), part(chains, 0))
    for index in range(1, blocks):
        more = block(part(visible, index), part(chains, index))
        total = Statistics(*(elementwise(np.add, *pair) for pair in zip(more, total, strict=True)))
    return total


def _sum_scaled_rows(rows: Array, count: int) -> Any:
    return reduce(np.add, np.multiply, rows, 1 / count, axis=0)


def _squared_error(x: Any, target: Any, share: Any) -> Any:
    return (x - target) * (x - target) * share
