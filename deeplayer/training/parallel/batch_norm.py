"""`BatchNorm` over the rows of all ranks, so that they take the step of one process."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from deeplayer import kernels
from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import move_to_same_device, to_host
from deeplayer.backend.models import walk
from deeplayer.compiler.ir.recording import is_tracing
from deeplayer.kernels.norms.batch import batch_axes, track_statistics
from deeplayer.layers.batch_norm import BatchNorm, Statistics
from deeplayer.layers.weights import Weights, value_of
from deeplayer.training.parallel.process_group import ProcessGroup
from deeplayer_protocols import Layer, LayerError, is_recomputing, is_training, training

_ACTIVE: ContextVar[StatisticsExchange | None] = ContextVar("statistics_exchange", default=None)


class StatisticsExchange:
    """Sums over the ranks inside a step. `step.mass` is what this rank's mean loss divides by."""

    def __init__(self, model: Layer, step: Any, group: ProcessGroup) -> None:
        self._group, self.step, self.has_rows = group, step, True
        self._layers = {
            id(layer): layer
            for _, layer in walk(model, skip_frozen=True)
            if isinstance(layer, BatchNorm)
        }
        self._indices = {key: index for index, key in enumerate(self._layers)}
        self._classes: list[tuple[Layer, type]] = []

    def restore_layers(self) -> None:
        for layer, original in self._classes:
            layer.__class__ = original
        self._classes = []

    @contextlib.contextmanager
    def run_step(self, has_rows: bool) -> Iterator[None]:
        """A rank that ends the block early, with no batch or an error, answers the others."""
        if not self._classes:  # From now on the layers run from Python, where they can communicate.
            self._classes = [(layer, type(layer)) for layer in self._layers.values()]
            for layer, original in self._classes:
                layer.__class__ = _make_synchronized_class(original)
        self.has_rows, token = has_rows, _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)
            while self._layers and any(self._group.gather(None)):
                pass

    def gather(self, layer: Layer, direction: str, *values: Any) -> list[Array]:
        """Each of `values` from every rank that has rows, stacked in float64."""
        tag = self._indices.get(id(layer)), direction
        messages = list(filter(None, self._group.gather((tag, self.has_rows, to_host(values)))))
        if any(other != tag for other, _, _ in messages):
            raise LayerError("the ranks must call the same BatchNorm layers in the same order")
        rows = [own for _, has_rows, own in messages if has_rows] or [to_host(values)]
        return [np.array(column, np.float64) for column in zip(*rows, strict=True)]


class _SynchronizedBatchNorm(BatchNorm):
    """The leading underscore makes checkpoints store it as a `BatchNorm`."""

    def inspectable_apply(self, x: Array, /) -> tuple[Array, Statistics]:
        exchange = _ACTIVE.get()
        if exchange is None or not is_training() or np.shape(x)[1:2] != (self.channels,):
            return super().inspectable_apply(x)
        if is_tracing():
            raise LayerError(
                "with several ranks, a BatchNorm exchanges statistics in mid-step, which a "
                "compiled layer around it cannot do; make it a stage of a chain, or use LayerNorm"
            )
        x = kernels.convert(x, self.running_mean.dtype)
        own = [x.size // self.channels], *kernels.moments(x, batch_axes(x.shape))
        counts, means, variances = exchange.gather(self, "forward", *own)
        count = counts.sum()
        if count < 2:
            with training(False):
                return super().inspectable_apply(x)
        mean = (counts * means).sum(0) / count
        variance = (counts * (variances + (means - mean) ** 2)).sum(0) / count
        pooled = move_to_same_device((mean.astype(x.dtype), variance.astype(x.dtype)), x)
        if not is_recomputing():
            running = self.running_mean.value, self.running_var.value
            unbiasing = np.array(count / (count - 1))
            tracked = kernels.elementwise(
                track_statistics, *running, *pooled, unbiasing, self.momentum
            )
            self.running_mean.value, self.running_var.value = tracked
        y = kernels.batch_norm(x, value_of(self.weight), value_of(self.bias), *pooled, self.eps)
        return y, Statistics(*pooled, True)

    def adjustment(self, x: Array, aux: Statistics, gradient: Array, /) -> tuple[Weights, Array]:
        exchange = _ACTIVE.get()
        if exchange is None or not aux.of_batch:
            return super().adjustment(x, aux, gradient)
        x = kernels.convert(x, self.running_mean.dtype)
        direct, wrt_weight, wrt_bias = kernels.batch_norm_gradients(
            gradient, x, value_of(self.weight), aux.mean, aux.variance, self.eps
        )
        mass = float(exchange.step.mass)
        own = [x.size // self.channels], [mass], wrt_bias, wrt_weight
        counts, masses, totals, moments = exchange.gather(self, "backward", *own)
        # Each rank's gradient is that of its own mean loss, and is later weighted by its mass.
        shares = masses / (mass * counts.sum())
        inverse = 1 / np.sqrt(to_host(aux.variance).astype(np.float64) + self.eps)
        scale = inverse if self.weight is None else inverse * np.asarray(self.weight)
        line = scale * (shares * totals).sum(0), scale * inverse * (shares * moments).sum(0)
        shape = (1, self.channels, *(1,) * (x.ndim - 2))
        level, slope = (move_to_same_device(a.astype(x.dtype).reshape(shape), x) for a in line)
        wrt_x = kernels.elementwise(
            _subtract_line, direct, x, aux.mean.reshape(shape), level, slope
        )
        return {"weight": wrt_weight, "bias": wrt_bias} if self.affine else {}, wrt_x


@functools.cache
def _make_synchronized_class(original: type) -> type:
    """A subclass keeps its overrides, whose `super()` calls then reach the synchronized methods."""
    if original is BatchNorm:
        return _SynchronizedBatchNorm
    return type(original.__name__, (original, _SynchronizedBatchNorm), {})


def _subtract_line(gradient: Any, x: Any, mean: Any, level: Any, slope: Any) -> Any:
    return gradient - level - (x - mean) * slope
