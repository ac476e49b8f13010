"""Layers as a user writes them in a `Derived`: plain NumPy, and no kernels.

Each `forward` runs on deeplayer and on JAX, so both sides time the same function.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

type Shape = tuple[int, ...]

STEP_COUNT = 20  # of a recurrence or an integration


class Library(NamedTuple):
    """`numpy` with `dl.jvp` and `dl.scan`, or JAX's counterparts."""

    np: Any
    jvp: Callable[..., Any]
    scan: Callable[..., Any]


class Cell(NamedTuple):
    """`forward(library, layers, weights, x)`, with the sizes of its `Dense` layers and its weights.

    `pass_count` says how many times each layer is applied to a row, for the dense floor.
    """

    forward: Callable[[Library, Sequence[Any], Sequence[Any], Any], Any]
    layer_sizes: Sequence[tuple[int, int]]
    weight_shapes: Sequence[Shape] = ()
    pass_count: int = 1


def _apply_perceptron(np: Any, layers: Sequence[Any], x: Any) -> Any:
    for layer in layers[:-1]:
        x = np.tanh(layer(x))
    return layers[-1](x)


def _apply_gated(library: Library, layers: Any, weights: Any, x: Any) -> Any:
    np, (up, gate, down), [gain] = library.np, layers, weights
    n = x * gain / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    return x + down(up(n) / (1 + np.exp(-gate(n))))


def _compute_burgers_residual(library: Library, layers: Any, weights: Any, points: Any) -> Any:
    np, jvp, _ = library
    along_t, along_x = (np.broadcast_to(a, points.shape) for a in np.eye(2, dtype=points.dtype))

    def solution(points: Any) -> Any:
        return _apply_perceptron(np, layers, points)

    u, u_t = jvp(solution, points, along_t)
    u_x, u_xx = jvp(lambda p: jvp(solution, p, along_x)[1], points, along_x)
    return u_t + u * u_x - 0.01 * u_xx


def _integrate(library: Library, layers: Any, weights: Any, x: Any) -> Any:
    size = 1 / STEP_COUNT

    def step(y: Any, _: None) -> tuple[Any, None]:
        k1 = _apply_perceptron(library.np, layers, y)
        k2 = _apply_perceptron(library.np, layers, y + size / 2 * k1)
        k3 = _apply_perceptron(library.np, layers, y + size / 2 * k2)
        k4 = _apply_perceptron(library.np, layers, y + size * k3)
        return y + size / 6 * (k1 + 2 * k2 + 2 * k3 + k4), None

    return library.scan(step, x, None, length=STEP_COUNT)[0]


def _recur(library: Library, layers: Any, weights: Any, x: Any) -> Any:
    np, (recurrent, output), [inputs] = library.np, layers, weights

    def step(hidden: Any, share: Any) -> tuple[Any, Any]:
        gate, candidate = np.split(share + recurrent(hidden), 2, axis=1)
        keep = 1 / (1 + np.exp(-gate))
        hidden = keep * hidden + (1 - keep) * np.tanh(candidate)
        return hidden, hidden

    shares = np.einsum("bi,toi->tbo", x, inputs)
    start = np.zeros((len(x), inputs.shape[1] // 2), x.dtype)
    return x + output(library.scan(step, start, shares)[1].mean(0))


def _attend(library: Library, layers: Any, weights: Any, x: Any) -> Any:
    np, [output], (keys, values) = library.np, layers, weights
    scores = np.einsum("bi,hki->bhk", x, keys)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = np.einsum("bhk,hvk->bhv", shares / shares.sum(-1, keepdims=True), values)
    return x + output(mixed.reshape(len(x), -1))


def _mix_experts(library: Library, layers: Any, weights: Any, x: Any) -> Any:
    np, [router], (first, second) = library.np, layers, weights
    shares = np.exp(np.tanh(router(x)))
    hidden = np.maximum(np.einsum("bi,ehi->beh", x, first), 0)
    return x + np.einsum("beh,eih,be->bi", hidden, second, shares / shares.sum(1, keepdims=True))


def _couple(library: Library, layers: Any, weights: Any, x: Any) -> Any:
    np, half = library.np, x.shape[1] // 2
    scale, shift = np.split(_apply_perceptron(np, layers, x[:, half:]), 2, axis=1)
    return np.concatenate([x[:, half:], x[:, :half] * np.exp(np.tanh(scale)) + shift], axis=1)


def _apply_snake(library: Library, layers: Any, weights: Any, x: Any) -> Any:
    np, (first, second), [frequency] = library.np, layers, weights
    h = first((x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5))
    return x + second(h + np.sin(np.exp(frequency) * h) ** 2)


# From the width of the input, which is also that of the result unless noted, and an inner size.
CELLS: dict[str, Callable[[int, int], Cell]] = {
    "gated": lambda n, h: Cell(_apply_gated, [(n, h), (n, h), (h, n)], [(n,)]),
    "ode": lambda n, h: Cell(_integrate, [*pairwise([n, h, h, n])], (), 4 * STEP_COUNT),
    "recurrent": lambda n, h: Cell(
        _recur, [(h, 2 * h), (h, n)], [(STEP_COUNT, 2 * h, n)], STEP_COUNT
    ),
    "attention": lambda n, h: Cell(_attend, [(4 * 8, n)], [(4, h, n), (4, 8, h)]),
    "experts": lambda n, h: Cell(_mix_experts, [(n, 4)], [(4, h, n), (4, n, h)]),
    "coupling": lambda n, h: Cell(_couple, [(n - n // 2, h), (h, n // 2 * 2)]),
    "snake": lambda n, h: Cell(_apply_snake, [(n, h), (h, n)], [(h,)]),
    # From a point (t, x) to one number.
    "burgers": lambda n, h: Cell(_compute_burgers_residual, [*pairwise([n, *[h] * 4, 1])], (), 4),
}
