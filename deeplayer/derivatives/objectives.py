"""`objective`: a loss from a NumPy function of the prediction and the target."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np

from deeplayer.compiler.ir.recording import is_tracing
from deeplayer.derivatives.arrays.errors import make_tracing_error
from deeplayer.derivatives.arrays.operations import cast
from deeplayer.derivatives.arrays.subgraphs import as_tracer, is_any_array, split_arrays
from deeplayer.derivatives.eager import run_traced
from deeplayer.derivatives.function_plans import run_transform
from deeplayer.derivatives.gradients import convert_numbers
from deeplayer.derivatives.reverse import Linearization, separate_arrays
from deeplayer.derivatives.rules.table import add_all
from deeplayer.derivatives.user_code import call_user_code, find_precision
from deeplayer_protocols import LayerError, Loss, map_leaves
from deeplayer_protocols.trees import outline


class Objective(Loss[Any], replayable=True):
    """The base of the loss classes that `objective` makes."""

    function: ClassVar[Callable[..., Any]]

    def __init__(self, target: Any = None, *, sample_weights: Any = None) -> None:
        function = type(self).function
        if (
            sample_weights is not None
            and "sample_weights" not in inspect.signature(function).parameters
        ):
            raise LayerError(f"{type(self).__name__} has no parameter sample_weights")
        self.target, self.sample_weights = convert_numbers((target, sample_weights))

    def compute_terms(self, prediction: Any) -> tuple[Any, Any]:
        """The value, or the dict of terms, and the derivative of their sum."""
        arguments = convert_numbers(prediction), self.target, self.sample_weights
        terms, derivative = run_transform(_run_objective, type(self).function, *arguments)
        return terms if is_tracing() else map_leaves(float, terms), derivative

    def inspectable_apply(self, prediction: Any, /) -> tuple[float, Any]:
        terms, derivative = self.compute_terms(prediction)
        return add_all(terms.values()) if isinstance(terms, dict) else terms, derivative

    def __repr__(self) -> str:
        return f"{type(self).__name__}({outline(self.target)})"


def _trace_objective(function: Callable[..., Any], prediction: Any, *held: Any) -> Any:
    real, (arrays, template) = find_precision(prediction), split_arrays(held)
    target, weights = template.fill(
        cast(as_tracer(x), real) if x.dtype.kind == "f" else x for x in arrays
    )

    def compute_terms(prediction: Any, target: Any, weights: Any) -> Any:
        if weights is None:
            return function(prediction, target)
        return function(prediction, target, sample_weights=weights)

    linearization = Linearization.for_training(
        lambda x: call_user_code(compute_terms, x, target, weights, real=real, is_strict=True),
        prediction,
        None,
    )
    terms = linearization.y
    values = list(terms.values()) if isinstance(terms, dict) else [terms]
    if not values or not all(is_any_array(x) and not x.shape for x in values):
        raise make_tracing_error(
            f"an objective returns one number, or a dict of them, not {outline(terms)}",
            "take the mean over the batch",
        )
    return separate_arrays((terms, linearization(map_leaves(lambda _: np.ones(()), terms))[1]))


def _run_objective(function: Callable[..., Any], *arguments: Any) -> Any:
    return run_traced(partial(_trace_objective, function), *arguments)


def objective(function: Callable[..., Any]) -> type[Objective]:
    """Make a loss class, such as `fit` takes, from `function(prediction, target)` in NumPy.

    It returns the mean loss, or a dict of terms, which are added and logged by name. It may have a
    parameter `sample_weights`. Only the prediction has a derivative.

    >>> import deeplayer as dl, numpy as np
    >>> @dl.objective
    ... def elastic(prediction, target):
    ...     error = prediction - target
    ...     return {"absolute": abs(error).mean(), "squared": (error**2).mean()}
    >>> elastic(np.zeros(2)).inspectable_apply(np.array([1.0, -3.0]))
    (7.0, array([ 1.5, -3.5]))
    """
    if not callable(function):
        raise TypeError(f"objective takes a function, got {type(function).__name__}")
    name = getattr(function, "__name__", "objective")
    namespace = {
        "function": staticmethod(function),
        "__module__": getattr(function, "__module__", __name__),
        "__qualname__": getattr(function, "__qualname__", name),
        "__doc__": function.__doc__,
    }
    return types.new_class(
        name, (Objective,), {"replayable": True}, lambda ns: ns.update(namespace)
    )
