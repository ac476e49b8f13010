"""From `fit`'s `loss=` and a batch of targets to the batch's `Loss`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

from deeplayer.backend.validation import checked
from deeplayer.losses.multiple import LossSum, split_outputs
from deeplayer_protocols import Layer, LayerError

type LossFactory = Callable[..., Layer] | tuple[Any, ...] | Mapping[str, Any]
"""A function from a batch of targets to a loss, or a tuple or dict with one for each output. A part
may be a pair (factory, coefficient)."""


class WeightedTargets(NamedTuple):
    """Targets with their sample weights, so that both are shuffled and batched together."""

    targets: Any
    sample_weights: Any


def make_loss(factory: Any, y: Any) -> Layer:
    """The loss of the batch whose targets are `y`, which may be `WeightedTargets`."""
    is_weighted = type(y) is WeightedTargets
    if callable(factory):
        loss: Layer = factory(y[0], sample_weights=y[1]) if is_weighted else factory(y)
        return loss
    parts = _list_parts(factory)
    targets = split_outputs(list(parts), y.targets if is_weighted else y, "y")
    losses = {
        key: make_loss(part, WeightedTargets(target, y[1]) if is_weighted else target)
        for (key, (part, _)), target in zip(parts.items(), targets, strict=True)
    }
    return LossSum(losses, [coefficient for _, coefficient in parts.values()])


def require_factory(factory: Any) -> None:
    for function in _walk_functions(factory):
        if isinstance(function, Layer) or not callable(function):
            raise LayerError(
                "loss must make a loss from a batch of targets, like dl.CrossEntropy; "
                f"got {function!r}"
            )


def require_weights_parameter(factory: Any) -> None:
    """Refuse a factory that cannot be given `sample_weights`."""
    for function in _walk_functions(factory):
        try:
            inspect.signature(function).bind_partial(sample_weights=None)
        except TypeError:
            raise LayerError(
                f"with sample weights, loss is called as loss(y, sample_weights=weights), but "
                f"{function!r} has no parameter sample_weights"
            ) from None


def binds_sample_weights(factory: Any) -> bool:
    """Whether a `partial` in `factory` gives every batch the same `sample_weights`."""
    return any(
        function.keywords.get("sample_weights") is not None
        or any(binds_sample_weights(argument) for argument in function.args if callable(argument))
        for function in _walk_functions(factory)
        if isinstance(function, functools.partial)
    )


def is_replayable_factory(factory: Any) -> bool:
    """Whether `factory` has only replayable loss classes, and `partial`s of them."""
    kinds = (f.func if isinstance(f, functools.partial) else f for f in _walk_functions(factory))
    return all(isinstance(k, type) and getattr(k, "_declarer", None) is k for k in kinds)


def _walk_functions(factory: Any) -> Iterator[Any]:
    if isinstance(factory, tuple | list | Mapping) and factory:
        for part, _ in _list_parts(factory).values():
            yield from _walk_functions(part)
    else:
        yield factory


def _list_parts(factory: Any) -> dict[Any, tuple[Any, float]]:
    """Each output's factory and coefficient."""
    parts = factory.items() if isinstance(factory, Mapping) else enumerate(factory)
    return {
        key: (part[0], checked(f"the coefficient of loss {key!r}", float(part[1])))
        if isinstance(part, tuple) and len(part) == 2 and isinstance(part[1], Real)
        else (part, 1.0)
        for key, part in parts
    }
