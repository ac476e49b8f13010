"""The laws that compare a layer with itself. `derivatives` compares it with its forward pass."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import is_array, move_to_same_device
from deeplayer.testing.coordinates import (
    Coordinates,
    filled,
    map_reals,
    numbers,
    random_like,
    reals,
    rewrite,
)
from deeplayer.testing.report import LawError, element_name, part_name, require_equal
from deeplayer.testing.subject import Subject, reporting
from deeplayer_protocols import KeepsShape, is_replayable, is_training, training
from deeplayer_protocols.calls import require_gradient
from deeplayer_protocols.function import is_fixed
from deeplayer_protocols.trees import outline
from deeplayer_protocols.values import is_nothing
from deeplayer_protocols.widths import widths_of

SHAPES = "results have the right structure and shapes"
DTYPES = "results keep their precision"


class Pass:
    """One forward and backward pass with a random gradient, and the laws that it must obey."""

    def __init__(self, subject: Subject, x: Any, generator: np.random.Generator) -> None:
        self.subject, self.x, self.generator = subject, x, generator
        subject.reset()
        result, aux = subject.call("inspectable_apply", x=x)
        self.result = copy.deepcopy(result)
        self.gradient = self.random_gradient()
        backward = subject.call("adjustment", x=x, aux=aux, gradient=self.gradient)
        self.adjustment, self.input_gradient = copy.deepcopy(backward)

    def random_gradient(self) -> Any:
        def draw(path: str, array: Array) -> Array:
            # A masked output, such as a logit of -inf, has no say in any loss.
            return np.where(np.isinf(array), 0, self.generator.standard_normal(array.shape))

        return map_reals(self.result, draw)

    def backward(self, gradient: Any) -> tuple[Any, Any]:
        aux = self.subject.forward(self.x)[1]
        adjustment, input_gradient = self.subject.run("adjustment", self.x, aux, gradient)
        return copy.deepcopy((adjustment, input_gradient))

    def require_backward(self, law: str, label: str, other_label: str, other: Any) -> None:
        """Compare another `(adjustment, input gradient)` with this pass's."""
        require_equal(
            law, "the adjustment", (label, reals(self.adjustment)), (other_label, reals(other[0]))
        )
        mine, theirs = (label, reals(self.input_gradient)), (other_label, reals(other[1]))
        require_equal(law, "the input gradient", mine, theirs)

    def check_structure(self) -> None:
        layer, x = self.subject.layer, self.x
        with reporting(SHAPES):
            require_gradient(x, self.input_gradient)
        if reals(x) and is_nothing(self.input_gradient):
            raise LawError(SHAPES, f"there is no gradient for the input {outline(x)}")
        if is_fixed(layer) and numbers(self.adjustment):
            detail = f"a Function has no adjustment, but this gave {outline(self.adjustment)}"
            raise LawError(SHAPES, detail)
        if not (is_array(x) and is_array(self.result)):
            return
        given, made, width = x.shape, self.result.shape, widths_of(layer).output
        if isinstance(layer, KeepsShape) and layer._keeps_forward and given != made:
            raise LawError(SHAPES, f"a Preserving layer turned shape {given} into {made}")
        if width is not None and width not in (*made[1:2], *made[-1:]):
            raise LawError(SHAPES, f"its output_width is {width}, but the result has shape {made}")

    def check_numbers(self) -> None:
        outcomes = {
            "the result": self.result,
            "the adjustment": self.adjustment,
            "the input gradient": self.input_gradient,
        }
        for what, value in outcomes.items():
            for path, array in reals(value).items():
                if array.dtype != np.float64:
                    detail = f"{part_name(what, path)} is {array.dtype}, though all else is float64"
                    raise LawError(DTYPES, detail)
                if np.isnan(array).any():
                    where = element_name(array.shape, int(np.argmax(np.isnan(array))))
                    raise LawError("results are numbers", f"{part_name(what, path)}{where}: NaN")
        inputs = reals(self.x)
        for path, array in numbers(self.input_gradient).items():
            if path in inputs and array.ndim and array.dtype.kind != "f":
                raise LawError(DTYPES, f"{part_name('the input gradient', path)} is {array.dtype}")

    def check_shortcuts(self) -> None:
        subject, x, gradient = self.subject, self.x, self.gradient
        full = ("inspectable_apply gives", numbers(self.result))
        again = ("and then", numbers(subject.forward(x)[0]))
        require_equal("the same random state gives the same result", "the result", full, again)

        subject.reset()
        alone = ("apply gives", numbers(subject.call("apply", x=x)))
        require_equal("apply agrees with inspectable_apply", "the result", alone, full)

        law = "aux_data agrees with inspectable_apply"
        subject.reset()
        aux = subject.call("aux_data", x=x)
        if not (subject.layer.children() or is_replayable(subject.layer)):
            mine = ("aux_data gives", numbers(aux))
            full = ("inspectable_apply gives", numbers(subject.forward(x)[1]))
            require_equal(law, "the auxiliary data", mine, full)
        else:
            backward = subject.run("adjustment", x, aux, gradient)
            self.require_backward(law, "with inspectable_apply's", "with aux_data's", backward)

        shortcuts = {
            "backprop": ("the input gradient", self.input_gradient),
            "parameter_adjustment": ("the adjustment", self.adjustment),
        }
        for method, (what, expected) in shortcuts.items():
            short = subject.call(method, x=x, aux=subject.forward(x)[1], gradient=gradient)
            ours, theirs = (f"{method} gives", reals(short)), ("adjustment gives", reals(expected))
            require_equal(f"{method} agrees with adjustment", what, ours, theirs)

    def check_independence(self) -> None:
        """All that the backward pass knows of a forward pass must come from its auxiliary data."""
        subject, x, gradient = self.subject, self.x, self.gradient
        aux = subject.forward(x)[1]
        subject.run("adjustment", x, aux, gradient)
        law = "adjustment changes neither the layer nor the auxiliary data"
        self.require_backward(law, "first", "then", subject.run("adjustment", x, aux, gradient))

        aux = subject.forward(x)[1]
        with training(not is_training()):
            backward = subject.run("adjustment", x, aux, gradient)
        law = "the backward pass learns the mode from its auxiliary data"
        self.require_backward(law, "in the forward pass's mode", "in the other", backward)

        law = "auxiliary data is never stale"
        result, aux = subject.forward(x)
        if not self._call_on_other_input():
            return
        kept = ("at first", numbers(self.result)), ("after another call", numbers(result))
        require_equal("no later call overwrites a result", "the result", *kept)
        backward = subject.run("adjustment", x, aux, gradient)
        self.require_backward(law, "at once", "after a call on another input", backward)

        subject.reset()
        self._call_on_other_input()
        subject.start.randomness.restore()
        result, aux = subject.run("inspectable_apply", x)
        if _are_identical(
            numbers(result), numbers(self.result)
        ):  # or else it rightly has a history
            backward = subject.run("adjustment", x, aux, gradient)
            self.require_backward(law, "on the first call", "on the second", backward)

    def _call_on_other_input(self) -> bool:
        def shuffle(path: str, array: Array) -> Array:
            # The same values in other places, a little smaller, are likely to be valid too.
            return np.reshape(0.9 * self.generator.permutation(array.ravel()), array.shape)

        other = map_reals(self.x, shuffle)
        try:
            self.subject.layer.inspectable_apply(other)
        except (ValueError, ArithmeticError, AssertionError):
            return False
        return True

    def check_linearity(self) -> None:
        # A negative and a large weight, to expose an absolute value and clipping.
        a, b = -1.5, 40.0
        second = self.random_gradient()
        mixed = _combine_linearly(a, self.gradient, b, second)
        parts = zip((self.adjustment, self.input_gradient), self.backward(second), strict=True)
        expected = [_combine_linearly(a, one, b, other) for one, other in parts]
        actual = self.backward(mixed)
        for what, sum_of_parts, whole in zip(
            ("the adjustment", "the input gradient"), expected, actual, strict=True
        ):
            require_equal(
                "adjustment is linear in the gradient",
                what,
                ("a mix of two gradients gives", reals(whole)),
                ("the same mix of their results is", reals(sum_of_parts)),
                tolerance=1e-7,
            )

    def check_move(self) -> None:
        subject, law = self.subject, "a zero move changes nothing"
        subject.reset()
        before = subject.state()
        try:
            subject.call("move", adjustment=filled(self.adjustment, {}))
        except LawError as error:
            held = ", ".join(f"{name} {array.shape}" for name, array in before.items())
            detail = f"{error.detail}\nThe adjustment is {outline(self.adjustment)}, for: {held}"
            raise LawError(SHAPES, detail) from error.__cause__
        after = {name: array for name, array in subject.state().items() if name in before}
        for name, array in after.items():
            if array.shape != before[name].shape:
                raise LawError(
                    SHAPES,
                    f"move changed the shape of {name!r} from {before[name].shape} to "
                    f"{array.shape}: the adjustment is {outline(self.adjustment)}",
                )
        result = numbers(subject.run("inspectable_apply", self.x)[0])
        # A move onto a constraint may correct the rounding of weights that were float32.
        try:
            unmoved = ("before", numbers(self.result))
            require_equal(law, "the result", unmoved, ("after", result), tolerance=1e-5)
        except LawError:
            old = ("before", {name: before[name] for name in after})
            require_equal(law, "parameter", old, ("after", after))
            raise
        subject.reset()
        small = map_reals(random_like(self.adjustment, self.generator), lambda _, a: 1e-6 * a)
        subject.call("move", adjustment=small)

    def check_coverage(self) -> None:
        """Each trainable `Parameter` that the result depends on must move with the adjustment."""
        subject = self.subject
        subject.reset()
        before = subject.state()
        small = map_reals(random_like(self.adjustment, self.generator), lambda _, a: 1e-3 * a)
        subject.run("move", small)
        after = subject.state()
        for name, parameter in subject.list_trainable():
            if name not in before or not np.array_equal(before[name], after[name]):
                continue
            subject.reset()
            parameter.value = before[name] + 1e-2 * self.generator.uniform(0.5, 1, parameter.shape)
            if not _are_identical(
                reals(subject.run("inspectable_apply", self.x)[0]), reals(self.result)
            ):
                raise LawError(
                    "every trainable parameter has a gradient",
                    f"the result depends on parameter {name!r}, but moving by the adjustment "
                    f"{outline(self.adjustment)} leaves it unchanged, so it would never train.\n"
                    "Add its gradient, or set its trainable to False, or freeze its layer.",
                )


def check_precision(subject: Subject, x: Any, generator: np.random.Generator) -> None:
    """If a layer works wholly in float32, its backward pass and its move must as well."""

    def dtypes(values: Coordinates) -> dict[str, np.dtype[Any]]:
        return {name: array.dtype for name, array in values.items() if array.ndim}

    result, aux = subject.forward(x)
    used = (subject.state(), reals(x), reals(result))
    if {dtype for values in used for dtype in dtypes(values).values()} != {np.dtype(np.float32)}:
        return

    def draw(path: str, number: Any) -> Any:
        if not is_array(number) or number.dtype.kind != "f":
            return number
        return move_to_same_device(
            np.asarray(generator.standard_normal(number.shape), number.dtype), number
        )

    adjustment, input_gradient = subject.run("adjustment", x, aux, rewrite(result, draw))
    outcomes = {"the adjustment": reals(adjustment), "the input gradient": reals(input_gradient)}
    subject.run("move", adjustment)
    for what, values in (outcomes | {"after a move, parameter": subject.state()}).items():
        for path, dtype in dtypes(values).items():
            if dtype != np.float32:
                detail = f"{part_name(what, path)} is {dtype}, though the forward pass is float32"
                raise LawError(DTYPES, detail)


def _combine_linearly(a: float, first: Any, b: float, second: Any) -> Any:
    others = reals(second)

    def mix(path: str, array: Array) -> Any:
        other = others.get(path)
        return a * array + (b * other if other is not None and other.shape == array.shape else 0)

    return map_reals(first, mix)


def _are_identical(first: Coordinates, second: Coordinates) -> bool:
    same = (np.array_equal(first[key], second[key], equal_nan=True) for key in first)
    return first.keys() == second.keys() and all(same)
