"""Supervised training."""

from __future__ import annotations

import math
from typing import Any

from deeplayer.backend.errors import DivergenceError
from deeplayer.backend.validation import whole_number
from deeplayer.checkpoints.atomic import PathLike
from deeplayer.losses.factories import LossFactory
from deeplayer.optimizers.rule import Rule
from deeplayer.replay.step import TrainingStep
from deeplayer.replay.weak import WeakAttribute
from deeplayer.streaming.model import find_streams, restart_streams
from deeplayer.training.checks import check_data, require_sample_weights
from deeplayer.training.data.columns import ColumnNames
from deeplayer.training.data.position import Runner
from deeplayer.training.data.sources import (
    Arrays,
    Source,
    Stream,
    make_source,
    make_validation_source,
)
from deeplayer.training.epoch import LocalRunner
from deeplayer.training.evaluation import evaluate_source
from deeplayer.training.finiteness import FinitenessCheck
from deeplayer.training.history import History
from deeplayer.training.loop import Callbacks, train
from deeplayer.training.metrics import Metrics, parse_metrics
from deeplayer.training.model_checks import (
    require_batch_statistics,
    require_learnable,
    require_ordered,
)
from deeplayer.training.parallel.communicator import make_process_group
from deeplayer.training.parallel.process_group import ProcessGroup
from deeplayer.training.parallel.shards import Shards
from deeplayer.training.parallel.supervised import SupervisedGradientStep
from deeplayer.training.periodic import Checkpoint
from deeplayer.training.structure import Parts, get_structure
from deeplayer.training.task_loop import Task
from deeplayer_protocols import Layer, Optimizer, ShapeError
from deeplayer_protocols.layer import require_layer


class _CachedStep(TrainingStep):
    optimizer: Any = WeakAttribute()


def fit(
    model: Layer,
    x: Any,
    y: Any = None,
    *,
    loss: LossFactory,
    optimizer: Optimizer,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    sample_weights: Any = None,
    shuffle: bool = True,
    progress: bool = True,
    validation: Any = None,
    metrics: Metrics = None,
    callbacks: Callbacks = (),
    checkpoint: Checkpoint | PathLike | None = None,
    communicator: Any = None,
) -> History:
    """Train `model` to map `x` to `y`, for `epochs` or `steps` batches, whichever ends first.

    `x`, `y` and `sample_weights` are arrays or tables with a row for each example; `x` and `y` may
    be tuples, dicts or dataclasses of them. `loss` makes a `Loss` from a batch of `y`, or from
    `None` if there is no `y`. For a model with several outputs it is a tuple or dict of such
    functions. The last batch of an epoch may be short. Without `batch_size`, `x` is an iterable of
    batches `(x, y)` or `(x, y, sample_weights)`, or a function from the epoch's number to one.

    `validation` is another such tuple or iterable, evaluated after each epoch. `metrics` names
    functions `f(target, prediction)` for `history.metrics`. For `callbacks` see `Callback` and
    `EarlyStopping`, and for `checkpoint` see `Checkpoint`. With an mpi4py `communicator`, its ranks
    share each batch.

    >>> import deeplayer as dl, numpy as np
    >>> x = np.random.default_rng(0).normal(size=(200, 2))
    >>> model = dl.Dense(2, 2)
    >>> adam = dl.Adam(model, lr=0.1)
    >>> history = dl.fit(model, x, x[:, 0] > 0, loss=dl.CrossEntropy, optimizer=adam,
    ...                  epochs=5, batch_size=32, progress=False)
    >>> history.loss[-1] < history.loss[0]
    True
    """
    require_layer(model)

    def list_parts() -> Parts:
        return get_structure(step).optimized_parts

    streams = find_streams(model)
    with make_process_group(communicator) as group, restart_streams(streams):
        with group.together():
            columns = ColumnNames(model)
            source = make_source(
                x, y, sample_weights, batch_size, shuffle, columns, "the training "
            )
            if isinstance(source.feeding(model), Arrays) == (batch_size is None):
                raise ShapeError("arrays need a batch_size, and an iterable of batches takes none")
            epochs = _count_epochs(source, epochs, steps)
            validation_source = make_validation_source(validation, source, epochs)
            scorers = parse_metrics(metrics)
            scores_training = isinstance(source, Arrays) or (
                source.is_repeatable and steps is None  # With `steps` it may be endless.
            )
            if scorers and not scores_training and validation_source is None:
                raise ValueError(
                    "metrics need validation data here, as the iterable cannot be read to its end "
                    "again after each epoch"
                )
            if streams:
                require_ordered(source)
            runner, step = _get_runner(model, loss, optimizer, group)
            require_learnable(model, optimizer, list_parts())
            for each in filter(None, (source, validation_source)):
                require_sample_weights(loss, each)
            can_defer = checkpoint is None  # A file would keep the steps that a restore undoes.
            finiteness = FinitenessCheck(step, source, validation_source, epochs, can_defer)
            with finiteness, restart_streams(streams):
                check_data(step, source, validation_source)
            require_batch_statistics(model, source)
        group.require_same(source)
        group.require_same(validation_source)

        def validate(history: History) -> None:
            for stream in streams:  # The next epoch reads the sequences from their start.
                stream.reset()
            if scorers and scores_training:
                result = evaluate_source(model, source, loss, scorers, group, metrics_only=True)
                history.record(result.metrics)
            if validation_source is None:
                return
            result = evaluate_source(model, validation_source.feeding(model), loss, scorers, group)
            if math.isnan(result.loss):
                raise DivergenceError("the validation loss is nan")
            history.validation_loss.append(result.loss)
            if result.accuracy is not None:
                history.validation_accuracy.append(result.accuracy)
            history.record({f"validation_{name}": v for name, v in result.metrics.items()})

        try:
            with finiteness:
                return train(
                    model,
                    [Task(runner, optimizer, validate, list_parts=list_parts)],
                    source,
                    epochs=epochs,
                    steps=steps,
                    progress=progress,
                    callbacks=callbacks,
                    checkpoint=checkpoint,
                    group=group,
                    validation_source=validation_source,
                    loss=loss,
                )[0]
        finally:
            step.on_prediction = None


def _count_epochs(source: Source, epochs: int | None, steps: int | None) -> int:
    """The most epochs that the run can begin."""
    if steps is None:
        if epochs is None:
            raise TypeError("fit needs epochs= or steps=")
        return whole_number(epochs, "epochs", 0)
    most = whole_number(steps, "steps", 0)
    if not isinstance(source, Stream):
        most = math.ceil(most / max(1, math.ceil(source.count / source.batch_size)))
    elif not source.is_repeatable and epochs is None:
        most = min(most, 1)
    return most if epochs is None else min(most, whole_number(epochs, "epochs", 0))


def _get_runner(
    model: Layer, loss: LossFactory, optimizer: Optimizer, group: ProcessGroup
) -> tuple[Runner, TrainingStep]:
    """The optimizer's last runner if it fits, so that a call for each epoch traces nothing anew."""
    replays = optimizer.replays if isinstance(optimizer, Rule) else {}
    key = "fit", group.size > 1
    runner, step = replays.get(key, (None, None))
    if step is None or step.model is not model or step.loss is not loss:
        if group.size > 1:
            step = SupervisedGradientStep(model, loss, optimizer)
            runner = Shards(step, model)
        else:
            step = _CachedStep(model, loss, optimizer)
            runner = LocalRunner(step)
        replays[key] = runner, step
    return runner.join(group) if group.size > 1 else runner, step
