"""The smallest layer: one number, which learns to triple its input."""

import deeplayer as dl
from deeplayer.testing import check_layer, check_loss


class Scale(dl.Layer[float, float, float, None]):  # Input, Output, Adjustment, AuxiliaryData
    """y = factor · x"""

    def __init__(self, factor: float = 1.0) -> None:
        self.factor = factor

    def inspectable_apply(self, x: float) -> tuple[float, None]:
        return self.factor * x, None

    def adjustment(self, x: float, aux: None, gradient: float) -> tuple[float, float]:
        return gradient * x, gradient * self.factor

    def move(self, adjustment: float) -> None:
        self.factor += adjustment


class SquaredError(dl.Loss[float]):
    """(x − target)², with its derivative as the auxiliary data."""

    def __init__(self, target: float) -> None:
        self.target = target

    def inspectable_apply(self, x: float) -> tuple[float, float]:
        return (x - self.target) ** 2, 2 * (x - self.target)


def main() -> Scale:
    model = Scale()
    check_layer(model, 2.0)
    check_loss(SquaredError(6.0), 2.0)
    for step in range(30):
        loss = model.learn(2.0, SquaredError(6.0), lr=0.05)
        if step % 5 == 0:
            print(f"step {step:2}  loss {loss:9.6f}  {model}")
    return model


if __name__ == "__main__":
    main()
