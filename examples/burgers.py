"""Solve Burgers' equation with a physics-informed network (Raissi et al., 2019).

    u_t + u u_x = nu u_xx,   u(0, x) = -sin(pi x),   u(t, -1) = u(t, 1) = 0

It trains on the equation's residual alone, and is checked against the Cole-Hopf solution.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import deeplayer as dl

VISCOSITY = 0.05


class Residual(dl.Derived[dl.Matrix, dl.Matrix]):
    """How far the network is from obeying the equation, at points (t, x)."""

    def __init__(self) -> None:
        hidden = dl.Many(dl.Dense(20, 20) >> dl.Tanh() for _ in range(3))
        self.network = dl.Dense(2, 20) >> dl.Tanh() >> hidden >> dl.Dense(20, 1)

    def solve(self, points: dl.Matrix) -> dl.Matrix:
        """This form meets the initial and boundary conditions, whatever the weights are."""
        t, x = points[:, :1], points[:, 1:]
        u: dl.Matrix = t * (1 - x * x) * self.network(points) - np.sin(np.pi * x)
        return u

    def forward(self, points: dl.Matrix) -> dl.Matrix:
        along_t, along_x = (np.broadcast_to(axis, points.shape) for axis in np.eye(2))
        u, u_t = dl.jvp(self.solve, points, along_t)
        u_x, u_xx = dl.jvp(lambda p: dl.jvp(self.solve, p, along_x)[1], points, along_x)
        residual: dl.Matrix = u_t + u * u_x - VISCOSITY * u_xx
        return residual


def compute_reference(points: dl.Matrix) -> dl.Matrix:
    """The Cole–Hopf integrals, by Gauss–Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(80)
    angles = np.pi * (points[:, 1:] - np.sqrt(4 * VISCOSITY * points[:, :1]) * nodes)
    density = weights * np.exp(-np.cos(angles) / (2 * np.pi * VISCOSITY))
    u: dl.Matrix = -(np.sin(angles) * density).sum(1, keepdims=True) / density.sum(1, keepdims=True)
    return u


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", type=Path, default=Path("build/burgers.png"))
    options = parser.parse_args()

    dl.seed(options.seed)
    model, points = Residual(), dl.generator().uniform((0, -1), (1, 1), (12_800, 2))
    optimizer = dl.Adam(model, lr=0.01, schedule=dl.CosineSchedule(50 * options.epochs))
    targets = np.zeros((len(points), 1))
    dl.fit(
        model,
        points,
        targets,
        loss=dl.MSE,
        optimizer=optimizer,
        epochs=options.epochs,
        batch_size=256,
        progress=False,
    )

    times, positions = np.linspace(0, 1, 5), np.linspace(-1, 1, 201)
    grid = np.stack(np.meshgrid(times, positions, indexing="ij"), -1).reshape(-1, 2)
    learned, expected = (f(grid).reshape(len(times), -1) for f in (model.solve, compute_reference))
    print(f"Relative L2 error: {np.linalg.norm(learned - expected) / np.linalg.norm(expected):.4f}")

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(
        title="The network, and the reference (dashed)", xlabel="x", ylabel="u"
    )
    axes.plot(positions, learned.T, label=[f"t = {t:g}" for t in times])
    axes.plot(positions, expected.T, "k--", linewidth=0.8)
    axes.legend()
    options.picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.picture, dpi=100)
    print(f"Saved the solution to {options.picture}")


if __name__ == "__main__":
    main()
