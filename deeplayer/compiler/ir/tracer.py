"""`Tracer`: the array that traced Python holds. It is mutable, and the graph behind it is not."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from deeplayer.backend.arrays import Array, Shape
from deeplayer.compiler.ir import views
from deeplayer.compiler.ir.graph import Graph, Op, Value
from deeplayer.compiler.ir.primitive import AnyPrimitive
from deeplayer.compiler.ir.recording import RECORDING, is_tracing


def _refuse_operation(name: str) -> NoReturn:
    raise TypeError(
        f"code that is replayed cannot use {name}: it may only pass its arrays to "
        "deeplayer.kernels and take views of them; a layer that computes with NumPy must not "
        "declare replayable=True"
    )


# What NumPy's functions, ufuncs and `(ufunc, method)` pairs, and Python's conversions and indexing,
# do on tracers. The entry for None raises the error for any other, given its name.
NUMPY_FUNCTIONS: dict[Any, Callable[..., Any]] = {None: _refuse_operation}
# The methods of ndarray that take no view, by name.
ARRAY_METHODS: dict[str, Callable[..., Any]] = {}

_PLAIN_ARRAY = np.empty(0)
# NumPy's own code serves the functions that use only attributes and views.
_ATTRIBUTE_FUNCTIONS = {np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj}
_ATTRIBUTE_FUNCTIONS |= {np.transpose, np.swapaxes, np.moveaxis, np.rollaxis, np.squeeze}


class Tracer(views.ViewMethods, NDArrayOperatorsMixin):
    """It aliases as an ndarray does: a write gives its base, and every view of that, a new value.

    `steps` are those that NumPy would have. They decide only whether a reshape aliases its source.
    A tracer that is `borrowed` shares its value with others, and is copied before it is written.
    """

    __hash__ = object.__hash__
    array: Array | None = None  # The captured array that it stands for.
    _parent: Tracer | None = None
    _view: tuple[AnyPrimitive, Any]

    def __init__(
        self, graph: Graph, value: Value, steps: Shape | None = None, borrowed: bool = False
    ) -> None:
        self.graph, self.shape, self.dtype = graph, value.shape, value.dtype
        self.borrowed, self._value, self._steps, self._version = borrowed, value, steps, 0

    @property
    def device(self) -> str:
        device: str = RECORDING.get().device
        return device

    @property
    def base(self) -> Tracer:
        return self if self._parent is None else self._parent.base

    @property
    def steps(self) -> Shape:
        return self._steps or views.compute_row_major_steps(self.shape)

    @property
    def is_scalar(self) -> bool:
        """Whether NumPy would have an immutable scalar here, and no array."""
        is_element_view = self._parent is not None and self._view[0] is views.index
        return not (self.shape or is_element_view) and self.array is None

    def locate(self) -> int:
        """The offset of the first element in `base`, by `steps`."""
        if self._parent is None or self._view[0] is views.strided:
            return 0 if self._parent is None else int(self._view[1].start)
        parent, (view, setting) = self._parent, self._view
        return parent.locate() + views.compute_view(view, parent.shape, parent.steps, setting)[2]

    @property
    def value(self) -> Value:
        """The current version. A view is taken again if its base was written since."""
        if self._parent is not None and self._version != (version := self.base._version):
            self._value = self._parent._record_view(*self._view, self.shape, self.dtype)
            self._version = version
        return self._value

    def rename(self, value: Value) -> Tracer:
        """The same view of the same base, with `value`, which equals the current one."""
        renamed = object.__new__(Tracer)
        vars(renamed).update(vars(self), _value=value, _version=self.base._version)
        return renamed

    def write(self, value: Value) -> None:
        if self._parent is None:
            self._version += 1
        else:
            parent, (view, setting) = self._parent, self._view
            whole, settings = Value(parent.shape, parent.dtype), {"view": view, "setting": setting}
            self.graph.add(Op(views.write_back, (parent.value, value), settings, (whole,)))
            parent.write(whole)
            self._version = parent._version
        self._value = value

    def find_written_arrays(self) -> Iterator[Array]:
        """The captured arrays through which a write to this tracer goes."""
        if self.array is not None:
            yield self.array
        if self._parent is not None:
            if self._view[0] is views.broadcast:
                raise ValueError("assignment destination is read-only")
            yield from self._parent.find_written_arrays()

    def take_view(self, view: AnyPrimitive, setting: Any) -> Tracer:
        source: Tracer = RECORDING.get().capture(self) if is_tracing() else self
        if view is views.strided:
            shape, steps, dtype = setting.shape, setting.steps, setting.dtype
        else:
            (shape, steps, _), dtype = (
                views.compute_view(view, self.shape, source.steps, setting),
                self.dtype,
            )
            setting = shape if view is views.reshape else setting
        value = source._record_view(view, setting, shape, dtype)
        result = Tracer(source.graph, value, steps, borrowed=steps is None)
        if steps is not None:
            result._parent, result._view = source, (view, setting)
            result._version = source._version
        return result

    def _record_view(self, view: AnyPrimitive, setting: Any, shape: Shape, dtype: Any) -> Value:
        result = Value(shape, dtype)
        self.graph.add(Op(view, (self.value,), {view.parameters[1]: setting}, (result,)))
        return result

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if all(map(_is_basic_index, parts)):
            view = self.take_view(views.index, parts)
            is_element = not view.shape and ... not in parts  # NumPy copies it into a scalar.
            return Tracer(view.graph, view.value, borrowed=True) if is_element else view
        return _call_numpy(operator.getitem, "this index", self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        _call_numpy(operator.setitem, "item assignment", self, key, value)

    def __iter__(self) -> Iterator[Tracer]:
        return (self[position] for position in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name not in ARRAY_METHODS:
            raise AttributeError(f"a traced array has no attribute {name!r}")
        return functools.partial(ARRAY_METHODS[name], self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        return call_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        return call_array_function(function, inputs, options)

    def __array__(self, *arguments: Any, **options: Any) -> Any:
        return _call_numpy(np.asarray, "np.asarray", self)

    def __bool__(self) -> Any:
        return _call_numpy(bool, "bool()", self)

    def __float__(self) -> Any:
        return _call_numpy(float, "float()", self)

    def __int__(self) -> Any:
        return _call_numpy(int, "int()", self)

    __index__ = __int__

    def __repr__(self) -> str:
        return f"Tracer({self._value})"


def call_ufunc(ufunc: np.ufunc, method: str, inputs: Any, options: Any) -> Any:
    key: Any = ufunc
    name = f"np.{ufunc.__name__}"
    if ufunc is getattr(sys.modules.get("scipy.special"), ufunc.__name__, None):
        key = name = f"scipy.special.{ufunc.__name__}"
    if method == "__call__":
        return _call_numpy(key, name, *inputs, **options)
    return _call_numpy((key, method), f"{name}.{method}", *inputs, **options)


def call_array_function(function: Any, inputs: Any, options: Any) -> Any:
    if function in _ATTRIBUTE_FUNCTIONS:
        return _PLAIN_ARRAY.__array_function__(function, (np.ndarray,), inputs, options)
    name = f"{function.__module__.replace('numpy', 'np')}.{function.__name__}"
    return _call_numpy(function, name, *inputs, **options)


def _is_basic_index(part: Any) -> bool:
    if isinstance(part, slice):
        return Tracer not in (type(part.start), type(part.stop)) and (part.step or 1) > 0
    return part is None or part is ... or type(part) is int or isinstance(part, np.integer)


def _call_numpy(key: Any, name: str, /, *arguments: Any, **options: Any) -> Any:
    if key not in NUMPY_FUNCTIONS:
        return NUMPY_FUNCTIONS[None](name)
    return NUMPY_FUNCTIONS[key](*arguments, **options)
