"""`Parameter`: an array that belongs to a layer."""

from __future__ import annotations

import copy
import operator
import threading
import time
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from deeplayer.backend.arrays import Array, Shape, aligned_copy
from deeplayer.backend.devices import (
    create_persistent_copy,
    device_of,
    is_array,
    on_gpu,
    overwrite,
    to_host,
)
from deeplayer.backend.initializers import Initializer, draw_array
from deeplayer.backend.random import next_seed
from deeplayer.backend.recording import PARAMETERS_READ, RECORDING
from deeplayer_protocols import ShapeError
from deeplayer_protocols.values import assigned

_draw_lock = threading.Lock()
# Other libraries' attributes. Assigning to one would otherwise be ignored.
_FOREIGN_NAMES = {"requires_grad": "trainable", "frozen": "trainable", "data": "value"}


class Parameter:
    """A layer's weights: `Parameter(values)`, or `Parameter(shape, initializer)`.

    `value` is the live array. Writing into it, or assigning to it, takes effect at the next call.
    With an initializer the array is built on first use, so each instance of a `Learner` draws its
    own. While `trainable` is false, as it is for running statistics, no adjustment moves it.

    >>> import deeplayer as dl
    >>> scale = dl.Parameter((3,), dl.Constant(1))
    >>> scale.value += 1
    >>> scale.value
    array([2., 2., 2.], dtype=float32)
    """

    _drawn_at = 0
    """`time.perf_counter_ns()` when the initializer ran."""
    table_columns: dict[str, list[str]] | None = None
    """The column names of the tables that it was trained on, which `fit` records."""

    def __init__(
        self,
        values: ArrayLike,
        initializer: Initializer | None = None,
        /,
        *,
        dtype: DTypeLike = np.float32,
        trainable: bool = True,
    ) -> None:
        self._trainable = bool(trainable)
        self._dtype = np.dtype(dtype)
        self._array: Array | None = None
        self._initializer = initializer
        if initializer is None:
            self._array = create_persistent_copy(_as_array(values), dtype, device_of(values))
            self._shape: Shape = self._array.shape
        else:
            self._shape = tuple(operator.index(size) for size in np.atleast_1d(values))
            if min(self._shape, default=0) < 0:
                raise ShapeError(f"a parameter cannot have shape {self._shape}")
            self._seed = next_seed()

    @classmethod
    def wrap(cls, array: Array, *, trainable: bool = True) -> Self:
        """A parameter whose value is `array` itself, which is not copied."""
        parameter = object.__new__(cls)
        state = {"_array": array, "_shape": array.shape, "_dtype": array.dtype}
        vars(parameter).update(state, _trainable=trainable, _initializer=None)
        return parameter

    @property
    def trainable(self) -> bool:
        return self._trainable

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self._trainable = bool(trainable)

    if not TYPE_CHECKING:  # a visible __setattr__ would make checkers accept any attribute

        def __setattr__(self, name, value):
            if (own_name := _FOREIGN_NAMES.get(name)) is not None:
                raise AttributeError(f"a Parameter has no {name!r}; assign to its {own_name!r}")
            super().__setattr__(name, value)

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def device(self) -> str:
        return device_of(self._array)

    @property
    def value(self) -> Array:
        if self._array is None:
            drawn = self._draw()
            with _draw_lock:  # Threads that draw at once must end with one array.
                if self._array is None:
                    self._array, self._drawn_at = drawn, time.perf_counter_ns()
        if (trace := RECORDING.get()) is not None and trace.traces:
            if (parameters_read := PARAMETERS_READ.get()) is not None:
                parameters_read.append(self)
            return trace.capture(self._array)  # type: ignore[no-any-return]
        return self._array

    @value.setter
    def value(self, values: ArrayLike) -> None:
        if (trace := RECORDING.get()) is not None and trace.traces:
            trace.assign(self.value, self._fitted(values))
        elif self._array is None:
            self._array = create_persistent_copy(self._fitted(values), self._dtype, "cpu")
        elif values is not self._array:
            overwrite(self._array, self._fitted(values))
        self._initializer = None

    def _draw(self) -> Array:
        assert self._initializer is not None
        generator = np.random.default_rng(self._seed)
        return draw_array(self._initializer, self._shape, self._dtype, generator)

    def holds_first_draw(self) -> bool:
        """Whether the value is still the initializer's, to float32's precision."""
        if self._array is None or self._initializer is None:
            return self._array is None
        value = to_host(self._array).astype(np.float32, copy=False)
        return np.array_equal(value, self._draw().astype(np.float32, copy=False))

    def redraw(self) -> None:
        """Take a new seed for the initializer, and drop the value that it drew."""
        device, self._array, self._seed = self.device, None, next_seed()
        self.table_columns = None
        self.convert(self._dtype, device)

    def convert(self, dtype: DTypeLike, device: str | None = None) -> None:
        """Change the element type or device. Arrays taken from `value` are no longer live."""
        device = device or self.device
        if dtype != self._dtype or device != self.device:
            self._array = create_persistent_copy(self.value, dtype, device)
            self._dtype = self._array.dtype

    def _fitted(self, values: ArrayLike) -> Array:
        array = _as_array(values)
        if array.shape != self._shape:
            raise ShapeError(f"the parameter has shape {self._shape}, the values {array.shape}")
        return array

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(to_host(self.value), dtype, copy=copy)

    def __getitem__(self, index: Any) -> Any:
        return self.value[index]

    def __setitem__(self, index: Any, values: ArrayLike) -> None:
        self.value[index] = values

    def __deepcopy__(self, memo: dict[int, Any]) -> Parameter:
        twin = memo[id(self)] = object.__new__(type(self))
        shared = {"_initializer": self._initializer}
        if not on_gpu(self._array):
            shared["_array"] = self._array  # type: ignore[assignment] # __setstate__ copies it
        others = {name: value for name, value in vars(self).items() if name not in shared}
        twin.__setstate__(shared | copy.deepcopy(others, memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # A user's initializer may be a lambda, which cannot be pickled.
        return vars(self) if self._array is None else vars(self) | {"_initializer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._array is not None and not on_gpu(self._array):
            self._array = aligned_copy(self._array, self._dtype)

    def __repr__(self) -> str:
        return f"Parameter(shape={self._shape}, dtype={self._dtype})"


def _as_array(values: Any) -> Array:
    array: Array = values.value if isinstance(values, Parameter) else values
    return array if is_array(array) or hasattr(array, "take_view") else np.asarray(array)


@assigned.register
def _take_values(parameter: Parameter, new: object) -> object:
    if new is None or isinstance(new, Parameter):
        return new
    parameter.value = _as_array(new)
    return parameter
