"""A user's program. It runs, and both checkers reject exactly the lines marked so."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar, assert_type

import numpy as np
from numpy.typing import NDArray

import deeplayer as dl
from deeplayer.testing import check_layer

T = TypeVar("T")


class Scale(dl.Layer[float, float, float, None]):
    def __init__(self) -> None:
        self.factor = 1.0

    def inspectable_apply(self, x: float) -> tuple[float, None]:
        return self.factor * x, None

    def adjustment(self, x: float, aux: None, gradient: float) -> tuple[float, float]:
        return gradient * x, gradient * self.factor

    def move(self, adjustment: float) -> None:
        self.factor += adjustment


@dataclass
class Point:
    x: float
    y: float


class Diagonal(dl.Function[float, Point, None]):
    def inspectable_apply(self, value: float) -> tuple[Point, None]:
        return Point(value, value), None

    def backprop(self, value: float, aux: None, gradient: Point) -> float:
        return gradient.x + gradient.y


class Identity[T](dl.Function[T, T, None]):
    def inspectable_apply(self, x: T) -> tuple[T, None]:
        return x, None

    def backprop(self, x: T, aux: None, gradient: T) -> T:
        return gradient


class Difference(dl.Function[tuple[float, float], float, None]):
    def inspectable_apply(self, pair: tuple[float, float]) -> tuple[float, None]:
        return pair[0] - pair[1], None

    def backprop(
        self, pair: tuple[float, float], aux: None, gradient: float
    ) -> tuple[float, float]:
        return gradient, -gradient


class Square(dl.Loss[float]):
    def inspectable_apply(self, x: float) -> tuple[float, float]:
        return x * x, 2 * x


class Negate(dl.PreservingFunction[None]):
    def inspectable_apply(self, x: dl.Array) -> tuple[dl.Array, None]:
        return -x, None

    def backprop(self, x: dl.Array, aux: None, gradient: dl.Array) -> dl.Array:
        return -gradient


class Plain(dl.Function[NDArray[np.float32], NDArray[np.float32], None]):
    def inspectable_apply(self, x: NDArray[np.float32]) -> tuple[NDArray[np.float32], None]:
        return x, None

    def backprop(
        self, x: NDArray[np.float32], aux: None, gradient: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        return gradient


class First(dl.Fork[float, float]):
    def combine(self, outputs: tuple[float, ...]) -> float:
        return outputs[0]

    def distribute(self, outputs: tuple[float, ...], gradient: float) -> Sequence[float]:
        return [gradient] + [0.0] * (len(outputs) - 1)


class Untyped(dl.Learner):
    body = dl.Conv2d(1, 2, 3) >> dl.ReLU() >> dl.MaxPool2d(2) >> dl.Flatten() >> dl.Dense(2, 2)


class Typed(dl.Learner[dl.Matrix, dl.Matrix]):
    body = dl.Dense(2, 2) >> dl.Tanh()


class Tensor:
    def record_layer(self, layer: dl.Layer) -> "Tensor":
        return self


def double(x: float) -> float:
    return 2 * x


def double_back(x: float, gradient: float) -> float:
    return 2 * gradient


images, matrix = np.zeros((3, 1, 4, 4)), np.zeros((3, 2))
dense, conv, relu = dl.Dense(2, 2), dl.Conv2d(1, 1, 1), dl.ReLU()

assert_type(Scale()(2.0), float)
assert_type(Scale()(Tensor()), Tensor)
assert_type((Scale() >> Identity[float]() >> Diagonal())(2.0), Point)
assert_type((Scale().frozen() >> dl.Lambda(double, double_back))(2.0), float)
assert_type(dl.Repeat(Scale(), 3)(2.0), float)
assert_type(dl.Many([Scale(), Scale()])(2.0), float)
assert_type(dl.Combinator(Scale(), Scale(), Difference())(2.0), float)
assert_type(dl.Sum(Scale(), First(Scale()))(2.0), float)
assert_type(dl.add(Point(1, 2), Point(3, 4)), Point)
assert_type(Scale().learn(2.0, Square()), float)
assert_type((conv >> relu >> Negate())(images), dl.Images)
assert_type((relu >> Negate() >> conv >> dl.Flatten())(images), dl.Matrix)
assert_type((dense >> relu.frozen() >> (relu >> relu))(matrix), dl.Matrix)
assert_type((dl.Residual(dense >> relu) >> Typed())(matrix), dl.Matrix)
assert_type(dl.Checkpointed(dense >> relu)(matrix), dl.Matrix)
assert_type(dl.Concatenate(dense, dense >> relu)(matrix), dl.Matrix)
assert_type(dl.Product(dense, dense >> dl.Sigmoid())(matrix), dl.Matrix)
assert_type((dense >> Plain() >> dense)(matrix), dl.Matrix)
assert_type((conv >> dl.Identity() >> dl.Transpose(1, -1) >> dl.Flatten())(images), dl.Matrix)
assert_type((dense >> dl.Identity())(matrix), dl.Matrix)
assert_type(dl.Parallel(Scale(), dense)((2.0, matrix)), tuple[float, dl.Matrix])
assert_type(dl.Select[float](0)((2.0, matrix)), float)
assert_type(dl.Dense[dl.Sequences](2, 2)(np.zeros((3, 5, 2))), dl.Sequences)
assert_type((Untyped() >> dense)(images), dl.Matrix)

deep = dense >> relu
for _ in range(2):
    deep = deep >> dl.Dense(2, 2) >> relu
deep[0].weight.value[...] = 0
deep.learn(matrix, dl.MSE(matrix))
deep.learn(matrix, dl.CrossEntropy(np.array([0, 1, 0])))
Untyped().learn(images, dl.MSE(matrix))
conv.learn(images, dl.MSE(images))
dl.SGD(deep, lr=0.1).step(deep.adjustment(matrix, deep.aux_data(matrix), matrix)[0])
check_layer(Scale() >> Diagonal(), 2.0)

if TYPE_CHECKING:
    a = Diagonal() >> Scale()  # rejected
    b = Scale() >> dense  # rejected
    swapped = dl.Parallel(dense, Scale()) >> Difference()  # rejected
    c = Scale() >> relu  # rejected
    d = relu >> Scale()  # rejected
    e = conv >> dense  # rejected
    f = conv >> relu >> dense  # rejected
    g = conv >> Negate() >> relu.frozen() >> dense  # rejected
    h = relu >> dense >> conv  # rejected
    i = conv >> (relu >> relu) >> dense  # rejected
    j = conv.frozen() >> dense  # rejected
    k = dl.Residual(conv >> relu) >> dense  # rejected
    l = Typed() >> conv  # rejected
    m = dense >> dl.ReLU  # rejected
    dense(images)  # rejected
    Scale()("two")  # rejected
    Scale().move("far")  # rejected
    Scale().adjustment(1.0, None, Point(1, 1))  # rejected
    Scale().frozen().move(1.0)  # rejected
    dense.move(1.0)  # rejected
    (Scale() >> Scale()).move(1.0)  # rejected
    dl.Repeat(Scale(), 2).move((1.0, 1.0))  # rejected
    dl.Repeat(Diagonal(), 2)  # rejected
    dl.Many([Diagonal()])  # rejected
    dl.Residual(Diagonal())  # rejected
    dl.Sum(dense, conv)  # rejected
    dl.Combinator(Scale(), Diagonal(), Difference())  # rejected
    Diagonal().learn(2.0, Square())  # rejected
    Scale().factr = 2.0  # rejected

    class WrongResult(Scale):
        def inspectable_apply(self, x: float) -> float: ...  # rejected

    class WrongAdjustment(Scale):
        def move(self, adjustment: Point) -> None: ...  # rejected

    class WrongGradient(Diagonal):
        def backprop(self, value: float, aux: None, gradient: float) -> float: ...  # rejected

    class WrongBody(dl.Learner[dl.Matrix, dl.Matrix]):
        body = conv >> relu  # rejected

    class Incomplete(dl.Layer[float, float]): ...

    Incomplete()  # rejected
