"""Microseconds for one call of a tiny model through each interface, where guards weigh the most.

python -m benchmarks.call_overhead. It uses only released names, so a release can be timed too.
"""

import argparse
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

import deeplayer as dl


def build_model(*middle: dl.Layer) -> Any:
    first, last = dl.Dense(16, 32), dl.Dense(32, 4)
    return dl.Chain(first, dl.Tanh(), *middle, dl.Dense(32, 32), dl.Tanh(), last)


def list_calls() -> dict[str, Callable[[], object]]:
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(32, 16)).astype(np.float32), rng.integers(0, 4, 32)
    model, row, layer = build_model(), x[:1], dl.Dense(16, 32)
    mixed = build_model(dl.Lambda(lambda x: x, lambda x, gradient: gradient))
    optimizer = dl.Adam(model)
    step = dl.TrainingStep(model, dl.CrossEntropy, optimizer)
    mixed_step = dl.TrainingStep(mixed, dl.CrossEntropy, dl.Adam(mixed))
    infer = dl.compile(model)

    def run_loop() -> None:
        output, aux = model.inspectable_apply(x)
        optimizer.step(model.adjustment(x, aux, dl.CrossEntropy(y).aux_data(output))[0])

    return {
        "model(x), batch 1": lambda: model(row),
        "dl.compile, batch 1": lambda: infer(row),
        "a lone Dense, batch 1": lambda: layer(row),
        "TrainingStep": lambda: step(x, y),
        "the same with a Python layer": lambda: mixed_step(x, y),
        "learn": lambda: model.learn(x, dl.CrossEntropy(y)),
        "learn with a Python layer": lambda: mixed.learn(x, dl.CrossEntropy(y)),
        "a loop over the protocol": run_loop,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    rounds = parser.parse_args().rounds
    dl.set_num_threads(1)
    for name, call in list_calls().items():
        call()
        print(f"{min(timeit.repeat(call, number=100, repeat=rounds)) * 1e4:8.2f}  {name}")


if __name__ == "__main__":
    main()
