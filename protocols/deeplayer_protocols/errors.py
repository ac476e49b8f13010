"""Errors that say which layer raised them, and where it stands in the pipeline."""

from typing import NamedTuple


class LayerError(ValueError):
    """A layer was given, or gave back, something that cannot be used."""


class ShapeError(LayerError):
    """Two shapes or widths that must agree do not."""


class StructureError(LayerError):
    """Two values that must have the same tuples, keys or fields do not."""


class _Origin(NamedTuple):
    layer: str
    path: str
    message: str


def locate(error: ValueError, layer: object, path: str = "") -> ValueError:
    """Return the error to raise in place of one that came out of `layer`, at `path`.

    The first call names the layer. Each enclosing composite then puts its own path in front, so
    the message holds the dotted path that `parameters` uses. A subclass of `ValueError` keeps its
    class if its message can be rewritten; any other becomes the cause of a `LayerError`.
    """
    origin: _Origin | None = vars(error).get("_origin")
    if origin is None:
        origin = _Origin(brief(layer), "", str(error))
        if type(error) is ValueError or type(error).__str__ is not ValueError.__str__:
            cause, error = error, LayerError()
            error.__cause__ = cause
    origin = origin._replace(path=f"{path}.{origin.path}".strip("."))
    vars(error)["_origin"] = origin
    where = f" at stage {origin.path}" if origin.path else ""
    error.args = (f"{origin.layer}{where}: {origin.message}",)
    return error


def brief(layer: object, limit: int = 100) -> str:
    """Return the layer's `repr` on one line of at most `limit` characters."""
    text = " ".join(repr(layer).split())
    return text if len(text) <= limit else f"{text[: limit - 3]}..."
