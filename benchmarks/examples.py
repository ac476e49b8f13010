"""Time one training step of the GAN, diffusion and fine-tuning examples beside PyTorch.

Each side runs in a process of its own, on random data. PyTorch has fused Adam, and the faster of
its two image layouts counts.
"""

import argparse
import importlib
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import deeplayer as dl
from benchmarks.measure import seconds, verdict

SHAPES = {
    "gan": (64, 784),
    "diffusion": (32, 1, 28, 28),
    "frozen": (20, 3, 64, 64),
    "lora": (20, 3, 64, 64),
}
RANK, CLASS_COUNT, LEAST_RATIO = 4, 10, 1.3


def import_example(name: str) -> Any:
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    return importlib.import_module(name)


def prepare_ours(name: str, x: dl.Array) -> tuple[Callable[[], object], int]:
    """The step, and how many weights it trains."""
    example = import_example(name if name in ("gan", "diffusion") else "resnet18")
    if name == "gan":
        networks = example.build_generator(), example.build_critic()
        return partial(example.make_step(*networks), x), dl.ravel_parameters(
            dl.Chain(networks)
        ).size
    labels = np.arange(len(x)) % CLASS_COUNT
    if name == "diffusion":
        model = example.DenoisingError(example.UNet())
        step = partial(dl.TrainingStep(model, example.mean_square, dl.AdamW(model)), (x, labels))
    else:
        body = example.resnet18()[:-1]
        model = dl.add_lora(body, RANK) if name == "lora" else body.frozen()
        model = model >> dl.Dense(512, CLASS_COUNT)
        step = partial(dl.TrainingStep(model, dl.CrossEntropy, dl.Adam(model)), x, labels)
    return step, dl.ravel_parameters(model).size


def measure(side: str, name: str, duration: float) -> tuple[float, int]:
    """The median seconds of a step, and how many weights it trains."""
    x = np.random.default_rng(0).random(SHAPES[name], np.float32)
    if side == "ours":
        step, weight_count = prepare_ours(name, x)
    else:
        peer = importlib.import_module("benchmarks.frameworks.torch_examples")
        step, weight_count = peer.prepare(name, x, side == "channels last")
    step(), step()
    times: list[float] = []
    end = time.perf_counter() + duration
    while len(times) < 3 or time.perf_counter() < end:
        times.append(seconds(step))
    return statistics.median(times), weight_count


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.examples", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--seconds", type=float, default=2.0, help="of timing, for each figure")
    options, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    print(f"{'ms a step':12}{'ours':>9}{'PyTorch':>9}")
    with ProcessPoolExecutor(1, spawn) as ours, ProcessPoolExecutor(1, spawn) as theirs:
        for name in options.only:
            own, weight_count = ours.submit(measure, "ours", name, options.seconds).result()
            peer, peer_weight_count = min(
                theirs.submit(measure, side, name, options.seconds).result()
                for side in ["contiguous", "channels last"][: len(SHAPES[name]) // 2]
            )
            if weight_count != peer_weight_count:
                sys.exit(f"{name} trains {weight_count} weights, and its peer {peer_weight_count}")
            met = f"at least {LEAST_RATIO}×: {verdict(peer / own >= LEAST_RATIO)}"
            print(
                f"{name:12}{1e3 * own:9.2f}{1e3 * peer:9.2f}{peer / own:7.2f}×; {met}", flush=True
            )


if __name__ == "__main__":
    main()
