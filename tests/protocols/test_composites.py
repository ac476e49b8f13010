import numpy as np
import pytest

import deeplayer as dl
from deeplayer_protocols import hooks, ties
from tests.protocols.scalars import Output, Scale, backward

NOTHING = dl.NoAdjustment()


class Counted(Scale):
    moves = 0

    def move(self, adjustment):
        self.moves += 1
        super().move(adjustment)


class Halving(dl.Learner):
    def __init__(self, body):
        self.body = body

    def move(self, adjustment):
        super().move(dl.scale(adjustment, 0.5))


def test_a_chain_is_flat_and_can_be_indexed():
    a, b, c = Scale(2.0), Scale(3.0), Scale(5.0)
    model = a >> (b >> c)
    assert (list(model), model[-1], list(model[1:])) == ([a, b, c], c, [b, c])
    assert backward(model, 7.0) == ((105.0, 70.0, 42.0), 30.0)
    assert (model[:0](7.0), backward(model[:0], 7.0)) == (7.0, ((), 1.0))


def test_many_hands_each_layer_its_own_adjustment():
    many = dl.Many(Scale(factor) for factor in (2.0, 3.0))
    many.move([10.0, 20.0])
    assert [layer.factor for layer in many] == [12.0, 23.0]


def test_only_layers_compose():
    with pytest.raises(TypeError, match=r"write ReLU\(\.\.\.\)"):
        Scale(1.0) >> dl.ReLU
    with pytest.raises(TypeError, match="expected a Layer"):
        dl.Repeat(abs, 2)
    with pytest.raises(ValueError, match="times >= 0"):
        dl.Repeat(Scale(1.0), -1)


@pytest.mark.parametrize(
    "twice",
    [
        lambda layer: layer >> layer,
        lambda layer: dl.Repeat(layer, 2),
        lambda layer: dl.Many([dl.Chain(layer), dl.Checkpointed(dl.Repeat(layer, 1))]),
    ],
)
def test_tied_weights_add_their_adjustments_and_move_once(twice):
    layer = Counted(2.0)
    model = twice(layer)
    assert ties.leaf_adjustments(model, backward(model, 3.0)[0]) == [(layer, 12.0)]
    model.learn(3.0, Output(), lr=0.1)
    assert (layer.factor, layer.moves) == (pytest.approx(0.8), 1)


def test_leaf_adjustments_go_back_to_the_first_live_place():
    layer, other = Scale(2.0), Scale(1.0)
    model = dl.Chain(layer.frozen(), layer >> other, layer)
    like = backward(model, 1.0)[0]
    rebuilt = ties.with_leaf_adjustments(model, like, {id(layer): 5.0, id(other): 6.0})
    assert rebuilt == (NOTHING, (5.0, 6.0), NOTHING)


def test_a_composite_with_its_own_move_is_asked():
    layer, other = Counted(0.0), Counted(0.0)
    model = Halving(layer) >> other
    model.move((4.0, 4.0))
    assert (layer.factor, other.factor) == (2.0, 4.0)
    assert (ties.has_own_move(model), ties.has_own_move(layer >> other)) == (True, False)
    (Halving(layer) >> layer).move((4.0, 4.0))
    assert (layer.factor, layer.moves) == (6.0, 2)


def test_a_wrong_structure_is_refused_before_anything_moves():
    first = Counted(1.0)
    model = dl.Chain(first, Scale(1.0) >> Scale(1.0))
    with pytest.raises(dl.StructureError, match=r"at stage 1: .* tuple of 2.* not \(float\)"):
        model.move((1.0, (1.0,)))
    assert first.moves == 0


def test_a_frozen_layer_only_backpropagates_outside_the_training_mode():
    class Spy(Counted):
        def inspectable_apply(self, x):
            return self.factor * x, dl.is_training()

        def adjustment(self, x, aux, gradient):
            raise AssertionError("no parameter gradient is wanted")

        def backprop(self, x, aux, gradient):
            assert aux is False
            return gradient * self.factor

    first, spy = Scale(2.0), Spy(5.0)
    (first >> spy.frozen()).learn(3.0, Output(), lr=0.1)
    assert (first.factor, spy.moves) == (pytest.approx(0.5), 0)
    assert spy.frozen().frozen().unfrozen() is spy


def test_a_layer_frozen_at_one_place_moves_by_the_other():
    layer = Scale(2.0)
    (layer >> layer.frozen()).learn(3.0, Output(), lr=0.1)
    assert layer.factor == pytest.approx(1.4)


def test_learning_sends_no_gradient_below_the_first_layer_that_learns():
    def never(x, gradient):
        raise AssertionError("nothing needs this gradient")

    layer = Scale(2.0)
    (dl.Lambda(abs, never) >> layer).learn(-3.0, Output(), lr=0.1)
    assert layer.factor == pytest.approx(1.7)


def test_a_function_that_is_given_a_move_learns_as_a_first_stage():
    class Sloped(dl.LeakyReLU):
        def adjustment(self, x, aux, gradient):
            return float(np.sum(np.minimum(x, 0) * gradient)), self.backprop(x, aux, gradient)

        def move(self, adjustment):
            self.slope += adjustment

    layer = Sloped(0.5)
    (layer >> dl.Flatten()).learn(np.array([[-2.0]]), dl.MSE([[0.0]]), lr=0.1)
    assert layer.slope == pytest.approx(0.1)


def test_a_combinator_follows_its_rule():
    ratio = dl.Lambda(lambda p: p[0] / p[1], lambda p, g: (g / p[1], -g * p[0] / p[1] ** 2))
    model = dl.Combinator(Scale(6.0), Scale(2.0) >> Scale(1.0), ratio >> Scale(10.0))
    assert model(4.0) == 30.0
    assert backward(model, 4.0) == ((5.0, (-15.0, -30.0), (NOTHING, 3.0)), 0.0)
    assert model.backprop(4.0, model.aux_data(4.0), 1.0) == 0.0


def test_branches_sum_their_input_gradients():
    model = dl.Branches(Scale(2.0), Scale(3.0))
    assert (model(5.0), backward(model, 5.0, (1.0, 10.0))) == ((10.0, 15.0), ((5.0, 50.0), 32.0))
    with pytest.raises(dl.StructureError, match="tuple of 2"):
        backward(model, 5.0, 1.0)


def test_each_run_of_replayable_stages_is_offered_for_fusion(monkeypatch):
    class BuiltIn(Scale, replayable=True): ...

    offers = []

    def fuse(layers, first_place):
        offers.append((len(layers), first_place))
        return dl.Stages(layers, first_place)

    monkeypatch.setattr(hooks.engine, "fuse", fuse)
    model = BuiltIn(1.0).frozen() >> Scale(2.0) >> BuiltIn(3.0) >> BuiltIn(5.0)
    aux = model.aux_data(1.0)
    assert (model(1.0), offers) == (30.0, [(1, 0), (2, 2)])
    model[2].apply = model[2].apply  # no longer replayable, between the two passes
    expected = (NOTHING, 15.0, 10.0, 6.0)
    assert model.adjustment(1.0, aux, 1.0) == (expected, 30.0)
    assert model.parameter_adjustment(1.0, aux, 1.0) == expected


def test_known_widths_are_checked_when_layers_are_composed():
    block = dl.Residual(dl.Dense(4, 4)).frozen() >> dl.ReLU()
    message = r"Dense\(5, 2\) at stage 3 takes width 5, but .* at stage 1 gives width 4"
    with pytest.raises(dl.ShapeError, match=message):
        dl.Dense(3, 4) >> block >> dl.Dense(5, 2)
    with pytest.raises(dl.ShapeError, match="takes width 3"):
        dl.Repeat(dl.Dense(3, 4), 2)
    with pytest.raises(dl.ShapeError, match="one input width"):
        dl.Branches(dl.Dense(3, 4), dl.ReLU() >> dl.Dense(4, 4))
    model = dl.ReLU() >> dl.Conv2d(1, 2, 3) >> dl.MaxPool2d(2)
    assert (model.input_width, model.output_width, model.keeps_width) == (1, 2, False)
    assert (model >> dl.Flatten()).output_width is None


def test_a_subclass_may_change_its_width():
    class Halved(dl.Dense):
        def inspectable_apply(self, x):
            return super().inspectable_apply(x)[0][:, ::2], None

    assert (Halved(3, 4) >> dl.Dense(2, 1))(np.ones((5, 3))).shape == (5, 1)


def identity(backward=lambda x, gradient: gradient):
    return dl.Lambda(lambda x: x, backward)


@pytest.mark.parametrize("first", [dl.ReLU, identity])
def test_an_error_names_the_layer_and_its_place(first):
    model = first() >> dl.Flatten() >> dl.Residual(dl.Tanh() >> dl.Dense(7, 7))
    for call in (model, model.inspectable_apply):
        with pytest.raises(dl.BMLSError, match=r"^Dense\(7, 7\) at stage 2\.1: ") as caught:
            call(np.ones((2, 3, 2), np.float32))
        assert "6" in str(caught.value)


def test_a_layer_called_alone_is_named():
    for call in (dl.Dense(7, 2), dl.Dense(7, 2).inspectable_apply):
        with pytest.raises(dl.BMLSError, match=r"^Dense\(7, 2\): "):
            call(np.ones((2, 3)))


def test_a_foreign_error_becomes_the_cause():
    with pytest.raises(dl.LayerError, match=r"^Scale.* at stage 1: operands could not") as caught:
        (Scale(1.0) >> Scale(np.ones(2)))(np.ones(3))
    assert type(caught.value.__cause__) is ValueError


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x, g: g.T, r"gradient of shape \(3, 2\) for the input of shape \(2, 3\)"),
        (lambda x, g: (g, g), r"gradient \(float.*\) for the input of shape \(2, 3\)"),
        (lambda x, g: None, "None as the gradient"),
    ],
)
def test_a_wrong_backward_pass_is_reported_at_its_layer(wrong, message):
    model = dl.Dense(3, 3) >> identity(wrong) >> dl.Dense(3, 3)
    before = model(np.ones((2, 3)))
    with pytest.raises(dl.LayerError, match=f"^Lambda.* at stage 1: .*{message}"):
        model.learn(np.ones((2, 3)), dl.MSE(before + 1))
    np.testing.assert_array_equal(model(np.ones((2, 3))), before)


def test_a_result_with_two_rows_is_not_mistaken_for_a_pair():
    class NoAux(Scale):
        def inspectable_apply(self, x):
            return x

    with pytest.raises(dl.StructureError, match=r"NoAux.* at stage 1: .*must return the pair"):
        (Scale(1.0) >> NoAux(1.0))(np.ones((2, 3)))
