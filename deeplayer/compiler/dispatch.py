"""`kernel`: converts a call's arguments, then records it, runs its reference or runs its plan."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from numpy import ndarray

from deeplayer.backend.devices import is_array
from deeplayer.backend.random import get_stream_index
from deeplayer.compiler.cpu.llvm.interpreter import compile_layout_key
from deeplayer.compiler.guards.plans import ALWAYS_VALID
from deeplayer.compiler.ir.inputs import as_array, is_foreign_array
from deeplayer.compiler.ir.recording import RECORDING, is_tracing
from deeplayer.compiler.ir.structure import flatten_tree
from deeplayer.compiler.ir.tracer import Tracer
from deeplayer.compiler.plan import Plan
from deeplayer.compiler.traced import Traced
from deeplayer_protocols.describe import get_signature

_ARRAY_ANNOTATION = re.compile(r"(\w+\.)*Array")
_SIZE_ANNOTATIONS = ("Pair", "Shape", "Axes", "Sequence[int]")
_PLAIN_TYPES = {int, float, bool, str, tuple, type(None), FunctionType}


def kernel[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make a kernel of a function that validates its arguments and calls other kernels.

    Each parameter annotated as `ArrayLike` or `Array` reaches the function as an array, whatever
    form the caller had it in, and so does another library's array. One annotated as sizes or axes
    reaches it as plain numbers.
    """
    dispatcher = _Dispatcher(function)
    shortcuts, get_recording, compute_key = dispatcher.shortcuts, RECORDING.get, None

    @functools.wraps(function)
    def call_kernel(*arguments: Any, **options: Any) -> Any:
        nonlocal compute_key
        if shortcuts and get_recording() is None:
            if compute_key is None:
                compute_key = compile_layout_key()
            values = (*arguments, *options.values()) if options else arguments
            stream, key = get_stream_index(), compute_key(values)
            try:
                run = shortcuts[(*options, stream, key) if options or stream else key]
            except (KeyError, TypeError):
                pass
            else:
                return run(values)
        return dispatcher.dispatch(arguments, options)

    return call_kernel


class _Dispatcher(Traced):
    """A kernel's plans. Its shortcuts are keyed by the arguments as the caller gives them."""

    _most_variables = 1  # A kernel serves many layers, so more axes would seem to vary.

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(lambda arguments, options: function(*arguments, **options))
        self._kernel = function
        parameters = get_signature(function).parameters.values()
        annotations = {p.name: str(p.annotation) for p in parameters}
        self._arrays = {name for name, x in annotations.items() if _ARRAY_ANNOTATION.match(x)}
        self._optional = {name for name, x in annotations.items() if "None" in x}
        self._sizes = {name for name, x in annotations.items() if x in _SIZE_ANNOTATIONS}
        self._names = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]

    def dispatch(self, given: Sequence[Any], named: dict[str, Any]) -> Any:
        function, names, count = self._kernel, self._names, len(given)
        arguments = [self._convert(names[min(i, len(names) - 1)], x) for i, x in enumerate(given)]
        options = {name: self._convert(name, value) for name, value in named.items()}
        if is_tracing():
            return function(*arguments, **options)
        if (reference := RECORDING.get()) is not None:
            return reference.run_kernel(function, arguments, options)
        values, keywords = (*arguments, *options.values()), tuple(options)
        settings = tuple(value for value in values if type(value) is not ndarray)
        leaves = flatten_tree(settings)[0]
        if any(is_array(x) or is_foreign_array(x) for x in leaves) or not _is_hashable(settings):
            return self(arguments, options)

        def call_flat(*flat: Any) -> Any:
            return function(*flat[:count], **dict(zip(keywords, flat[count:], strict=True)))

        key = *keywords, get_stream_index(), compile_layout_key()(values)
        plan = self.get_plan(key, call_flat, values)
        self._add_kernel_shortcut(plan, keywords, (*given, *named.values()), values)
        return plan.run(values)

    def _convert(self, name: str, value: Any) -> Any:
        if type(value) is Tracer:
            return value
        if name in self._sizes and type(value) is ndarray:
            return tuple(value.tolist()) if value.ndim else value.item()
        if name not in self._arrays:
            if type(value) in _PLAIN_TYPES or name in self._sizes or not is_foreign_array(value):
                return value
        elif value is None and name in self._optional:
            return value
        array = as_array(value, name)
        # Left as it is, a view or a copy that the kernel took of it would escape the trace.
        return RECORDING.get().capture(array) if is_tracing() and is_array(array) else array

    def _add_kernel_shortcut(
        self, plan: Plan, keywords: Sequence[str], given: tuple[Any, ...], values: Sequence[Any]
    ) -> None:
        """There is one only if no argument but a plain number was converted."""
        numbers = {i: (given[i], new) for i, new in enumerate(values) if new is not given[i]}
        if any(type(number) not in (float, int) for number, _ in numbers.values()):
            return
        count, stream, key = (
            len(given) - len(keywords),
            get_stream_index(),
            compile_layout_key()(given),
        )

        def dispatch_again(values: Sequence[Any]) -> Any:
            return self.dispatch(values[:count], dict(zip(keywords, values[count:], strict=True)))

        def run_checked(values: Sequence[Any]) -> Any:
            if not plan.guard():
                return dispatch_again(values)
            arrays = list(values)
            for index, (number, array) in numbers.items():
                if not (values[index] is number or _is_same_number(values[index], number)):
                    return dispatch_again(values)
                arrays[index] = array
            return plan.run(arrays)

        run = plan.run if plan.guard is ALWAYS_VALID and not numbers else run_checked
        self.add_shortcut((*keywords, stream, key) if keywords or stream else key, run)


def _is_same_number(a: float, b: float) -> bool:
    """For numbers that compare equal, as 1 and 1.0 do, and 0.0 and -0.0."""
    return type(a) is type(b) and (a != 0 or math.copysign(1, a) == math.copysign(1, b))


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
