"""Do sparse steps ignore the vocabulary's size, and how fast is a graph for each example?"""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import deeplayer as dl
import deeplayer.graph as mn
from benchmarks.jobs import Job, make_job
from benchmarks.measure import megabytes, seconds, settle, verdict
from benchmarks.workloads import WORKLOADS

Run = Callable[[], float]
RATES = {"SGD": 0.01, "Adam": 1e-3}


def in_turn(runs: list[Run], rounds: int) -> list[float]:
    """The median seconds of each."""

    def timed(run: Run) -> float:
        settle()
        return seconds(run)

    times = [[timed(run) for run in runs] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def fitting(words: int, x: dl.Ragged, y: Any) -> Run:
    model = dl.Embedding(words, 64) >> dl.SequencePool() >> dl.Dense(64, 64) >> dl.Tanh()
    model = model >> dl.Dense(64, 64) >> dl.Tanh() >> dl.Dense(64, 5)
    options: dict[str, Any] = {"optimizer": dl.Adam(model), "epochs": 4, "batch_size": 32}
    return lambda: dl.fit(model, x, y, loss=dl.CrossEntropy, progress=False, **options).loss[-1]


def vocabulary_size(job: Job) -> None:
    """The same sentences, with their words scattered over a small table and over a large one."""
    draw, x = np.random.default_rng(0), dl.Ragged.from_lists(job.x)
    sizes = 20_000, 2_000_000
    runs = [fitting(n, x.with_values(draw.permutation(n)[x.values]), job.y) for n in sizes]
    in_turn(runs, 1)
    small, large = (1e6 * time / (4 * job.workload.steps) for time in in_turn(runs, 7))
    print(f"a step through fit: {small:.1f} µs with 20,000 words, {large:.1f} µs with 2,000,000")
    print(f"  {large / small:.2f}× the time; at most 2× {verdict(large <= 2 * small)}")


def our_loop(job: Job, examples: list[Any], rule: str) -> Run:
    model = mn.Model(np.float32)
    model.params += map(mn.Parameter, job.weights)
    table, w1, b1, w2, b2, w3, b3 = model.params
    trainer = getattr(mn, f"{rule}Trainer")(model, lr=RATES[rule])

    def step(words: list[int], tag: int) -> float:
        mn.reset_computation_graph()
        h = mn.avg(mn.lookup(table, words), axis=0)
        h = mn.tanh(mn.dot(w1, h) + b1)
        h = mn.tanh(mn.dot(w2, h) + b2)
        loss = mn.log_loss(mn.dot(w3, h) + b3, tag)
        mn.backward(loss)
        trainer.update()
        return float(mn.forward(loss))

    return lambda: statistics.fmean(step(*example) for example in examples)


def torch_loop(job: Job, examples: list[Any], rule: str) -> Run:
    """PyTorch at its best: one call for lookup and mean, and tensors that are made beforehand."""
    import torch
    from torch.nn import functional

    from benchmarks.frameworks.with_torch import update_for

    weights = [torch.tensor(array, requires_grad=True) for array in job.weights]
    table, w1, b1, w2, b2, w3, b3 = weights
    tensors = [(torch.tensor([words]), torch.tensor([tag])) for words, tag in examples]
    update = (
        torch.optim.SGD(weights, RATES[rule]).step if rule == "SGD" else update_for(job, weights)
    )

    def step(words: Any, tag: Any) -> float:
        h = functional.embedding_bag(words, table, mode="mean", sparse=True)
        h = functional.linear(h, w1, b1).tanh_()
        h = functional.linear(h, w2, b2).tanh_()
        loss = functional.cross_entropy(functional.linear(h, w3, b3), tag)
        loss.backward()
        update()
        for weight in weights:
            weight.grad = None
        return float(loss.item())

    return lambda: statistics.fmean(step(*example) for example in tensors)


def per_example(job: Job) -> None:
    examples = list(zip(job.x, job.y.tolist(), strict=True))
    for rule in RATES:
        runs = [loop(job, examples[:500], rule) for loop in (our_loop, torch_loop)]
        losses = [run() for run in runs]
        ours, theirs = (1e6 * time / 500 for time in in_turn(runs, 5))
        print(f"a graph for each example, {rule}: {ours:.0f} µs, PyTorch {theirs:.0f} µs")
        print(f"  {theirs / ours:.2f}× PyTorch; at least 2× {verdict(theirs >= 2 * ours)}")
        print(f"  first losses {losses[0]:.5f} and {losses[1]:.5f}")
    epoch = our_loop(job, examples, "SGD")
    epoch()
    before = megabytes("VmRSS")
    epoch()
    print(f"resident memory over an epoch of graphs: {megabytes('VmRSS') - before:+.1f} MB")


def main() -> None:
    parts = {"vocabulary": vocabulary_size, "graph": per_example}
    parser = argparse.ArgumentParser("python -m benchmarks.text", description=__doc__)
    parser.add_argument("part", nargs="?", choices=list(parts), help="by default both")
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="holds sst/")
    options = parser.parse_args()
    job = make_job(WORKLOADS["cbow"], folder=options.data)
    print(f"cbow, {job.source}")
    for part in [options.part] if options.part else parts:
        parts[part](job)


if __name__ == "__main__":
    main()
