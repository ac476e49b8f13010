"""Kill a training run at random moments, and check what it leaves and where it ends.

After each kill the checkpoint must load, and the resumed run must end on an unbroken run's bits.
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import deeplayer as dl
from deeplayer.backend.models import state

_EXAMPLES, _BATCH, _STEPS_A_SAVE = 1000, 32, 3


class Outcome(NamedTuple):
    kills: int
    during_saves: int
    resumed_from: int
    """How many different states the kills left."""
    same_bits: bool
    litter: int


def _make() -> tuple[Any, dl.Adam]:
    dl.seed(0)
    model = dl.Dense(64, 256) >> dl.BatchNorm(256) >> dl.ReLU() >> dl.Dropout(0.2)
    model = model >> dl.Dense(256, 10)
    return model, dl.Adam(model, schedule=dl.CosineSchedule(10_000, floor=0.1))


def _train(path: Path | None, epochs: int, started: Any = None) -> Any:
    class Announce(dl.Callback):
        def on_step(self, run: dl.Run) -> None:
            started.send_bytes(b"")

    announce = Announce()
    announce.every_steps = _STEPS_A_SAVE
    model, optimizer = _make()
    rng = np.random.default_rng(0)
    history = dl.fit(
        model,
        rng.normal(size=(_EXAMPLES, 64)),
        rng.integers(0, 10, _EXAMPLES),
        loss=dl.CrossEntropy,
        optimizer=optimizer,
        epochs=epochs,
        batch_size=_BATCH,
        progress=False,
        callbacks=[announce] if started else [],
        checkpoint=dl.Checkpoint(path, every_steps=_STEPS_A_SAVE) if path else None,
    )
    return history.loss, [array.tobytes() for array in state(model).values()]


def survive(kills: int, folder: Path) -> Outcome:
    path, moments = folder / "run.safetensors", random.Random(0)
    _train(path, 1)  # Forked children start with the compiled loops.
    during_saves, updates = 0, set()
    for _ in range(kills):
        heard, started = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(
            None, _train, "", (path, 10**9, started)
        )
        child.start()
        try:
            started.close()
            heard.recv_bytes()
            time.sleep(moments.uniform(0, 0.03))
        finally:
            child.kill()
            child.join()
        during_saves += any(folder.glob(f".*.{child.pid}.*.partial"))
        model, optimizer = _make()
        dl.load(path, model, optimizer)
        updates.add(int(optimizer.updates))
    epochs = max(updates) // -(-_EXAMPLES // _BATCH) + 1
    same = _train(path, epochs) == _train(None, epochs)
    return Outcome(kills, during_saves, len(updates), same, len(list(folder.iterdir())) - 1)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.kills", description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    with tempfile.TemporaryDirectory() as folder:
        outcome = survive(parser.parse_args().kills, Path(folder))
    print(f"{outcome.kills} kills, {outcome.during_saves} of them while a file was being written")
    print(f"every checkpoint loaded; they were of {outcome.resumed_from} different steps")
    print(f"{outcome.litter} stray files are left")
    print(f"the run ends on {'the same' if outcome.same_bits else 'OTHER'} bits as an unbroken one")
    return int(not outcome.same_bits)


if __name__ == "__main__":
    sys.exit(main())
