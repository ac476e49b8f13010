"""The parts of a layer whose backward pass is derived: its own `Parameter`s, and other layers."""

from __future__ import annotations

import weakref
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from deeplayer.backend.parameter import Parameter
from deeplayer.derivatives.moves import add_to, parse_changes
from deeplayer_protocols import Layer
from deeplayer_protocols.trees import containers

type Path = tuple[Any, ...]

_SKIPPED = (str, int, float)  # A vocabulary is passed over quickly.


def list_items(value: Any) -> list[tuple[Any, Any]]:
    """The keys and the parts of a container, or nothing for a leaf."""
    container = containers[type(value)]
    if container is None or isinstance(value, dict):
        return list(value.items()) if container else []
    return list(zip(container.keys(value), container.parts(value), strict=True))


def find_parts(owner: object) -> Iterator[tuple[Path, Any]]:
    """Each `Parameter` and layer among the attributes, in containers too."""
    return _search((), vars(owner))


def _search(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, Parameter | Layer):
        yield path, value
        return
    for key, part in list_items(value):
        if type(part) not in _SKIPPED:
            yield from _search((*path, key), part)


def format_path(path: Path) -> str:
    return ".".join(map(str, path))


def find_own_parameters[P: Parameter](owner: object, cls: type[P]) -> dict[str, P]:
    """The trainable parts of class `cls`, each once, by dotted name."""
    found: dict[int, tuple[str, P]] = {}
    for path, part in find_parts(owner):
        if isinstance(part, cls) and part.trainable:
            found.setdefault(id(part), (format_path(path), part))
    return dict(found.values())


class OwnParameters(Layer[Any, Any, Mapping[str, Any], None], replayable=True):
    """The leaf that stands for a composite's own parameters among its children."""

    __slots__ = ("_owner_reference",)

    def __init__(self, owner: Layer) -> None:
        # The owner holds this leaf, and a cycle would keep its weights until a collection.
        object.__setattr__(self, "_owner_reference", weakref.ref(owner))

    @property
    def _owner(self) -> Any:
        return self._owner_reference()

    @abstractmethod
    def get_own_parameters(self) -> dict[str, Any]: ...

    def __getattr__(self, name: str) -> Any:
        # An optimizer finds the weights of an adjustment by its keys.
        if name.startswith("_owner") or name not in vars(self._owner):
            raise AttributeError(name)
        return vars(self._owner)[name]

    def inspectable_apply(self, x: Any, /) -> NoReturn:
        raise TypeError("these parameters are used by their owner's forward")

    def adjustment(self, x: Any, aux: None, gradient: Any, /) -> NoReturn:
        self.inspectable_apply(x)

    def move(self, adjustment: Mapping[str, Any], /) -> None:
        own = self.get_own_parameters()
        for name, change in parse_changes(own, adjustment).items():
            add_to(own[name].value, change)

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Its owner has all the state, and makes it anew.

    def __repr__(self) -> str:
        return f"the parameters of {type(self._owner).__name__}"
