"""The limited-memory BFGS method."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from deeplayer import kernels
from deeplayer.backend.arrays import Array
from deeplayer.backend.errors import DivergenceError
from deeplayer.backend.random import get_stream, preserve_stream
from deeplayer.backend.validation import checked, whole_number
from deeplayer.optimizers.flat import FlatModel
from deeplayer.optimizers.groups import assign_groups, merge_settings, parse_groups
from deeplayer.optimizers.line_search import Trial, search_line
from deeplayer.optimizers.models import Models, join_models
from deeplayer_protocols import Optimizer, recomputing

type Closure = Callable[[], tuple[Any, Any]]


class LBFGS(Optimizer[Any]):
    """A quasi-Newton method for full batches (Liu and Nocedal, 1989).

    It estimates the inverse Hessian from the last `history_size` changes of the weights and the
    gradient. In `fit` and `TrainingStep`, a step is up to `max_iterations` iterations on one batch.
    It ends early once no gradient exceeds `tolerance`, or the loss cannot be lowered.
    `line_search` finds each iteration's length, starting from `lr`.

    `weight_decay` adds weight_decay · ‖w‖² / 2 to what is minimized. `groups` may set it, and `lr`:
    the ratios of the rates are the diagonal of the first estimate, so 0 freezes a group.

    >>> import deeplayer as dl, numpy as np
    >>> model, x = dl.Dense(1, 1), np.array([[0.0], [1.0]])
    >>> _ = dl.TrainingStep(model, dl.MSE, dl.LBFGS(model))(x, 3 * x + 2)
    >>> model(x).ravel().round(3)
    array([2., 5.], dtype=float32)
    """

    _has_traced_state = False  # It changes at each iteration, which must invalidate no plan.

    def __init__(
        self,
        model: Models,
        lr: float = 1.0,
        *,
        weight_decay: float = 0.0,
        groups: Mapping[Any, Mapping[str, Any]] | None = None,
        max_iterations: int = 20,
        history_size: int = 100,
        tolerance: float = 1e-7,
        line_search: bool = True,
    ) -> None:
        super().__init__(join_models(model))
        self.lr, self.tolerance = checked("lr", lr), checked("tolerance", tolerance)
        self.max_iterations = whole_number(max_iterations, "max_iterations", 1)
        self.history_size = whole_number(history_size, "history_size", 1)
        self.line_search = bool(line_search)
        self.weight_decay = checked("weight_decay", weight_decay)
        self.groups = parse_groups(self, groups, {"lr", "weight_decay"})
        self.state: dict[str, Any] = {}
        """The last `gradient` and `change`, and the `history` of (s, y, s · y)."""

    def step(self, adjustment: Any, /) -> None:
        """One iteration of length `lr`: an adjustment alone allows no line search."""
        problem = _Problem(self, adjustment)
        direction, length = self._propose(problem, problem.penalize(0.0, adjustment)[1])
        self._accept(problem, length * direction)

    def minimize(self, closure: Closure) -> Any:
        """Take a whole step, and return the loss before it. `closure()` returns the loss and the
        model's adjustment. Each call sees the same random numbers, and only the first changes
        running statistics."""
        stream = get_stream().copy()
        first = closure()
        self._descend(first, closure, stream)
        return first[0]

    def _descend(self, first: tuple[Any, Any], closure: Closure, stream: Array) -> None:
        """Iterate from `first`, which `closure` returned when the random stream was `stream`."""
        first_loss, adjustment = first
        problem = _Problem(self, adjustment)

        def evaluate(direction: Array, length: float) -> Trial:
            problem.move_to(length * direction)
            try:
                with preserve_stream(stream), recomputing():
                    loss, adjustment = closure()
            except DivergenceError:
                return Trial(length, math.inf, math.nan, None)
            loss, gradient = problem.penalize(float(loss), adjustment)
            return Trial(length, loss, _dot(gradient, direction), gradient)

        loss, gradient = problem.penalize(float(first_loss), adjustment)
        for iteration in range(1, self.max_iterations + 1):
            if np.abs(gradient).max(initial=0) <= self.tolerance or not problem.lr:
                break
            direction, length = self._propose(problem, gradient)
            if not self.line_search and iteration == self.max_iterations:
                self._accept(problem, length * direction)
                break
            trial = start = Trial(0.0, loss, _dot(gradient, direction), gradient)
            try:
                if not self.line_search:
                    trial = evaluate(direction, length)
                elif start.slope < 0:
                    trial = search_line(partial(evaluate, direction), start, length)
                if not math.isfinite(trial.loss):
                    trial = start
                    raise DivergenceError("the loss is not finite; use line_search=True")
            finally:  # An error or an interrupt leaves no trial weights behind.
                self._accept(problem, trial.length * direction)
            if trial is start:
                self.state = {}  # The next step starts again from the gradient.
                break
            loss, gradient = trial.loss, trial.gradient

    def _propose(self, problem: _Problem, gradient: Array) -> tuple[Array, float]:
        """Record the curvature since the last gradient, and return a direction and a length."""
        if not np.isfinite(gradient).all():
            raise DivergenceError("a gradient is not finite")
        if "change" not in self.state or self.state["change"].shape != gradient.shape:
            self.state = {"gradient": gradient, "history": []}
            length = problem.lr / max(1, float(np.abs(gradient).sum()))
            return -problem.precondition(gradient), length
        change, difference = self.state["change"], gradient - self.state["gradient"]
        history, curvature = self.state["history"], _dot(change, difference)
        if curvature > 1e-10 * math.sqrt(_dot(change, change) * _dot(difference, difference)):
            history = [*history, (change, difference, curvature)][-self.history_size :]
        self.state = {"gradient": gradient, "history": history}
        return _multiply_by_inverse_hessian(history, -gradient, problem.precondition), problem.lr

    def _accept(self, problem: _Problem, change: Array) -> None:
        problem.advance_origin(change)
        self.state["change"] = change


class _Problem(FlatModel):
    """The model as a vector, with each element's rate, relative to `lr`, and its weight decay."""

    def __init__(self, optimizer: LBFGS, adjustment: Any) -> None:
        super().__init__(optimizer.model, adjustment)
        rates, decays = {}, {}
        for name, patterns in assign_groups(optimizer, self.weights).items():
            settings = merge_settings(optimizer.groups, patterns)
            rates[name] = settings.get("lr", optimizer.lr)
            if decay := settings.get("weight_decay", optimizer.weight_decay):
                decays[name] = decay
        self.lr: float = max(rates.values(), default=0.0)
        scales = {name: rate / (self.lr or 1) for name, rate in rates.items()}
        self._scales = None if set(scales.values()) == {1} else self.fill_vector(scales)
        self._decays = self.fill_vector(decays) if decays else None
        self._weights_at_origin = self.read_weights(list(decays))

    def precondition(self, vector: Array) -> Array:
        """`vector` times the ratios of the rates, or `vector` itself if they are all 1."""
        return vector if self._scales is None else self._scales * vector

    def advance_origin(self, change: Array) -> None:
        self.move_to(change)
        self.set_origin()
        if self._decays is not None:
            self._weights_at_origin += change

    def penalize(self, loss: float, adjustment: Any) -> tuple[float, Array]:
        """The loss and the gradient, with the weight decay's terms."""
        gradient = self.flatten(adjustment)
        if self._decays is None:
            return loss, gradient
        weights = self._weights_at_origin + self.offset
        slopes = self._decays * weights
        return loss + _dot(slopes, weights) / 2, gradient + slopes


def _multiply_by_inverse_hessian(
    history: list[tuple[Array, Array, float]], vector: Array, precondition: Callable[[Array], Array]
) -> Array:
    """The two-loop recursion, from a multiple of `precondition`. It overwrites `vector`."""
    coefficients, dtype = [], vector.dtype
    for change, difference, curvature in reversed(history):
        coefficients.append(_dot(change, vector) / curvature)
        kernels.update(_add_multiple, [vector], difference, np.array(-coefficients[-1], dtype))
    vector = precondition(vector)
    for _, difference, curvature in history[-1:]:
        vector *= curvature / (_dot(difference, precondition(difference)) or math.inf)
    for change, difference, curvature in history:
        factor = coefficients.pop() - _dot(difference, vector) / curvature
        kernels.update(_add_multiple, [vector], change, np.array(factor, dtype))
    return vector


def _add_multiple(vector: Any, other: Any, factor: Any) -> Any:
    return vector + factor * other


def _dot(a: Array, b: Array) -> float:
    # `@` would start BLAS's threads, and a kernel's rounding could differ between ranks.
    return float(np.einsum("i,i", a, b))
