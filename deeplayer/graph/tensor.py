"""Tensors, and the operations that connect them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from deeplayer.backend import parameter
from deeplayer.backend.arrays import Array, Bundle
from deeplayer.backend.devices import (
    array_module,
    create_persistent_copy,
    is_array,
    move_to_same_device,
    on_gpu,
    to_host,
)
from deeplayer.backend.initializers import Initializer
from deeplayer.compiler.ir.inputs import as_array, float_type, is_writable
from deeplayer.compiler.ir.tracer import NUMPY_FUNCTIONS
from deeplayer.derivatives.rules.table import Slice
from deeplayer.graph.gradients import Pieces
from deeplayer.graph.operations import TensorOperations
from deeplayer.graph.tape import CURRENT, GraphError
from deeplayer.kernels.sequences.sparse import SparseRows
from deeplayer_protocols import Layer, add, calls, flatten, map_leaves
from deeplayer_protocols.trees import containers
from deeplayer_protocols.values import is_nothing


class Tensor(TensorOperations):
    """An array, `data`, with its gradient, `grad`, and the `op` that made it, if one did.

    `grad` is `None`, an array, or a dict from row to array. It takes the NumPy that a
    `Derived` layer does, and any layer can be called on it.

    >>> import deeplayer as dl, deeplayer.graph as mn
    >>> x = mn.astensor([-1.0, 2.0])
    >>> mn.backward(mn.sum(dl.ReLU()(x) * x))
    >>> x.grad + 0
    array([0., 4.])
    """

    data: Any
    op: Op | None = None
    _grad: Any = None

    def __init__(self, data: Any) -> None:
        self.data = data if type(data) is np.ndarray or isinstance(data, Bundle) else _array(data)

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        shape: tuple[int, ...] = self.data.shape
        return shape

    @property
    def grad(self) -> Any:
        if type(self._grad) is Pieces:
            total = self._grad.summed()
            self._grad = dict(zip(total.rows.tolist(), total.values, strict=True))
        return self._grad

    @grad.setter
    def grad(self, gradient: Any) -> None:
        self._grad = gradient

    def accumulate_grad(self, g: Any) -> None:
        """Add a gradient of this shape, or one number to every element."""
        data, held = self.data, self._grad
        if isinstance(data, Bundle):
            self._grad = add(held, g)
            return
        if type(g) is float and type(data) is np.ndarray and not data.ndim:
            g = np.array(g)
        elif type(g) is not type(data) or g.shape != data.shape:
            g = as_array(g, "the gradient")
            if g.ndim and g.shape != data.shape:
                raise GraphError(
                    f"a tensor of shape {data.shape} got a gradient of shape {g.shape}"
                )
            g = np.broadcast_to(move_to_same_device(g, data), data.shape)
        if held is None:
            self._grad = g.astype(_get_float_dtype(data))
        else:
            self._grad = total = held if type(held) is type(data) else self.get_dense_grad()
            total += g

    def accumulate_slice(self, key: Any, values: Array) -> None:
        """Add `values` to the gradient at `key`, in time that depends on their size alone."""
        if type(self._grad) is not type(self.data):
            self._grad = self.get_dense_grad()
        if not any(is_array(part) or isinstance(part, list | tuple) for part in key):
            self._grad[key] += values
        elif on_gpu(values):
            positions = array_module(values).arange(self.size).reshape(self.shape)[key].ravel()
            self._grad += np.bincount(positions, values.ravel(), self.size).reshape(self.shape)
        else:
            np.add.at(self._grad, key, values)

    def accumulate_grad_sparse(self, gs: Iterable[tuple[int, Any]] | Mapping[int, Any]) -> None:
        """Add each array of the pairs (row, array) to that row of a matrix's gradient."""
        pairs = list(gs.items() if isinstance(gs, Mapping) else gs)
        if pairs:
            rows, values = zip(*to_host(pairs), strict=True)
            total = SparseRows(rows, values, len(self.data))
            if total.shape != self.shape:
                raise GraphError(f"a tensor of shape {self.shape} got rows of shape {total.shape}")
            self.accumulate_rows(*move_to_same_device((total.rows, total.values), self.data))

    def accumulate_rows(self, rows: Array, values: Array) -> None:
        """`accumulate_grad_sparse` for checked arrays, which it keeps."""
        if self._grad is None:
            self._grad = Pieces(len(self.data))
        elif isinstance(self._grad, dict):
            self._grad = self._as_pieces()
        if type(self._grad) is Pieces:
            self._grad.append(rows, values.astype(_get_float_dtype(self.data)))
        else:
            np.add.at(self._grad, rows, values)
        if self.op is not None:  # An operation's `backward` expects an array.
            self._grad = self.get_dense_grad()

    def get_dense_grad(self) -> Any:
        """The gradient as an array. A sparse `grad` stays sparse."""
        gradient = self.compact_grad()
        if gradient is not None:
            return gradient.dense() if type(gradient) is SparseRows else gradient
        data = self.data
        if hasattr(data, "map"):
            return data.map(np.zeros_like)
        return array_module(data).zeros(data.shape, _get_float_dtype(data))

    def compact_grad(self) -> Any:
        """The gradient as an optimizer takes it: `None`, an array or `SparseRows`."""
        held = self._as_pieces() if isinstance(self._grad, dict) else self._grad
        return held.summed() if type(held) is Pieces else held

    def _as_pieces(self) -> Pieces:
        pieces, width = Pieces(len(self.data)), self.shape[1]
        values = np.array(to_host(list(self._grad.values())), _get_float_dtype(self.data))
        rows = np.array(list(self._grad), np.int64)
        pieces.append(*move_to_same_device((rows, values.reshape(len(values), width)), self.data))
        return pieces

    def record_layer(self, layer: Layer, /) -> Any:
        if len(self.shape) == 1 and layer.input_width is not None:  # One example, not a batch.
            return map_leaves(lambda y: y[0] if y.shape else y, apply(layer, self[None]))
        return apply(layer, self)

    def make_constant(self, array: Any) -> Tensor:
        constant = Tensor(
            array if type(self.data) is type(array) else move_to_same_device(array, self.data)
        )
        constant.is_constant = True
        return constant

    def convert_operand(self, operand: Any) -> Any:
        return astensor(operand) if isinstance(operand, parameter.Parameter) else operand

    def record_result(self, data: Any, inputs: Sequence[Any], pull_back: Any, *ctx: Any) -> Tensor:
        output = Tensor(data)
        if data.dtype.kind != "f":
            output.is_constant = True
        else:
            _RuleCall((pull_back, inputs, ctx), (output,))
        return output

    def rebind(self, new: Tensor) -> None:
        if self.is_view or isinstance(self, Parameter):
            raise GraphError(
                "a tensor that is a view, or a parameter, cannot be written; write y[i, j] = v in "
                "place of y[i][j] = v, or take a .copy()"
            )
        self.data, self.is_constant = new.data, new.is_constant
        _Assignment(new, (self,))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        # NumPy would take it for one object, so that `np.argmax(scores)` is always 0.
        raise GraphError(
            "a plain array cannot hold a tensor; take its forward(t), or `stack` several"
        )

    def __float__(self) -> float:
        return float(self.data)

    def __bool__(self) -> bool:
        return bool(self.data)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.data!r})"


class Parameter(Tensor, parameter.Parameter):
    """A tensor that is trained: `Parameter(values)`, or `Parameter(shape, initializer)`.

    It is a `deeplayer.Parameter` too, so `parameters`, `to` and `save` find it. Values keep their
    float type, and an initializer's are float32.

    >>> import deeplayer as dl, deeplayer.graph as mn
    >>> mn.Parameter((2,), dl.Constant(1))
    Parameter(array([1., 1.], dtype=float32))
    """

    def __init__(self, data: Any, initializer: Initializer | None = None, **options: Any) -> None:
        if initializer is None:
            options.setdefault("dtype", float_type(data := _array(data)))
        parameter.Parameter.__init__(self, data, initializer, **options)

    __array__ = parameter.Parameter.__array__
    __setitem__ = parameter.Parameter.__setitem__
    __setattr__ = object.__setattr__  # Unlike other parameters, it has `data`.
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        """Parameters are compared by identity, so that lists of them can be searched."""
        is_identity = isinstance(other, Parameter | bool)
        return self is other if is_identity else super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        equal = self == other
        return not equal if isinstance(equal, bool) else ~equal

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        if function in NUMPY_FUNCTIONS:
            return super().__array_function__(function, types, inputs, options)
        return function(*map_leaves(data_of, inputs), **options)

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> Parameter:
        return cls(tensor.data)

    @property
    def data(self) -> Any:
        return self.value if self._array is None else self._array

    @data.setter
    def data(self, values: Any) -> None:
        if values is self._array:
            return
        array = self._fitted(values)
        if on_gpu(array) or on_gpu(self._array):
            self._array = create_persistent_copy(array, self._dtype, self.device)
        else:
            self._array = np.require(array, self._dtype, ["C", "A", "W"])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_grad"}


def _get_float_dtype(data: Array) -> np.dtype[Any]:
    return data.dtype if data.dtype.kind == "f" else np.dtype(float)


def _array(values: Any) -> Array:
    array = as_array(values, "a tensor's data")
    return array if is_writable(array) else array.copy()


def asnumpy(values: Any) -> Array:
    """The values as a NumPy array, whichever device they are on."""
    return np.asarray(to_host(data_of(values)))


def astensor(t: Any) -> Tensor:
    """`t` if it is a tensor, and otherwise a tensor that holds it."""
    if isinstance(t, Tensor):
        return t
    if isinstance(t, parameter.Parameter) and t.trainable:
        raise GraphError(f"{t} would get no gradient; make it a deeplayer.graph.Parameter")
    return Tensor(t)


class Op:
    """An operation. Write `forward` and `backward`, and call `full_forward` on a new instance.

    >>> import deeplayer.graph as mn
    >>> class Square(mn.Op):
    ...     def forward(self, x):
    ...         y = mn.Tensor(x.data**2)
    ...         self.store_ctx(x=x, y=y)
    ...         return y
    ...     def backward(self):
    ...         x, y = self.get_ctx("x", "y")
    ...         if y.grad is not None:
    ...             x.accumulate_grad(2 * x.data * y.grad)
    >>> x = mn.astensor([3.0])
    >>> mn.backward(Square().full_forward(x))
    >>> x.grad
    array([6.])
    """

    idx: int
    outputs: Sequence[Tensor] = ()

    def __init__(self) -> None:
        self.ctx: Any = {}
        CURRENT.graph.reg_op(self)

    def store_ctx(self, ctx: Mapping[str, Any] | None = None, **values: Any) -> None:
        self.ctx.update(ctx or {}, **values)

    def get_ctx(self, *names: str) -> list[Any]:
        return [self.ctx.get(name) for name in names]

    def full_forward(self, *arguments: Any, **options: Any) -> Any:
        """`forward`, which gives new tensors, and then mark this operation as their maker."""
        if self.outputs:
            raise GraphError(f"this {type(self).__name__} has run already; make one for each call")
        # It was made before its arguments, but must come after them.
        CURRENT.graph.withdraw(self)
        CURRENT.graph.reg_op(self)
        try:
            result = self.forward(*arguments, **options)
            outputs = [leaf for leaf in flatten(result)[0] if isinstance(leaf, Tensor)]
            if any(t.op is not None or isinstance(t, Parameter) for t in outputs):
                raise GraphError(f"{type(self).__name__}.forward must return new tensors")
        except BaseException:
            CURRENT.graph.withdraw(self)
            raise
        self.outputs = outputs
        for output in outputs:
            output.op = self
        return result

    def forward(self, *arguments: Any, **options: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define `forward`")

    def backward(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define `backward`")


class Recorded(Op):
    """An operation that has run already. `ctx` holds what its `backward` needs."""

    def __init__(self, ctx: Any, outputs: Sequence[Tensor]) -> None:
        self.ctx, self.outputs = ctx, outputs
        ops = CURRENT.graph.ops
        self.idx = len(ops)
        ops.append(self)
        for output in outputs:
            output.op = self


class _RuleCall(Recorded):
    def backward(self) -> None:
        if not self.outputs or (gradient := self.outputs[0]._grad) is None:
            return
        pull_back, inputs, ctx = self.ctx
        for tensor, slope in zip(inputs, pull_back(gradient, *ctx), strict=True):
            if slope is None:
                continue
            if type(slope) is Slice:
                tensor.accumulate_slice(*slope)
            elif (
                tensor._grad is None
                and type(slope) is np.ndarray
                and slope.dtype is tensor.data.dtype
            ):
                # The tensor will add to its gradient in place, so that must be its own memory.
                tensor._grad = (
                    slope if slope.base is None and slope is not gradient else slope.copy()
                )
            else:
                tensor.accumulate_grad(slope)


class _Assignment(Recorded):
    """Gradients that reach the target before this op does are those of its new value."""

    def backward(self) -> None:
        if self.outputs and (target := self.outputs[0])._grad is not None:
            self.ctx.accumulate_grad(target.get_dense_grad())
            target._grad = None


def record(function: Layer, tensor: Tensor) -> Tensor:
    """`apply`, with less overhead, for a function from one array to one."""
    y, aux = function.inspectable_apply(tensor.data)
    output = Tensor(y)
    _RuleCall((_pull_back_function, (tensor,), (function, tensor.data, aux)), (output,))
    return output


def _pull_back_function(gradient: Any, function: Layer, x: Any, aux: Any) -> tuple[Any]:
    return (function.backprop(x, aux, gradient),)


class _LayerCall(Recorded):
    def backward(self) -> None:
        if all(output._grad is None for output in self.outputs):
            return
        layer, inputs, x, aux, y, result, graph = self.ctx
        gradient = map_leaves(gradient_of, result, y)
        adjustment, slopes = calls.adjustment(layer, "", x, aux, gradient)
        graph.adjustments.collect(layer, adjustment)
        pass_on(inputs, slopes)


def apply(layer: Layer, x: Any) -> Any:
    """`layer(x)`, recorded, where x is any nesting of tensors and constants. Gives tensors.

    >>> import deeplayer as dl, deeplayer.graph as mn
    >>> a, b = mn.astensor([[2.0]]), mn.astensor([[5.0]])
    >>> mn.backward(mn.apply(dl.MatMul(), (a, b)))
    >>> a.grad
    array([[5.]])
    """
    values = map_leaves(data_of, x)
    y, aux = calls.inspectable_apply(layer, "", values)
    result = map_leaves(tensor_of, y)
    outputs = [leaf for leaf in flatten(result)[0] if isinstance(leaf, Tensor)]
    _LayerCall((layer, x, values, aux, y, result, CURRENT.graph), outputs)
    return result


def data_of(leaf: Any) -> Any:
    return leaf.data if isinstance(leaf, Tensor) else leaf


def tensor_of(leaf: Any) -> Any:
    """A tensor for a leaf that can have a gradient, and otherwise the leaf."""
    numeric = isinstance(leaf, float | np.floating | Bundle) or is_array(leaf)
    return Tensor(leaf) if numeric and np.dtype(getattr(leaf, "dtype", float)).kind == "f" else leaf


def gradient_of(leaf: Any, value: Any) -> Any:
    """The gradient of what `tensor_of(value)` made."""
    if not isinstance(leaf, Tensor):
        return None
    return float(leaf.get_dense_grad()) if isinstance(value, float) else leaf.get_dense_grad()


def pass_on(values: Any, gradient: Any) -> None:
    """Give each tensor in `values` its part of `gradient`."""
    container = containers[type(values)]
    if is_nothing(gradient):
        return
    if isinstance(values, Tensor):
        values.accumulate_grad(gradient)
    elif container is not None:
        parts = gradient if is_array(gradient) else container.parts(gradient)
        for part, slope in zip(container.parts(values), parts, strict=True):
            pass_on(part, slope)


def forward(t: Tensor) -> Any:
    """A tensor's value. It was computed when its operation was called."""
    return data_of(t)


def backward(t: Tensor, alpha: Any = 1.0) -> None:
    """Add `alpha` times the gradient of `t` to the `grad` of everything that it was made from."""
    graph = CURRENT.graph
    if graph.belongs_to_layer:
        raise GraphError(
            "backward cannot run inside a GraphLayer, whose adjustment it would corrupt; take the "
            "derivative with dl.grad in a dl.Derived layer, and call that layer"
        )
    if t.op is not None and not graph.holds(t.op):
        raise GraphError("the tensor's graph has been reset, or is another thread's")
    graph.clear()
    t.accumulate_grad(alpha)
    if t.op is not None:
        graph.sweep(t.op.idx + 1)
