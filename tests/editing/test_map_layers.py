import dataclasses

import numpy as np
import pytest

import deeplayer as dl

X = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)


class Maximum(dl.Fork):
    def combine(self, outputs):
        return np.max(outputs, axis=0)

    def distribute(self, outputs, gradient):
        return [gradient * (np.argmax(outputs, axis=0) == i) for i in range(len(outputs))]


@dataclasses.dataclass(frozen=True)
class Table(dl.Composite):
    parts: dict

    def children(self):
        return tuple(self.parts.values())

    def inspectable_apply(self, x):
        return dl.Chain(self.children()).inspectable_apply(x)

    def adjustment(self, x, aux, gradient):
        return dl.Chain(self.children()).adjustment(x, aux, gradient)


class Net(dl.Learner):
    def __init__(self, inner):
        self.first = inner
        self.body = dl.Chain(inner, dl.Dense(4, 4))


COMBINATORS = {
    "residual": dl.Residual,
    "repeat": lambda inner: dl.Repeat(inner, 2),
    "many": lambda inner: dl.Many([inner, dl.Tanh()]),
    "frozen": dl.Frozen,
    "checkpointed": dl.Checkpointed,
    "sum": lambda inner: dl.Sum(inner, dl.Identity()),
    "combinator": lambda inner: dl.Combinator(dl.Identity(), inner, dl.Select(1)),
    "parallel": lambda inner: (
        dl.Branches(inner, inner) >> dl.Parallel(inner, dl.Tanh()) >> dl.Select(0)
    ),
    "per token": lambda inner: dl.Reshape(1, 4) >> dl.PerToken(inner) >> dl.Flatten(),
    "fork": lambda inner: Maximum(inner, dl.Tanh()),
    "dataclass": lambda inner: Table({"z": inner, "a": dl.Tanh()}),
    "learner": Net,
}


@pytest.mark.parametrize("wrap", COMBINATORS.values(), ids=COMBINATORS)
def test_a_layer_is_replaced_inside_any_combinator(wrap):
    def build(activation):
        dl.seed(0)
        return dl.Dense(4, 4) >> wrap(dl.Dense(4, 4) >> activation)

    model, expected = build(dl.ReLU()), build(dl.Sigmoid())
    with dl.kernels.reference():
        before = model(X)
        edited = dl.map_layers(
            model, lambda _, layer: dl.Sigmoid() if isinstance(layer, dl.ReLU) else layer
        )
        np.testing.assert_array_equal(edited(X), expected(X))
        np.testing.assert_array_equal(model(X), before)
    assert repr(edited) == repr(expected)
    for (name, value), (old_name, old) in zip(
        dl.state(edited).items(), dl.state(model).items(), strict=True
    ):
        assert (name, id(value)) == (old_name, id(old))


def test_ties_remain_and_a_shared_activation_is_no_tie():
    shared, relu = dl.Dense(4, 4), dl.ReLU()
    model, paths = shared >> relu >> dl.Residual(shared) >> relu, []

    def edit(path, layer):
        paths.append(path)
        return dl.Dense(4, 4) if layer is shared else dl.Tanh() if path == "3" else layer

    edited = dl.map_layers(model, edit)
    assert paths == ["0", "1", "2", "3", ""]
    assert edited[0] is edited[2].inner is not shared
    assert edited[1] is relu
    assert isinstance(edited[3], dl.Tanh)


def test_an_attribute_that_names_a_part_follows_it():
    edited = dl.map_layers(
        Net(dl.Dense(4, 4)), lambda path, layer: layer.frozen() if path == "0" else layer
    )
    assert edited.first is edited.body[0]
    assert isinstance(edited.first, dl.Frozen)


def test_get_layer_follows_the_paths_of_summary():
    shared = dl.Dense(4, 4)
    model = Net(dl.Residual(shared >> dl.Tanh() >> shared))
    assert dl.get_layer(model, "") is model
    assert dl.get_layer(model, "0") is dl.get_layer(model, "first") is model.first
    assert dl.get_layer(model, "0.0") is dl.get_layer(model, "0.2") is shared
    with pytest.raises(dl.LayerError, match=r"'0\.7'.*'0\.1'"):
        dl.get_layer(model, "0.7")


def test_mistakes_are_named():
    model = dl.Dense(4, 4) >> dl.Dense(4, 2)
    with pytest.raises(TypeError, match="gave None for Dense"):
        dl.map_layers(model, lambda path, layer: None)
    with pytest.raises(dl.ShapeError, match="takes width 4"):
        dl.map_layers(model, lambda path, layer: dl.Dense(4, 3) if path == "0" else layer)

    class Closed(Table):
        def children(self):
            return (model,)

    with pytest.raises(dl.LayerError, match="cannot be replaced"):
        dl.map_layers(Closed({}), lambda path, layer: layer.frozen())
