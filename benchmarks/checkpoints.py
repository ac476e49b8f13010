"""What checkpoints cost: `python -m benchmarks.checkpoints`."""

import tempfile
import time
from pathlib import Path

import numpy as np

import deeplayer as dl
from deeplayer.training.identity.digests import compute_digest


def time_run(epochs: int) -> float:
    """The seconds for a tiny run that saves after each epoch."""
    model, x = dl.Dense(4, 8) >> dl.Tanh() >> dl.Dense(8, 4), np.eye(4, dtype=np.float32)
    with tempfile.TemporaryDirectory() as directory:
        started = time.perf_counter()
        dl.fit(
            model,
            x,
            x,
            loss=dl.MSE,
            optimizer=dl.Adam(model),
            epochs=epochs,
            batch_size=4,
            validation=(x, x),
            checkpoint=Path(directory, "run"),
            progress=False,
        )
        return time.perf_counter() - started


def main() -> None:
    time_run(2)
    short, long = time_run(200), time_run(2000)
    print(f"200 epochs: {short:.2f} s; 2,000 epochs: {long:.2f} s; ratio {long / short:.1f}")
    images, started = np.ones((60_000, 784), np.float32), time.perf_counter()
    compute_digest(images)
    print(f"digest of {images.nbytes / 1e6:.0f} MB: {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    main()
