"""The cost of shapes that vary: `python -m benchmarks.shapes [varying planning long memory]`."""

from __future__ import annotations

import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import deeplayer as dl
from deeplayer import kernels
from deeplayer.compiler.padding.history import use_exact_plans

RANDOM = np.random.default_rng(0)
DATA = RANDOM.standard_normal((10_000, 64)).astype(np.float32)
LABELS = RANDOM.integers(0, 10, len(DATA))
NAMES = ["model", "compile", "kernel", "predict", "evaluate", "learn", "step", "fit"]
NAMES += ["gpt model", "gpt compile", "gpt evaluate", "gpt step"]


def time_call(function: Callable[..., Any], *arguments: Any) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def make_mlp() -> Any:
    return dl.Dense(64, 128) >> dl.ReLU() >> dl.Dense(128, 10)


def make_step(model: Any) -> Callable[..., Any]:
    return dl.TrainingStep(model, dl.CrossEntropy, dl.Adam(model))


def make_gpt() -> Any:
    def make_block() -> Any:
        attend = dl.LayerNorm(64) >> dl.SelfAttention(64, 4, causal=True)
        expand = dl.LayerNorm(64) >> dl.Dense(64, 256) >> dl.GELU() >> dl.Dense(256, 64)
        return dl.Residual(attend) >> dl.Residual(expand)

    embed = dl.Embedding(10, 64) >> dl.PositionalEmbedding(128, 64)
    return embed >> make_block() >> make_block() >> dl.Dense(64, 10)


def make_call(name: str) -> Callable[[int], Any]:
    """A function of the batch size, or for a GPT of the length, with no plans."""
    is_gpt, interface = name.startswith("gpt "), name.removeprefix("gpt ")
    model = make_gpt() if is_gpt else make_mlp()
    loss = partial(dl.CrossEntropy, axis=-1) if is_gpt else dl.CrossEntropy
    optimizer, compiled, ids = dl.Adam(model), dl.compile(model), LABELS[:512].reshape(4, 128)
    step = dl.TrainingStep(model, loss, optimizer)
    options: Any = {"loss": loss, "optimizer": optimizer, "epochs": 1, "progress": False}
    functions: dict[str, Callable[[Any, Any], Any]] = {
        "model": lambda x, y: model(x),
        "compile": lambda x, y: compiled(x),
        "kernel": lambda x, y: kernels.tanh(x),
        "predict": lambda x, y: dl.predict(model, x),
        "evaluate": lambda x, y: dl.evaluate(model, x, y, loss=loss),
        "learn": lambda x, y: model.learn(x, loss(y), lr=1e-3),
        "step": step,
        "fit": lambda x, y: dl.fit(model, x, y, batch_size=64, **options),
    }
    function = functions[interface]
    if is_gpt:
        return lambda size: function(*[ids[:, :size].copy()] * 2)
    return lambda size: function(DATA[:size], LABELS[:size])


def time_sizes(call: Callable[[int], Any], sizes: list[int]) -> float:
    return sum(time_call(call, size) for size in sizes)


def report_varying(*names: str) -> None:
    """Random sizes up to 700, or lengths up to 128, against warm exact plans for the same ones."""
    for name in names or NAMES:
        padded, exact = make_call(name), make_call(name)
        order = (1 + RANDOM.permutation(128 if name.startswith("gpt") else 700)).tolist()
        count = len(order) // 16
        sizes, startup = order[-count:], time_sizes(padded, order[:-count])
        unseen = np.median([time_call(padded, size) for size in sizes])
        seen = np.median([time_call(padded, size) for size in sizes])
        with use_exact_plans():
            time_sizes(exact, sizes)
        rounds = [[time_sizes(call, sizes) for call in (padded, exact)] for _ in range(5)]
        steady, warm = np.min(rounds, axis=0) / count
        print(
            f"{name}: {steady / warm:.2f}x the warm {warm * 1e6:.0f} µs; a size's first call adds "
            f"{(unseen - seen) * 1e6:.0f} µs; the first {len(order) - count} took {startup:.2f} s",
            flush=True,
        )


def report_memory() -> None:
    model, x = dl.Dense(2, 4) >> dl.Tanh(), DATA[:, :2].copy()
    tracemalloc.start()
    for sizes in np.split(RANDOM.permutation(len(DATA)), 4) * 2:
        tracemalloc.reset_peak()
        for size in sizes:
            model(x[: size + 1])
        peak = tracemalloc.get_traced_memory()[1]
        print(f"over {len(sizes)} more shapes: a peak of {peak / 1e6:.1f} MB")
    tracemalloc.stop()


def report_planning() -> None:
    for name in ("model", "step"):
        seconds = [time_call(make_call(name), size) for size in range(33, 53)]
        print(f"a first call of {name}: {statistics.median(seconds) * 1e3:.1f} ms")


def report_long() -> None:
    for times in (15, 1500) * 2:  # The first two compile the routines.
        step = make_step(dl.Repeat(dl.Dense(64, 64) >> dl.Tanh(), times))
        print(f"Repeat x {times}: first step in {time_call(step, DATA[:8], LABELS[:8]):.3f} s")
    short = RANDOM.integers(5, 30, 640).tolist()
    for lengths in (short, [*short, 1000]):
        x = dl.Ragged(RANDOM.integers(0, 100, sum(lengths)), lengths)
        model = dl.Embedding(100, 32) >> dl.SelfAttention(32, 2) >> dl.SequencePool("mean")
        history = dl.fit(
            model,
            x,
            LABELS[: len(x)],
            loss=dl.CrossEntropy,
            optimizer=dl.Adam(model),
            epochs=5,
            batch_size=32,
            progress=False,
        )
        print(f"attention, longest {max(lengths)}: {min(history.seconds):.3f} s an epoch")
    tracemalloc.start()
    dl.predict(dl.LSTM(64, 64), dl.Ragged(DATA[:7550], [10] * 255 + [5000]))
    print(f"LSTM, longest 5000: a peak of {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB")
    tracemalloc.stop()


if __name__ == "__main__":
    REPORTS = {
        "varying": report_varying,
        "planning": report_planning,
        "long": report_long,
        "memory": report_memory,
    }
    for choice in sys.argv[1:] or REPORTS:
        REPORTS[choice]()
