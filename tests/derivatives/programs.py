"""A Hypothesis generator of NumPy programs, which also run on `jax.numpy`.

A program is a list of statements. Each computes one more array from the earlier ones.
"""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

# Each is smooth, or has a kink at which a central difference gives the derivative's convention.
UNARY = [
    "xp.tanh(a)", "xp.sin(a)", "xp.cos(a)", "xp.exp(-a * a)", "xp.log1p(a * a)", "-a", "a ** 2",
    "xp.sqrt(a * a + 1)", "1 / (1 + xp.exp(-a))", "xp.arctan(a)", "xp.logaddexp(a, 0.5)", "abs(a)",
    "xp.maximum(a, 0)", "xp.clip(a, -0.5, 1)", "2.0 ** xp.tanh(a)", "xp.arcsinh(a)", "a / 3 - 1",
    "xp.where(a > 0.3, xp.log(a), a)", "xp.where(abs(a) > 0.3, 1 / a, 0)", "(a > 0.3) * a",
    "xp.where(a > 0.3, a * xp.log(a), 0)", "xp.flip(a)", "a.T", "a.reshape(-1)", "a[..., None]",
]  # fmt: skip
BINARY = [
    "a + b", "a - b", "a * b", "a / (1 + b * b)", "xp.hypot(a, b * b + 1)", "xp.logaddexp(a, b)",
    "xp.where(a > b + 0.3, a, 2 * b)", "xp.stack(xp.broadcast_arrays(a, b), -1)",
]  # fmt: skip
REDUCTIONS = ["sum", "mean", "prod", "var", "max", "min"]
ALONG_AXIS = [
    "xp.cumsum(a, {axis})", "xp.flip(a, {axis})", "xp.roll(a, {n}, {axis})",
    "xp.repeat(a, {n}, {axis})", "xp.concatenate([a, a * a], {axis})", "xp.moveaxis(a, {axis}, 0)",
    "xp.array_split(a, 2, {axis})[1]", "xp.tensordot(a, a, ({axis}, {axis}))", "xp.tile(a, {n})",
    "xp.pad(a, (1, {n}))", "xp.diff(a, axis={axis})", "xp.cumprod(xp.tanh(a), {axis})",
]  # fmt: skip
ON_MATRICES = [
    "a @ a.mT", "xp.tril(a, {n} - 1)", "xp.triu(a)", "xp.diagonal(a, {n} - 1)", "xp.trace(a)",
    "xp.einsum('...ij,...kj->...ki', a, xp.sin(a))", "xp.einsum('...ij,...ij->...i', a, a)",
]  # fmt: skip
MAX_ELEMENTS = 400


class Program(NamedTuple):
    """`statements` are (expression, index of a, index of b). The inputs come first."""

    inputs: tuple[np.ndarray, ...]
    statements: tuple[tuple[str, int, int], ...]

    def make_function(self, xp=np):
        functions = [(eval(f"lambda xp, a, b: {e}"), i, j) for e, i, j in self.statements]

        def run(inputs):
            arrays = list(inputs)
            for function, i, j in functions:
                arrays.append(function(xp, arrays[i], arrays[j]))
            return arrays[-1]

        return run


@st.composite
def draw_index(draw, shape):
    parts = []
    for size in shape[: draw(st.integers(1, len(shape)))]:
        bound = st.none() | st.integers(-size - 1, size + 1)
        slices = st.tuples(bound, bound, st.sampled_from([None, 2, -1, -2]))
        choices = [slices.map(lambda bounds: "{}:{}:{}".format(*bounds)), st.just("None, :")]
        if size:
            element = st.integers(-size, size - 1)
            lists = st.lists(element, min_size=2, max_size=2).map("xp.array({})".format)
            choices += [element.map(str), lists]
        parts.append(draw(st.one_of(choices)))
    return f"a[{', '.join(parts)}]"


@st.composite
def draw_expression(draw, a, b):
    choices = [st.sampled_from(UNARY)]
    if all(m == n or 1 in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False)):
        choices.append(st.sampled_from(BINARY))
    if a.ndim:
        axis, n = draw(st.integers(-a.ndim, a.ndim - 1)), draw(st.integers(0, 2))
        templates = ALONG_AXIS + ON_MATRICES * (a.ndim > 1)
        names = REDUCTIONS if a.size else ["sum", "prod"]
        options = f"{draw(st.sampled_from([axis, None]))}, keepdims={draw(st.booleans())}"
        choices += [
            st.sampled_from([template.format(axis=axis, n=n) for template in templates]),
            st.sampled_from([f"xp.{name}(a, {options})" for name in names]),
            draw_index(a.shape),
        ]
    return draw(st.one_of(choices))


@st.composite
def draw_program(draw, has_ties=True, max_statements=6):
    """With `has_ties`, the inputs hold zeros and equal values."""
    shape = draw(st.lists(st.sampled_from([2, 3, 5, 1, 4, 0]), min_size=1, max_size=3))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    shapes = shape, shape[draw(st.integers(0, len(shape))) :]
    inputs = [rng.integers(-4, 5, s) / 2 if has_ties else rng.normal(size=s) for s in shapes]
    arrays, statements = [np.asarray(x) for x in inputs], []
    if draw(st.booleans()):
        arrays[0] = arrays[0][::-1]
    for _ in range(draw(st.integers(1, max_statements))):
        i, j = len(arrays) - 1 if statements else 0, draw(st.integers(0, len(arrays) - 1))
        expression = draw(draw_expression(arrays[i], arrays[j]))
        with np.errstate(all="ignore"):
            result = np.asarray(eval(expression, {"xp": np, "a": arrays[i], "b": arrays[j]}))
        if result.size <= MAX_ELEMENTS and result.ndim <= 5 and np.all(abs(result) < 1e4):
            arrays.append(result)
            statements.append((expression, i, j))
    return Program(tuple(arrays[:2]), tuple(statements))
