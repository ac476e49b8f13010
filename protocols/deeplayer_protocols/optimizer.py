"""The `Optimizer` protocol."""

from abc import ABC, abstractmethod
from typing import Any, Generic

from .layer import Layer
from .variables import A


class Optimizer(ABC, Generic[A]):
    """Turns the gradient of a loss into a move of its `model`.

    It supplies the minus sign and the step size, and hands the result to the model's own `move`.

    >>> import deeplayer as dl
    >>> class SignDescent(dl.Optimizer):
    ...     def step(self, adjustment):
    ...         self.model.move(dl.map_leaves(lambda g: -0.01 * g / (abs(g) + 1e-12), adjustment))
    """

    model: Layer[Any, Any, A]

    def __init__(self, model: Layer[Any, Any, A]) -> None:
        self.model = model

    @abstractmethod
    def step(self, adjustment: A, /) -> None:
        """Move the model against `adjustment`, the gradient of a loss."""
