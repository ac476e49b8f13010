"""The methods of a layer that are derived from its `forward`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic

from deeplayer.backend.models import walk
from deeplayer.backend.parameter import Parameter
from deeplayer.compiler.replay import Replay
from deeplayer.derivatives.arrays.operations import cast
from deeplayer.derivatives.arrays.subgraphs import as_tracer, split_arrays
from deeplayer.derivatives.eager import run_traced
from deeplayer.derivatives.gradients import convert_numbers
from deeplayer.derivatives.reverse import Linearization, run_pullback
from deeplayer.derivatives.user_code import call_user_code, find_precision
from deeplayer_protocols import Lambda, Layer
from deeplayer_protocols.variables import A, I, O


class DerivedPasses(Layer[I, O, A, Any, I, O], Generic[I, O, A]):
    __slots__ = ("_own", "_replay")  # kept out of __dict__, and so out of copies and pickles

    if TYPE_CHECKING:
        forward: Any

    def apply(self, x: I, /) -> O:
        result: O = self._get_replay()(convert_numbers(x), False)
        return result

    def inspectable_apply(self, x: I, /) -> tuple[O, Any]:
        result: tuple[O, Any] = self._get_replay()(convert_numbers(x), True)
        return result

    def adjustment(self, x: I, aux: Any, gradient: O, /) -> tuple[A, I]:
        result: tuple[A, I] = run_pullback(aux, gradient)
        return result

    def parameter_adjustment(self, x: I, aux: Any, gradient: O, /) -> A:
        result: A = run_pullback(aux, gradient, 0)
        return result

    def backprop(self, x: I, aux: Any, gradient: O, /) -> I:
        result: I = run_pullback(aux, gradient, 1)
        return result

    def _get_replay(self) -> Replay:
        if not hasattr(self, "_replay"):
            object.__setattr__(self, "_replay", Replay(self._run))
        replay: Replay = self._replay  # type: ignore[attr-defined]
        return replay

    def _run(self, x: Any, keeps_aux: bool) -> Any:
        return run_traced(self._trace_both_passes if keeps_aux else self._trace_forward, x)

    def _trace_both_passes(self, x: Any) -> Any:
        return Linearization.for_training(
            self._trace_forward, self._convert_input(x)[0], self
        ).detach()

    def _trace_forward(self, x: Any) -> Any:
        x, real = self._convert_input(x)
        paths = {id(layer): name for name, layer in reversed(self.named_children())}
        return call_user_code(self.forward, x, real=real, paths=paths, is_strict=True)

    def _convert_input(self, x: Any) -> tuple[Any, Any]:
        """As in a built-in layer, floats take the parameters' dtype, if there are parameters."""
        dtypes = [
            p.dtype for _, p in walk(self) if isinstance(p, Parameter) and p.dtype.kind == "f"
        ]
        if not dtypes:
            return x, find_precision(x)
        (arrays, template), real = split_arrays(x), max(dtypes)
        floats = [cast(as_tracer(a), real) if a.dtype.kind == "f" else a for a in arrays]
        return template.fill(floats), real

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


class _DerivedLambda(DerivedPasses[Any, Any, Any], Lambda[Any, Any], replayable=True):
    """What `Lambda(forward)` makes when it is given no `backward`."""

    _is_inlined = True

    def __init__(self, forward: Any) -> None:
        self.forward = forward

    def __repr__(self) -> str:
        return f"Lambda({getattr(self.forward, '__name__', self.forward)})"


Lambda.derived_class = _DerivedLambda
