"""Models, data and layers as users write them, for the tests of training."""

import dataclasses

import numpy as np

import deeplayer as dl
from deeplayer.backend.models import state


def network(seed=0):
    dl.seed(seed)
    return dl.Dense(3, 5) >> dl.BatchNorm(5) >> dl.Tanh() >> dl.Dropout(0.2) >> dl.Dense(5, 2)


def examples(count=23):
    x = np.random.default_rng(1).normal(size=(count, 3)).astype(np.float32)
    return x, (x[:, 0] > x[:, 1]).astype(np.int64)


def bits(model):
    return {name: array.tobytes() for name, array in state(model).items()}


def fit(model, *data, **options):
    defaults = {"loss": dl.CrossEntropy, "epochs": 2, "progress": False}
    if len(data) != 1:
        defaults["batch_size"] = 5
    if "optimizer" not in options:
        defaults["optimizer"] = dl.Adam(model, lr=0.01)
    return dl.fit(model, *(data or examples()), **defaults | options)


class Spy(dl.PreservingFunction):
    """Keeps everything that it is given, beside a copy."""

    def __init__(self):
        self.inputs, self.gradients = [], []

    def inspectable_apply(self, x):
        if dl.is_training():
            self.inputs.append((x, x.copy()))
        return x, None

    def backprop(self, x, aux, gradient):
        self.gradients.append((gradient, gradient.copy()))
        return gradient


class Scale(dl.Layer):
    def __init__(self, factor=1.0):
        self.factor = factor

    def inspectable_apply(self, x):
        return self.factor * x, None

    def adjustment(self, x, aux, gradient):
        return float(np.sum(gradient * x)), gradient * self.factor

    def move(self, adjustment):
        self.factor += adjustment


@dataclasses.dataclass
class Line:
    slope: float
    offset: np.ndarray


class Affine(dl.Layer):
    def __init__(self, width):
        self.line = Line(1.0, np.zeros(width))

    def inspectable_apply(self, x):
        return self.line.slope * x + self.line.offset, None

    def adjustment(self, x, aux, gradient):
        return Line(float(np.sum(gradient * x)), gradient.sum(0)), gradient * self.line.slope

    def move(self, adjustment):
        self.line = dl.moved(self.line, adjustment)
