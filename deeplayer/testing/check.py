"""`check_layer` and `check_loss`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from deeplayer.backend import random
from deeplayer.backend.devices import is_array, move_to_same_device
from deeplayer.backend.models import for_model
from deeplayer.editing.traversal import get_layer
from deeplayer.testing.coordinates import numbers, reals, rewrite, to_float64
from deeplayer.testing.derivatives import check_derivatives
from deeplayer.testing.laws import Pass, check_precision
from deeplayer.testing.replay import check_replay
from deeplayer.testing.report import LawError, require_equal
from deeplayer.testing.subject import Subject, isolated, reporting
from deeplayer_protocols import Frozen, Layer, flatten, is_replayable, training
from deeplayer_protocols.calls import require_gradient
from deeplayer_protocols.errors import brief
from deeplayer_protocols.layer import require_layer
from deeplayer_protocols.trees import outline
from deeplayer_protocols.watch import Call, sublayers, watch


def check_layer(
    layer: Layer,
    example: Any,
    *,
    seed: int = 0,
    directions: int = 2,
    tolerance: float = 1e-5,
    surrogates: Iterable[Layer | str] = (),
) -> None:
    """Check every law of the `Layer` protocol on `example`, in and out of the training mode.

    It raises `LawError`, an `AssertionError` that names the innermost wrong layer, the law, the
    parameter and the worst element. It works on a copy in float64, and changes neither its
    arguments nor the random stream. Each array's derivative is compared with finite differences
    along `directions` random directions, to the relative `tolerance`.

    `surrogates` lists layers, or their paths, whose gradient is deliberately not the derivative,
    as in a straight-through estimator. They, and what holds them, need not match finite differences
    or be linear in the gradient. Each other stage is then checked on its own.

    >>> import deeplayer as dl, numpy as np
    >>> from deeplayer.testing import check_layer
    >>> check_layer(dl.Dense(3, 4) >> dl.ReLU(), np.ones((2, 3)))
    >>> cube = dl.Lambda(lambda x: x**3, lambda x, gradient: 2 * x**2 * gradient)
    >>> check_layer(dl.Dense(3, 4) >> cube, np.ones((2, 3)))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    deeplayer.testing.report.LawError: Lambda(...) at stage 1 breaks the law "adjustment matches ...
    """
    __tracebackhide__ = True
    require_layer(layer)
    if directions < 1 or not 0 < tolerance < 1:
        raise ValueError(
            f"need directions >= 1 and 0 < tolerance < 1, got {directions}, {tolerance}"
        )

    inexact = _find_surrogate_holders(layer, surrogates)

    def check(part: Layer, x: Any, is_exact: bool) -> None:
        random.seed(seed)
        _check_whole(part, x, np.random.default_rng(seed), directions, tolerance, is_exact)

    with isolated(), np.errstate(all="ignore"):
        random.seed(seed)
        root = Call(layer, for_model(example, layer))
        if inexact or not is_replayable(layer):
            _record_inner_calls(root)
        error = _innermost_error(root, check, inexact, frozen=False)
    if error is not None:
        raise error.with_traceback(None)


def check_loss(loss: Layer, prediction: Any, **options: Any) -> None:
    """Check that a loss gives one number, with its true derivative as the auxiliary data.

    The laws of `check_layer`, whose `options` it takes, are checked too.

    >>> import deeplayer as dl, numpy as np
    >>> from deeplayer.testing import check_loss
    >>> check_loss(dl.CrossEntropy([2, 0]), np.array([[0.1, 0.5, -1.0], [2.0, 0.0, 0.3]]))
    """
    __tracebackhide__ = True
    require_layer(loss)
    law = "a loss's auxiliary data is its derivative"
    try:
        with isolated(), np.errstate(all="ignore"):
            subject = Subject(loss)
            x = _to_float64_example(subject, prediction, np.random.default_rng(0))
            value, derivative = subject.forward(x)
            if [array.shape for array in numbers(value).values()] != [()]:
                raise LawError("a loss is one number", f"the result is {outline(value)}")
            with reporting(law):
                require_gradient(x, derivative)
            backward = ("backprop of 1 gives", reals(subject.run("backprop", x, derivative, 1.0)))
            require_equal(law, "the derivative", ("aux_data gives", reals(derivative)), backward)
    except LawError as error:
        raise LawError(error.law, error.detail, brief(loss)) from error.__cause__
    check_layer(loss, prediction, **options)


def _find_surrogate_holders(layer: Layer, surrogates: Iterable[Layer | str]) -> set[int]:
    """The ids of the surrogates, and of the layers around them."""
    # A chain is iterable too, but stands for itself.
    listed = [surrogates] if isinstance(surrogates, Layer | str) else list(surrogates)
    named = {id(get_layer(layer, s) if isinstance(s, str) else s): s for s in listed}
    holders: set[int] = set()

    def visit(part: Layer) -> bool:
        if any([visit(child) for _, child in sublayers(part)]) or id(part) in named:  # noqa: C419
            holders.add(id(part))
        return id(part) in holders

    if named:
        visit(layer)
    if missing := [surrogate for key, surrogate in named.items() if key not in holders]:
        raise ValueError(f"surrogates lists {brief(missing[0])}, which is not in {brief(layer)}")
    return holders


def _record_inner_calls(call: Call) -> None:
    if sublayers(call.layer) and not call.inner:
        # Whichever layer raises here will raise again in its own check, which reports it.
        with suppress(Exception), training(False):
            watch(call)


def _innermost_error(
    call: Call, check: Callable[[Layer, Any, bool], None], inexact: set[int], frozen: bool
) -> LawError | None:
    """Users' layers are always checked on their own, since a whole can hide a part's fault."""

    def first_among(replayable: bool) -> LawError | None:
        inside = frozen or isinstance(call.layer, Frozen)
        calls = (child for child in call.inner if is_replayable(child.layer) == replayable)
        return next(
            filter(None, (_innermost_error(c, check, inexact, inside) for c in calls)), None
        )

    is_exact = id(call.layer) not in inexact
    if error := first_among(replayable=False) or (None if is_exact else first_among(True)):
        return error
    try:
        check(call.layer.frozen() if frozen else call.layer, call.input, is_exact)
    except LawError as broken:
        _record_inner_calls(call)
        own = LawError(broken.law, broken.detail, brief(call.layer), call.path)
        own.__cause__ = broken.__cause__
        return first_among(replayable=True) or own
    return None


def _check_whole(
    layer: Layer,
    example: Any,
    generator: np.random.Generator,
    directions: int,
    tolerance: float,
    is_exact: bool,
) -> None:
    subject = Subject(layer)
    with training(False):
        x = _to_float64_example(subject, example, generator)
    for mode in (False, True):
        try:
            with training(mode):
                done = Pass(subject, x, generator)
                done.check_structure()
                done.check_numbers()
                done.check_shortcuts()
                done.check_independence()
                if is_exact:
                    done.check_linearity()
                done.check_move()
                check_replay(done)
                if is_exact:
                    check_derivatives(done, directions, tolerance)
                done.check_coverage()
                check_precision(Subject(layer, widen=False), copy.deepcopy(example), generator)
        except LawError as error:
            if mode:
                error.detail += "\nThis happens only in the training mode."
            raise


def _to_float64_example(subject: Subject, example: Any, generator: np.random.Generator) -> Any:
    """The example in float64, even if it was given as whole numbers or as nested lists."""
    x = to_float64(copy.deepcopy(example))
    if reals(x) and not isinstance(x, list):
        return x
    gradient = Pass(subject, x, generator).input_gradient
    if isinstance(x, list) and is_array(gradient):
        x = move_to_same_device(np.array(x), gradient)
    if reals(x):
        return x
    # Indices have no gradient, or a zero one, and must stay whole.
    varying = {path for path, array in numbers(gradient).items() if np.any(array)}
    is_tree = all(is_array(leaf) or isinstance(leaf, np.generic | int) for leaf in flatten(x)[0])
    return rewrite(x, lambda path, number: number * 1.0 if is_tree and path in varying else number)
