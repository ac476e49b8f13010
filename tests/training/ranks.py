"""What each rank runs for test_parallel.py: `ranks.py JOB FOLDER [HOW]`."""

import functools
import os
import pickle
import signal
import sys
from pathlib import Path

import numpy as np

import deeplayer as dl
from deeplayer.backend.models import state
from tests.training.parts import Affine, Scale, examples, fit, network

# In batches of 7, the 22 examples split unevenly, and the last batch leaves ranks without a row.
X, Y = examples(22)
SENTENCES = [[(3 * i + j) % 13 for j in range(i % 5)] for i in range(22)]


def outcome(model, history):
    floats = [layer.factor for layer in model if isinstance(layer, Scale)]
    curves = [*history.loss, *history.validation_loss, *history.validation_accuracy]
    curves += [value for name in sorted(history.metrics) for value in history.metrics[name]]
    return np.concatenate([curves, floats, *[array.ravel() for array in state(model).values()]])


def supervised(model, *data, **options):
    options = {"batch_size": 7 if len(data) == 2 else None, "validation": data} | options
    make_optimizer = options.pop("optimizer", dl.Adam)
    optimizer = make_optimizer(dl.to(model, dtype="f8"), lr=0.05, **options.pop("adam", {}))
    return outcome(model, fit(model, *data, optimizer=optimizer, **options))


def dropout(**options):
    hidden = dl.Dense(5, 5)
    model = dl.Dense(3, 5) >> dl.Dropout(0.3) >> hidden >> dl.Tanh() >> hidden >> dl.Dense(5, 2)
    adam = {"accumulate": 2, "clip_norm": 0.2, "schedule": dl.CosineSchedule(9)}
    return supervised(model >> dl.BatchNorm(2).frozen(), X, Y, adam=adam, **options)


def own_layers(**options):
    return supervised(dl.Dense(3, 2) >> Scale() >> Affine(2), X, Y, **options)


class Recurrent(dl.Derived):
    def __init__(self):
        self.gain, self.cell = dl.Parameter((3,), dl.Normal()), dl.Dense(3, 3) >> dl.Dropout(0.2)

    def forward(self, x):
        return dl.scan(
            lambda h, _: (np.tanh(self.cell(h)) * self.gain.value + x, None), x, length=2
        )[0]


def derived(**options):
    return supervised(Recurrent() >> dl.Dense(3, 2), X, Y, **options)


def weighted(**options):
    loss = functools.partial(dl.CrossEntropy, ignore=2, class_weights=[1.0, 3.0])
    return supervised(dl.Chain(dl.Dense(3, 2)), X, Y + (X[:, 2] > 0.5), loss=loss, **options)


def batch_norm(**options):
    """The last batch has one row, and some ranks' labels are all ignored."""
    model = dl.Dense(3, 4, bias=False) >> dl.BatchNorm(4) >> dl.Dropout(0.1) >> dl.Reshape(2, 2)
    model = model >> dl.Checkpointed(dl.BatchNorm(2, affine=False)) >> dl.Flatten()
    loss = functools.partial(dl.CrossEntropy, ignore=2, class_weights=[1.0, 3.0])
    labels = np.where(np.arange(22) % 7 < 4, Y, 2)
    return supervised(model >> dl.Dense(4, 2), X, labels, loss=loss, shuffle=False, **options)


def several_outputs(**options):
    def lagged_error(target, prediction):
        return np.abs(prediction[1:] - target[:-1]).mean()  # It depends on the rows' order.

    model = dl.Dense(3, 4) >> dl.Branches(dl.Dense(4, 2), dl.Dense(4, 1))
    y, weights = (Y, X[:, :1]), np.arange(22) % 4
    options |= {"loss": {"label": dl.CrossEntropy, "size": (dl.MSE, 0.5)}, "steps": 5}
    options |= {"metrics": {"size": [lagged_error]}, "validation": (X, y, weights)}
    return supervised(model, X, y, sample_weights=weights, adam={"accumulate": 2}, **options)


def sparse(**options):
    model = dl.Embedding(1000, 3) >> dl.SequencePool("mean") >> dl.Dense(3, 2)
    return supervised(model, dl.Ragged.from_lists(SENTENCES), Y, **options)


def fine_tuning(**options):
    """Augmentation, LoRA, groups and a moving average, whose outcome follows the model's."""
    images = dl.Reshape(1, 1, 3) >> dl.Standardize(0.5, 2) >> dl.Upsample(2, "bilinear")
    images = images >> dl.RandomFlip() >> dl.RandomCrop((2, 4), 1)
    base = dl.Conv2d(1, 4, 3, padding="same") >> dl.GroupNorm(2, 4) >> dl.GELU(approximate=True)
    gate = dl.Product(dl.Identity(), dl.GlobalAvgPool2d() >> dl.Dense(4, 4), broadcast=True)
    head = dl.Flatten() >> dl.Dense(32, 3, bias=False) >> dl.BatchNorm(3) >> dl.RMSNorm(3)
    model = images >> dl.add_lora(base >> gate, 2, select=["0.weight", "3.*.weight"]) >> head
    average = dl.EMA(dl.to(model, dtype="f8"), 0.7)
    options |= {"adam": {"groups": {head[1]: {"lr": 0.01}}}, "callbacks": [average]}
    trained = supervised(model, X, Y, loss=dl.FocalLoss, **options)
    return np.concatenate([trained, *map(np.ravel, state(average.average).values())])


def transcripts(**options):
    """The two losses divide by different counts."""
    steps = dl.Dense(3, 24) >> dl.Reshape(3, 8) >> dl.MaxPool1d(2) >> dl.Transpose(0, 2, 1)
    y = np.stack([Y + 1, 2 - Y], 1), dl.Softmax()(X.astype("f8"))
    model = dl.Chain(dl.Branches(steps, dl.Dense(3, 3)))
    return supervised(model, X, y, loss=(dl.CTCLoss, dl.KLDivergence), **options)


def lbfgs(**options):
    model = dl.Embedding(13, 3) >> dl.SequencePool("mean") >> dl.BatchNorm(3) >> dl.Dropout(0.2)
    options["optimizer"] = functools.partial(dl.LBFGS, max_iterations=3, weight_decay=0.1)
    return supervised(model >> dl.Dense(3, 2), dl.Ragged.from_lists(SENTENCES), Y, **options)


def own_batches(communicator=None):
    """Rank r has r + 1 rows a step, and rank 1 runs out first."""
    rank, size = (communicator.rank, communicator.size) if communicator else (None, RANKS)
    steps = [
        [np.arange(r + 1) + 6 * t + r for r in range(size) if rank in (r, None) and (r, t) < (1, 1)]
        + [np.arange(3) + 6 * t + 1 for r in range(2, size) if rank in (r, None)]
        for t in range(3)
    ]
    rows = [np.concatenate(parts) for parts in steps if parts]
    batches = [(X[r], Y[r]) for r in rows]
    model = dl.Dense(3, 2, bias=False) >> dl.BatchNorm(2)
    return supervised(model, batches, validation=batches, communicator=communicator)


def pretraining(units="binary", **options):
    model = dl.to(dl.RBM(3, 5, visible_units=units) >> dl.RBM(5, 2), dtype="f8")
    options |= {"epochs": 2, "batch_size": 7, "k": 2, "validation": X > 0, "progress": False}
    return outcome(model, dl.pretrain(model, X > 0, **options))


def gaussian(**options):
    return pretraining("gaussian", **options)


MATCHING = [dropout, own_layers, weighted, sparse, own_batches, pretraining, gaussian]
MATCHING += [batch_norm, several_outputs, derived, fine_tuning, transcripts, lbfgs]
RANKS = 1


class Counting:
    """Counts a communicator's calls."""

    def __init__(self, communicator):
        self.inner, self.calls = communicator, []

    def __getattr__(self, name):
        self.calls.append(name)
        return getattr(self.inner, name)


def calls_of_a_step(world):
    from deeplayer.training.parallel.ranks import Ranks

    original, counting = Ranks.__init__, Counting(world)

    def init(team, communicator):
        original(team, communicator)
        team._communicator = counting

    Ranks.__init__, seen = init, []
    for count in (10, 22):
        counting.calls.clear()
        model = dl.Dense(3, 5) >> dl.Dropout(0.2) >> dl.Dense(5, 2)
        fit(model, X[:count], Y[:count], batch_size=2, epochs=1, communicator=world)
        seen.append(list(counting.calls))
    Ranks.__init__ = original
    return {name: seen[1].count(name) - seen[0].count(name) for name in seen[1]}


def errors(world):
    """Each is a fault of one rank's rows, or of one rank."""

    def fail(run):
        if run.rank == 1:
            raise KeyError("one callback")

    broken = X.copy()
    broken[4] = np.nan
    found = []
    for attempt in (
        lambda: fit(network(), [(X, Y), (broken if world.rank else X, Y)], communicator=world),
        lambda: fit(network(), [(X, Y), (X, Y + 5 * world.rank)], communicator=world),
        lambda: fit(network(), X + world.rank, Y, communicator=world),
        lambda: fit(dl.Dense(3, 2 + world.rank), communicator=world),
        lambda: fit(network(), [(X, Y)][world.rank :], communicator=world),
        lambda: fit(network(), callbacks=[fail], communicator=world),
    ):
        try:
            attempt()
        except Exception as error:
            found.append(f"{type(error).__name__}: {error}")
    return found


def match(world, folder):
    global RANKS
    RANKS, results = world.size, {}
    for job in MATCHING:
        dl.seed(0)
        alone = job()
        dl.seed(world.rank)  # The first rank's model and stream are the ones that count.
        results[job.__name__] = alone, job(communicator=world)
    model = network(world.rank)
    history = fit(model, progress=True, checkpoint=folder / "run", communicator=world)
    results["statistics"] = outcome(model, history)
    results["calls"], results["errors"] = calls_of_a_step(world), errors(world)
    return results


def die(world, folder, how):
    """Two jobs, the second with per-rank chains. One rank dies as `how` says, in one of them."""
    place, _, how = how.partition(":")

    class Death(dl.Callback):
        def on_step(self, run):
            if run.rank == 1 and run.step == 7 and job == place:
                if how == "exit":
                    sys.exit(0)
                os.kill(os.getpid(), getattr(signal, how))

    def options(name):
        checkpoint = dl.Checkpoint(folder / name, every_steps=3)
        return {"checkpoint": checkpoint, "callbacks": [Death()], "communicator": world}

    job, model = "fit", network()
    supervised = outcome(model, fit(model, **options(job)))
    job = "pretrain"
    dl.seed(0)
    return np.concatenate([supervised, pretraining(persistent=True, **options(job))])


def extend(world, folder, epochs):
    dl.seed(0)
    return batch_norm(epochs=int(epochs), checkpoint=folder / "run", communicator=world)


if __name__ == "__main__":
    from mpi4py import MPI

    name, folder, *rest = sys.argv[1:]
    result = globals()[name](MPI.COMM_WORLD, Path(folder), *rest)
    Path(folder, f"rank{MPI.COMM_WORLD.rank}").write_bytes(pickle.dumps(result))
