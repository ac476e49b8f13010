"""One operation, as each side runs it, and the data that both get."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import deeplayer as dl

type Shape = tuple[int, ...]
type Action = Callable[[], Any]

# Each table of sizes is small, large, odd.
MATRICES = (32, 64), (1024, 1024), (50, 301)
IMAGES = (8, 8, 8, 8), (32, 32, 32, 32), (5, 7, 19, 23)
# Rows, inner size and columns.
PRODUCTS = (32, 32, 32), (512, 512, 512), (50, 301, 77)


class Data:
    """The same float32 numbers in every process."""

    def __init__(self, size: int, channels_last: bool = False) -> None:
        self.size, self.channels_last = size, channels_last
        self.random = np.random.default_rng(0)

    def normal(self, *shape: int) -> Any:
        values = self.random.standard_normal(shape, np.float32)
        if self.channels_last and len(shape) == 4:
            return values.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
        return values

    def several(self, count: int, shapes: Sequence[Shape] = MATRICES) -> list[Any]:
        return [self.normal(*shapes[self.size]) for _ in range(count)]

    def fractions(self, *shape: int) -> Any:
        return self.random.uniform(0.1, 1, shape).astype(np.float32)


@dataclass(frozen=True)
class Case:
    """Each side does its setting up, and returns the action to time. The actions must give the
    same numbers, unless they are `random`. Of PyTorch's several ways, the fastest counts."""

    name: str
    ours: Callable[[Data], Action]
    theirs: Sequence[Callable[[Data], Action]]
    random: bool = False


def tensors(tree: Any) -> Any:
    """A copy of the arrays in PyTorch's own aligned memory, in the same layouts."""
    if isinstance(tree, tuple | list):
        return type(tree)(map(tensors, tree))
    return torch.from_numpy(tree).clone() if isinstance(tree, np.ndarray) else tree


def sample(result: Any) -> Any:
    """Evenly spaced values from each array of a result."""
    leaves = [leaf for leaf in dl.flatten(result)[0] if hasattr(leaf, "shape")]
    flat = [np.ravel(x.detach().to_dense() if torch.is_tensor(x) else x) for x in leaves]
    samples = [x[np.linspace(0, x.size - 1, 97).astype(int)] for x in flat]
    return np.concatenate(samples)
