"""Comparing the GPU with the CPU."""

import numpy as np

import deeplayer as dl
from deeplayer import kernels
from deeplayer.backend.devices import is_array, on_gpu, to_host
from deeplayer.compiler.ir.structure import flatten_tree, map_arrays
from tests.kernels.support import assert_close


def on_device(value):
    """Like `dl.to_device`, but each array keeps its strides, with NaN in any gaps."""

    def moved(array):
        if not array.size or min(array.strides, default=0) < 0:
            return dl.to_device(array, "cuda")
        low, high = np.lib.array_utils.byte_bounds(array)
        memory = np.full(high - low, 0xFF, np.uint8)
        np.ndarray(array.shape, array.dtype, memory, 0, array.strides)[...] = array
        there = dl.to_device(memory, "cuda")
        return dl.array_module(there).ndarray(array.shape, array.dtype, there.data, array.strides)

    return map_arrays(moved, value)


def assert_same(ours, theirs, slack=1):
    """`ours` is on the GPU, and is `theirs` but for rounding."""
    assert all(on_gpu(leaf) for leaf in flatten_tree(ours)[0] if is_array(leaf))
    ours, theirs = (dl.flatten(dl.map_leaves(_exact, x))[0] for x in (to_host(ours), theirs))
    assert [getattr(x, "dtype", None) for x in ours] == [getattr(x, "dtype", None) for x in theirs]
    assert_close(ours, theirs, slack)


def _exact(leaf):
    if isinstance(leaf, dl.Ragged):
        return leaf.values, leaf.lengths
    return leaf.dense() if isinstance(leaf, dl.SparseRows) else leaf


def agree(function, *arguments, slack=1, **options):
    """The GPU's kernels, and the references on CuPy, give what the references give on NumPy."""
    there, named = on_device((arguments, options))
    dl.seed(1)
    with kernels.reference():
        expected = function(*arguments, **options)
        dl.seed(1)
        assert_same(function(*there, **named), expected, slack)
    dl.seed(1)
    assert_same(function(*there, **named), expected, slack)
    for now, then in zip(flatten_tree(there)[0], flatten_tree(arguments)[0], strict=True):
        if is_array(now):
            np.testing.assert_array_equal(to_host(now), then)


def assert_same_state(ours, theirs, slack=10):
    assert_same(dl.state(ours), dl.state(theirs), slack)


class Gain(dl.Layer):
    """A user's layer, with a plain array, that runs on both devices."""

    def __init__(self, size):
        self.gain = np.linspace(0.5, 1.5, size, dtype=np.float32)

    def inspectable_apply(self, x):
        xp = dl.array_module(x)
        return xp.sin(x) * self.gain, xp.cos(x)

    def adjustment(self, x, slope, gradient):
        xp = dl.array_module(x)
        return {"gain": (gradient * xp.sin(x)).sum(axis=0)}, gradient * self.gain * slope

    def move(self, adjustment):
        self.gain += adjustment["gain"]
