"""What an emulator cannot show about Arm: the quality of the tiles, and the memory order."""

import dataclasses
import re

import numpy as np
import pytest

from deeplayer.compiler.cpu import tiles
from deeplayer.compiler.cpu.llvm.code import Code
from deeplayer.compiler.cpu.llvm.value import FLOAT32
from deeplayer.compiler.cpu.routine import Routine
from tests.platforms.cross import MACHINES, emit_assembly, find_called_symbols

OPERANDS = [f"{name}_{step}" for name in "abc" for step in ("row", "column", "step0")]


def create_tile_routine(lanes):
    real = np.dtype(np.float32)
    routine = Routine(
        real, dict.fromkeys("abc", real), ("m", "n", "extent0", "panel_step", *OPERANDS)
    )
    routine.lanes = lanes
    routine.pointers = {k: dataclasses.replace(p, limits=None) for k, p in routine.pointers.items()}
    return routine


def find_inner_loop(write, settings, system):
    routine = create_tile_routine(4)
    write(routine, *settings)
    loops = re.finditer(
        r"^(\.?LBB\w+):\n((?:\t.*\n)+?)\tb\.\w+\t\1\n",
        emit_assembly(routine.text("f"), system),
        re.MULTILINE,
    )
    return max((loop[2] for loop in loops), key=lambda body: body.count("fmla"))


def count_spills(loop):
    """Accesses to the stack, by the stack pointer or below the frame pointer."""
    return len(re.findall(r"\[(sp\b|x29, #-)", loop))


@pytest.mark.parametrize("system", MACHINES)
@pytest.mark.parametrize(("rows", "columns"), tiles._OUTER_TILES["neon"])
def test_an_outer_tile_has_fused_multiply_adds_and_no_spills(rows, columns, system):
    loop = find_inner_loop(tiles._outer, (rows, columns, 0, 0, 1, None), system)
    assert (loop.count("fmla"), count_spills(loop)) == (rows * columns, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "columns"), tiles._INNER_TILES[32])
def test_an_inner_tile_has_fused_multiply_adds_and_no_spills(rows, columns):
    loop = find_inner_loop(tiles._inner, (rows, columns, 1), "linux")
    assert (loop.count("fmla"), count_spills(loop)) == (rows * columns, 0)


def test_the_check_finds_the_spills_of_an_oversized_tile():
    assert count_spills(find_inner_loop(tiles._outer, (6, 6, 0, 0, 1, None), "linux")) > 0


def test_the_check_finds_a_call_into_the_c_library():
    code = Code(1, FLOAT32)
    code.leave(code.value(0).derive(code.call("i64", "sched_yield")))
    assert find_called_symbols(emit_assembly(code.text("f"), "macos")) == {"_sched_yield"}
