"""`Rule`: an optimizer that is one formula, applied to every number of an adjustment."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypedDict

import numpy as np

from deeplayer import kernels
from deeplayer.backend.arrays import Array, aligned_copy
from deeplayer.backend.update_counters import register_update_counter
from deeplayer.backend.validation import checked, whole_number
from deeplayer.compiler.ir.recording import is_tracing
from deeplayer.optimizers.groups import parse_groups
from deeplayer.optimizers.models import Models, join_models
from deeplayer.optimizers.routing import Router
from deeplayer_protocols import Optimizer

# How many steps' schedule factors are precomputed, and so how many one native run can take.
STEPS_AHEAD = 4096


class Options(TypedDict, total=False):
    """What every `Rule` accepts."""

    clip_norm: float | None
    schedule: Callable[[int], float] | None
    accumulate: int
    groups: Mapping[Any, Mapping[str, Any]] | None


class _Replays(dict[Any, Any]):
    _guarded_names = ()  # A cache, which no trace reads.


class Rule(Optimizer[Any]):
    """The base of the built-in optimizers, and of yours: write `formula`, and get the fused update.

    `formula(*state, gradient, lr)` is a NumPy expression that returns the new state and then the
    change. `initial_state` names the state's arrays, each shaped like the gradient.

    >>> import deeplayer as dl, numpy as np
    >>> class Signum(dl.Rule):
    ...     initial_state = {"average": 0.0}
    ...     @staticmethod
    ...     def formula(average, gradient, lr):
    ...         average = 0.9 * average + 0.1 * gradient
    ...         return average, -lr * np.sign(average)
    >>> layer = dl.Dense(1, 1, bias=False, initializer=dl.Constant(1))
    >>> Signum(layer, lr=0.25).step({"weight": np.array([[3.0]])})
    >>> layer.weight.value
    array([[0.75]], dtype=float32)

    Before the formula, `accumulate` adjustments are averaged, their joint norm is cut to
    `clip_norm`, and `weight_decay` times the weights is added. `schedule(t)` multiplies `lr` for
    update t, which counts from 0. `lr` and the other settings may be assigned at any time. An
    update that is not finite raises `DivergenceError`; with `clip_norm`, before it is applied.

    `groups` maps globs over the weights' names, or layers, to settings of their own, such as `lr`.
    Where groups overlap, the later one prevails. `model` may be a list of models.

    With `SparseRows`, all this happens in those rows alone. Other rows, and their state, stay as
    they are: they neither decay nor coast on their momentum.
    """

    initial_state: ClassVar[dict[str, float]] = {}
    decoupled_decay: ClassVar[bool] = False
    """Whether the decay skips the formula, and shrinks the weights by lr · weight_decay."""

    if TYPE_CHECKING:
        formula: ClassVar[Callable[..., Any]]

    def __init__(
        self,
        model: Models,
        lr: float = 1e-3,
        *,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
        schedule: Callable[[int], float] | None = None,
        accumulate: int = 1,
        groups: Mapping[Any, Mapping[str, Any]] | None = None,
    ) -> None:
        super().__init__(join_models(model))
        self._lr, self._rates = np.zeros(()), np.zeros(STEPS_AHEAD)
        self.lr = lr
        self.weight_decay = checked("weight_decay", weight_decay)
        self.clip_norm = (
            None if clip_norm is None else checked("clip_norm", clip_norm, positive=True)
        )
        self.schedule = schedule
        self.accumulate = whole_number(accumulate, "accumulate", 1)
        self.groups = parse_groups(self, groups)
        """By glob, the settings that differ for some weights. A layer stands as its path."""
        self.state: dict[str, dict[str, Array]] = {}
        """By each weight's dotted name: its arrays, and `born`, the updates before its first."""
        self.updates = np.zeros((), np.int64)
        register_update_counter(self.model, self.updates)
        self.pending = np.zeros((), np.int64)
        """How many adjustments have been accumulated since the last update."""
        self._reset_caches()

    @property
    def lr(self) -> float:
        return float(self._lr)

    @lr.setter
    def lr(self, lr: float) -> None:
        self._lr[...] = checked("lr", lr)

    @property
    def has_weight_decay(self) -> bool:
        return bool(self.weight_decay) or any(g.get("weight_decay") for g in self.groups.values())

    def coefficients(self, lr: Array, step: Array) -> tuple[Any, ...]:
        """The formula's arguments after the gradient, given the rate and the step's number, from 1.

        Override it to pass settings. `lr` and `step` are scalar arrays, to be used through kernels.
        """
        return (lr,)

    def step(self, adjustment: Any, /) -> None:
        if not is_tracing():
            self.prepare(1)
        self.router.step(adjustment, self.phase)

    def weigh_next_step(self, mass: Any) -> None:
        """With `accumulate`, give the next adjustment the weight `mass` in the mean, and not 1."""
        if is_tracing():
            kernels.assign(self.router.next_mass, mass)
        else:
            self.router.next_mass[...] = checked("mass", float(mass))

    def flush(self) -> None:
        """Update by the adjustments that this optimizer has accumulated so far, if any."""
        make_zeros = self.router.make_zero_adjustment
        if self.accumulate > 1 and self.pending and make_zeros is not None:
            self.pending[...] = self.accumulate - 1
            self.weigh_next_step(0)
            self.step(make_zeros())

    @property
    def phase(self) -> bool:
        """Whether the next step updates the weights, and does not just accumulate."""
        return self.accumulate == 1 or int(self.pending) + 1 >= self.accumulate

    def prepare(self, steps: int) -> int:
        """Get ready for up to `steps` replayed steps, and return how many may run in one go."""
        steps = min(steps, STEPS_AHEAD if self.accumulate == 1 else 1)
        if self.schedule is not None:
            first = int(self.updates)
            for t in range(first, first + steps):
                self._rates[t % STEPS_AHEAD] = checked("a schedule's factor", self.schedule(t))
        return steps

    def scheduled_lr(self) -> Array:
        """The next update's rate, as a scalar array that a replay reads afresh."""
        if self.schedule is None:
            return self._lr
        index = kernels.elementwise(_wrap_step_index, self.updates, dtype=np.int64)
        lr: Array = kernels.elementwise(
            np.multiply, self._lr, kernels.take_rows(self._rates, index)
        )
        return lr

    def _reset_caches(self) -> None:
        self.router = Router(self)
        self.replays = _Replays()
        """Where training keeps the whole steps that it has traced with this optimizer."""

    def __getstate__(self) -> dict[str, Any]:
        return {n: v for n, v in vars(self).items() if n not in ("router", "replays")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.groups = {}  # An older pickle has none.
        vars(self).update({name: _make_writable(value) for name, value in state.items()})
        self.state = {
            key: {n: _make_writable(a) for n, a in own.items()} for key, own in self.state.items()
        }
        self._reset_caches()


def _make_writable(value: Any) -> Any:
    """A copy of an array that unpickling left read-only or in a file's memory map."""
    if isinstance(value, np.ndarray) and (
        isinstance(value, np.memmap) or not value.flags.writeable
    ):
        return aligned_copy(value, value.dtype)
    return value


def _wrap_step_index(count: Any) -> Any:
    return count % STEPS_AHEAD
