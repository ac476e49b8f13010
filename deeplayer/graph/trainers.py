"""Trainers: the library's optimizers, fed from the parameters' `grad`.

The step size is `lr` or `lrate`, both as an argument and as an attribute. Other keywords go
to the optimizer.
"""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from deeplayer.backend.arrays import Array
from deeplayer.backend.devices import array_module, move_to_same_device, to_host
from deeplayer.backend.validation import checked
from deeplayer.graph.layer import GraphLayer, take_adjustment
from deeplayer.graph.tape import GraphError
from deeplayer.graph.tensor import Parameter
from deeplayer.graph.updates import Update
from deeplayer.kernels.sequences.rows import capacity_for, with_capacity
from deeplayer.kernels.sequences.sparse import SparseRows
from deeplayer.optimizers.adaptive import Adagrad, Adam
from deeplayer.optimizers.rule import Rule
from deeplayer.optimizers.sgd import SGD, Momentum
from deeplayer_protocols import Optimizer

_NEGLIGIBLE = 1e-7


class Trainer:
    """`update()` moves the model against its gradients, and clears them.

    Give it any `optimizer` of the model, or subclass it and write `update`.

    >>> import deeplayer as dl, deeplayer.graph as mn
    >>> model = mn.Model()
    >>> w, trainer = model.add_parameters(1, "constant"), mn.Trainer(model, dl.SGD(model, lr=0.5))
    >>> mn.backward(w * 3.0)
    >>> trainer.update()
    >>> w.data, w.grad
    (array([-1.5]), None)
    """

    _update: Update | None = None

    def __init__(self, model: Any, optimizer: Optimizer | None = None) -> None:
        if optimizer is not None and optimizer.model is not model:
            raise GraphError("the optimizer was made for another model")
        self.model, self.optimizer = model, optimizer

    def update(self) -> None:
        if self.optimizer is None:
            raise NotImplementedError("a Trainer needs an optimizer, or an `update` of its own")
        if self._update is None or self._update.rule is not self.optimizer:
            self._update = Update(self.optimizer)
        if not self._update.run():
            self.optimizer.step(take_adjustment(self.model))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_update"}

    def clone_param_stats(self, model: Any) -> list[Array]:
        """Zeros like each parameter, for a subclass's state."""
        return [np.zeros_like(parameter.data) for parameter in model.params]


class _RuleTrainer(Trainer):
    optimizer: Rule
    _rule: ClassVar[type[Rule]]
    _default_lr: ClassVar[float]

    def __init__(
        self,
        model: GraphLayer,
        lr: float | None = None,
        *,
        lrate: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, self._rule(model, **options))
        self.lr = _resolve_alias("lr and lrate", lr, lrate, self._default_lr)

    @property
    def lr(self) -> float:
        return self.optimizer.lr

    @lr.setter
    def lr(self, lr: float) -> None:
        self.optimizer.lr = lr

    @property
    def lrate(self) -> float:
        return self.lr

    @lrate.setter
    def lrate(self, lr: float) -> None:
        self.lr = lr


def _to_dense(gradient: Any) -> Any:
    return gradient.dense() if isinstance(gradient, SparseRows) else gradient


def _resolve_alias(names: str, first: float | None, second: float | None, default: float) -> float:
    if first is not None and second is not None:
        raise GraphError(f"{names} are one setting; give only one of them")
    return next(value for value in (first, second, default) if value is not None)


class SGDTrainer(_RuleTrainer):
    """`SGD`, with a step of 0.1 by default."""

    _rule, _default_lr = SGD, 0.1


class AdagradTrainer(_RuleTrainer):
    """`Adagrad`, with a step of 0.01 by default."""

    _rule, _default_lr = Adagrad, 0.01


class AdamTrainer(_RuleTrainer):
    """`Adam`, with a step of 0.001 by default."""

    _rule, _default_lr = Adam, 1e-3


class MomentumTrainer(_RuleTrainer):
    """m ← μ m + (1 − μ) g, then w ← w − lr · m, as in minnn: `Momentum` with a step of lr (1 − μ).

    μ is `mrate` or `momentum`, 0.99 by default. Unlike `Momentum` alone, it lets a parameter or row
    that gets no gradient coast on, until its momentum has fallen to 10⁻⁷ of what it was.
    """

    optimizer: Momentum
    _rule, _default_lr = Momentum, 0.1

    def __init__(
        self,
        model: GraphLayer,
        lr: float | None = None,
        mrate: float | None = None,
        *,
        lrate: float | None = None,
        momentum: float | None = None,
        **options: Any,
    ) -> None:
        decay = _resolve_alias("mrate and momentum", mrate, momentum, 0.99)
        super().__init__(model, lr, lrate=lrate, momentum=decay, **options)
        self.moving: dict[str, tuple[Array, Array] | None] = {}
        """For each parameter that has had a gradient: its live rows and their ages, or all."""

    @property
    def lr(self) -> float:
        return self.step_size

    @lr.setter
    def lr(self, lr: float) -> None:
        self.step_size = checked("lr", lr)
        self.optimizer.lr = lr * (1 - self.mrate)

    @property
    def mrate(self) -> float:
        return self.optimizer.momentum

    @mrate.setter
    def mrate(self, mrate: float) -> None:
        self.optimizer.momentum = checked("mrate", mrate, 1)
        self.lr = self.step_size

    def update(self) -> None:
        for name, parameter in self.model.own_parameters().items():
            gradient = parameter.compact_grad()
            if gradient is not None or name in self.moving:
                parameter.grad = self._with_coasting(name, parameter, gradient)
        super().update()

    def _with_coasting(self, name: str, parameter: Parameter, gradient: Any) -> Any:
        """The gradient, with zeros for the rows that still have momentum."""
        moving = self.moving.get(name, (np.zeros(0, np.int64),) * 2)
        if moving is None or not isinstance(gradient, SparseRows | None):
            self.moving[name] = None
            return np.zeros_like(parameter.data) if gradient is None else _to_dense(gradient)
        rows, ages = moving
        fresh = rows[:0] if gradient is None else to_host(gradient.rows)
        horizon = math.log(_NEGLIGIBLE) / math.log(self.mrate) if self.mrate else 0
        coasts = (ages < horizon) & ~np.isin(rows, fresh, kind="sort")
        rows = np.concatenate([fresh, rows[coasts]])
        self.moving[name] = rows, np.concatenate([np.zeros_like(fresh), ages[coasts] + 1])
        shape = capacity_for(len(rows)), parameter.shape[1]
        buffer = array_module(parameter).zeros(shape, parameter.dtype)
        buffer[: len(fresh)] = 0 if gradient is None else gradient.values
        indices = move_to_same_device(with_capacity(rows, len(buffer)), buffer)
        return SparseRows.of(indices, buffer, np.array(len(rows)), parameter.shape[0])
