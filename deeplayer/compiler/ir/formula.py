"""`ScalarFunction`: a formula as a list of scalar instructions, which any target can print."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from deeplayer.backend.errors import BMLSError
from deeplayer.compiler.ir import scalar
from deeplayer.compiler.ir.decompositions import (
    DECOMPOSITIONS,
    Function,
    erfc,
    is_unrolled_exponent,
)
from deeplayer.compiler.ir.expressions import Formula


class Register(NamedTuple):
    """The arguments come first, then the result of each instruction."""

    index: int  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"r{self.index}"


class Instruction(NamedTuple):
    """An operand is a `Register`, a Python number, or the dtype of a cast."""

    function: Function
    operands: tuple[Any, ...]
    dtype: np.dtype[Any]


def cast(x: Any, dtype: np.dtype[Any]) -> Any:
    return x.astype(dtype)


def bitcast(x: Any, dtype: np.dtype[Any]) -> Any:
    return x.view(dtype)


class ScalarFunction:
    """It is itself a formula, and equals any other with the same instructions.

    A `fusible` one may be inlined into the op that reads its results. A kernel's own formulas are
    not: their author chose what to store, and each device's scheduler joins them further.
    """

    def __init__(
        self,
        arity: int,
        instructions: Sequence[Instruction],
        results: Sequence[Any],
        returns_tuple: bool,
        fusible: bool = True,
    ) -> None:
        self.arity, self.instructions, self.results = arity, tuple(instructions), tuple(results)
        self.returns_tuple, self.fusible = returns_tuple, fusible
        # As text, 1 differs from 1.0 and 0.0 from -0.0, and NaN equals itself.
        lines = [f"{f.__name__}{operands!r}" for f, operands, _ in self.instructions]
        returned = self.results if returns_tuple else self.results[0]
        self._key = arity, "; ".join([*lines, f"return {returned!r}"])

    @functools.cached_property
    def used(self) -> list[bool]:
        """For each argument, whether its value is read."""
        operands = [*self.results]
        for function, arguments, _ in self.instructions:
            operands += arguments[1:] if function is np.full_like else arguments
        read = {operand.index for operand in operands if type(operand) is Register}
        return [index in read for index in range(self.arity)]

    def run(self, operands: Sequence[Any], apply: Callable[[Instruction, list[Any]], Any]) -> Any:
        """Interpret the instructions, with `apply(instruction, the values of its operands)`."""
        registers = list(operands)

        def read(operand: Any) -> Any:
            return registers[operand.index] if type(operand) is Register else operand

        for instruction in self.instructions:
            registers.append(apply(instruction, list(map(read, instruction.operands))))
        return tuple(map(read, self.results)) if self.returns_tuple else read(self.results[0])

    def __call__(self, *operands: Any) -> Any:
        return self.run(operands, lambda instruction, values: instruction.function(*values))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ScalarFunction) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"{{{self._key[1]}}}"


def trace_formula(
    formula: Formula, dtypes: Sequence[np.dtype[Any]], real: np.dtype[Any], fusible: bool = True
) -> ScalarFunction:
    """Run `formula` now, on operands of `dtypes`. Those that are floats are computed in `real`."""
    if isinstance(formula, ScalarFunction):
        return formula
    record = _record_cached if _is_stateless(formula) else _record_formula
    return record(formula, tuple(dtypes), real, fusible)


def _is_stateless(formula: Formula) -> bool:
    """Whether it is a ufunc, or one of this library's functions that closes over nothing."""
    if type(formula) is not FunctionType:
        return type(formula) is np.ufunc
    return formula.__closure__ is None and formula.__globals__.get("__name__", "").startswith(
        "deeplayer."
    )


def _record_formula(
    formula: Formula, dtypes: tuple[np.dtype[Any], ...], real: np.dtype[Any], fusible: bool
) -> ScalarFunction:
    recorder = _Recorder(real, len(dtypes))
    returned = formula(
        *[
            _Recorded(recorder, Register(i), real if x.kind == "f" else x)
            for i, x in enumerate(dtypes)
        ]
    )
    returns_tuple = isinstance(returned, tuple)
    results = list(map(recorder.to_operand, returned if returns_tuple else [returned]))
    return ScalarFunction(len(dtypes), recorder.instructions, results, returns_tuple, fusible)


_record_cached = functools.lru_cache(1024)(_record_formula)


class _Recorder:
    def __init__(self, real: np.dtype[Any], arity: int) -> None:
        self.real, self._arity = real, arity
        self.instructions: list[Instruction] = []

    def record(self, function: Function, operands: Sequence[Any], dtype: Any) -> _Recorded:
        result = _Recorded(self, Register(self._arity + len(self.instructions)), dtype)
        self.instructions.append(Instruction(function, (*map(self.to_operand, operands),), dtype))
        return result

    def to_operand(self, x: Any) -> Any:
        if isinstance(x, _Recorded) and x.code is self:
            return x.register
        if type(x) in (int, float, bool) or isinstance(x, np.dtype):
            return x
        if not isinstance(x, np.generic | np.ndarray | int | float | list | tuple):
            raise BMLSError(
                f"a formula computes with its operands and plain numbers, got {type(x).__name__}"
            )
        scalar.require_number(x)
        return np.asarray(x).item()


_ALIASES = {np.clip, np.round, np.positive, np.zeros_like, np.ones_like}
_RECORDED = {*scalar.FUNCTIONS, erfc} - _ALIASES


class _Recorded(scalar.Expression):
    def __init__(self, code: _Recorder, register: Register, dtype: np.dtype[Any]) -> None:
        self.code, self.register, self.dtype = code, register, dtype

    def apply(self, function: Function, *operands: Any, **options: Any) -> Any:
        if function not in _RECORDED:
            if function not in DECOMPOSITIONS:
                raise scalar.make_unsupported_error(function)
            return DECOMPOSITIONS[function](*operands, **options)
        if function is np.full_like and "fill_value" in options:
            operands += (options.pop("fill_value"),)
        if options or (function is np.where and len(operands) != 3):
            raise BMLSError(f"a formula is element-wise, and calls np.{function.__name__} plainly")
        if function is np.where and not isinstance(operands[0], _Recorded):
            return operands[1] if self.code.to_operand(operands[0]) else operands[2]
        return self.code.record(function, operands, self._infer_dtype(function, operands))

    def _infer_dtype(self, function: Function, operands: Sequence[Any]) -> np.dtype[Any]:
        if function in scalar.PREDICATES:
            return scalar.BOOL
        floats = function in scalar.ON_FLOATS or function is np.reciprocal
        if function is np.power:
            exponent = operands[1]
            floats = not is_unrolled_exponent(exponent) or exponent < 0 or exponent % 1
            operands = operands if floats else operands[:1]
        elif function is np.where:
            operands = operands[1:]
        elif function is np.full_like:
            operands = operands[:1]
        elif function in (np.sign, np.heaviside):
            operands = (*operands, 0)
        return scalar.find_common_dtype(operands, self.code.real, floats)

    def astype(self, dtype: Any) -> Any:
        dtype = np.dtype(dtype)
        return self if dtype == self.dtype else self.code.record(cast, (self, dtype), dtype)

    def view(self, dtype: Any) -> Any:
        return self.code.record(bitcast, (self, np.dtype(dtype)), np.dtype(dtype))
