"""Forecast noisy seasonal series with an LSTM whose state is carried from chunk to chunk.

A chunk is shorter than the season, so only the carried state tells the model where it is.
"""

import argparse

import numpy as np

import deeplayer as dl

SERIES, LENGTH, CHUNK, HORIZON, NOISE = 32, 800, 20, 50, 0.3


def make_series(seed: int) -> dl.Sequences:
    """(SERIES, LENGTH, 1): a wave with a period of 50 steps, at a random phase, plus noise."""
    rng = np.random.default_rng(seed)
    angles = 2 * np.pi * (np.arange(LENGTH) / 50 + rng.random((SERIES, 1)))
    values = np.sin(angles) + 0.5 * np.sin(2 * angles) + rng.normal(0, NOISE, angles.shape)
    series: dl.Sequences = values.reshape(SERIES, LENGTH, 1).astype(np.float32)
    return series


def cut_chunks(series: dl.Sequences) -> list[tuple[dl.Sequences, dl.Sequences]]:
    """Consecutive chunks, each with the values one step later."""
    starts = range(0, LENGTH - CHUNK, CHUNK)
    return [(series[:, t : t + CHUNK], series[:, t + 1 : t + CHUNK + 1]) for t in starts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()

    dl.seed(0)
    stream = dl.StreamingModel(dl.LSTM(1, 32) >> dl.PerToken(dl.Dense(32, 1)))
    train, validation = cut_chunks(make_series(0)), cut_chunks(make_series(1))
    dl.fit(
        stream,
        lambda epoch: train,
        loss=dl.MSE,
        optimizer=dl.Adam(stream, lr=5e-3),
        epochs=options.epochs,
        validation=lambda epoch: validation,
    )

    # Read the past of new series, then feed each prediction back in.
    past, future = np.split(make_series(2), [LENGTH - HORIZON], axis=1)
    forecast = [stream(past)[:, -1:]]
    while len(forecast) < HORIZON:
        forecast.append(stream(forecast[-1]))
    print(f"Mean squared error over the next {HORIZON} steps, of which noise is {NOISE**2:.2f}:")
    print(f"  forecast: {np.mean((np.concatenate(forecast, 1) - future) ** 2):.3f}")
    print(f"  the last season, repeated: {np.mean((past[:, -HORIZON:] - future) ** 2):.3f}")


if __name__ == "__main__":
    main()
