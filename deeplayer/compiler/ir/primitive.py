"""`Primitive`: one operation of the graph, with its shape rule and its NumPy reference."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from deeplayer.compiler.ir.recording import RECORDING


class Primitive[**P, R]:
    """Call it from a kernel, with valid arguments. Lowerings and derivative rules are keyed by it.

    `shape_rule`, `writes` and `expansion` have the signature of `reference`. The first returns the
    `ArrayType` of each result, nested like the results. The parameters named in `operands` hold
    arrays, in any nesting; the others are settings.

    - `writes` returns the operands that the reference changes in place.
    - `expansion` computes the results with other primitives, on each device whose table has
      no lowering for it.
    - `prune(op, live)` returns an op without the work for the outputs that are not `live`.
    - `has_effect`: the op is kept although nothing reads its results.
    - `is_view`: the result may share the memory of the first operand.
    """

    def __init__(
        self,
        reference: Callable[P, R],
        shape_rule: Callable[..., Any],
        operands: Sequence[str] = (),
        *,
        writes: Callable[..., Sequence[Any]] | None = None,
        expansion: Callable[..., Any] | None = None,
        prune: Callable[..., Any] | None = None,
        has_effect: bool = False,
        is_view: bool = False,
    ) -> None:
        functools.update_wrapper(self, reference)
        self.name, self.reference, self.shape_rule = reference.__name__, reference, shape_rule
        self.writes, self.expansion, self.prune = writes, expansion, prune
        self.has_effect, self.is_view = has_effect, is_view
        self._signature = inspect.signature(reference)
        self.parameters = tuple(self._signature.parameters)
        self.operands = tuple(operands)
        if expansion is None:
            PRIMITIVES.add(self)

    def __call__(self, *arguments: P.args, **options: P.kwargs) -> R:
        current = RECORDING.get()
        assert current is not None, "a primitive is called only from a kernel"
        values: Sequence[Any] = arguments
        if len(arguments) != len(self.parameters):
            bound = self._signature.bind(*arguments, **options)
            bound.apply_defaults()
            values = bound.args
        result: R = current.apply(self, values)
        return result

    def __repr__(self) -> str:
        return self.name


type AnyPrimitive = Primitive[..., Any]

# The primitives that need an entry in each device's table of lowerings.
PRIMITIVES: set[AnyPrimitive] = set()


def primitive[**P, R](
    shape_rule: Callable[..., Any], operands: Sequence[str] = (), **options: Any
) -> Callable[[Callable[P, R]], Primitive[P, R]]:
    """Declare a `Primitive` by decorating its reference."""
    return lambda reference: Primitive(reference, shape_rule, operands, **options)
