"""The loss, accuracy and metrics of a model over many examples, a batch at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from deeplayer.backend.random import preserve_stream
from deeplayer.losses.checks import require_logits
from deeplayer.losses.factories import LossFactory, make_loss, require_factory
from deeplayer.losses.report import as_report, count_rows, evaluate_loss
from deeplayer.streaming.model import choose_batch_size, find_streams, restart_streams
from deeplayer.training.checks import require_sample_weights
from deeplayer.training.data.columns import ColumnNames
from deeplayer.training.data.position import LossTotals
from deeplayer.training.data.sources import Source, make_source
from deeplayer.training.finiteness import require_finite_data
from deeplayer.training.metrics import Metric, Metrics, Sample, parse_metrics
from deeplayer.training.parallel.process_group import ProcessGroup
from deeplayer_protocols import Layer, ShapeError, training
from deeplayer_protocols.layer import require_layer


class _LossAndAccuracy(NamedTuple):
    loss: float
    accuracy: float | None


class Evaluation(_LossAndAccuracy):
    """The pair of the mean loss and the share of right answers, if the loss has a `correct` method.

    Its attribute `metrics` has each metric, and each named term of the loss.
    """

    metrics: dict[str, float]


@dataclass
class EvaluationTotals(LossTotals):
    """One rank's sums. `samples` has, for each batch, the arguments of each metric."""

    correct_count: float = 0
    decision_count: float = 0
    samples: list[list[Sample]] = field(default_factory=list)

    def add_loss(self, loss: Any, prediction: Any, row_count: int) -> bool:
        """Add a batch's loss and accuracy, and return whether the loss is finite."""
        report = as_report(evaluate_loss(loss, prediction)[0], row_count)
        self.add_batch(row_count, report)
        if hasattr(loss, "correct"):
            correct_count, decision_count = loss.correct(prediction)
            self.correct_count += float(correct_count)
            self.decision_count += float(decision_count)
        return math.isfinite(report)


def evaluate(
    model: Layer,
    x: Any,
    y: Any = None,
    *,
    loss: LossFactory,
    batch_size: int | None = None,
    sample_weights: Any = None,
    metrics: Metrics = None,
) -> Evaluation:
    """The loss, accuracy and metrics of a model outside the training mode. The arguments are those
    of `fit`, and `batch_size` has the default of `predict`.

    >>> import deeplayer as dl
    >>> dl.evaluate(dl.ReLU(), [[9.0, 0.0], [9.0, 0.0]], [0, 1], loss=dl.CrossEntropy).accuracy
    0.5
    """
    require_layer(model)
    require_factory(loss)
    batch_size = choose_batch_size(model, batch_size)
    source = make_source(x, y, sample_weights, batch_size, False, ColumnNames(model)).feeding(model)
    require_sample_weights(loss, source)
    return evaluate_source(model, source, loss, parse_metrics(metrics), ProcessGroup())


def evaluate_source(
    model: Layer,
    source: Source,
    loss: LossFactory,
    metrics: Sequence[Metric],
    group: ProcessGroup,
    metrics_only: bool = False,
) -> Evaluation:
    streams = find_streams(model)
    group = ProcessGroup() if streams else group  # Ranks cannot take a stream's chunks in turn.

    def compute_totals() -> EvaluationTotals:
        totals = EvaluationTotals()
        for x, y in source.batches(None, group.rank, group.size):
            with training(False):
                prediction, batch_loss = model(x), make_loss(loss, y)
                if not totals.examples:
                    require_logits(model, batch_loss)
                if metrics_only:
                    totals.examples += count_rows(x)
                elif not totals.add_loss(batch_loss, prediction, count_rows(x)):
                    require_finite_data(model, loss, source)
            if metrics:
                totals.samples.append(
                    [m.extract_sample(batch_loss, y, prediction) for m in metrics]
                )
        return totals

    with restart_streams(streams):
        return join_ranks(group, compute_totals, metrics)


def join_ranks(
    group: ProcessGroup,
    compute_totals: Callable[[], EvaluationTotals],
    metrics: Sequence[Metric] = (),
) -> Evaluation:
    """The evaluation of all the ranks' batches. It draws nothing from training's random stream."""
    with group.together(), preserve_stream():
        own = compute_totals()
    ranks, totals = group.gather(own), LossTotals()
    for rank in ranks:
        totals.merge(rank)
    correct_count = sum(rank.correct_count for rank in ranks)
    decision_count = sum(rank.decision_count for rank in ranks)
    result = Evaluation(
        totals.mean_loss, correct_count / decision_count if decision_count else None
    )
    result.metrics = totals.mean_terms
    # Ranks take batches in turn, so this restores the examples' order.
    interleaved = itertools.zip_longest(*(rank.samples for rank in ranks))
    batches = [batch for turn in interleaved for batch in turn if batch is not None]
    with group.together(), preserve_stream():
        if not totals.examples:
            raise ShapeError("there are no examples to evaluate")
        for index, metric in enumerate(metrics):
            if metric.name in result.metrics:
                raise ValueError(f"{metric.name!r} names both a metric and a term of the loss")
            result.metrics[metric.name] = metric.compute_value([batch[index] for batch in batches])
    return result
