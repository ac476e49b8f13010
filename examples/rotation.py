"""A layer whose `move` keeps it a rotation, whatever the optimizer asks for.

Its weights are a 3 × 3 matrix, but its adjustment is three numbers: a small turn about each axis.
"""

import numpy as np

import deeplayer as dl
from deeplayer.testing import check_layer


def rotation_about(turn: dl.Array) -> dl.Array:
    """The rotation by the angle |turn| about the axis `turn`, by Rodrigues' formula."""
    cross = np.cross(np.eye(3), turn)  # cross @ v is turn × v
    half_turns = np.linalg.norm(turn) / np.pi
    first, second = np.sinc(half_turns), np.sinc(half_turns / 2) ** 2 / 2
    return np.asarray(np.eye(3) + first * cross + second * cross @ cross)


class Rotation(dl.Layer[dl.Matrix, dl.Matrix, dl.Array, dl.Matrix]):
    """Rotates each row of a (batch, 3) matrix."""

    def __init__(self) -> None:
        self.matrix: dl.Array = np.eye(3)

    def inspectable_apply(self, x: dl.Matrix) -> tuple[dl.Matrix, dl.Matrix]:
        y = x @ self.matrix.T
        return y, y

    def adjustment(
        self, x: dl.Matrix, aux: dl.Matrix, gradient: dl.Matrix
    ) -> tuple[dl.Array, dl.Matrix]:
        # A small turn t moves each result y by t × y, so its gradient is the torque, y × gradient.
        return np.cross(aux, gradient).sum(axis=0), gradient @ self.matrix

    def move(self, adjustment: dl.Array) -> None:
        self.matrix = rotation_about(adjustment) @ self.matrix


def main() -> tuple[dl.Array, dl.Array]:
    dl.seed(0)
    generator = np.random.default_rng(0)
    truth = rotation_about(np.array([0.9, -1.2, 0.4]))
    points = generator.normal(size=(512, 3))
    noisy = points @ truth.T + 0.05 * generator.normal(size=points.shape)

    model = Rotation()
    check_layer(model, points[:4])
    optimizer = dl.Adam(model, lr=0.05)
    dl.fit(model, points, noisy, loss=dl.MSE, optimizer=optimizer, epochs=20, batch_size=64)
    error = np.abs(model.matrix - truth).max()
    drift = np.abs(model.matrix @ model.matrix.T - np.eye(3)).max()
    print(f"largest error in R: {error:.4f}; in R @ R.T = I: {drift:.1e}")
    return model.matrix, truth


if __name__ == "__main__":
    main()
