"""A job is all that a framework is given: a model, its first weights, the data and an interface."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.stages import Floats, dense_flops, initial_weights, output_shape
from benchmarks.workloads import Workload

ADAM_RATE, LEARN_RATE, RBM_RATE = 1e-3, 0.01, 0.1

# Runs so many epochs. Training gives each epoch's mean loss, prediction gives the last batch's
# output, and an RBM's training gives its weights.
Run = Callable[[int], Any]


class Job(NamedTuple):
    workload: Workload
    interface: str  # fit, loop, learn or predict
    weights: list[Floats]
    x: Any  # an array, or a list of sentences of word ids
    y: Any  # labels, or floats for a mean squared error
    source: str
    precision: str = "float32"  # on a GPU, also tf32 or bfloat16

    @property
    def is_rbm(self) -> bool:
        return self.workload.stages[0].kind == "RBM"

    @property
    def is_text(self) -> bool:
        return self.workload.inputs == "sst"

    @property
    def is_derived(self) -> bool:
        return any(stage.kind == "Derived" for stage in self.workload.stages)

    @property
    def flops(self) -> int:
        """The dense arithmetic of one step."""
        model, training = self.workload, self.interface != "predict"
        return model.batch * dense_flops(model.stages, model.shape, training=training)

    def batches(self, values: Any) -> list[Any]:
        size = self.workload.batch
        return [values[start : start + size] for start in range(0, len(values), size)]


def make_job(workload: Workload, interface: str = "fit", folder: Path | None = None) -> Job:
    """`folder` holds `mnist/` and `sst/`. Without it the data is synthetic, of the same shape."""
    rng = np.random.default_rng(0)
    weights = initial_weights(workload.stages, rng)
    count = workload.batch * workload.steps
    if folder is not None and workload.inputs == "sst":
        x, y, source = *_sst(folder, count, rng), "SST"
    elif folder is not None and workload.inputs.endswith("mnist"):
        x, y, source = *_mnist(folder, count, workload), "MNIST"
    else:
        x, y, source = *_synthetic(workload, count, rng), "synthetic data"
    if workload.inputs == "binary mnist":
        x = (x > 0.5).astype(np.float32)
    return Job(workload, interface, weights, x, y, source)


def _mnist(folder: Path, count: int, workload: Workload) -> tuple[Any, NDArray[np.int64]]:
    from deeplayer.datasets import mnist

    images, labels, _, _ = mnist(folder / "mnist")
    return images[:count].reshape(count, *workload.shape), labels[:count]


def _sst(folder: Path, count: int, rng: np.random.Generator) -> tuple[Any, NDArray[np.int64]]:
    from deeplayer.datasets import read_labelled_text

    sentences, labels = read_labelled_text(folder / "sst" / "sst-train.txt")
    order = rng.permutation(len(sentences))[:count]  # the file is sorted by sentiment
    ids: dict[str, int] = {}
    x = [[ids.setdefault(word, len(ids)) for word in sentences[row]] for row in order]
    return x, np.array(labels, np.int64)[order]


def _synthetic(workload: Workload, count: int, rng: np.random.Generator) -> tuple[Any, Any]:
    """Inputs that hint at their labels, so that the loss falls and a wrong gradient shows."""
    classes = output_shape(workload.stages, workload.shape)[-1]
    if workload.inputs == "points":
        points = rng.uniform(-1, 1, (count, *workload.shape)).astype(np.float32)
        return points, np.sin(2 * points[:, ::-1][:, :classes])
    if workload.inputs == "tokens":  # each symbol is one of the four that follow the previous one
        increments = rng.integers(1, 5, size=(count, workload.shape[0] + 1))
        text = (increments.cumsum(1) + rng.integers(classes, size=(count, 1))) % classes
        return text[:, :-1].copy(), text[:, 1:].copy()
    classes = min(classes, 10) if workload.inputs == "binary mnist" else classes
    y = rng.integers(classes, size=count)
    if workload.inputs == "sst":  # 19 words a sentence on average, by Zipf's law
        words = workload.stages[0].arguments[0]
        ranks = [words ** rng.random(rng.integers(2, 37)) for _ in y]
        return [
            (r.astype(int) + k).clip(0, words - 1).tolist() for r, k in zip(ranks, y, strict=True)
        ], y
    x = rng.standard_normal((count, *workload.shape), np.float32)
    hint = min(1.0, 8 / math.sqrt(math.prod(workload.shape)))
    x += hint * rng.standard_normal((classes, *workload.shape), np.float32)[y]
    if workload.inputs != "dense":  # 19% of values are not zero, as in MNIST
        x = np.clip(2 * (x / math.hypot(1, hint) - 0.878), 0, 1)
    return x, y
