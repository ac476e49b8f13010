"""Find a spring's stiffness and damping from where it ends up, through a simulation of it.

One time step is a layer from `State` to `State`, and `Repeat` makes it a simulation. The states and
the adjustment are plain dataclasses: the library adds, scales and optimizes them field by field.
"""

from dataclasses import dataclass

import numpy as np

import deeplayer as dl
from deeplayer.testing import check_layer

TIME_STEP = 0.02
STEPS = 50


@dataclass
class State:
    position: dl.Array
    velocity: dl.Array


@dataclass
class Constants:
    stiffness: float
    damping: float


class Spring(dl.Layer[State, State, Constants, None]):
    """One semi-implicit Euler step of x″ = −stiffness · x − damping · x′."""

    def __init__(self, constants: Constants) -> None:
        self.constants = constants

    def inspectable_apply(self, x: State) -> tuple[State, None]:
        force = -self.constants.stiffness * x.position - self.constants.damping * x.velocity
        velocity = x.velocity + TIME_STEP * force
        return State(x.position + TIME_STEP * velocity, velocity), None

    def adjustment(self, x: State, aux: None, gradient: State) -> tuple[Constants, State]:
        velocity = gradient.velocity + TIME_STEP * gradient.position
        force = TIME_STEP * velocity
        constants = Constants(-float(force @ x.position), -float(force @ x.velocity))
        return constants, State(
            gradient.position - self.constants.stiffness * force,
            velocity - self.constants.damping * force,
        )

    def move(self, adjustment: Constants) -> None:
        self.constants = dl.moved(self.constants, adjustment)


class Distance(dl.Loss[State]):
    """The mean squared distance from `target` in phase space."""

    def __init__(self, target: State) -> None:
        self.target = target

    def inspectable_apply(self, x: State) -> tuple[float, State]:
        error = dl.add(x, dl.scale(self.target, -1))
        loss = float(np.mean(error.position**2 + error.velocity**2))
        return loss, dl.scale(error, 2 / len(error.position))


def main() -> Constants:
    generator = np.random.default_rng(0)
    start = State(generator.normal(size=32), generator.normal(size=32))
    loss = Distance(dl.Repeat(Spring(Constants(stiffness=4.0, damping=0.5)), STEPS)(start))

    spring = Spring(Constants(stiffness=1.0, damping=0.0))
    check_layer(spring, start)
    simulation = dl.Repeat(spring, STEPS)
    optimizer = dl.Adam(simulation, lr=0.1)
    for step in range(201):
        end, aux = simulation.inspectable_apply(start)
        value, derivative = loss.inspectable_apply(end)
        optimizer.step(simulation.parameter_adjustment(start, aux, derivative))
        if step % 40 == 0:
            found = spring.constants
            print(f"loss {value:.6f}  stiffness {found.stiffness:.3f}  damping {found.damping:.3f}")
    return spring.constants


if __name__ == "__main__":
    main()
