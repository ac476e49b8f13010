"""A layer whose weights are computed from its parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from deeplayer import kernels
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.recording import RECORDING
from deeplayer.compiler.ir.structure import holds_only_arrays
from deeplayer.compiler.replay import Replay
from deeplayer.editing.traversal import list_held, replace_held
from deeplayer.kernels.sequences.sparse import SparseRows
from deeplayer_protocols import (
    Chain,
    Composite,
    Frozen,
    Layer,
    NoAdjustment,
    ShapeError,
    StructureError,
    calls,
    flatten,
    hooks,
    is_replayable,
    named_leaves,
    training,
    unflatten,
)
from deeplayer_protocols.describe import call
from deeplayer_protocols.errors import locate
from deeplayer_protocols.trees import outline
from deeplayer_protocols.widths import Widths, widths_of


class Reparametrized(Composite, replayable=True):
    """`inner`, computing with `transforms[name](value)` in place of each named parameter's value.

    The adjustment is `inner`'s and then each transform's. If `inner` is frozen, only the transforms
    train. Other attributes are read from `inner`.
    """

    __slots__ = ("_replay",)  # kept out of __dict__, and so out of copies and pickles
    _replay: Replay
    _transform_prefix = "transform_"

    def __init__(self, inner: Layer, transforms: Mapping[str, Layer]) -> None:
        self.inner, self.names, self.transforms = inner, (*transforms,), (*transforms.values(),)
        self._check_children()

    def _check_children(self) -> None:
        if isinstance(self.inner, Reparametrized):
            merged = self.inner.get_transforms()
            for name, transform in self.get_transforms().items():
                merged[name] = Chain(merged[name], transform) if name in merged else transform
            names, transforms = (*merged,), (*merged.values(),)
            vars(self).update(inner=self.inner.inner, names=names, transforms=transforms)
        if missing := set(self.names) - self.get_parameters().keys():
            raise StructureError(f"{self.inner!r} has no Parameter named {missing.pop()!r}")

    @property
    def base(self) -> Layer:
        """The layer that holds the parameters."""
        base = self.inner
        while isinstance(base, Frozen):
            base = base.inner
        return base

    def get_transforms(self) -> dict[str, Layer]:
        return dict(zip(self.names, self.transforms, strict=True))

    def get_parameters(self) -> dict[str, Parameter]:
        held = dict(list_held(self.base, Parameter))
        return {name: held[name] for name in self.names if name in held}

    def children(self) -> tuple[Layer, ...]:
        return self.inner, *self.transforms

    def named_children(self) -> list[tuple[str, Layer]]:
        names = ["", *(self._transform_prefix + name for name in self.names)]
        return list(zip(names, self.children(), strict=True))

    def widths(self) -> Widths:
        return widths_of(self.inner)

    def compute_weights(self) -> list[Any]:
        """The value that stands in for each named parameter."""
        return self._transform(calls.apply)

    def substitute(self, parameters: Sequence[Parameter]) -> Layer:
        """A shallow copy of `base`, with other parameters under the names."""
        pairs = zip(self.get_parameters().values(), parameters, strict=True)
        return replace_held(self.base, {id(old): [new] for old, new in pairs})

    def apply(self, x: Any, /) -> Any:
        return hooks.engine.separate(self._run("_apply", x), x)

    def inspectable_apply(self, x: Any, /) -> tuple[Any, Any]:
        result, aux = self._run("_inspectable_apply", x)
        return hooks.engine.separate(result, x, aux), aux

    def backprop(self, x: Any, aux: Any, gradient: Any, /) -> Any:
        return self._run("_backprop", x, aux, gradient)

    def adjustment(self, x: Any, aux: Any, gradient: Any, /) -> Any:
        return self._run("_adjustment", x, aux, gradient)

    def _run(self, method: str, x: Any, *backward: Any) -> Any:
        """Each pass makes a new view, which has no plans, so a direct call is replayed whole."""
        has_arrays = all(map(holds_only_arrays, (x, *backward[1:])))
        if RECORDING.get() is not None or not has_arrays or not is_replayable(self):
            return self._call_method(method, x, *backward)
        if not hasattr(self, "_replay"):
            object.__setattr__(self, "_replay", Replay(self._call_method))
        return self._replay(method, x, *backward)

    def _call_method(self, method: str, *arguments: Any) -> Any:
        return getattr(self, method)(*arguments)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def _apply(self, x: Any, /) -> Any:
        view = self.make_view(self.compute_weights())
        with self._enter_base_mode():
            return calls.apply(view, "", x)

    def _inspectable_apply(self, x: Any, /) -> tuple[Any, Any]:
        weights, auxiliaries = zip(*self._transform(calls.inspectable_apply), strict=True)
        view = self.make_view(weights)
        with self._enter_base_mode():
            result, aux = calls.inspectable_apply(view, "", x)
        return result, (aux, weights, auxiliaries)

    def _backprop(self, x: Any, aux: Any, gradient: Any, /) -> Any:
        with self._enter_base_mode():
            return calls.backprop(self.make_view(aux[1]), "", x, aux[0], gradient)

    def _adjustment(self, x: Any, aux: Any, gradient: Any, /) -> tuple[tuple[Any, ...], Any]:
        own_aux, weights, auxiliaries = aux
        with self._enter_base_mode():
            own, backprop = calls.adjustment(self.make_view(weights), "", x, own_aux, gradient)
        leaves, structure = flatten(own)
        indices = [self._find_gradient(own, *pair) for pair in self.get_parameters().items()]
        gradients = [leaves[index] for index in indices]
        gradients = [g.dense() if isinstance(g, SparseRows) else g for g in gradients]
        if isinstance(self.inner, Frozen):
            rest = self._transform(calls.parameter_adjustment, auxiliaries, gradients)
            return (NoAdjustment(), *rest), backprop
        pairs = self._transform(calls.adjustment, auxiliaries, gradients)
        for index, (_, raw_gradient) in zip(indices, pairs, strict=True):
            leaves[index] = raw_gradient
        return (unflatten(structure, leaves), *(adjustment for adjustment, _ in pairs)), backprop

    def _transform(self, method: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
        """Call each transform's method on its parameter's value and its entry of `columns`."""
        rows = zip(self.named_children()[1:], self.get_parameters().values(), *columns, strict=True)
        return [method(layer, path, held.value, *rest) for (path, layer), held, *rest in rows]

    def make_view(self, weights: Sequence[Any]) -> Layer:
        """A shallow copy of `base` that computes with `weights`."""
        parameters = []
        for (name, held), weight in zip(self.get_parameters().items(), weights, strict=True):
            if getattr(weight, "shape", None) != held.shape:
                problem = f"the transform of {name} must keep shape {held.shape}, got "
                raise locate(ShapeError(problem + outline(weight)), self)
            parameters.append(Parameter.wrap(kernels.convert(weight, held.dtype)))
        return self.substitute(parameters)

    def _enter_base_mode(self) -> AbstractContextManager[None, None]:
        return training(False) if isinstance(self.inner, Frozen) else nullcontext()

    def _find_gradient(self, adjustment: Any, name: str, parameter: Parameter) -> int:
        """The index of the adjustment's leaf that has the parameter's name, or else its shape."""
        leaves = list(enumerate(named_leaves(adjustment)))
        matches = [index for index, (path, _) in leaves if path == name]
        matches = matches or [index for index, (_, x) in leaves if np.shape(x) == parameter.shape]
        if len(matches) != 1:
            problem = f"the adjustment {outline(adjustment)} must hold a gradient named {name!r}"
            raise locate(StructureError(problem), self.base)
        return matches[0]

    def __repr__(self) -> str:
        transforms = (f"{name}={layer!r}" for name, layer in self.get_transforms().items())
        return call(type(self).__name__, [repr(self.inner), *transforms])

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name.startswith("_") or "names" not in vars(self):
                raise AttributeError(name)
            if name in self.names:
                raise AttributeError(
                    f"{name!r} is reparametrized, so it is no Parameter; compute_weights() gives "
                    f"its value, and .base.{name} is the Parameter behind it"
                )
            return getattr(self.base, name)
