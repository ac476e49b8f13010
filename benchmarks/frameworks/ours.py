"""deeplayer, through each of its interfaces."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

import deeplayer as dl
from benchmarks.cells import CELLS, Library
from benchmarks.jobs import ADAM_RATE, LEARN_RATE, RBM_RATE, Job, Run
from benchmarks.stages import WRAPPERS, Stage

_TOKEN_LOSS = functools.partial(dl.CrossEntropy, axis=-1)


class DerivedCell(dl.Derived[dl.Matrix, dl.Matrix]):
    def __init__(self, name: str, width: int, size: int) -> None:
        self.name, self.width, self.size = name, width, size
        self.function, layer_sizes, weight_shapes, _ = CELLS[name](width, size)
        self.layers = [dl.Dense(*sizes) for sizes in layer_sizes]
        self.weights = [dl.Parameter(shape, dl.Constant()) for shape in weight_shapes]

    def forward(self, x: dl.Matrix) -> Any:
        weights = [weight.value for weight in self.weights]
        return self.function(Library(np, dl.jvp, dl.scan), self.layers, weights, x)


def build(stages: Sequence[Stage]) -> Any:
    return functools.reduce(operator.rshift, map(_build_layer, stages))


def _build_layer(stage: Stage) -> Any:
    kind, arguments = stage
    if kind == "Derived":
        return DerivedCell(*arguments)
    if kind == "Sum":
        return dl.Sum(*map(_build_layer, arguments))
    if kind in WRAPPERS:
        return build(arguments) if kind == "Chain" else getattr(dl, kind)(build(arguments))
    return getattr(dl, kind)(*arguments)


def get_loss(job: Job) -> Any:
    if job.y.dtype.kind == "f":
        return dl.MSE
    return dl.CrossEntropy if job.y.ndim == 1 else _TOKEN_LOSS


def trained_arrays(model: Any) -> list[Any]:
    return [array for name, array in dl.parameters(model).items() if "running" not in name]


def load(job: Job) -> Any:
    """The job's model, holding the job's weights."""
    model = build(job.workload.stages)
    for array, values in zip(trained_arrays(model), job.weights, strict=True):
        if array.shape != values.shape:
            raise ValueError(f"a parameter has shape {array.shape}, expected {values.shape}")
        array[...] = values
    return model


def prepare(job: Job, contestant: str = "deeplayer") -> Run:
    model = load(job)
    if job.interface == "fit":
        return pretrain(model, job) if job.is_rbm else fit(model, job)
    inputs = [_input(x) for x in job.batches(job.x)]
    if job.interface == "predict":

        def predict(epochs: int) -> Any:
            for x in inputs * epochs:
                output = model(x)
            return output

        return predict

    optimizer, make_loss = dl.Adam(model, lr=ADAM_RATE), get_loss(job)

    def by_hand(x: Any, y: Any) -> Any:
        output, aux = model.inspectable_apply(x)
        loss, derivative = make_loss(y).inspectable_apply(output)
        adjustment, _ = model.adjustment(x, aux, derivative)
        optimizer.step(adjustment)
        return loss

    def learn(x: Any, y: Any) -> Any:
        return model.learn(x, make_loss(y), lr=LEARN_RATE)

    step = learn if job.interface == "learn" else by_hand
    targets = job.batches(job.y)

    def train(epochs: int) -> list[float]:
        with dl.training():
            return [sum(map(step, inputs, targets)) / len(inputs) for _ in range(epochs)]

    return train


def fit(model: Any, job: Job, **options: Any) -> Run:
    optimizer, x = dl.Adam(model, lr=ADAM_RATE), _input(job.x)
    return lambda epochs: (
        dl.fit(
            model,
            x,
            job.y,
            loss=get_loss(job),
            optimizer=optimizer,
            epochs=epochs,
            batch_size=job.workload.batch,
            shuffle=False,
            progress=False,
            **options,
        ).loss
    )


def pretrain(model: Any, job: Job) -> Run:
    optimizer, size = dl.SGD(model, lr=RBM_RATE), job.workload.batch

    def train(epochs: int) -> list[Any]:
        dl.pretrain(
            model, job.x, epochs=epochs, batch_size=size, optimizer=optimizer, progress=False
        )
        return trained_arrays(model)

    return train


def _input(x: Any) -> Any:
    return dl.Ragged.from_lists(x) if isinstance(x, list) else x
