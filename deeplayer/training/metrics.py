"""Metrics `f(target, prediction)`: their arguments from each batch, and their values."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from deeplayer import kernels
from deeplayer.backend.devices import to_host
from deeplayer.kernels.special import logistic
from deeplayer.losses.classification import Classification, broadcast_weights
from deeplayer.losses.factories import WeightedTargets
from deeplayer.losses.multiple import LossSum, get_term_name, split_outputs
from deeplayer.losses.token_loss import TokenLoss
from deeplayer.training.data.examples import copy_examples, join_examples

type Metrics = Mapping[Any, Any] | Iterable[Callable[..., Any]] | Callable[..., Any] | None
"""Functions by name, or functions to be named by `__name__`. With several losses, an output's key
may hold the metrics of that output."""

# What a function of scikit-learn expects of a classifier, by the name of its second parameter.
_PROBABILITY_PARAMETERS = ("y_score", "y_proba")
_LOGIT_PARAMETER = "pred_decision"


class Sample(NamedTuple):
    """A metric's arguments for some examples."""

    target: Any
    prediction: Any
    sample_weights: Any


class Metric:
    """`function` under `name`. With several losses, `outputs` leads to the output to score."""

    def __init__(self, name: str, function: Callable[..., Any], outputs: tuple[Any, ...]) -> None:
        if not callable(function):
            raise ValueError(
                f"metric {name!r} must be a function f(target, prediction), got {function!r}"
            )
        self.name, self._function, self._outputs = name, function, outputs
        try:
            self._parameters = list(inspect.signature(function).parameters)
        except ValueError:  # Some built-in functions have no signature.
            self._parameters = []
        unwrapped = function.func if isinstance(function, functools.partial) else function
        self._module = getattr(unwrapped, "__module__", None) or ""

    def extract_sample(self, loss: Any, y: Any, prediction: Any) -> Sample:
        """The arguments for one batch, in fresh host arrays."""
        y, weights = y if type(y) is WeightedTargets else (y, None)
        for output in self._outputs:
            keys = list(loss.losses) if isinstance(loss, LossSum) else []
            if output not in keys:
                raise ValueError(f"metrics has the output {output!r}, but loss has {keys}")
            loss, index = loss.losses[output], keys.index(output)
            y, prediction = (split_outputs(keys, part, "y")[index] for part in (y, prediction))
        if self._module.startswith("sklearn."):
            if isinstance(loss, TokenLoss):
                y, prediction, loss = y.values, prediction.values, loss.inner
                weights = getattr(loss, "sample_weights", None)
            if hasattr(loss, "classify"):
                return self._convert_for_sklearn(loss.classify(prediction))
        sample: Sample = copy_examples(to_host(Sample(y, prediction, weights)))
        return sample

    def compute_value(self, samples: Sequence[Sample]) -> float:
        try:
            target, prediction, weights = join_examples(samples)
            is_weighted = weights is not None and "sample_weight" in self._parameters
            options = {"sample_weight": weights} if is_weighted else {}
            value = self._function(target, prediction, **options)
        except Exception as error:
            error.add_note(f"This happened in the metric {self.name!r}.")
            raise
        if np.size(value) != 1 or np.asarray(value).dtype.kind not in "biuf":
            raise ValueError(f"metric {self.name!r} must return one number, got {value!r}")
        return float(np.asarray(value).item())

    def _convert_for_sklearn(self, rows: Classification) -> Sample:
        """Labels, probabilities or logits, as the function's signature asks. One score stands for
        two classes."""
        labels, logits = rows.labels.copy(), rows.logits.astype(np.float64)
        weights = rows.sample_weights
        if not rows.exclusive and logits.shape[1:] in ((), (1,)):
            labels, logits = labels.ravel(), logits.ravel()
        elif not rows.exclusive and logits.ndim > 2:  # A mask: each element is a decision.
            weights = None if weights is None else broadcast_weights(weights, labels.shape)
            labels, logits = labels.ravel(), logits.ravel()
        weights = None if weights is None else weights.flatten()
        is_binary, parameter = logits.shape[1:] == (2,) and rows.exclusive, self._parameters[1]
        if parameter == _LOGIT_PARAMETER:
            return Sample(labels, logits[:, 1] - logits[:, 0] if is_binary else logits, weights)
        if parameter not in _PROBABILITY_PARAMETERS and "_regression" not in self._module:
            return Sample(labels, rows._replace(logits=logits).predict_labels(), weights)
        scores = (
            kernels.softmax(logits) if rows.exclusive else kernels.elementwise(logistic, logits)
        )
        return Sample(labels, scores[:, 1] if is_binary else scores, weights)


def parse_metrics(metrics: Metrics) -> list[Metric]:
    parsed = _list_metrics(metrics, ())
    names = [metric.name for metric in parsed]
    for name in names:
        if names.count(name) > 1 or name in ("loss", "seconds") or name.startswith("validation_"):
            raise ValueError(
                f"the metric name {name!r} is taken; pass metrics as a dict with other names"
            )
    return parsed


def _list_metrics(metrics: Any, outputs: tuple[Any, ...]) -> list[Metric]:
    if metrics is None:
        return []
    if not isinstance(metrics, Mapping):
        is_many = isinstance(metrics, Iterable) and not isinstance(metrics, str)
        items = [(_get_name(f), f) for f in (metrics if is_many else [metrics])]
    else:
        items = list(metrics.items())
    found = []
    for key, value in items:
        if isinstance(value, Mapping | list | tuple):
            found += _list_metrics(value, (*outputs, key))
        else:
            found.append(Metric("_".join([*map(get_term_name, outputs), str(key)]), value, outputs))
    return found


def _get_name(function: Any) -> str:
    unwrapped = function.func if isinstance(function, functools.partial) else function
    return str(getattr(unwrapped, "__name__", unwrapped))
