"""Small RBMs, and their distributions worked out state by state in plain NumPy."""

import itertools

import numpy as np
from hypothesis import strategies as st

import deeplayer as dl


def random_rbm(visible, hidden, seed=0, scale=1.0, units="binary", dtype=np.float64):
    rbm = dl.to(dl.RBM(visible, hidden, visible_units=units), dtype=dtype)
    rng = np.random.default_rng(seed)
    for array in rbm.arrays():
        array[...] = scale * rng.normal(size=array.shape)
    return rbm


small_rbms = st.builds(
    random_rbm, st.sampled_from([1, 3, 5]), st.sampled_from([1, 2, 7]), st.integers(0, 2**32)
)


def states(units):
    return np.array(list(itertools.product([0.0, 1.0], repeat=units)))


def energies(rbm, visible=None):
    """E(v, h), with a row for each v and a column for each h."""
    weight, a, b = rbm.arrays()
    v, h = states(rbm.visible) if visible is None else visible, states(rbm.hidden)
    own = -v @ a if rbm.visible_units == "binary" else ((v - a) ** 2).sum(1) / 2
    return own[:, None] - h @ b - v @ weight.T @ h.T


def joint(rbm):
    weights = np.exp(-energies(rbm))
    return weights / weights.sum()


def log_z(rbm):
    return np.log(np.exp(-energies(rbm)).sum())


def frequencies(samples):
    """How often each row of `states` occurs."""
    numbers = samples @ 2.0 ** np.arange(samples.shape[1])[::-1]
    return np.bincount(numbers.astype(int), minlength=2 ** samples.shape[1]) / len(samples)


def assert_drawn_from(samples, probabilities):
    """Each state's frequency is within five standard errors."""
    errors = np.sqrt(probabilities * (1 - probabilities) / len(samples))
    assert np.all(np.abs(frequencies(samples) - probabilities) <= 5 * errors + 2 / len(samples))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def statistics(rbm, visible, probabilities):
    """⟨h vᵀ⟩, ⟨v⟩ and ⟨h⟩ when the rows of `visible` have these probabilities."""
    hidden = sigmoid(visible @ rbm.weight.value.T + rbm.hidden_bias.value)
    return {
        "weight": (hidden.T * probabilities) @ visible,
        "visible_bias": probabilities @ visible,
        "hidden_bias": probabilities @ hidden,
    }


def contrast(rbm, data, model_probabilities):
    """The statistics of a distribution over all visible states, minus those of the data."""
    model = statistics(rbm, states(rbm.visible), model_probabilities)
    seen = statistics(rbm, data, np.full(len(data), 1 / len(data)))
    return {name: model[name] - seen[name] for name in model}


def transitions(rbm):
    """The probability of each visible state after one Gibbs step from each."""
    p = joint(rbm)
    return (p / p.sum(1, keepdims=True)) @ (p / p.sum(0)).T


def distance(first, second):
    return max(np.abs(first[name] - second[name]).max() for name in first)


def bars(count, seed=0):
    """Images of 4 × 4 in which each row is on or off."""
    rows = np.random.default_rng(seed).random((count, 4)) < 0.5
    return np.repeat(rows, 4, axis=1).astype(np.float32)
