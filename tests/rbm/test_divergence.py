import numpy as np
import pytest

import deeplayer as dl
from tests.rbm.enumeration import (
    contrast,
    distance,
    frequencies,
    joint,
    log_z,
    random_rbm,
    sigmoid,
    states,
    transitions,
)

CD = dl.ContrastiveDivergence
PATTERNS = np.array([[1.0, 0, 1, 0], [1, 1, 0, 0], [0, 0, 0, 1]])
DATA = np.tile(PATTERNS, (170, 1))


def averaged(method, rbm, calls=100, state=None):
    adjustments = [method(rbm, DATA, state)[0] for _ in range(calls)]
    return {name: np.mean([each[name] for each in adjustments], 0) for name in adjustments[0]}


def seeded(method, rbm, data, state=None):
    dl.seed(0)
    return method(rbm, data, state)[0]


def exact_gradient(rbm):
    """Of the mean of −log p(v), by central differences."""
    gradient = {}
    for name, array in dl.parameters(rbm).items():
        gradient[name] = np.zeros_like(array)
        for index in np.ndindex(array.shape):
            for sign in (1, -1):
                array[index] += sign * 1e-6
                gradient[name][index] += sign * (rbm.free_energy(DATA).mean() + log_z(rbm)) / 2e-6
                array[index] -= sign * 1e-6
    return gradient


@pytest.mark.slow
def test_cd_k_tends_to_the_exact_gradient():
    dl.seed(0)
    rbm = random_rbm(4, 3, seed=3, scale=2)
    exact, errors = exact_gradient(rbm), []
    for k in (1, 3, 40):
        estimate = averaged(CD(k), rbm)
        after = frequencies(DATA) @ np.linalg.matrix_power(transitions(rbm), k)
        assert distance(estimate, contrast(rbm, DATA, after)) < 0.01
        errors.append(distance(estimate, exact))
    assert errors[0] > errors[1] > 0.02 > 0.01 > errors[2]


def test_persistent_chains_give_the_exact_gradient_with_one_step():
    dl.seed(0)
    rbm, state = random_rbm(4, 3, seed=3, scale=2), {}
    method = CD(persistent=True, chains=2001)
    averaged(method, rbm, 50, state)
    assert state["chains"].shape == (2001, 3)
    assert distance(averaged(method, rbm, 100, state), exact_gradient(rbm)) < 0.01


@pytest.mark.parametrize("rows", [1, 7, 1301])
@pytest.mark.parametrize("units", ["binary", "gaussian"])
def test_saturated_hidden_units_give_the_formula_exactly(rows, units, rng):
    rbm, data = random_rbm(5, 3, units=units), rng.random((rows, 5))
    rbm.hidden_bias.value = [900, -900, 900]
    hidden = np.array([1.0, 0.0, 1.0])
    dream = hidden @ rbm.weight.value + rbm.visible_bias.value
    dream = sigmoid(dream) if units == "binary" else dream
    adjustment, error = CD(2, sample_visible=False)(rbm, data)
    np.testing.assert_allclose(adjustment["weight"], np.outer(hidden, dream - data.mean(0)))
    np.testing.assert_allclose(adjustment["visible_bias"], dream - data.mean(0))
    np.testing.assert_allclose(adjustment["hidden_bias"], 0, atol=1e-12)
    assert error == pytest.approx(np.mean((dream - data) ** 2))


def test_a_large_batch_is_an_unbiased_mean():
    dl.seed(0)
    rbm = random_rbm(4, 3)
    data = np.repeat(PATTERNS, [3000, 1000, 1003], axis=0)
    expected = contrast(rbm, data, frequencies(data) @ transitions(rbm))
    assert distance(CD()(rbm, data)[0], expected) < 0.03


def test_weight_decay_leaves_the_biases_alone():
    rbm = random_rbm(4, 3)
    expected = seeded(CD(), rbm, DATA)
    expected["weight"] += 0.3 * rbm.weight.value
    assert distance(seeded(CD(weight_decay=0.3), rbm, DATA), expected) < 1e-12


def test_sparsity_adds_the_excess_to_each_unit_s_input():
    rbm = random_rbm(4, 3)
    expected, excess = seeded(CD(), rbm, DATA), 2 * (rbm(DATA).mean(0) - 0.1)
    expected["hidden_bias"] += excess
    expected["weight"] += np.outer(excess, DATA.mean(0))
    assert distance(seeded(CD(sparsity=0.1, sparsity_cost=2), rbm, DATA), expected) < 1e-12


def test_centring_is_the_gradient_of_the_centred_energy():
    dl.seed(0)
    rbm, state = random_rbm(4, 3, scale=0.5), {}
    v, p = states(4), joint(rbm).sum(1)
    mu, lam = DATA.mean(0), rbm(DATA).mean(0)
    weight = ((rbm(v) - lam).T * p) @ (v - mu) - (rbm(DATA) - lam).T @ (DATA - mu) / len(DATA)
    expected = {
        "weight": weight,
        "visible_bias": p @ v - mu - lam @ weight,
        "hidden_bias": p @ rbm(v) - lam - weight @ mu,
    }
    assert distance(averaged(CD(10, centring=True), rbm, state=state), expected) < 0.01
    assert distance(contrast(rbm, DATA, p), expected) > 0.1
    np.testing.assert_allclose(state["visible_offsets"], mu)


def test_the_offsets_follow_the_data_slowly():
    rbm, state, method = random_rbm(2, 2), {}, CD(centring=True)
    for _ in range(200):
        method(rbm, [[0.0, 0.0]], state)
    method(rbm, [[1.0, 0.0]], state)
    np.testing.assert_allclose(state["visible_offsets"], [0.01, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rbm: CD(0), "k must be at least 1"),
        (lambda rbm: CD(sparsity=1), "sparsity must be above 0 and under 1"),
        (lambda rbm: CD(weight_decay=-1), "weight_decay must be at least 0"),
        (lambda rbm: CD(chains=5), "needs persistent=True"),
        (lambda rbm: CD(persistent=True)(rbm, DATA), "need a dict"),
        (lambda rbm: CD()(rbm, DATA[:0]), "no examples"),
        (lambda rbm: CD()(rbm, DATA * 255), "got 255; scale the data"),
        (lambda rbm: CD()(rbm, DATA * np.nan), "the data holds nan"),
        (lambda rbm: CD(persistent=True)(rbm, DATA, {"chains": DATA}), "chains had shape"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(dl.RBM(4, 3))
