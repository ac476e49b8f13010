import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deeplayer as dl


def changes(gradients, **settings):
    """What each gradient does to one weight."""
    layer = dl.to(dl.Dense(1, 1, bias=False), dtype=np.float64)
    optimizer, found = dl.AdaptiveStep(layer, **settings), []
    for gradient in gradients:
        layer.weight.value = [[0.0]]
        optimizer.step({"weight": np.array([[float(gradient)]])})
        found.append(layer.weight.value.item())
    return found


def test_the_step_grows_and_shrinks_with_the_sign():
    found = changes([1, 1, 1, -1, -1, 0, 1], lr=1, momentum=0)
    assert found == pytest.approx([-1, -1.2, -1.44, 1.152, 1.3824, 0, -0.884736])


def test_the_step_does_not_scale_the_momentum_term():
    assert changes([1, 1, 0], lr=0.1, momentum=0.5) == pytest.approx([-0.1, -0.17, -0.085])


def test_the_step_has_a_cap_and_a_floor():
    assert changes([1] * 50, lr=0.1, momentum=0, max_step=2)[-1] == pytest.approx(-2)
    assert changes([1, -1] * 50, lr=0.1, momentum=0)[-1] == pytest.approx(1e-5)
    assert changes([1] * 5000, lr=0)[-1] == 0


def test_tiny_gradients_still_have_a_sign():
    assert changes([1e-200] * 2, lr=1, momentum=0)[1] * 1e200 == pytest.approx(-1.2)


@given(st.integers(0, 2**32))
def test_each_weight_follows_the_rule_on_its_own(seed):
    gradients = np.random.default_rng(seed).normal(0.5, size=(12, 3, 7))
    layer = dl.Dense(7, 3, bias=False, initializer=dl.Constant(0))
    optimizer = dl.AdaptiveStep(layer, 0.1, 0.7, increase=1.5, decrease=0.6, max_step=0.3)
    step, change, expected = 0.1, 0, 0
    for t, gradient in enumerate(gradients):
        optimizer.step({"weight": gradient.astype(np.float32)})
        if t:
            step = np.minimum(step * np.where(gradient * gradients[t - 1] > 0, 1.5, 0.6), 0.3)
        change = 0.7 * change - step * gradient
        expected += change
    np.testing.assert_allclose(layer.weight.value, expected, atol=1e-5)


@pytest.mark.parametrize(
    "settings", [{"increase": 0.9}, {"decrease": 1.1}, {"max_step": 0}, {"momentum": 1}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        dl.AdaptiveStep(dl.Dense(1, 1), **settings)
