"""What a user's own layers cost: a plain-NumPy one in the mlp workload, and an `Elementwise`."""

import argparse
import itertools
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import deeplayer as dl
from benchmarks.frameworks.ours import fit, load
from benchmarks.jobs import make_job
from benchmarks.measure import seconds, verdict
from benchmarks.workloads import WORKLOADS


class Gain(dl.Layer[Any, Any, Any, None]):
    """y = x · gain, with one learned gain for each feature."""

    def __init__(self, size: int) -> None:
        self.gain = np.ones(size, np.float32)

    def inspectable_apply(self, x: Any) -> tuple[Any, None]:
        return x * self.gain, None

    def adjustment(self, x: Any, aux: None, gradient: Any) -> tuple[Any, Any]:
        return (gradient * x).sum(axis=0), gradient * self.gain

    def move(self, adjustment: Any) -> None:
        self.gain += adjustment


def elementwise() -> None:
    """A user's spelling of three activations, forward and backward, beside the built-in."""
    pairs = [
        (dl.ReLU(), dl.Elementwise(lambda x: np.where(x > 0, x, 0), lambda x, y: x > 0)),
        (dl.Tanh(), dl.Elementwise(lambda x: np.tanh(x), lambda x, y: 1 - y**2)),
        (dl.Sigmoid(), dl.Elementwise(lambda x: 1 / (1 + np.exp(-x)), lambda x, y: y - y * y)),
    ]

    def passes(layer: dl.Layer, x: dl.Array) -> None:
        for _ in range(20):
            layer.backprop(x, layer.inspectable_apply(x)[1], x)

    ratios = []
    for pair, shape in itertools.product(pairs, [(32, 64), (50, 301), (1024, 1024)]):
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        rounds = [[seconds(partial(passes, layer, x)) for layer in pair] for _ in range(16)]
        built_in, own = np.median(rounds[1:], axis=0)
        ratios.append(float(own / built_in))
    print(
        f"Elementwise takes {min(ratios):.2f} to {max(ratios):.2f} times a built-in's time; "
        f"at most 1.2 {verdict(max(ratios) <= 1.2)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.user_layer", description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="holds mnist/")
    job = make_job(WORKLOADS["mlp"], folder=parser.parse_args().data)
    steps, body = job.workload.steps, load(job)
    hidden = np.ascontiguousarray(body[:2](job.x[: job.workload.batch]))
    layer, no_change = Gain(hidden.shape[1]), np.zeros(hidden.shape[1], np.float32)

    def alone(epochs: int) -> None:
        for _ in range(epochs * steps):
            output, aux = layer.inspectable_apply(hidden)
            layer.adjustment(hidden, aux, output)
            layer.move(no_change)

    runs = [fit(load(job), job), fit(body[:2] >> Gain(hidden.shape[1]) >> body[2:], job), alone]
    epochs = 5
    rounds = [[seconds(lambda: run(epochs)) for run in runs] for _ in range(6)]  # noqa: B023
    without, together, own = (  # the first round compiles
        1e6 * statistics.median(times) / (epochs * steps) for times in zip(*rounds[1:], strict=True)
    )
    excess = together / (without + own) - 1
    print(f"mlp through fit, {job.source}, µs a step")
    print(f"  built-in layers only {without:8.1f}")
    print(f"  the NumPy layer alone{own:8.1f}")
    print(f"  both together        {together:8.1f}")
    print(f"  {excess:+.0%} on the sum of the parts; at most 20% {verdict(excess <= 0.2)}")
    elementwise()


if __name__ == "__main__":
    main()
