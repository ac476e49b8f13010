"""The law that `adjustment` gives the true derivatives, for the input and through `move`.

Each array is checked along random directions, at two forward passes a direction however large it
is. Only after a failure are single elements tried, to find the worst.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.testing.coordinates import magnitude, reals
from deeplayer.testing.differences import Slope, refute
from deeplayer.testing.laws import Pass
from deeplayer.testing.report import LawError, element_name
from deeplayer.testing.variables import Moves, Variable, Weights, list_variables, shifted

LAW = "adjustment matches finite differences"
NUDGES = (1e-3, 1e-5)  # how far from the example to go; the second if the first is not valid
EVERY_ELEMENT = 64  # arrays up to this size are searched in full


def check_derivatives(done: Pass, directions: int, tolerance: float) -> None:
    """Compare near the example, not at it, and only believe a failure that shows at two points.

    Examples may lie on kinks (a zero into ReLU, a tie in a pool), where no derivative exists, and
    fresh weights are often 0 or 1, where wrong formulas give right answers.
    """
    subject, start = done.subject, done.subject.start
    failure = None
    for _ in range(2):
        try:
            failure = _first_failure(
                _run_perturbed(done), directions, tolerance, explain=failure is not None
            )
        finally:
            subject.start = start
        if failure is None:
            return
    raise LawError(LAW, str(failure))


def _run_perturbed(done: Pass) -> Pass:
    subject, generator, start = done.subject, done.generator, done.subject.start
    moves = Moves(subject, done.adjustment)
    weights = {}
    for path, claimed in reals(moves.parts).items():
        noise = np.asarray(generator.uniform(0.2, 1, claimed.shape))
        noise *= generator.choice([-1, 1], claimed.shape)
        tangent = Weights(done, moves, path, claimed).allowed_direction(noise)
        weights[path] = noise if tangent is None else tangent
    inputs = reals(done.x)
    shifts = {}
    for path, claimed in reals(done.input_gradient).items():
        value = inputs.get(path, np.zeros(claimed.shape))
        # Towards zero, and up from zero itself, so as to stay inside a domain such as [0, 1].
        toward = np.where(
            value == 0, magnitude(value) or 1, -np.nan_to_num(value, posinf=0, neginf=0)
        )
        shifts[path] = toward * generator.uniform(0.1, 1, value.shape)
    for distance in NUDGES:
        try:
            moves.make({path: distance * array for path, array in weights.items()})
            subject.start = subject.snapshot()
            shift = {path: distance * array for path, array in shifts.items()}
            near = Pass(subject, shifted(done.x, done.input_gradient, shift), generator)
            near.check_numbers()
            return near
        except LawError:
            subject.start = start
    return done


def _first_failure(done: Pass, directions: int, tolerance: float, explain: bool) -> str | None:
    variables = [variable for variable in list_variables(done) if variable.claimed.size]
    # For a random direction, a claim is about as large as the norm of the claimed array.
    norms = [magnitude(v.claimed) * math.sqrt(v.claimed.size) for v in variables]
    for variable, norm in zip(variables, norms, strict=True):
        allowed = tolerance * norm + 1e-10 * max(norms)
        for _ in range(directions):
            direction = np.asarray(done.generator.standard_normal(variable.claimed.shape))
            if not direction.ndim:
                direction = np.ones(())
            found = _refute(variable, direction, allowed)
            if found is not None and (tangent := variable.allowed_direction(direction)) is not None:
                found = _refute(variable, tangent, allowed)
            if found is not None:
                return _explain(variable, direction, found.step) if explain else ""
    return None


def _refute(variable: Variable, direction: Array, allowed: float) -> Slope | None:
    return refute(variable.claim(direction), allowed, lambda h: variable.measure(direction, h))


def _explain(variable: Variable, direction: Array, step: float) -> str:
    shape = variable.claimed.shape

    def compare(indices: Any, weights: Any = 1.0) -> tuple[float, float]:
        along = np.zeros(shape)
        along.flat[indices] = weights
        return variable.claim(along), variable.measure(along, step).value

    def gap(pair: tuple[float, float]) -> float:
        return abs(pair[0] - pair[1]) if math.isfinite(pair[0] - pair[1]) else math.inf

    suspects = np.arange(variable.claimed.size)
    while len(suspects) > EVERY_ELEMENT:  # keep the half that is further off
        halves = np.array_split(suspects, 2)
        suspects = max(halves, key=lambda half: gap(compare(half, direction.flat[half])))
    largest = np.argsort(-np.abs(variable.claimed), axis=None)[:8]
    pairs = {int(index): compare(index) for index in np.union1d(suspects, largest)}
    worst = max(pairs, key=lambda index: gap(pairs[index]))
    claimed, measured = pairs[worst]
    ratio = f" (ratio {claimed / measured:.4g})" if abs(measured) > 1e-6 * abs(claimed) else ""
    return (
        f"{variable.name()}{element_name(shape, worst)}: adjustment gives {claimed:.6g}, "
        f"finite differences give {measured:.6g}{ratio}\n{variable.hint()}"
    ).rstrip()
