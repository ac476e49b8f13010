import copy
import pickle
import threading
import typing

import numpy as np
import pytest

import deeplayer as dl
from tests.protocols.scalars import Output, Scale, backward


def test_the_optional_methods_follow_from_the_required_ones():
    layer = Scale(2.0)
    assert (layer(3.0), layer.apply(3.0), layer.aux_data(3.0)) == (6.0, 6.0, None)
    assert layer.backprop(3.0, None, 5.0) == 10.0
    assert layer.parameter_adjustment(3.0, None, 5.0) == 15.0


def test_the_required_methods_are_required():
    with pytest.raises(TypeError, match=r"adjustment.*inspectable_apply.*move"):
        dl.Layer()
    lazy = type("Lazy", (dl.Function,), {"inspectable_apply": lambda self, x: (x, None)})()
    with pytest.raises(TypeError, match="Lazy must define `backprop` or `adjustment`"):
        lazy.backprop(1.0, None, 1.0)


def test_learn_descends_in_the_training_mode_and_returns_the_loss():
    modes = []
    spy = dl.Lambda(lambda x: modes.append(dl.is_training()) or x, lambda x, gradient: gradient)
    layer = Scale(2.0)
    assert (layer >> spy).learn(3.0, Output(), lr=0.1) == 6.0
    assert layer.factor == pytest.approx(1.7)
    assert (modes, dl.is_training()) == ([True], False)


@pytest.mark.parametrize(("loss", "lr"), [(Output, 0.1), (abs, 0.1), (Output(), float("nan"))])
def test_learn_refuses_bad_arguments(loss, lr):
    layer = Scale(2.0)
    with pytest.raises(dl.LayerError):
        layer.learn(3.0, loss, lr)
    assert layer.factor == 2.0


def test_the_mode_nests_and_belongs_to_one_thread():
    seen = []
    with dl.training():
        with dl.training(False):
            seen.append(dl.is_training())
        thread = threading.Thread(target=lambda: seen.append(dl.is_training()))
        thread.start()
        thread.join()
        seen.append(dl.is_training())
    assert seen == [False, False, True]


def test_gradient_types_default_to_the_value_types():
    assert typing.get_args(dl.Layer[int, str]) == (int, str, typing.Any, typing.Any, int, str)
    assert typing.get_args(dl.Loss[float]) == (float, float)


def test_a_recorder_takes_over_the_call():
    class Tensor:
        def record_layer(self, layer):
            return "recorded", layer

    layer = Scale(2.0)
    assert layer(Tensor()) == ("recorded", layer)


def test_repr_spells_the_call():
    assert repr(dl.Dense(3, 2, bias=False)) == "Dense(3, 2, bias=False)"
    model = dl.Repeat(Scale(1.0) >> Scale(2.0), 3) >> (Scale(3.0) >> Scale(4.0)).frozen()
    assert (
        repr(model) == "Repeat(Scale(1.0) >> Scale(2.0), 3) >> (Scale(3.0) >> Scale(4.0)).frozen()"
    )
    assert repr(dl.LeakyReLU()) == "LeakyReLU(slope=0.01)"
    assert repr(Scale(np.zeros((2, 3)))) == "Scale(float64[2, 3])"
    assert repr(dl.Chain([Scale(1.0)] * 20)).splitlines()[1] == ">> Scale(1.0)"


class Fast(Scale):
    """Its required methods lean on its shortcuts, as fast layers' do."""

    def apply(self, x):
        return self.factor * x

    def inspectable_apply(self, x):
        return self.apply(x), None

    def backprop(self, x, aux, gradient):
        return gradient * self.factor

    def adjustment(self, x, aux, gradient):
        return gradient * x, self.backprop(x, aux, gradient)


class PlusOne:
    def inspectable_apply(self, x):
        return super().inspectable_apply(x)[0] + 1, None


def test_an_inherited_shortcut_never_bypasses_an_override():
    class Shifted(PlusOne, Fast):
        def adjustment(self, x, aux, gradient):
            return super().adjustment(x, aux, -gradient)

    class Doubled(Shifted):
        def inspectable_apply(self, x):
            return 2 * super().inspectable_apply(x)[0], None

    layer = Shifted(2.0)
    assert (layer(3.0), layer.inspectable_apply(3.0)[0]) == (7.0, 7.0)
    assert (layer.backprop(3.0, None, 1.0), backward(layer, 3.0)) == (-2.0, (-3.0, -2.0))
    assert Doubled(2.0)(3.0) == 14.0


def test_an_override_of_a_built_in_layer_is_never_fused_past():
    class Shifted(PlusOne, dl.ReLU): ...

    class Named(dl.ReLU):
        def describe(self): ...

    assert (dl.is_replayable(Shifted()), dl.is_replayable(Named())) == (False, True)
    assert not dl.is_replayable(dl.ReLU() >> dl.Residual(Shifted()).frozen())
    x = np.array([-1.0, 2.0])
    np.testing.assert_array_equal((dl.ReLU() >> Shifted() >> dl.ReLU())(x), [1, 3])


def test_a_method_set_on_an_instance_is_honoured_after_fusion():
    model, x = dl.ReLU() >> dl.ReLU(), np.array([-1.0, 2.0])
    np.testing.assert_array_equal(model(x), [0, 2])
    model[1].apply = lambda x: x + 1
    np.testing.assert_array_equal(model(x), [1, 3])
    del model[1].apply
    assert dl.is_replayable(model)
    np.testing.assert_array_equal(model(x), [0, 2])


class Net(dl.Learner):
    shared = dl.Dense(2, 2)
    body = shared >> dl.Tanh() >> shared >> dl.Dense(2, 1)


def test_each_learner_draws_its_own_weights_and_keeps_its_ties():
    dl.seed(0)
    first, second = Net(), Net()
    dl.seed(0)
    np.testing.assert_equal(dl.parameters(Net()), dl.parameters(first))
    assert not np.array_equal(first.shared.weight.value, second.shared.weight.value)
    assert first.body[0] is first.body[2] is first.shared is not Net.shared
    assert list(dl.parameters(first)) == ["0.weight", "0.bias", "3.weight", "3.bias"]


def test_a_learner_keeps_pretrained_weights_and_a_body_from_init():
    pretrained = dl.Dense(2, 2)
    pretrained.weight.value[...] = 7

    class Tuned(dl.Learner):
        body = pretrained >> dl.Tanh()

    class Given(dl.Learner):
        def __init__(self, body):
            self.body = body

    assert (Tuned().body[0].weight.value == 7).all()
    assert Tuned().body[0] is not pretrained
    assert Given(pretrained).body is pretrained
    with pytest.raises(TypeError, match="needs a `body`"):
        dl.Learner()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_used_model_can_be_cloned(clone):
    model, x = Net(), np.ones((3, 2), np.float32)
    before = model(x)
    twin = clone(model)
    model.learn(x, dl.MSE(before + 1))
    np.testing.assert_array_equal(twin(x), before)
    assert twin.body[0] is twin.body[2]


def test_a_new_body_takes_effect_inside_a_fused_chain():
    inner, x = Net(), np.ones((3, 2), np.float32)
    model = inner >> dl.ReLU()
    model(x)
    inner.body = dl.ReLU()
    np.testing.assert_array_equal(model(x), x)
