"""Balance a pole on a cart by the policy gradient (Williams, 1992).

The cart and the pole are those of Barto, Sutton and Anderson (1983).
"""

import argparse
from typing import Any

import numpy as np

import deeplayer as dl

EPISODE_COUNT, STEP_LIMIT, DISCOUNT = 32, 200, 0.98


def advance_carts(states: dl.Array, actions: dl.Array) -> dl.Array:
    """0.02 s later. A state is the position, the speed, the pole's angle and its angular speed."""
    _, speed, angle, spin = states.T
    push = (np.where(actions, 10, -10) + 0.05 * spin**2 * np.sin(angle)) / 1.1
    torque = (9.8 * np.sin(angle) - push * np.cos(angle)) / (2 / 3 - np.cos(angle) ** 2 / 22)
    rates = [speed, push - torque * np.cos(angle) / 22, spin, torque]
    advanced: dl.Array = states + 0.02 * np.stack(rates, 1)
    return advanced


def run_episodes(policy: dl.Layer) -> list[dl.Array]:
    """The states, the actions, and whether the pole was still up, each as (step, episode, ...)."""
    random, records = dl.generator(), []
    states = random.uniform(-0.05, 0.05, (EPISODE_COUNT, 4))
    is_up = np.ones(EPISODE_COUNT, bool)
    for _ in range(STEP_LIMIT):
        actions = (policy(states) + random.gumbel(size=(EPISODE_COUNT, 2))).argmax(1)
        records.append((states, actions, is_up))
        states = np.where(is_up[:, None], advance_carts(states, actions), states)
        is_up = is_up & (abs(states[:, 0]) < 2.4) & (abs(states[:, 2]) < 0.21)
    return [np.stack(part) for part in zip(*records, strict=True)]


@dl.objective
def policy_loss(log_probabilities: Any, target: Any) -> Any:
    actions, advantages = target
    chosen = np.take_along_axis(log_probabilities, actions[..., None], -1)[..., 0]
    return -(advantages * chosen).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    dl.seed(options.seed)
    policy = dl.Dense(4, 32) >> dl.Tanh() >> dl.Dense(32, 2) >> dl.LogSoftmax()
    step = dl.TrainingStep(policy, policy_loss, dl.Adam(policy, lr=0.02))
    for update in range(options.updates + 1):
        states, actions, is_up = run_episodes(policy)
        if update % 10 == 0:
            print(f"update {update}: up for {is_up.sum(0).mean():.1f} of {STEP_LIMIT} steps")
        steps_left = is_up[::-1].cumsum(0)[::-1]
        returns = 1 - DISCOUNT**steps_left
        running_count = is_up.sum(1, keepdims=True).clip(1)
        baseline = returns.sum(1, keepdims=True) / running_count
        step(states, (actions, is_up * (returns - baseline)))


if __name__ == "__main__":
    main()
