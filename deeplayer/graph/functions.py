"""Functions of tensors. Each also takes anything that `astensor` does."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from deeplayer import kernels
from deeplayer.backend.devices import is_array, move_to_same_device, to_host
from deeplayer.graph.arithmetic import Flat, LogLoss, Reduce
from deeplayer.graph.tape import GraphError
from deeplayer.graph.tensor import Recorded, Tensor, astensor, data_of, record
from deeplayer.layers.activations import ReLU, Sigmoid, Tanh
from deeplayer.layers.dropout import Dropout
from deeplayer.layers.softmax import Softmax
from deeplayer_protocols import Layer, training
from deeplayer_protocols import is_training as in_training_mode

_TANH, _RELU, _SIGMOID = Flat(Tanh()), Flat(ReLU()), Flat(Sigmoid())

# Making a layer takes longer than running it on one example.
_reduce = functools.lru_cache(64)(Reduce)
_log_loss = functools.lru_cache(1024)(LogLoss)


@functools.lru_cache(64)
def _dropout(rate: float) -> Flat:
    return Flat(Dropout(rate))


class _Lookup(Recorded):
    def backward(self) -> None:
        if self.outputs and (gradient := self.outputs[0]._grad) is not None:
            table, rows = self.ctx
            if rows.ndim != 1:
                rows, gradient = rows.reshape(-1), gradient.reshape(rows.size, table.shape[1])
            table.accumulate_rows(rows, gradient)


def lookup(W_emb: Any, words: Any) -> Tensor:
    """The rows `words` of a matrix, whose gradient will hold only those rows.

    >>> import deeplayer.graph as mn
    >>> table = mn.astensor([[1.0], [2.0], [3.0]])
    >>> mn.backward(mn.sum(mn.lookup(table, [2, 2])))
    >>> table.grad
    {2: array([2.])}
    """
    table = astensor(W_emb)
    rows = np.array(words if type(words) is list else to_host(data_of(words)))
    data = table.data
    whole = rows.dtype == np.int64 and data.ndim == 2 and rows.size
    # Seen as unsigned, a negative number is too large. Any other input goes to the kernel's checks.
    plain = whole and (unsigned := rows.view(np.uint64)).item(unsigned.argmax()) < len(data)
    rows = rows if type(data) is np.ndarray else move_to_same_device(rows, data)
    output = Tensor(data.take(rows, 0) if plain else kernels.lookup(rows, data))
    _Lookup((table, rows.astype(np.int64, copy=False)), (output,))
    return output


def sum(x: Any, axis: int | None = None) -> Tensor:
    """The sum along `axis`, or of everything."""
    return record(_reduce("sum", axis), astensor(x))


def avg(x: Any, axis: int | None = None) -> Tensor:
    """The mean along `axis`, or of everything. That of nothing is 0."""
    return record(_reduce("mean", axis), astensor(x))


def max(x: Any, axis: int | None = None) -> Tensor:
    """The maximum along `axis`, or of everything. The first of equals takes the gradient."""
    return record(_reduce("max", axis), astensor(x))


def dot(a: Any, b: Any) -> Tensor:
    """a · b, for vectors and matrices."""
    product: Tensor = a @ b if isinstance(a, Tensor) else astensor(b).__rmatmul__(a)
    return product


def _element_wise(flat: Flat, x: Any) -> Tensor:
    tensor = astensor(x)
    layer: Layer = flat if is_array(tensor.data) and tensor.data.ndim > 1 else flat.inner
    return record(layer, tensor)


def tanh(x: Any) -> Tensor:
    """The hyperbolic tangent."""
    tensor = astensor(x)
    if is_array(tensor.data) and tensor.data.dtype.kind == "f":
        result: Tensor = tensor.record_elementwise(np.tanh, (tensor,))
        return result
    return _element_wise(_TANH, tensor)


def relu(x: Any) -> Tensor:
    """max(x, 0), in a new array."""
    return _element_wise(_RELU, x)


def sigmoid(x: Any) -> Tensor:
    """1 / (1 + e⁻ˣ)."""
    return _element_wise(_SIGMOID, x)


def softmax(x: Any, axis: int = -1) -> Tensor:
    """eˣ, divided by its sum along `axis`."""
    return record(Softmax(axis), astensor(x))


def dropout(
    x: Any, rate: float | None = None, is_training: bool | None = None, *, drop: float = 0.5
) -> Tensor:
    """`Dropout(rate)` if `is_training`, which by default is the library's mode. `drop` is another
    name for the rate."""
    flat = _dropout(drop if rate is None else rate)
    active = in_training_mode() if is_training is None else is_training
    with training(active):
        return (
            _element_wise(flat, x)
            if active and flat.inner.rate
            else record(flat.inner, astensor(x))
        )


def log_loss(scores: Any, tag: Any) -> Tensor:
    """−log softmax(scores)[tag]: a scalar for one tag, or one for each row of scores.

    >>> import deeplayer.graph as mn
    >>> round(float(mn.log_loss([0.0, 0.0], 1)), 4)
    0.6931
    """
    tensor = astensor(scores)
    if isinstance(tag, int | np.integer):
        return record(_log_loss(tag), tensor)
    return record(
        LogLoss(move_to_same_device(np.array(to_host(data_of(tag))), tensor.data)), tensor
    )


def concatenate(parts: Sequence[Any], axis: int = 0) -> Tensor:
    """The parts side by side along `axis`."""
    tensors = [astensor(part) for part in parts]
    if not tensors:
        raise GraphError("there is nothing to concatenate")
    joined: Tensor = np.concatenate(tensors, axis)  # type: ignore[assignment]
    return joined


def stack(parts: Sequence[Any]) -> Tensor:
    """The parts, which have one shape, along a new first axis."""
    return concatenate([astensor(part)[None] for part in parts])
