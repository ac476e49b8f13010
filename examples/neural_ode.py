"""Learn a damped pendulum's vector field from short trajectories, with a neural ODE (Chen et al.,
2018), and follow it for eight times as long as it was trained on."""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import deeplayer as dl

STEP_SIZE, STEP_COUNT = 0.1, 20


def integrate(field: Callable[[dl.Matrix], dl.Matrix], start: dl.Matrix, count: int) -> dl.Array:
    """The classical Runge–Kutta method, from (batch, 2) to (batch, count, 2)."""

    def step(y: dl.Matrix, _: None) -> tuple[dl.Matrix, dl.Matrix]:
        k1 = field(y)
        k2 = field(y + STEP_SIZE / 2 * k1)
        k3 = field(y + STEP_SIZE / 2 * k2)
        k4 = field(y + STEP_SIZE * k3)
        y = y + STEP_SIZE / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y, y

    states: dl.Array = dl.scan(step, start, length=count)[1]
    return states.swapaxes(0, 1)


def swing(y: dl.Matrix) -> dl.Matrix:
    """The true field, of the angle and the angular velocity."""
    angle, velocity = y.T
    field: dl.Matrix = np.stack([velocity, -np.sin(angle) - 0.2 * velocity], axis=1)
    return field


class NeuralODE(dl.Derived[dl.Matrix, dl.Array]):
    def __init__(self) -> None:
        self.field = (
            dl.Dense(2, 32) >> dl.Tanh() >> dl.Dense(32, 32) >> dl.Tanh() >> dl.Dense(32, 2)
        )

    def forward(self, start: dl.Matrix) -> dl.Array:
        return integrate(self.field, start, STEP_COUNT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", type=Path, default=Path("build/neural_ode.png"))
    options = parser.parse_args()

    dl.seed(options.seed)
    model, starts = NeuralODE(), dl.generator().uniform(-2.5, 2.5, (1024, 2))
    optimizer = dl.Adam(model, lr=0.01, schedule=dl.CosineSchedule(32 * options.epochs))
    targets = integrate(swing, starts, STEP_COUNT)
    dl.fit(
        model,
        starts,
        targets,
        loss=dl.MSE,
        optimizer=optimizer,
        epochs=options.epochs,
        batch_size=32,
        progress=False,
    )

    unseen = np.array([[2.0, 0.0], [-1.0, 1.5]], np.float32)
    learned, expected = (integrate(field, unseen, 8 * STEP_COUNT) for field in (model.field, swing))
    print(f"Root mean squared error: {np.sqrt(np.mean((learned - expected) ** 2)):.4f}")

    figure = Figure(figsize=(6, 5), layout="constrained")
    title = "Learned trajectories, and the true ones (dashed)"
    axes = figure.add_subplot(title=title, xlabel="Angle", ylabel="Angular velocity")
    axes.plot(*learned.T)
    axes.plot(*expected.T, "k--", linewidth=0.8)
    options.picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.picture, dpi=100)
    print(f"Saved the trajectories to {options.picture}")


if __name__ == "__main__":
    main()
