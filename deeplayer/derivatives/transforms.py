"""`grad`, `vjp`, `jvp` and `scan`. They nest to any order, inside a `forward` or outside."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from deeplayer.compiler.ir.recording import is_tracing
from deeplayer.compiler.ir.structure import flatten_tree, unflatten_tree
from deeplayer.derivatives.arrays.errors import make_tracing_error
from deeplayer.derivatives.arrays.operations import TapeArray, detach, is_symbolic
from deeplayer.derivatives.arrays.scanning import Step, scan_arrays
from deeplayer.derivatives.arrays.subgraphs import borrow, is_any_array, split_arrays
from deeplayer.derivatives.eager import run_traced
from deeplayer.derivatives.function_plans import Function, run_transform
from deeplayer.derivatives.gradients import build_gradient, convert_numbers, match_gradient
from deeplayer.derivatives.reverse import Linearization, run_pullback, separate_arrays
from deeplayer.derivatives.tape import Tape, make_sources
from deeplayer.derivatives.user_code import call_user_code, find_precision, raise_order
from deeplayer_protocols import calls, flatten, map_leaves
from deeplayer_protocols.trees import outline


def _trace_for_caller(function: Function, transform: Function, *arguments: Any) -> Any:
    return run_traced(lambda *xs: separate_arrays(transform(function, *xs)), *arguments)


def _apply(transform: Function, function: Function, *arguments: Any) -> Any:
    if not callable(function):
        raise TypeError(f"expected a function or a layer, got {type(function).__name__}")
    if is_tracing():
        return transform(function, *arguments)
    return run_transform(_trace_for_caller, function, transform, *arguments)


def _convert_argument(x: Any, name: str) -> Any:
    x = convert_numbers(float(x) if type(x) is int else x)
    if any(isinstance(leaf, TapeArray) for leaf in flatten(x)[0]):
        raise make_tracing_error(
            f"{name} cannot take a graph's tensors", "call it in a dl.Derived, and that on them"
        )
    if not any(array.dtype.kind == "f" for array in split_arrays(x)[0]):
        raise make_tracing_error(f"{name} needs floats to vary, got {outline(x)}", "use astype")
    return x


def grad(function: Function) -> Function:
    """The function that gives the gradient of a scalar `function`, or layer, in its first argument.

    >>> import deeplayer as dl, numpy as np
    >>> dl.grad(lambda x: (x**3).sum())(np.array([1.0, 2.0]))
    array([ 3., 12.])
    >>> float(dl.grad(dl.grad(np.exp))(0.0))
    1.0
    """

    def compute_gradient(x: Any, /, *rest: Any) -> Any:
        return _apply(_trace_grad, function, _convert_argument(x, "grad"), *rest)

    return compute_gradient


def _trace_grad(function: Function, x: Any, *rest: Any) -> Any:
    linearization = Linearization(lambda x: call_user_code(function, x, *rest), x)
    y = linearization.y
    if not is_any_array(y) or y.shape or y.dtype.kind != "f":
        raise make_tracing_error(
            f"grad needs a function that returns one float, and this one returned {outline(y)}",
            "take its .sum(), or use dl.vjp",
        )
    return _borrow_all(linearization(np.ones((), y.dtype))[1])


def vjp(function: Function, x: Any) -> tuple[Any, Function]:
    """`function(x)`, and the pullback: from a gradient like the result to the gradient of `x`.

    >>> import deeplayer as dl, numpy as np
    >>> y, pullback = dl.vjp(np.cumsum, np.array([1.0, 2.0, 3.0]))
    >>> y, pullback(np.ones(3))
    (array([1., 3., 6.]), array([3., 2., 1.]))
    """
    x = _convert_argument(x, "vjp")
    if is_tracing():
        linearization = Linearization(partial(call_user_code, function), x)
        return _borrow_all(linearization.y), lambda g: _borrow_all(
            linearization(convert_numbers(g))[1]
        )
    y, aux = _apply(_trace_vjp, function, x)
    return y, lambda gradient: run_pullback(aux, gradient, 1)


def _trace_vjp(function: Function, x: Any) -> Any:
    return Linearization(partial(call_user_code, function), x).detach()


def jvp(function: Function, x: Any, tangent: Any) -> tuple[Any, Any]:
    """`function(x)`, and its derivative in the direction `tangent`, which is like `x`.

    >>> import deeplayer as dl, numpy as np
    >>> dl.jvp(lambda x: x * x, np.array([1.0, 3.0]), np.array([1.0, 0.5]))
    (array([1., 9.]), array([2., 3.]))
    """
    tangent = convert_numbers(float(tangent) if type(tangent) is int else tangent)
    result: tuple[Any, Any] = _apply(_trace_jvp, function, _convert_argument(x, "jvp"), tangent)
    return result


def _trace_jvp(function: Function, x: Any, tangent: Any) -> tuple[Any, Any]:
    arrays, template = split_arrays(x)
    tangents, sources = match_gradient(x, tangent, "the tangent"), make_sources(arrays)
    seeds = {x.value: borrow(t) for x, t in zip(sources, tangents, strict=True) if t is not None}
    tape = Tape()
    with raise_order(2):
        y = call_user_code(function, template.fill(sources))
    pushed = tape.stop(split_arrays(y)[0]).push_forward(seeds)
    return y, _borrow_all(build_gradient(y, pushed))


def _borrow_all(tree: Any) -> Any:
    arrays, template = split_arrays(tree)
    return template.fill(map(borrow, arrays))


def scan(
    step: Step, state: Any, xs: Any = None, *, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """`state, y = step(state, x)` for each x along the first axis of `xs`; or `length` times, with
    x = None. Returns the last state and the stacked ys. `step` is traced once.

    Each of `state`, `xs` and y is any nesting of arrays. The state keeps its shapes.

    >>> import deeplayer as dl, numpy as np
    >>> dl.scan(lambda total, x: (total + x, total * x), 0.0, np.array([1.0, 2.0, 3.0]))
    (array(6.), array([0., 2., 9.]))
    """
    state = map_leaves(lambda x: np.asarray(x) if isinstance(x, int) else x, convert_numbers(state))
    arguments = state, convert_numbers(xs), length, reverse
    has_tensors = any(isinstance(leaf, TapeArray) for leaf in flatten(arguments)[0])
    run = _run_scan if has_tensors else partial(run_transform, _run_scan)
    result: tuple[Any, Any] = run(step, *arguments)
    return result


def _run_scan(step: Step, state: Any, xs: Any, length: int | None, reverse: bool) -> Any:
    if not is_tracing():
        return scan_arrays(step, state, xs, length, reverse)

    def run_loop() -> Any:
        return scan_arrays(lambda *pair: convert_numbers(step(*pair)), state, xs, length, reverse)

    traced = [x for x in split_arrays((state, xs))[0] if is_symbolic(x)]
    return (
        run_loop()
        if calls.INTERCEPTOR.get()
        else call_user_code(run_loop, real=find_precision(traced))
    )


def stop_gradient[T](x: T) -> T:
    """`x`, as a constant to every derivative. It takes any nesting of arrays.

    >>> import deeplayer as dl, numpy as np
    >>> dl.grad(lambda x: x * dl.stop_gradient(x))(3.0)
    array(3.)
    """
    leaves, structure = flatten_tree(x)
    result: T = unflatten_tree(structure, [detach(a) if is_symbolic(a) else a for a in leaves])
    return result
