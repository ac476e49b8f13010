"""A traced formula has the types, and the values, that its printers give."""

import itertools

import numpy as np
import pytest

from deeplayer import BMLSError
from deeplayer.compiler.cpu.llvm.code import Code
from deeplayer.compiler.cpu.llvm.value import Value
from deeplayer.compiler.cuda.scalar import Scalar
from deeplayer.compiler.ir.formula import trace_formula
from deeplayer.compiler.ir.scalar import BITWISE, BOOL, FLOAT32, FUNCTIONS, INT32, Expression

UFUNCS = [function for function in FUNCTIONS if isinstance(function, np.ufunc)]


@pytest.mark.parametrize("function", UFUNCS, ids=lambda function: function.__name__)
def test_the_recorded_type_is_the_printed_type(function):
    on_bits = function in {*BITWISE, np.invert}
    for dtypes in itertools.product([INT32] if on_bits else [INT32, FLOAT32], repeat=function.nin):
        traced = trace_formula(function, dtypes, FLOAT32)
        code = Code(0, FLOAT32)
        printed = traced(*(Value(code, "%x", dtype, 4) for dtype in dtypes))
        recorded = traced.instructions[-1].dtype if traced.instructions else dtypes[0]
        assert printed.dtype == recorded, dtypes


def test_neither_printer_extends_the_other():
    assert Scalar.__bases__ == Value.__bases__ == (Expression,)


def test_functions_are_equal_only_if_their_constants_are_identical():
    def trace_sum(constant):
        return trace_formula(lambda x: x + constant, [INT32], FLOAT32)

    assert len({*map(trace_sum, [0, 0.0, -0.0, np.float32(0), np.nan, float("nan")])}) == 4


def test_an_operand_that_gives_only_its_type_is_unused():
    traced = trace_formula(lambda a, b, c: np.ones_like(a) * c, [FLOAT32, BOOL, INT32], FLOAT32)
    assert traced.used == [False, False, True]
    assert traced(np.zeros(2), None, np.array([3, 4])).tolist() == [3, 4]


def test_a_formula_that_returns_no_number_is_refused():
    with pytest.raises(BMLSError, match="got NoneType"):
        trace_formula(lambda x: None, [FLOAT32], FLOAT32)
