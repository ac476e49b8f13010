"""check_layer must reject each of these, and say what is wrong."""

import re

import numpy as np
import pytest

import deeplayer as dl
from deeplayer.testing import LawError, check_layer, check_loss

X = np.random.default_rng(1).normal(size=(5, 3)).astype(np.float32)
DIFFERENCES = "matches finite differences"


class Affine(dl.Layer):
    """A right layer, tanh(x Wᵀ + b), that each subclass spoils in one way."""

    def __init__(self, size=3):
        generator = np.random.default_rng(0)
        self.weight = (generator.normal(size=(size, size)) / size**0.5).astype(np.float32)
        self.bias = np.zeros(size, np.float32)

    def inspectable_apply(self, x):
        y = np.tanh(x @ self.weight.T + self.bias)
        return y, y

    def adjustment(self, x, aux, gradient):
        inner = gradient * (1 - aux**2)
        return self.spoil(inner.T @ x, inner.sum(axis=0), inner @ self.weight, inner)

    def spoil(self, weight, bias, x, inner):
        return (weight, bias), x

    def move(self, adjustment):
        self.weight += adjustment[0]
        self.bias += adjustment[1]


WRONG = {}


def wrong(*expected):
    def register(cls):
        WRONG[cls.__name__] = cls, expected
        return cls

    return register


def spoiled(name, spoil, *expected):
    wrong(*expected)(type(name, (Affine,), {"spoil": spoil}))


def off_by_a_little(array, index):
    array = array.copy()
    array[index] *= 1.02
    return array


spoiled("Sign", lambda s, w, b, x, i: ((-w, b), x), DIFFERENCES, "'weight'", "ratio -1)")
spoiled("InputSign", lambda s, w, b, x, i: ((w, b), -x), DIFFERENCES, "input gradient")
spoiled("Transposed", lambda s, w, b, x, i: ((w.T, b), x), DIFFERENCES, "'weight'")
spoiled("BackTransposed", lambda s, w, b, x, i: ((w, b), i @ s.weight.T), "input gradient")
spoiled("Factor", lambda s, w, b, x, i: ((w, 1.02 * b), x), "'bias'", "ratio 1.02)")
spoiled("Mean", lambda s, w, b, x, i: ((w, i.mean(axis=0)), x), "'bias'", "ratio 0.2)")
spoiled("LastRow", lambda s, w, b, x, i: ((w, i[-1]), x), DIFFERENCES, "'bias'")
spoiled("NoBias", lambda s, w, b, x, i: ((w, 0 * b), x), "'bias'", "adjustment gives ")
spoiled("OneElement", lambda s, w, b, x, i: ((off_by_a_little(w, (2, 1)), b), x), "[2, 1]")
spoiled("NoSum", lambda s, w, b, x, i: ((w, i), x), "shapes", "[5, 3]", "bias (3,)")
spoiled("InputShape", lambda s, w, b, x, i: ((w, b), x.T), "shapes", "(3, 5)", "(5, 3)")
spoiled("NoInputGradient", lambda s, w, b, x, i: ((w, b), None), "no gradient for the input")
spoiled("NoPair", lambda s, w, b, x, i: (w, b, x), "must return the pair")
spoiled("Swapped", lambda s, w, b, x, i: (x, (w, b)), "structure")
spoiled("Clipped", lambda s, w, b, x, i: ((w, b), np.clip(x, -5, 5)), "is linear")
spoiled("Decayed", lambda s, w, b, x, i: ((w + 0.01 * s.weight, b), x), "is linear")
spoiled("Narrowed", lambda s, w, b, x, i: ((w, b), x.astype("f4")), "precision", "float32")
spoiled("Widened", lambda s, w, b, x, i: ((w, b), x.astype("f8")), "precision", "float64")
spoiled("Truncated", lambda s, w, b, x, i: ((w, b), x.astype(int)), "precision", "int64")
spoiled("NotANumber", lambda s, w, b, x, i: ((w * np.nan, b), x), "NaN")
spoiled("Raises", lambda s, w, b, x, i: s.missing, "adjustment raised AttributeError")


@wrong("shapes", "move changed the shape of 'bias' from (3,) to (5, 3)")
class NoSumBroadcast(Affine):
    def spoil(self, weight, bias, x, inner):
        return (weight, inner), x

    def move(self, adjustment):
        self.weight, self.bias = self.weight + adjustment[0], self.bias + adjustment[1]


@wrong("no call changes its inputs", "inspectable_apply changed its argument `x`")
class ChangesInput(Affine):
    def inspectable_apply(self, x):
        result = super().inspectable_apply(x)
        x[0, 0] = 0
        return result


@wrong("adjustment changed its argument `gradient`")
class ChangesGradient(Affine):
    def adjustment(self, x, aux, gradient):
        gradient *= 1 - aux**2
        return (gradient.T @ x, gradient.sum(axis=0)), gradient @ self.weight


@wrong("move changed its argument `adjustment`")
class ChangesAdjustment(Affine):
    def move(self, adjustment):
        super().move(adjustment)
        adjustment[0][...] = 0


@wrong("changes neither the layer nor the auxiliary data")
class ChangesAux(Affine):
    def adjustment(self, x, aux, gradient):
        result = super().adjustment(x, aux, gradient)
        aux *= 0.5
        return result


@wrong("stale", "after a call on another input")
class KeepsAuxOnItself(Affine):
    def inspectable_apply(self, x):
        self.last, _ = super().inspectable_apply(x)
        return self.last, None

    def adjustment(self, x, aux, gradient):
        return super().adjustment(x, self.last, gradient)


@wrong("stale", "on the second")
class KeepsFirstAux(Affine):
    first = None

    def inspectable_apply(self, x):
        y, _ = super().inspectable_apply(x)
        self.first = y if self.first is None else self.first
        return y, self.first


@wrong("no later call overwrites a result")
class ReusesBuffer(Affine):
    def __init__(self):
        super().__init__()
        self.buffer = np.zeros((5, 3), np.float32)

    def inspectable_apply(self, x):
        self.buffer[...], aux = super().inspectable_apply(x)
        return self.buffer, aux


@wrong(DIFFERENCES, "input gradient")
class KeepsOldWeights(Affine):
    def __init__(self):
        super().__init__()
        self.old = self.weight.copy()

    def spoil(self, weight, bias, x, inner):
        return (weight, bias), inner @ self.old


@wrong(DIFFERENCES, "move subtracts")
class Subtracts(Affine):
    def move(self, adjustment):
        super().move(dl.scale(adjustment, -1))


@wrong(DIFFERENCES, "move scales it by 0.1")
class HasItsOwnRate(Affine):
    def move(self, adjustment):
        super().move(dl.scale(adjustment, 0.1))


@wrong(DIFFERENCES, "move ignores")
class ForgetsToMove(Affine):
    def move(self, adjustment):
        self.weight += adjustment[0]


@wrong("a zero move changes nothing", "'weight'")
class Decays(Affine):
    def move(self, adjustment):
        super().move(adjustment)
        self.weight *= 0.999


@wrong("apply agrees with inspectable_apply", "worst element")
class WrongApply(Affine):
    def apply(self, x):
        return x @ self.weight.T


@wrong("aux_data agrees with inspectable_apply")
class WrongAuxData(Affine):
    def aux_data(self, x):
        return x


@wrong("backprop agrees with adjustment")
class WrongBackprop(Affine):
    def backprop(self, x, aux, gradient):
        return gradient @ self.weight


@wrong("parameter_adjustment agrees with adjustment")
class WrongParameterAdjustment(Affine):
    def parameter_adjustment(self, x, aux, gradient):
        return gradient.T @ x, gradient.sum(axis=0)


@wrong("the same random state gives the same result")
class Unseeded(Affine):
    def inspectable_apply(self, x):
        return super().inspectable_apply(x + np.random.default_rng().random(x.shape, "f4"))


@wrong(DIFFERENCES, "only in the training mode")
class DropoutWithoutScale(dl.PreservingFunction):
    def inspectable_apply(self, x):
        if not dl.is_training():
            return x, True
        mask = dl.generator().random(x.shape) < 0.5
        return 2 * x * mask, mask

    def backprop(self, x, aux, gradient):
        return gradient * aux


@wrong("learns the mode from its auxiliary data")
class AsksForTheMode(dl.PreservingFunction):
    def inspectable_apply(self, x):
        return (2 * x if dl.is_training() else x), None

    def backprop(self, x, aux, gradient):
        return 2 * gradient if dl.is_training() else gradient


@wrong(DIFFERENCES, "input gradient")
class ForgetsAGainOfOne(dl.Layer):
    gain = 1.0

    def inspectable_apply(self, x):
        return self.gain * x, None

    def adjustment(self, x, aux, gradient):
        return float(np.sum(x * gradient)), gradient

    def move(self, adjustment):
        self.gain += adjustment


@wrong("a Preserving layer turned shape (5, 3) into (3, 5)")
class NotPreserving(dl.PreservingFunction):
    def inspectable_apply(self, x):
        return x.T, None

    def backprop(self, x, aux, gradient):
        return gradient.T


def test_the_unspoiled_layer_passes():
    check_layer(Affine(), X)


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_layer_is_rejected_with_the_right_message(name):
    make, expected = WRONG[name]
    example = X.copy()
    with pytest.raises(AssertionError) as caught:
        check_layer(make(), example)
    for words in (name, *expected):
        assert words in str(caught.value)
    np.testing.assert_array_equal(example, X)


@pytest.mark.parametrize("name", ["Factor", "ChangesInput", "Subtracts", "NoPair", "WrongApply"])
def test_the_innermost_wrong_layer_is_named(name):
    block = dl.Residual(dl.Tanh() >> WRONG[name][0]())
    with pytest.raises(LawError) as caught:
        check_layer(dl.Dense(3, 3) >> Affine() >> block >> dl.ReLU(), X)
    assert (caught.value.layer, caught.value.path) == (f"{name}()", "2.1")


def test_two_faults_that_cancel_are_found():
    make = type("Flip", (dl.Lambda,), {})
    flip = make(lambda x: x, lambda x, gradient: -gradient)
    with pytest.raises(LawError, match="at stage 0"):
        check_layer(flip >> flip, X)


def test_a_wrong_replayable_layer_is_named_too():
    class Doubles(dl.PreservingFunction, replayable=True):
        def inspectable_apply(self, x):
            return dl.scale(x, 2.0), None

        def backprop(self, x, aux, gradient):
            return dl.scale(gradient, 3.0)

    with pytest.raises(LawError, match=r"Doubles\(\) at stage 1"):
        check_layer(dl.Dense(3, 3) >> Doubles() >> dl.Tanh(), X)


def test_a_lone_layer_is_checked_in_a_replay_too():
    class Clips(dl.PreservingFunction, replayable=True):
        def inspectable_apply(self, x):
            return dl.scale(x, 1.0 if x[0, 0] > 100 else 2.0), None

        def backprop(self, x, aux, gradient):
            return dl.scale(gradient, 2.0)

    with pytest.raises(LawError, match="a replay agrees"):
        check_layer(Clips(), X)


def test_the_worst_of_many_elements_is_found_with_both_values():
    class Large(Affine):
        def spoil(self, weight, bias, x, inner):
            weight[71, 13] *= 1.5
            return (weight, bias), x

    with pytest.raises(LawError, match=r"'weight', worst element \[71, 13\]") as caught:
        check_layer(Large(100), np.random.default_rng(0).normal(size=(4, 100)))
    claimed, measured = map(float, re.findall(r"gives? (-?[\d.e-]+)", str(caught.value)))
    assert claimed == pytest.approx(1.5 * measured, rel=1e-4)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (lambda self, x: (float(np.mean(x**2)), 2 * x), "ratio 15"),
        (lambda self, x: (float(np.mean(x**2)), -2 * x / x.size), "ratio -1"),
        (lambda self, x: (x**2, 2 * x), "a loss is one number"),
        (lambda self, x: (float(np.sum(x)), np.ones(3)), "auxiliary data is its derivative"),
    ],
)
def test_a_wrong_loss_is_rejected(method, expected):
    with pytest.raises(LawError, match=expected):
        check_loss(type("Wrong", (dl.Loss,), {"inspectable_apply": method})(), X)


def test_a_loss_whose_backprop_is_right_still_needs_its_derivative():
    class Hidden(dl.Loss):
        def inspectable_apply(self, x):
            return float(np.sum(x**2)), x

        def backprop(self, x, aux, gradient):
            return 2 * x * gradient

    with pytest.raises(LawError, match="auxiliary data is its derivative"):
        check_loss(Hidden(), X)


class Forgetful(dl.Layer):
    def __init__(self, omitted):
        self.w, self.b, self.unused = (dl.Parameter(np.ones(3)) for _ in range(3))
        self.omitted = omitted

    def inspectable_apply(self, x):
        return x * self.w.value + self.b.value, None

    def adjustment(self, x, aux, gradient):
        return {"w": (gradient * x).sum(0), **self.omitted}, gradient * self.w.value

    def move(self, adjustment):
        dl.move_parameters(self, adjustment)


@pytest.mark.parametrize("omitted", [{}, {"b": None}, {"b": dl.NoAdjustment()}])
def test_a_forgotten_gradient_is_named(omitted, rng):
    layer, x = Forgetful(omitted), rng.normal(size=(4, 3))
    with pytest.raises(LawError, match=r"(?s)Forgetful.* at stage 1 .*parameter 'b'"):
        check_layer(dl.Tanh() >> layer, x)
    check_layer(layer.frozen(), x)
    layer.b.trainable = False
    check_layer(layer, x)


def test_a_declared_surrogate_excuses_no_other_stage(rng):
    rounding = dl.Lambda(np.round, lambda x, gradient: np.clip(gradient, -1, 1))
    wrong = dl.Lambda(np.sin, lambda x, gradient: gradient)
    model, x = dl.Tanh() >> dl.Residual(dl.Tanh() >> rounding), rng.normal(size=(4, 3))
    with pytest.raises(LawError, match=r"at stage 1\.1"):
        check_layer(model, x)
    check_layer(model, x, surrogates=[rounding])
    check_layer(model, x, surrogates="1.1")
    with pytest.raises(LawError, match="at stage 2"):
        check_layer(model >> wrong, x, surrogates=[rounding])
    with pytest.raises(ValueError, match="is not in"):
        check_layer(model, x, surrogates=[wrong])
