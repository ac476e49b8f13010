"""What each rank runs for test_parallel_on_gpu.py, on the stand-in for CuPy.

With its defaults, a job is the one CPU process that the ranks must match.
"""

import contextlib
import os
import pickle
import sys
from pathlib import Path

import numpy as np

import deeplayer as dl
from deeplayer.backend.devices import device_of, to_host
from tests.training.parts import examples, fit
from tests.training.ranks import SENTENCES, X, Y


def outcome(model, history, device):
    arrays = dl.state(model).values()
    assert set(map(device_of, arrays)) == {device}
    numbers = [to_host(array).ravel() for array in arrays]
    return np.concatenate([history.loss, history.validation_loss, *numbers])


def supervised(model, *data, device="cpu", **options):
    dl.to(model, device=device)
    options = {"batch_size": 7 if len(data) == 2 else None} | options
    history = fit(model, *data, optimizer=dl.Momentum(model, lr=0.1), **options)
    return outcome(model, history, device)


def dense(**options):
    return supervised(dl.Dense(3, 2), X, Y, **options)


def dropout(**options):
    return supervised(dl.Dense(3, 2) >> dl.Dropout(0.3), X, Y, **options)


def sparse(**options):
    model = dl.Embedding(1000, 2) >> dl.SequencePool("mean")
    return supervised(model, dl.Ragged.from_lists(SENTENCES[:7]), Y[:7], **options)


def rbm(device="cpu", **options):
    model = dl.to(dl.RBM(3, 5), device=device)
    history = dl.pretrain(model, X[:21] > 0, epochs=2, batch_size=7, progress=False, **options)
    return outcome(model, history, device)


MATCHING = [dense, dropout, sparse, rbm]


class Interruption(dl.Callback):
    def on_step(self, run):
        if run.step == 7:
            raise InterruptedError


def resumed(folder, **options):
    """The last checkpoint before the interruption is of the middle of the second epoch."""
    options["checkpoint"] = dl.Checkpoint(folder / "run", every_steps=3, ignore="seed")
    dl.seed(0)
    with contextlib.suppress(InterruptedError):
        dropout(callbacks=[Interruption()], **options)
    dl.seed(99)  # Only the checkpoint can make this model end as the first would have.
    return dropout(**options)


def mixed(world):
    try:
        dense(device="cuda" if world.rank else "cpu", communicator=world)
    except dl.DeviceError as error:
        return str(error)


def match(world, folder):
    from deeplayer.compiler.cuda import cublas, cudnn
    from tests.cuda.standin import arrays, module, state
    from tests.cuda.standin.cublas import library

    arrays.real_cupy()
    sys.modules["cupy"], cublas.load_library = module, library
    cudnn.load_frontend, os.environ["DEEPLAYER_AUTOTUNE"] = lambda: None, "0"
    results, options = {"texts": []}, {"device": "cuda", "communicator": world}
    module.on_compile.append(results["texts"].append)
    for job in MATCHING:
        dl.seed(world.rank)  # The first rank's model and stream are the ones that count.
        results[job.__name__] = job(**options)
    results["resumed"], results["mixed"] = resumed(folder, **options), mixed(world)
    state.counts.clear()
    wide = dl.Dense(3, 700) >> dl.Tanh() >> dl.Dense(700, 700) >> dl.Dense(700, 2)
    supervised(wide, *examples(7 * 20), epochs=1, **options)  # One launch would need no graph.
    return results | {"counts": state.counts}


if __name__ == "__main__":
    from mpi4py import MPI

    folder = Path(sys.argv[2])
    result = match(MPI.COMM_WORLD, folder)
    (folder / f"rank{MPI.COMM_WORLD.rank}").write_bytes(pickle.dumps(result))
