"""Time `fit` with and without `allow_bfloat16`, beside PyTorch's autocast, and compare losses."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch

import deeplayer as dl
from benchmarks.frameworks import ours, with_torch
from benchmarks.jobs import Job, make_job
from benchmarks.measure import seconds, settle
from benchmarks.workloads import WORKLOADS
from deeplayer.compiler.cpu.llvm.target import target


def measure_training(job: Job, run: Callable[[int], Any], epochs: int) -> str:
    """The quickest epoch's time for a step, and the last epoch's loss."""
    losses: list[float] = []
    best = min(seconds(lambda: losses.extend(run(1))) for _ in range(epochs))
    settle()
    return f"{1e6 * best / job.workload.steps:10,.0f} µs, loss {losses[-1]:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["lenet", "wide", "gpt"])
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(dl.get_num_threads())
    print(f"{target().name}, with bfloat16 dot products: {target().has_bfloat16}")
    for name in options.workloads:
        job = make_job(WORKLOADS[name])
        measure = functools.partial(measure_training, job, epochs=options.epochs)
        for precision in ("float32", "bfloat16"):
            dl.allow_bfloat16(precision == "bfloat16")
            own, peer = measure(ours.prepare(job)), with_torch.prepare(job, "pytorch channels-last")
            # Autocast's cache of rounded weights would outlast the updates inside this block.
            with torch.autocast("cpu", enabled=precision == "bfloat16", cache_enabled=False):
                print(f"{name:6}{precision:9} ours {own}   PyTorch {measure(peer)}", flush=True)


if __name__ == "__main__":
    main()
