"""check_layer must raise no false alarm."""

import copy
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings

import deeplayer as dl
from deeplayer import testing
from deeplayer.backend.random import STREAM
from deeplayer.testing import check_layer, check_loss

X = np.random.default_rng(1).normal(size=(5, 3)).astype(np.float32)


class Gain(dl.Layer):
    def __init__(self, gain=1.5):
        self.gain = gain

    def inspectable_apply(self, x):
        return self.gain * x, None

    def adjustment(self, x, aux, gradient):
        return float(np.sum(x * gradient)), self.gain * gradient

    def move(self, adjustment):
        self.gain += adjustment


@dataclass(slots=True)
class SlottedGain(Gain):
    gain: float = 1.5


class LogGain(Gain):
    def adjustment(self, x, aux, gradient):
        return self.gain * float(np.sum(x * gradient)), self.gain * gradient

    def move(self, adjustment):
        self.gain *= float(np.exp(adjustment))


class OwnDropout(dl.PreservingFunction):
    def __init__(self, source):
        self.source, self.generator = source, np.random.default_rng(0)

    def inspectable_apply(self, x):
        source = {"own": self.generator, "global": np.random, "library": dl.generator()}
        mask = source[self.source].random(x.shape) < 0.5 if dl.is_training() else True
        return x * mask, mask

    def backprop(self, x, aux, gradient):
        return gradient * aux


class RunningScale(dl.PreservingFunction):
    """Its result depends on earlier calls."""

    level = 1.0

    def inspectable_apply(self, x):
        level = self.level
        if dl.is_training():
            self.level = 0.9 * level + 0.1 * float(np.abs(x).mean())
        return x / level, level

    def backprop(self, x, aux, gradient):
        return gradient / aux


class Orthogonal(dl.Layer):
    """Its adjustment is a skew-symmetric matrix, and its move is right only for those."""

    def __init__(self):
        self.matrix = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]

    def inspectable_apply(self, x):
        return x @ self.matrix, None

    def adjustment(self, x, aux, gradient):
        full = (x @ self.matrix).T @ gradient
        return (full - full.T) / 2, gradient @ self.matrix.T

    def move(self, adjustment):
        eye = np.eye(3)
        self.matrix = self.matrix @ np.linalg.solve(eye - adjustment / 2, eye + adjustment / 2)


class Vector:
    def __init__(self, values):
        self.values = values

    def __add__(self, other):
        return Vector(self.values + other.values)

    def __mul__(self, factor):
        return Vector(self.values * factor)


class Shift(dl.Layer):
    """Input, output and adjustment are all of a class of the user's."""

    def __init__(self):
        self.offset = Vector(np.ones(3, np.float32))

    def inspectable_apply(self, x):
        return x + self.offset, None

    def adjustment(self, x, aux, gradient):
        return gradient, gradient

    def move(self, adjustment):
        self.offset += adjustment


class Angle:
    """A movable value whose gradient is of another type."""

    def __init__(self, radians):
        self.cos, self.sin = np.cos(radians), np.sin(radians)

    def move(self, adjustment):
        self.__init__(np.arctan2(self.sin, self.cos) + adjustment)


class Lookup(dl.Layer):
    """Its adjustment lists rows, which may repeat."""

    def __init__(self):
        self.table = np.arange(8.0).reshape(4, 2)

    def inspectable_apply(self, x):
        return self.table[x], None

    def adjustment(self, x, aux, gradient):
        return (x, gradient), None

    def move(self, adjustment):
        np.add.at(self.table, *adjustment)


@dataclass
class Labelled:
    name: str
    power: int
    values: np.ndarray


def tied():
    gain = Gain()
    return gain >> dl.Lambda(np.sin, lambda x, g: g * np.cos(x)) >> gain >> gain.frozen()


def elementwise(function, derivative):
    return dl.Lambda(function, lambda x, gradient: gradient * derivative(x))


RIGHT = {
    "float": (Gain, 2.0),
    "int": (Gain, 3),
    "bytes": (Gain, np.arange(6, dtype=np.uint8)),
    "float32 scalar": (lambda: Gain(np.float32(0.1)), X),
    "slots": (SlottedGain, X),
    "curved move": (LogGain, X),
    "tiny input": (lambda: elementwise(np.log, np.reciprocal), 1e-9 * np.abs(X)),
    "huge input": (Gain, 1e9 * X),
    "large offset": (lambda: elementwise(lambda x: x + 1e7, np.ones_like), X),
    "fast wiggles": (lambda: elementwise(np.sin, np.cos), 1e4 * X),
    "kinks": (lambda: elementwise(np.abs, np.sign), np.round(X)),
    "steps": (lambda: elementwise(np.floor, np.zeros_like), np.round(X)),
    "edge of the domain": (lambda: elementwise(lambda x: x**1.5, lambda x: 1.5 * x**0.5), 0 * X),
    "masked": (lambda: elementwise(lambda x: x, np.ones_like), np.array([0.5, -np.inf])),
    "empty": (Gain, np.zeros((0, 3))),
    "own generator": (lambda: OwnDropout("own"), X),
    "global generator": (lambda: OwnDropout("global"), X),
    "library's generator": (lambda: OwnDropout("library"), X),
    "history": (RunningScale, X),
    "constraint": (Orthogonal, X),
    "own arithmetic": (Shift, Vector(X[0])),
    "movable": (lambda: dl.Lambda(lambda a: a.sin, lambda a, g: g * a.cos), Angle(0.3)),
    "sparse rows": (Lookup, np.array([2, 0, 2])),
    "ties": (tied, X),
    "nested lists": (lambda: dl.Dense(2, 3), [[1, 2], [3, 4]]),
    "dict": (
        lambda: dl.Lambda(
            lambda x: x["a"] * x["b"], lambda x, g: {"b": g * x["a"], "a": g * x["b"]}
        ),
        {"a": X, "b": 2 * X},
    ),
    "dataclass with constants": (
        lambda: dl.Lambda(
            lambda x: x.values**x.power,
            lambda x, g: Labelled(x.name, 0, g * x.power * x.values ** (x.power - 1)),
        ),
        Labelled("cube", 3, X),
    ),
    "only backprop, frozen": (lambda: Gain().frozen() >> Gain(), X),
}


@pytest.mark.parametrize("name", RIGHT)
def test_an_unusual_but_right_layer_passes(name):
    make, example = RIGHT[name]
    check_layer(make(), example)


@pytest.mark.slow
@settings(max_examples=200)
@given(testing.layers())
def test_every_generated_layer_passes(case):
    check_layer(*case)


@settings(max_examples=10)
@given(testing.pipelines(max_stages=4))
def test_every_generated_pipeline_passes(case):
    check_layer(*case)


def test_blank_images_sit_on_every_kink_and_pass():
    model = dl.Conv2d(1, 2, 3) >> dl.ReLU() >> dl.MaxPool2d(2) >> dl.Flatten() >> dl.Dense(8, 3)
    for array in dl.parameters(model[:1]).values():
        array[...] = 0
    check_layer(model, np.zeros((2, 1, 6, 6)))


def test_built_in_losses_pass():
    check_loss(dl.CrossEntropy([0, 2, 1, 1, 0]), X)
    check_loss(dl.MSE(X[::-1]), X)


def test_the_layer_and_the_random_state_are_left_alone():
    model = dl.Dense(3, 3) >> RunningScale() >> OwnDropout("global") >> Gain()
    before = copy.deepcopy(dl.parameters(model))
    stream, legacy = STREAM.copy(), np.random.get_state()  # noqa: NPY002
    check_layer(model, X)
    np.testing.assert_equal(dl.parameters(model), before)
    assert (model[0].weight.dtype, model[1].level, model[3].gain) == (np.float32, 1.0, 1.5)
    np.testing.assert_equal(STREAM, stream)
    np.testing.assert_equal(np.random.get_state(), legacy)  # noqa: NPY002


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="write Gain"):
        check_layer(Gain, X)
    with pytest.raises(ValueError, match="directions"):
        check_layer(Gain(), X, directions=0)


def test_the_checks_do_not_need_hypothesis():
    program = "import sys, deeplayer.testing; assert 'hypothesis' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_ragged_batches_and_sparse_rows_are_read_by_their_meaning():
    words = dl.Ragged.from_lists([[2, 0, 2], [], [1]])
    check_layer(dl.Embedding(5, 3) >> dl.SequencePool("mean") >> Gain(), words)
    halved = dl.Lambda(lambda x: x * 0.5, lambda x, gradient: gradient)
    with pytest.raises(testing.LawError, match=r"(?s)Lambda.* at stage 1.*ratio 2\)"):
        check_layer(dl.Embedding(5, 3) >> halved >> dl.SequencePool("sum"), words)


def test_a_parameter_that_is_not_trainable_passes(rng):
    layer = dl.Dense(3, 2)
    layer.bias.trainable = False
    check_layer(layer, rng.normal(size=(4, 3)))


def test_layers_that_share_a_parameter_pass():
    embedding, head = dl.Embedding(5, 3), dl.Dense(3, 5)
    head.weight = embedding.weight
    check_layer(embedding >> dl.SequencePool() >> head, np.array([[0, 2], [2, 4]]))
