import numpy as np
import pytest

from deeplayer import kernels
from deeplayer.kernels.sequences.scanning import empty, scan, zeros
from tests.kernels.support import agree, assert_close, normal, threads


def step(x, y, total, weight):
    doubled = kernels.elementwise(np.add, weight, weight)  # The same at every step.
    kernels.update(np.add, [total], kernels.matmul(x, doubled))
    kernels.assign(y, total)


@kernels.kernel
def running_totals(x, weight, room, reverse):
    y = empty((*x.shape[:2], weight.shape[1]), x.dtype)
    scan(step, [x, y], [zeros(y.shape[1:], x.dtype)], [weight], room, reverse)
    return y


@pytest.mark.parametrize("count", [1, 2, 8])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("steps", "batch", "size", "room"),
    [(5, 37, 7, 3000), (3, 1, 600, 1), (0, 2, 7, 1), (2, 0, 7, 1)],
    ids=["uneven blocks", "shared steps", "no steps", "no rows"],
)
def test_a_scan_carries_its_state_however_it_is_cut(rng, steps, batch, size, room, reverse, count):
    x, weight, way = normal(rng, steps, batch, size), normal(rng, size, size), -1 if reverse else 1
    with threads(count):
        result = agree(running_totals, x, weight, room, reverse)
    assert_close(result, (2 * x @ weight)[::way].cumsum(0)[::way])
