"""`allow_bfloat16` on the CPU. A processor without the instruction runs an emulation of it."""

import numpy as np
import pytest

import deeplayer as dl
from deeplayer import kernels
from deeplayer.compiler.cpu import tiles
from deeplayer.compiler.cpu.llvm.target import Target, target
from tests.kernels.support import assert_close, laid_out, normal, threads
from tests.kernels.test_convolutions import Case
from tests.platforms.cross import emit_assembly
from tests.platforms.test_arm import create_tile_routine


def emulate_dot_pairs(total, a, b):
    a, b = a.view(np.uint32), b.view(np.uint32)
    total += (a >> 16 << 16).view(np.float32) * (b >> 16 << 16).view(np.float32)
    return total + (a << 16).view(np.float32) * (b << 16).view(np.float32)


@pytest.fixture
def allowed(monkeypatch):
    if not target().has_bfloat16:
        monkeypatch.setattr(Target, "has_bfloat16", True)
        monkeypatch.setattr(tiles, "dot_pairs", emulate_dot_pairs)
    dl.allow_bfloat16()
    yield
    dl.allow_bfloat16(False)


def round_to_bfloat16(x):
    mantissa, exponent = np.frexp(x)
    return np.ldexp(np.rint(mantissa * 256) / 256, exponent)


def assert_rounds_its_operands(function, a, b):
    with kernels.reference():
        expected = function(round_to_bfloat16(a), round_to_bfloat16(b))
        exact = function(a, b)
    assert np.abs(expected - exact).max() > 1e-4 * np.abs(exact).max()
    assert_close(function(a, b), expected)


@pytest.mark.parametrize(
    ("left", "right", "layout", "thread_count"),
    [
        ((70, 64), (64, 90), "C", 1),
        ((2, 99, 33), (33, 101), "F", 5),
        ((60, 1801), (1801, 70), "strided", 64),
    ],
)
def test_a_product_rounds_its_operands_and_sums_in_float32(
    allowed, rng, left, right, layout, thread_count
):
    a, b = (laid_out(normal(rng, *shape, dtype=np.float32), layout, rng) for shape in (left, right))
    with threads(thread_count):
        assert_rounds_its_operands(kernels.matmul, a, b)


def test_each_pass_of_a_convolution_rounds_its_operands(allowed, rng):
    case = Case((17, 33, 9, 8), 40, (3, 4), (2, 1), (1, 0), (2, 1))
    x, weight, bias, gradient = (normal(rng, *shape, dtype=np.float32) for shape in case.shapes)
    assert_rounds_its_operands(lambda x, w: case.passes(x, w, bias, gradient)[0], x, weight)
    assert_rounds_its_operands(lambda g, w: case.passes(x, w, bias, g)[1], gradient, weight)
    assert_rounds_its_operands(lambda g, x: case.passes(x, weight, bias, g)[2], gradient, x)


def test_values_that_are_not_finite_stay_so(allowed):
    a, b = np.ones((2, 70, 70), np.float32)
    a[0, 0], a[1, 69] = np.uint32(0x7FFFFFFF).view(np.float32), -np.inf
    np.testing.assert_equal(kernels.matmul(a, b)[:3, 0], [np.nan, -np.inf, 70])


def test_float64_and_other_processors_are_unchanged(allowed, monkeypatch, rng):
    a, b = normal(rng, 2, 70, 70)
    assert_close(kernels.matmul(a, b), a @ b)
    monkeypatch.setattr(Target, "has_bfloat16", False)
    assert_close(kernels.matmul(a.astype(np.float32), b.astype(np.float32)), a @ b)


@pytest.mark.parametrize(
    ("triple", "cpu", "lanes", "mnemonic"),
    [
        ("x86_64-linux-gnu", "znver4", 16, "vdpbf16ps"),
        ("aarch64-linux-gnu", "neoverse-v1", 4, "bfdot"),
    ],
)
def test_the_tile_compiles_to_the_instruction(triple, cpu, lanes, mnemonic):
    routine = create_tile_routine(lanes)
    tiles._outer(routine, 4, 4, 0, 0, 1, None, has_pairs=True)
    assert emit_assembly(routine.text("f"), (triple, cpu)).count(mnemonic) == 16
