"""A readable `repr` for any layer, with nothing asked of its author."""

import inspect
import reprlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .trees import outline

LINE = 88
_MISSING: Any = object()


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """`inspect.signature` with annotations as text, since they may name what is not imported."""
    if sys.version_info < (3, 14):
        return inspect.signature(function)
    from annotationlib import Format

    return inspect.signature(function, annotation_format=Format.STRING)


def describe(layer: object) -> str:
    """Spell the call that made `layer`, from the attributes named after `__init__`'s parameters.

    Arguments that the layer did not keep are not shown, nor are those left at their defaults,
    except a number that comes first, such as a rate.
    """
    shown: list[str] = []
    positional = True
    for parameter in list(get_signature(type(layer).__init__).parameters.values())[1:]:
        value, default = getattr(layer, parameter.name, _MISSING), parameter.default
        if isinstance(default, bool) and value is not _MISSING and not isinstance(value, int):
            value = value is not None  # `bias=True` became the bias itself
        is_leading_number = positional and not shown and type(value) in (int, float)
        if value is _MISSING or (_is_default(value, default) and not is_leading_number):
            positional = False
        elif parameter.kind is parameter.VAR_POSITIONAL and isinstance(value, tuple | list):
            shown += map(_format_value, value)
        elif positional and default is parameter.empty and parameter.kind < parameter.KEYWORD_ONLY:
            shown.append(_format_value(value))
        else:
            positional = False
            shown.append(f"{parameter.name}={_format_value(value)}")
    return call(type(layer).__name__, shown)


def call(name: str, arguments: Sequence[str], left: str = "(", right: str = ")") -> str:
    """Spell `name(arguments)` on one line if it fits, and otherwise one argument to a line."""
    text = f"{name}{left}{', '.join(arguments)}{right}"
    if len(text) <= LINE and "\n" not in text:
        return text
    body = ",\n".join(arguments).replace("\n", "\n    ")
    return f"{name}{left}\n    {body}\n{right}"


def _is_default(value: Any, default: Any) -> bool:
    if value is default:
        return True
    if isinstance(value, tuple) and isinstance(default, int):  # `stride=1` became `(1, 1)`
        return all(_is_default(part, default) for part in value)
    return (
        isinstance(value, int | float | str)
        and isinstance(default, int | float | str)
        and (value == default)
    )


def _format_value(value: Any) -> str:
    if hasattr(value, "inspectable_apply"):
        return repr(value)
    if getattr(value, "shape", ()) != ():
        return outline(value)
    if callable(value) and hasattr(value, "__name__"):
        return str(value.__name__)
    return reprlib.repr(value)
