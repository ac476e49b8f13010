"""What a user changes, copies or subclasses between calls takes effect, replayed or not."""

import copy
import pickle

import numpy as np
import pytest

import deeplayer as dl
from tests.training.parts import Scale, bits, examples, fit, network

X, Y = examples()


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("last", [dl.Sigmoid(), dl.Softmax(), dl.Tanh() >> dl.Reshape(2, 1)])
def test_a_pipelines_result_may_become_its_gradient_in_place(last):
    model = dl.Dense(3, 2) >> last
    y, aux = model.inspectable_apply(X)
    expected = model.backprop(X, aux, y - 1)
    y -= 1
    np.testing.assert_array_equal(model.backprop(X, aux, y), expected)


def test_so_may_a_ragged_result():
    model, x = dl.Tanh() >> dl.Sigmoid(), dl.Ragged.from_lists([[[2.0], [4.0]], [], [[0.5]]])
    y, aux = model.inspectable_apply(x)
    gradient = copy.deepcopy(y)
    expected = model.backprop(x, aux, gradient).values
    y.values[...] = 0
    np.testing.assert_array_equal(model.backprop(x, aux, gradient).values, expected)


def test_an_array_assigned_to_a_weight_becomes_its_values():
    model = dl.Dense(3, 2, bias=False) >> dl.ReLU()
    model(X)
    model[0].weight = np.eye(2, 3)
    np.testing.assert_array_equal(model(X), X[:, :2].clip(0))
    with pytest.raises(dl.ShapeError, match=r"\(2, 3\).*\(3, 2\)"):
        model[0].weight = np.eye(3, 2)


@pytest.mark.parametrize("way", ["fit", "learn", "mixed"])
def test_a_parameter_moves_only_while_it_is_trainable(way):
    model = network() >> Scale() if way == "mixed" else network()
    optimizer = dl.AdamW(model[:5] if way == "mixed" else model)
    for trainable in (True, False, True):
        model[0].weight.trainable, before = trainable, bits(model)
        if way == "learn":
            model.learn(X, dl.CrossEntropy(Y))
        else:
            fit(model, optimizer=optimizer)
        assert (bits(model)["0.weight"] != before["0.weight"]) == trainable
        assert bits(model)["4.weight"] != before["4.weight"]


def test_each_elementwise_layer_reads_what_its_formulas_refer_to():
    def function(x):
        return factors[-1] * x

    def derivative(x, y):
        return factors[-1]

    factors = []
    for factor in (2.0, 3.0):
        factors.append(factor)
        layer = dl.Elementwise(function, derivative)
        np.testing.assert_array_equal(layer(X), factor * X)
        np.testing.assert_array_equal(layer.backprop(X, X, X), factor * X)


def test_formulas_that_are_methods_follow_their_layers_attributes():
    class Times(dl.Elementwise):
        def __init__(self):
            self.factor = 2.0
            super().__init__(self.times, lambda x, y: self.factor)

        def times(self, x):
            return self.factor * x

    model = dl.Flatten() >> Times()
    model(X)
    model[1].factor = 4.0
    np.testing.assert_array_equal(model(X), 4 * X)


def test_a_setting_that_is_a_property_is_read_on_every_call():
    class Scheduled(dl.Softmax):
        def __init__(self):
            self.axes = [0]

        @property
        def axis(self):
            return self.axes[-1]

    model = dl.ReLU() >> Scheduled()
    for axis in (0, 1):
        model[1].axes.append(axis)
        np.testing.assert_allclose(model(X).sum(axis), 1, rtol=1e-5)


def test_an_activation_that_is_given_a_move_learns_as_the_first_stage():
    class PReLU(dl.LeakyReLU):
        def adjustment(self, x, y, gradient):
            return float((gradient * x.clip(max=0)).sum()), self.backprop(x, y, gradient)

        def move(self, adjustment):
            self.slope += adjustment

    model = PReLU() >> network()
    twin, step = copy.deepcopy(model), dl.TrainingStep(model, dl.CrossEntropy, dl.SGD(model, 0.1))
    dl.seed(0)
    step(X, Y)
    dl.seed(0)
    twin.learn(X, dl.CrossEntropy(Y), 0.1)
    assert model[0].slope == pytest.approx(twin[0].slope) != 0.01


def test_a_subclass_of_a_chain_follows_its_new_stages():
    class Logged(dl.Chain):
        def apply(self, x):
            return super().apply(x)

    model = Logged(dl.Dense(3, 4))
    model(X)
    model.layers += (dl.Dense(4, 2),)
    assert model(X).shape == (len(X), 2)


def test_a_subclass_of_a_loss_may_keep_anything():
    class Noted(dl.CrossEntropy):
        def __init__(self, labels):
            super().__init__(labels)
            self.classes = set(labels.tolist())

    assert fit(network(), loss=Noted).loss == pytest.approx(fit(network()).loss, rel=1e-3)


def test_a_rule_follows_its_private_settings():
    class Gated(dl.SGD):
        _gate = 1.0

        def coefficients(self, lr, step):
            return (dl.kernels.elementwise(np.multiply, lr, self._gate),)

    model = dl.Dense(3, 2)
    fit(model, optimizer=(optimizer := Gated(model)))
    optimizer._gate, before = 0.0, bits(model)
    fit(model, optimizer=optimizer)
    assert bits(model) == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_of_a_step_trains_its_own_model(duplicate):
    model = dl.Dense(3, 2)
    step = dl.TrainingStep(model, dl.CrossEntropy, dl.Adam(model))
    step(X, Y)
    twin, before = duplicate(step), bits(model)
    twin(X, Y)
    assert bits(model) == before
    step(X, Y)
    assert bits(model) == bits(twin.model)


def test_a_step_follows_its_new_optimizer():
    model = network()
    step = dl.TrainingStep(model, dl.CrossEntropy, dl.SGD(model))
    step(X, Y)
    step.optimizer, before = dl.Adam(model[4]), bits(model)
    step(X, Y)
    assert bits(model)["0.weight"] == before["0.weight"]
    assert bits(model)["4.weight"] != before["4.weight"]


def test_a_compiled_model_survives_pickling():
    infer = dl.compile(network())
    np.testing.assert_array_equal(infer(X), pickled(infer)(X))


def test_a_body_that_is_a_property_follows_its_parts():
    class Headed(dl.Learner):
        head = dl.Dense(3, 2)

        @property
        def body(self):
            return dl.Tanh() >> self.head

    model = dl.Flatten() >> Headed()
    model(X)
    model[1].head = dl.Dense(3, 4)
    assert model(X).shape == (len(X), 4)


def test_a_class_level_list_of_layers_is_copied_with_the_body():
    class Blocks(dl.Learner):
        blocks = (dl.Dense(3, 3), dl.Dense(3, 3))
        body = dl.Many(blocks)

    first, second = Blocks(), Blocks()
    assert first.blocks[1] is first.body[1] is not second.blocks[1]


def test_a_list_of_rows_is_one_array():
    model = network()
    np.testing.assert_allclose(model(list(X)), model(X), atol=1e-6)
    np.testing.assert_allclose(dl.compile(model)(list(X)), model(X), atol=1e-6)


@pytest.mark.parametrize("forget", [lambda state: state.clear(), lambda state: state.pop("weight")])
def test_an_optimizer_starts_afresh_where_its_state_is_dropped(forget):
    layer = dl.Dense(1, 1, bias=False, initializer=dl.Constant(0))
    optimizer = dl.Momentum(layer, lr=1)
    optimizer.step({"weight": np.ones((1, 1))})
    forget(optimizer.state)
    optimizer.step({"weight": np.ones((1, 1))})
    assert layer.weight.value == -2
