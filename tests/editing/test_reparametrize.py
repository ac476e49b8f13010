import copy

import numpy as np
import pytest

import deeplayer as dl
from deeplayer.testing import check_layer
from tests.editing.test_lora import normal, perturb

X = normal(5, 4)


def unit_rows(weight):
    return weight / np.sqrt((weight * weight).sum(-1, keepdims=True))


class Block(dl.Derived):
    def __init__(self):
        self.gain, self.mixers = dl.Parameter(1 + normal(4) / 4), [dl.Parameter(normal(4, 4))]
        self.up = dl.Dense(4, 4)

    def forward(self, x):
        return np.tanh(self.up(x * self.gain.value)) @ self.mixers[0].value / self.up.outputs


class Scale(dl.Layer):
    """Its adjustment is a bare array."""

    def __init__(self):
        self.factor = dl.Parameter(normal(4))

    def inspectable_apply(self, x):
        return x * self.factor.value, None

    def adjustment(self, x, aux, gradient):
        return (x * gradient).sum(0), gradient * self.factor.value

    def move(self, adjustment):
        self.factor.value += adjustment


@pytest.mark.parametrize(
    ("layer", "name", "x"),
    [
        (dl.Dense(4, 3), "weight", X),
        (dl.Embedding(5, 3), "weight", np.array([1, 4, 1])),
        (Scale(), "factor", X),
        pytest.param(dl.SelfAttention(4, 2), "in_proj_weight", X[None], marks=pytest.mark.slow),
        pytest.param(Block(), "mixers.0", X, marks=pytest.mark.slow),
        pytest.param(Block(), "up.weight", X, marks=pytest.mark.slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_transformed_weight_has_true_gradients(layer, name, x):
    edited, expected = dl.reparametrize(layer, name, unit_rows), copy.deepcopy(layer)
    value = dl.state(expected)[name]
    value[...] = unit_rows(value)
    np.testing.assert_allclose(edited(x), expected(x), atol=1e-5)
    assert list(dl.parameters(edited)) == list(dl.parameters(layer))
    check_layer(edited, x, directions=1)


def test_every_use_of_a_tied_parameter_changes_and_transforms_stack():
    first, second = dl.Dense(4, 4, bias=False), dl.Dense(4, 4, bias=False)
    second.weight = first.weight
    once = dl.reparametrize(first >> second, "1.weight", dl.Tanh())
    twice = dl.reparametrize(once, "0.weight", dl.Sigmoid())
    weight = 1 / (1 + np.exp(-np.tanh(first.weight.value)))
    with dl.kernels.reference():
        np.testing.assert_allclose(twice(X), X @ weight.T @ weight.T, atol=1e-5)
        check_layer(twice, X)


def test_lora_reaches_inside_a_derived_layer():
    block = Block()
    before, tuned = copy.deepcopy(dl.state(block)), dl.add_lora(block, 2, ["up", "mixers"])
    factors = copy.deepcopy(dl.parameters(perturb(tuned)))
    assert len(factors) == 4
    dl.fit(
        tuned, X, X, loss=dl.MSE, optimizer=dl.Adam(tuned), batch_size=5, epochs=2, progress=False
    )
    np.testing.assert_equal(dl.state(block), before)
    assert all((value != factors[name]).any() for name, value in dl.parameters(tuned).items())
    merged = dl.merge_lora(tuned)
    np.testing.assert_allclose(merged(X), tuned(X), atol=1e-5)
    assert list(dl.parameters(merged)) == list(before)


def test_map_layers_passes_only_the_layers_of_a_derived_layer():
    paths = []
    dl.map_layers(Block(), lambda path, layer: paths.append(path) or layer)
    assert paths == ["up", ""]


def test_mistakes_are_named():
    layer = dl.Dense(4, 3)
    with pytest.raises(dl.LayerError, match=r"'wieght'.*'weight'"):
        dl.reparametrize(layer, "wieght", np.exp)
    with pytest.raises(dl.ShapeError, match=r"keep shape \(3, 4\), got float32\[4, 3\]"):
        dl.reparametrize(layer, "weight", dl.Transpose(1, 0))(X)
    with pytest.raises(AttributeError, match="compute_weights"):
        _ = dl.reparametrize(layer, "weight", np.exp).weight


def test_a_summary_counts_a_derived_layer_s_own_parameters():
    model = dl.reparametrize(Block(), "gain", dl.Tanh()) >> dl.add_lora(Block(), 2)
    counts = dl.summary(model, X)
    assert counts.parameters - counts.frozen == 40 + 16  # The second block trains only its factors.
