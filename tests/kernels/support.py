"""What the tests of kernels, layers, losses and optimizers share."""

import contextlib
import os
import subprocess
import sys
import textwrap

import numpy as np
from hypothesis import strategies as st

import deeplayer as dl
from deeplayer import kernels

LAYOUTS = ("C", "F", "strided", "permuted", "broadcast", "reversed")
FLOATS = (np.float32, np.float64)

floats = st.sampled_from(FLOATS)
generators = st.integers(0, 2**32).map(np.random.default_rng)
# Around the widths of a vector, where loops have their edges.
sizes = st.sampled_from([3, 1, 2, 5, 7, 8, 16, 17, 33, 70, 0])


def shapes(least=0, most=3):
    return st.lists(sizes, min_size=least, max_size=most).map(tuple)


def laid_out(values, layout, rng):
    """`values` in another layout, with NaN in any gaps. A broadcast repeats one slice of them."""
    if not values.ndim or layout == "C":
        return values
    if layout == "F":
        return np.asfortranarray(values)
    if layout == "permuted":
        order = rng.permutation(values.ndim)
        return values.transpose(order).copy().transpose(np.argsort(order))
    axis = int(rng.integers(values.ndim))
    before = (slice(None),) * axis
    if layout == "broadcast":
        return np.broadcast_to(values[*before, :1], values.shape)
    if layout == "reversed":
        return np.flip(np.flip(values, axis).copy(), axis)
    room = [2 * size + 1 if index == axis else size for index, size in enumerate(values.shape)]
    view = np.full(room, np.nan, values.dtype)[*before, 1::2]
    view[...] = values
    return view


@st.composite
def arrays(draw, shape, dtype, layouts=LAYOUTS):
    rng = draw(generators)
    return laid_out(normal(rng, *shape, dtype=dtype), draw(st.sampled_from(layouts)), rng)


def normal(rng, *shape, dtype=np.float64):
    return np.asarray(rng.standard_normal(shape), dtype)


def assert_close(actual, expected, slack=1):
    """Equal trees, but for rounding. A sum's error follows its terms, not its own size."""
    actual, expected = dl.flatten(actual)[0], dl.flatten(expected)[0]
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert ours.shape == theirs.shape
        tolerance = slack * (1e-5 if ours.dtype == np.float32 else 1e-12)
        size = np.abs(theirs, where=np.isfinite(theirs), out=np.zeros(theirs.shape)).max(initial=1)
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance * size)


def agree(function, *arguments, **options):
    """The tuned result, which must be the reference's, and leave the arguments as they were."""
    inputs = [x for x in dl.flatten((arguments, options))[0] if isinstance(x, np.ndarray)]
    before = [x.copy() for x in inputs]
    tuned = function(*arguments, **options)
    with kernels.reference():
        plain = function(*arguments, **options)
    assert_close(tuned, plain)
    for ours, theirs in zip(dl.flatten(tuned)[0], dl.flatten(plain)[0], strict=True):
        assert np.asarray(ours).dtype == np.asarray(theirs).dtype
    for now, then in zip(inputs, before, strict=True):
        np.testing.assert_array_equal(now, then)
    return tuned


def assert_gradient(function, x, transposed, rng, step=1e-6):
    """⟨J v, w⟩ = ⟨v, Jᵀ w⟩, with J v from central differences, exact if `function` is linear."""
    v = normal(rng, *x.shape)
    forward = (np.asarray(function(x + step * v)) - function(x - step * v)) / (2 * step)
    w = normal(rng, *forward.shape)
    backward = transposed(w)
    assert backward.shape == x.shape
    size = 1 + np.abs(forward * w).sum()
    assert abs(np.vdot(forward, w) - np.vdot(v, backward)) <= size * 1e-13 / step


def torch_gradients(function, inputs, gradient):
    """PyTorch's result of `function(*inputs)`, and its gradient for each input."""
    import torch

    tensors = [torch.tensor(np.array(x), requires_grad=True) for x in inputs]
    result = function(*tensors)
    gradients = torch.autograd.grad(result, tensors, torch.tensor(np.array(gradient)))
    return result.detach().numpy(), [part.numpy() for part in gradients]


@contextlib.contextmanager
def threads(count):
    before = dl.get_num_threads()
    dl.set_num_threads(count)
    try:
        yield
    finally:
        dl.set_num_threads(before)


def run_python(program, **environment):
    """What a program prints, in a process of its own, which must succeed."""
    finished = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()
