"""`StreamingModel`: a model that is called on one chunk of its sequences after another."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from deeplayer.backend.devices import to_host
from deeplayer.backend.models import for_model, walk
from deeplayer.backend.validation import whole_number
from deeplayer.compiler.ir.recording import is_tracing
from deeplayer.compiler.ir.structure import holds_only_arrays, map_arrays
from deeplayer.compiler.replay import Replay
from deeplayer.editing.reparametrized import Reparametrized
from deeplayer.editing.traversal import map_rebuilt_layers, replace_attributes
from deeplayer.kernels.sequences.key_value_cache import KeyValueCache
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer.kernels.sequences.rows import capacity_for
from deeplayer.layers.attention import SelfAttention
from deeplayer.layers.chunks import CHUNK, Chunk
from deeplayer.layers.reshaping import Transpose
from deeplayer.replay.aliasing import copy_aliases
from deeplayer.streaming.causality import has_state, require_causal
from deeplayer.streaming.probe import require_stepwise_user_layers
from deeplayer_protocols import (
    Layer,
    LayerError,
    ShapeError,
    Wrapper,
    calls,
    flatten,
    is_replayable,
)
from deeplayer_protocols.errors import locate
from deeplayer_protocols.layer import require_layer
from deeplayer_protocols.widths import Widths, widths_of

_DEFAULT_BATCH_SIZE = 256


class _Transparent(Wrapper[Any, Any]):
    """It is not replayable, so no plan of an enclosing layer includes it."""

    def __init__(self, inner: Layer) -> None:
        self.inner = inner

    def widths(self) -> Widths:
        return widths_of(self.inner)

    def inspectable_apply(self, x: Any, /) -> tuple[Any, Any]:
        return calls.inspectable_apply(self.inner, "", x)

    def adjustment(self, x: Any, aux: Any, gradient: Any, /) -> tuple[Any, Any]:
        return calls.adjustment(self.inner, "", x, aux, gradient)


def _run_chunk(model: Layer, x: Any, states: Any, capacity: int, keep: bool) -> tuple[Any, ...]:
    """The result, the auxiliary data if it is to be kept, and the new states."""
    chunk = Chunk(states, capacity)
    token = CHUNK.set(chunk)
    try:
        y, aux = (
            calls.inspectable_apply(model, "", x) if keep else (calls.apply(model, "", x), None)
        )
    finally:
        CHUNK.reset(token)
    return copy_aliases(y, x, aux, chunk.new_states), aux, tuple(chunk.new_states)


class _ChunkPlans:
    """A model's plans, which all its streams share. They do not keep it alive."""

    _guarded_names = ("_model",)

    def __init__(self, model: Layer) -> None:
        key = id(model)
        self._model = weakref.ref(model, lambda _: _PLANS.pop(key, None))
        self.replay = Replay(self._trace)

    def _trace(self, *arguments: Any) -> tuple[Any, ...] | None:
        """None if the model cannot be replayed."""
        model: Any = self._model()
        return _run_chunk(model, *arguments) if is_tracing() and is_replayable(model) else None


_PLANS: dict[int, _ChunkPlans] = {}


class StreamingModel(_Transparent):
    """Called on one chunk of steps after another, it gives what `model` gives on the whole.

    It carries recurrent states, key-value caches, positions and causal convolutions' inputs, until
    `reset()`. It shares the model's weights. Gradients stop at the chunk's start, so in `fit` it is
    truncated backpropagation. Caches double when they are full, or start with room for `capacity`.

    >>> import deeplayer as dl, numpy as np
    >>> model, x = dl.LSTM(3, 8), np.ones((2, 5, 3))
    >>> stream = dl.StreamingModel(model)
    >>> chunks = [stream(x[:, :2]), stream(x[:, 2:])]
    >>> np.allclose(np.concatenate(chunks, 1), model(x), atol=1e-6)
    True
    """

    def __init__(self, model: Layer, *, capacity: int = 0) -> None:
        require_layer(model)
        self.inner, self._least_capacity = model, whole_number(capacity, "capacity", 0)
        self._check_children()

    @property
    def model(self) -> Layer:
        return self.inner

    def _check_children(self) -> None:
        require_causal(self.inner)
        parts = [part for _, part in walk(self.inner)]
        if any(isinstance(part, StreamingModel) for part in parts):
            raise LayerError("the model holds a StreamingModel already; stream only the whole")
        self._has_cache = any(isinstance(part, SelfAttention) for part in parts)
        self._is_transposed = any(isinstance(part, Transpose) for part in parts)
        self._unfused: Layer | None = None
        self._current = _Current()

    def reset(self) -> None:
        """Forget all chunks, so that the next one starts new sequences, of any batch size."""
        self._current.progress = _Progress()

    def apply(self, x: Any, /) -> Any:
        return self._run(x, keep=False)[0]

    def inspectable_apply(self, x: Any, /) -> tuple[Any, Any]:
        return self._run(x, keep=True)

    def adjustment(self, x: Any, aux: Any, gradient: Any, /) -> tuple[Any, Any]:
        return calls.adjustment(self._choose_model(aux[0]), "", x, aux[1], gradient)

    def parameter_adjustment(self, x: Any, aux: Any, gradient: Any, /) -> Any:
        return calls.parameter_adjustment(self._choose_model(aux[0]), "", x, aux[1], gradient)

    def _choose_model(self, is_replayed: bool) -> Layer:
        """In Python, a layer with state must stay out of the plans that its neighbors share."""
        if not is_replayed and self._unfused is None:
            self._unfused = _isolate_states(self.inner)
        return self.inner if is_replayed or self._unfused is None else self._unfused

    def _run(self, x: Any, keep: bool) -> tuple[Any, Any]:
        x = for_model(np.asarray(x), self.inner) if isinstance(x, list) else x
        if not self._current.is_probed:
            require_stepwise_user_layers(self.inner, x, _make_probe_stream)
            self._current.is_probed = True
        progress = self._reserve(x)
        arguments, result = (x, progress.states, progress.capacity, keep), None
        if holds_only_arrays(x):
            if id(self.inner) not in _PLANS:
                _PLANS[id(self.inner)] = _ChunkPlans(self.inner)
            result = _PLANS[id(self.inner)].replay(*arguments)
        y, aux, states = result or _run_chunk(self._choose_model(False), *arguments)
        self._current.progress = progress._replace(states=states)
        return y, (result is not None, aux)

    def _reserve(self, x: Any) -> _Progress:
        """The progress with the steps of `x` counted, and with capacity for them."""
        states, batch_size, step_bound, capacity = self._current.progress
        shapes = [
            (len(a), a.longest) if isinstance(a, Ragged) else np.shape(a) for a in flatten(x)[0]
        ]
        size = next((shape[0] for shape in shapes if shape), None)
        if batch_size not in (None, size):
            problem = f"the stream has {batch_size} sequences, but this chunk {size}; call reset()"
            raise locate(ShapeError(problem), self)
        if not self._has_cache:
            return _Progress(states, size)
        steps = max(
            (n for s in shapes for n in s[1 : None if self._is_transposed else 2]), default=0
        )
        if step_bound + steps > capacity or not capacity:
            lengths = [s.lengths for s in states or () if isinstance(s, KeyValueCache)]
            step_bound = max((int(each.max()) for each in lengths if each.size), default=0)
            capacity = capacity_for(max(step_bound + steps, capacity, self._least_capacity))
        return _Progress(states, size, step_bound + steps, capacity)


class _Progress(NamedTuple):
    """No key-value cache is longer than `step_bound`."""

    states: tuple[Any, ...] | None = None
    batch_size: int | None = None
    step_bound: int = 0
    capacity: int = 0


class _Current:
    """Holds what each call replaces. A change to the layer's own attributes would end its plans."""

    _guarded_names = ()
    progress = _Progress()
    is_probed = False


def _make_probe_stream(model: Layer) -> StreamingModel:
    stream = StreamingModel(model)
    stream._current.is_probed = True
    return stream


def _isolate_states(model: Layer) -> Any:
    """The model with no layer that has a state marked as replayable."""
    bases = {id(part.base) for _, part in walk(model) if isinstance(part, Reparametrized)}

    def isolate(path: str, original: Layer, rebuilt: Layer) -> Layer:
        if not has_state(original):
            return rebuilt
        if id(original) in bases:  # A wrapper would hide its parameters.
            return replace_attributes(original, _replayable=False)
        return _Transparent(original)

    return map_rebuilt_layers(model, isolate)


def find_streams(model: Layer) -> list[StreamingModel]:
    return (
        [] if is_replayable(model) else [x for _, x in walk(model) if isinstance(x, StreamingModel)]
    )


def choose_batch_size(model: Layer, batch_size: int | None) -> int | None:
    """For inference. A stream would take each batch to continue the last, so it gets all rows."""
    return _DEFAULT_BATCH_SIZE if batch_size is None and not find_streams(model) else batch_size


def export_progress(stream: StreamingModel) -> dict[str, Any] | None:
    """What a checkpoint stores, or None for a reset stream. A key-value cache is a dict."""
    progress = stream._current.progress
    if progress.states is None:
        return None
    states = [x._asdict() if isinstance(x, KeyValueCache) else x for x in progress.states]
    return progress._asdict() | {"states": to_host(states)}


def import_progress(stream: StreamingModel, stored: dict[str, Any]) -> None:
    copies = for_model(map_arrays(np.array, stored["states"]), stream)  # Caches are written to.
    states = tuple([KeyValueCache(**x) if isinstance(x, dict) else x for x in copies])
    stream._current.progress = _Progress(**stored)._replace(states=states)


@contextmanager
def restart_streams(streams: list[StreamingModel]) -> Iterator[None]:
    """The streams start anew in the block, and resume afterwards."""
    saved = [stream._current.progress for stream in streams]
    for stream in streams:
        stream.reset()
    try:
        yield
    finally:
        for stream, progress in zip(streams, saved, strict=True):
            stream._current.progress = progress
