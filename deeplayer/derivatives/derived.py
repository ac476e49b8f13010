"""`Derived`: a whole layer from a forward pass in NumPy."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic

from deeplayer.backend.parameter import Parameter
from deeplayer.derivatives.own_parameters import (
    OwnParameters,
    Path,
    find_own_parameters,
    find_parts,
    format_path,
    list_items,
)
from deeplayer.derivatives.passes import DerivedPasses
from deeplayer_protocols import Composite, Layer, NoAdjustment, StructureError, overrides
from deeplayer_protocols.trees import containers, outline
from deeplayer_protocols.values import is_nothing
from deeplayer_protocols.variables import I, O

_PASSES = {"apply", "inspectable_apply", "adjustment", "backprop", "parameter_adjustment"}


class Derived(
    DerivedPasses[I, O, dict[str, Any]],
    Composite[I, O, dict[str, Any], Any, I, O],
    Generic[I, O],
    replayable=True,
):
    """A layer from its `forward` alone, which is plain NumPy and may call other layers.

    `forward` is traced once for each shape and compiled. The `Parameter`s and layers among the
    attributes, in lists and dicts too, are trained, and the adjustment is a dict by attribute name.

    >>> import deeplayer as dl, numpy as np
    >>> class Gate(dl.Derived[dl.Matrix, dl.Matrix]):
    ...     def __init__(self, size: int) -> None:
    ...         self.slope = dl.Parameter((size,), dl.Constant(1))
    ...     def forward(self, x: dl.Matrix) -> dl.Matrix:
    ...         return x / (1 + np.exp(-self.slope.value * x))
    >>> layer, x = Gate(2), np.array([[0.0, 2.0]])
    >>> y, aux = layer.inspectable_apply(x)
    >>> layer.adjustment(x, aux, np.ones_like(y))[0]["slope"].round(2)
    array([0.  , 0.42], dtype=float32)
    """

    _has_derived_passes: ClassVar[bool] = True

    @abstractmethod
    def forward(self, x: I, /) -> O:
        """Compute the result. On real arrays it is the reference, and can be stepped through."""

    @property
    def _is_inlined(self) -> bool:
        return self._has_derived_passes and _PASSES.isdisjoint(vars(self))

    @property
    def _guarded_names(self) -> tuple[str, ...]:
        """A plan of the update alone depends on the parts too, although it runs no `forward`."""
        return tuple({path[0] for path, _ in find_parts(self)})

    def get_own_parameters(self) -> dict[str, Parameter]:
        """The trainable `Parameter`s that are not inside its layers, by dotted name."""
        return find_own_parameters(self, Parameter)

    def _get_own(self) -> OwnParameters:
        if not hasattr(self, "_own"):
            object.__setattr__(self, "_own", _OwnParameters(self))
        own: OwnParameters = self._own  # type: ignore[attr-defined]
        return own

    def _find_layers(self) -> list[tuple[Path, Layer]]:
        return [(path, part) for path, part in find_parts(self) if isinstance(part, Layer)]

    def named_children(self) -> list[tuple[str, Layer]]:
        return [("", self._get_own()), *((format_path(p), x) for p, x in self._find_layers())]

    def children(self) -> tuple[Layer, ...]:
        return tuple(child for _, child in self.named_children())

    def split(self, adjustment: dict[str, Any], /) -> list[tuple[Layer, Any]]:
        parts = list(find_parts(self))
        names = list(dict.fromkeys(path[0] for path, _ in parts))
        if not isinstance(adjustment, Mapping) or not adjustment.keys() <= {*names}:
            raise StructureError(
                f"the adjustment must be a dict of {names}, not {outline(adjustment)}"
            )
        entries = [(path, part, _look_up(adjustment, path)) for path, part in parts]
        trained = self.get_own_parameters()
        own = {
            format_path(p): a
            for p, _, a in entries
            if format_path(p) in trained and not is_nothing(a)
        }
        layers = [(layer, entry) for _, layer, entry in entries if isinstance(layer, Layer)]
        return [(self._get_own(), own or NoAdjustment()), *layers]

    def join(self, adjustments: Sequence[Any], /) -> dict[str, Any]:
        own, *rest = adjustments
        entries = dict(zip((path for path, _ in self._find_layers()), rest, strict=True))
        for path, _ in find_parts(self):
            if not is_nothing(own) and format_path(path) in own:
                entries[path] = own[format_path(path)]
        joined: dict[str, Any] = _nest(vars(self), entries) if entries else {}
        return joined

    def __init_subclass__(cls, replayable: bool | None = None, **keywords: Any) -> None:
        # Only `forward` is traced. Another method that is overridden runs in Python, as elsewhere.
        changed = overrides.overridden(cls, Derived) - {"forward", "widths"}
        cls._has_derived_passes = changed.isdisjoint(_PASSES)
        super().__init_subclass__(
            replayable=True if replayable is None and not changed else replayable, **keywords
        )


class _OwnParameters(OwnParameters, replayable=True):
    def get_own_parameters(self) -> dict[str, Parameter]:
        return find_own_parameters(self._owner, Parameter)


def _look_up(adjustment: Any, path: Path) -> Any:
    for key in path:
        if not is_nothing(adjustment) and containers[type(adjustment)] is None:
            raise StructureError(f"the adjustment has no entry {format_path(path)!r}")
        adjustment = dict(list_items(adjustment)).get(key, NoAdjustment())
    return adjustment


def _nest(value: Any, entries: Mapping[Path, Any]) -> Any:
    """The entries, nested as the parts are in `value`."""
    if () in entries or not entries:
        return entries.get((), NoAdjustment())
    groups: dict[Any, dict[Path, Any]] = {}
    for (key, *rest), entry in entries.items():
        groups.setdefault(key, {})[tuple(rest)] = entry
    nested = {key: _nest(part, groups.get(key, {})) for key, part in list_items(value)}
    if isinstance(value, dict):
        return {key: part for key, part in nested.items() if key in groups}
    container: Any = containers[type(value)]
    return container.build(container.keys(value), list(nested.values()))
