"""What happens when a layer is subclassed, so that an override is never bypassed."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from operator import attrgetter
from types import FunctionType
from typing import Any

Method = Callable[..., Any]

# Each required method, and the optional ones that must agree with it.
_DERIVED = {
    "inspectable_apply": ("apply", "aux_data"),
    "adjustment": ("backprop", "parameter_adjustment"),
}
_HARMLESS = {"__init__", "__repr__", "__init_subclass__", "__class_getitem__"}
_HARMLESS |= {"__annotate__", "__annotate_func__"}  # What evaluates a class's annotations.
_HARMLESS |= {"input_width", "output_width", "keeps_width"}

_running: ContextVar[tuple[tuple[int, str], ...]] = ContextVar("overrides", default=())


@dataclass(frozen=True, slots=True)
class _Originals:
    get_methods: Callable[[type], Any]
    methods: Any


def _owner(cls: type, name: str) -> type:
    return next(base for base in cls.__mro__ if name in vars(base))


def method_names(cls: type) -> frozenset[str]:
    """The names of the methods and properties that decide how instances of `cls` behave."""
    kinds = (FunctionType, staticmethod, classmethod, property)
    members = (item for base in cls.__mro__[:-1] for item in vars(base).items())
    return frozenset(name for name, member in members if isinstance(member, kinds)) - _HARMLESS


def overridden(cls: type, base: type) -> set[str]:
    """The methods of `base` that its subclass `cls` replaces, itself or through a mixin."""
    return {name for name in method_names(base) if _owner(cls, name) is not _owner(base, name)}


def record_library_methods(cls: Any) -> None:
    """Remember the methods that `cls` has from the library, so that a later patch is seen."""
    get_methods = attrgetter(*(n for n in method_names(cls) if _is_library_class(_owner(cls, n))))
    cls._library_methods = _Originals(get_methods, get_methods(cls))


def has_library_methods(cls: Any) -> bool:
    originals = cls._library_methods
    return bool(originals.get_methods(cls) == originals.methods)


def _is_library_class(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("deeplayer", "deeplayer_protocols")


def new_properties(cls: type, base: type) -> set[str]:
    """The properties that `cls` has, and its base class does not."""
    added = method_names(cls) - method_names(base)
    return {name for name in added if isinstance(getattr(cls, name), property)}


def retire_shortcuts(cls: type, protocol: type) -> None:
    """Route inherited shortcuts, such as a fast `apply`, through the methods `cls` overrides.

    The override itself, and the parent's method that it extends, may well call the shortcut.
    While the override runs they still get the inherited one, or they would recurse for ever.
    """
    for required, optional in _DERIVED.items():
        stale = [name for name in optional if _is_stale(cls, name, required, protocol)]
        if stale:
            setattr(cls, required, _announced(getattr(cls, required), required))
        for name in stale:
            setattr(
                cls, name, _make_fallback(getattr(cls, name), getattr(protocol, name), required)
            )


def _is_stale(cls: type, shortcut: str, required: str, protocol: type) -> bool:
    author = _owner(cls, shortcut)
    written_for = getattr(author, required, None)
    if author is protocol or written_for is None:
        return False
    is_abstract = getattr(written_for, "__isabstractmethod__", False)
    order = cls.__mro__.index
    return not is_abstract and order(_owner(cls, required)) < order(author)


def _announced(method: Method, name: str) -> Method:
    @wraps(method)
    def announced(self: object, /, *arguments: Any, **keywords: Any) -> Any:
        token = _running.set((*_running.get(), (id(self), name)))
        try:
            return method(self, *arguments, **keywords)
        finally:
            _running.reset(token)

    return announced


def _make_fallback(shortcut: Method, default: Method, required: str) -> Method:
    @wraps(default)
    def fallback(self: object, /, *arguments: Any, **keywords: Any) -> Any:
        method = shortcut if (id(self), required) in _running.get() else default
        return method(self, *arguments, **keywords)

    return fallback
