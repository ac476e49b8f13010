"""Unsupervised training of RBMs, one layer after another."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict, Unpack

from deeplayer.checkpoints.atomic import PathLike
from deeplayer.optimizers.rule import Rule
from deeplayer.rbm.divergence import ContrastiveDivergence
from deeplayer.rbm.machine import RBM
from deeplayer.replay.step import require_optimizer
from deeplayer.training.data.columns import ColumnNames
from deeplayer.training.data.position import Runner
from deeplayer.training.data.sources import Arrays, Source, Stream, is_stream, require_validation
from deeplayer.training.epoch import LocalRunner
from deeplayer.training.evaluation import join_ranks
from deeplayer.training.history import History
from deeplayer.training.loop import Callbacks, train
from deeplayer.training.model_checks import require_learnable
from deeplayer.training.parallel.communicator import make_process_group
from deeplayer.training.parallel.process_group import ProcessGroup
from deeplayer.training.parallel.shards import Shards
from deeplayer.training.periodic import Checkpoint
from deeplayer.training.pretraining_step import ROWS_AT_ONCE, PretrainingStep, kept_by
from deeplayer.training.task_loop import Task
from deeplayer_protocols import Chain, Layer, LayerError, Learner, Optimizer, ties
from deeplayer_protocols.layer import require_layer


class Options(TypedDict, total=False):
    """The settings of `ContrastiveDivergence`."""

    persistent: bool
    chains: int | None
    sample_visible: bool
    centring: bool
    weight_decay: float
    sparsity: float | None
    sparsity_cost: float


@dataclass
class StackHistory(History):
    """The epochs of all the RBMs, end to end, and in `layers` those of each."""

    layers: list[History] = field(default_factory=list)

    def append(self, layer: History) -> None:
        self.layers.append(layer)
        self.loss += layer.loss
        self.validation_loss += layer.validation_loss
        self.seconds += layer.seconds


def pretrain(
    model: Layer,
    x: Any,
    *,
    epochs: int = 10,
    batch_size: int | None = 100,
    k: int = 1,
    optimizer: Optimizer | Callable[[RBM], Optimizer] | None = None,
    shuffle: bool = True,
    progress: bool = True,
    validation: Any = None,
    callbacks: Callbacks = (),
    checkpoint: Checkpoint | PathLike | None = None,
    communicator: Any = None,
    **options: Unpack[Options],
) -> StackHistory:
    """Train each RBM in `model` for `epochs` by CD-k, from the lowest up, on the output of the
    stages before it. The history's `loss` is each epoch's mean squared reconstruction error.

    `model` is an RBM, a `DBN`, or any pipeline with RBMs among its stages. Other stages, and frozen
    ones, stay as they are. `batch_size=None` is the full batch. `optimizer` is made for the model,
    or is a function that makes one for an RBM; the default is `Momentum`. `validation` is another
    `x`. The `options` are those of `ContrastiveDivergence`.

    `x` may be an iterable of batches. That, `callbacks`, `checkpoint` and `communicator` are as for
    `fit`. Each RBM has a `Run` of its own, so early stopping moves on to the next one.

    >>> import deeplayer as dl, numpy as np
    >>> x = np.repeat(np.eye(4), 25, axis=0)
    >>> history = dl.pretrain(dl.RBM(4, 8), x, epochs=50, batch_size=10, progress=False)
    >>> history.loss[-1] < history.loss[0] / 2
    True
    """
    with make_process_group(communicator) as group:
        with group.together():
            method = ContrastiveDivergence(k, **options)
            # The steps hold these weakly.
            optimizers = [_get_optimizer(rbm, optimizer) for _, rbm in _find_rbms(model)]
            found = [
                _get_runner(
                    below, kept_by(rbm).rbm if optimizer is None else rbm, method, own, group
                )
                for (below, rbm), own in zip(_find_rbms(model), optimizers, strict=True)
            ]
            for _, step in found:
                require_learnable(step.rbm, step.optimizer)
            lowest, columns = found[0][1], ColumnNames(model)
            source = _make_source(
                x, "the training x", batch_size, shuffle and batch_size is not None, lowest, columns
            )
            validation_source = None
            if validation is not None:
                validation_source = _make_source(
                    validation, "the validation x", ROWS_AT_ONCE, False, lowest, columns
                )
                require_validation(validation_source, epochs * len(found))
        group.require_same(source)
        group.require_same(validation_source)

        def validate(step: PretrainingStep, history: History) -> None:
            if validation_source is not None:
                batches = validation_source.batches(None, group.rank, group.size)
                history.validation_loss.append(join_ranks(group, lambda: step.totals(batches)).loss)

        tasks = [
            Task(runner, step.optimizer, functools.partial(validate, step), step.state)
            for runner, step in found
        ]
        try:
            layers = train(
                model,
                tasks,
                source,
                epochs=epochs,
                progress=progress,
                callbacks=callbacks,
                checkpoint=checkpoint,
                group=group,
                validation_source=validation_source,
                method=asdict(method),
            )
        finally:
            for _, rbm in _find_rbms(model) if optimizer is None else ():
                kept_by(rbm).mark()
    history = StackHistory()
    for layer in layers:
        history.append(layer)
    return history


def _make_source(
    x: Any,
    name: str,
    size: int | None,
    shuffle: bool,
    lowest: PretrainingStep,
    columns: ColumnNames,
) -> Source:
    # An RBM takes one matrix, so if it comes first, more structure than that means batches.
    direct = not len(lowest.below)
    listed = direct and isinstance(x, list) and x and _is_batch(x[0])
    if is_stream(x) or listed:
        wrappers = (list, tuple) if direct else (list,)
        return Stream(x, columns, name, wrappers=wrappers).feeding(lowest.rbm)
    arrays = Arrays({name: x}, size, shuffle, columns).feeding(lowest.rbm)
    lowest.check(arrays)
    return arrays


def _is_batch(item: Any) -> bool:
    first = item[0] if isinstance(item, list | tuple) and item else item
    return len(getattr(first, "shape", ())) == 2


def _iterate_stages(model: Layer) -> Iterator[Layer]:
    if isinstance(model, Chain | Learner) and model._keeps_forward:
        for child in model.children():
            yield from _iterate_stages(child)
    elif model._is_composite and any(isinstance(part, RBM) for _, part in ties.walk(model)):
        raise LayerError(
            f"pretrain cannot tell what reaches the RBMs inside {type(model).__name__}; give it "
            "each of them, with its input"
        )
    else:
        yield model


def _find_rbms(model: Layer) -> list[tuple[Chain, RBM]]:
    """Each RBM, at its first occurrence, with the stages before it."""
    require_layer(model)
    stages = list(_iterate_stages(model))
    found = [
        (Chain(stages[:index]), stage)
        for index, stage in enumerate(stages)
        if isinstance(stage, RBM) and not any(stage is other for other in stages[:index])
    ]
    if not found:
        raise LayerError(f"pretrain needs an RBM that is not frozen, and {model!r} has none")
    return found


def _get_optimizer(rbm: RBM, optimizer: Optimizer | Callable[[RBM], Optimizer] | None) -> Optimizer:
    if optimizer is None:
        optimizer = kept_by(rbm, renewing=True).optimizer
    elif callable(optimizer) and not isinstance(optimizer, Optimizer | Layer):
        optimizer = optimizer(rbm)
    return require_optimizer(optimizer)


def _get_runner(
    below: Chain, rbm: RBM, method: ContrastiveDivergence, optimizer: Optimizer, group: ProcessGroup
) -> tuple[Runner, PretrainingStep]:
    """The optimizer's last runner if it fits, so that a call for each epoch traces nothing anew."""
    replays = optimizer.replays if isinstance(optimizer, Rule) else {}
    key, settings = ("pretrain", id(rbm), group.size > 1), (method, [id(layer) for layer in below])
    if key not in replays or replays[key][0] != settings:
        step = PretrainingStep(below, rbm, method, optimizer)
        replays[key] = settings, Shards(step, rbm) if group.size > 1 else LocalRunner(step), step
    _, runner, step = replays[key]
    return runner.join(group) if group.size > 1 else runner, step
