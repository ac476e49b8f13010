"""The errors of the numerical code."""

from deeplayer_protocols import ShapeError


class BMLSError(ShapeError):
    """A bad length, shape, stride, kernel, rate or `out`. Raised before anything is written."""


class DivergenceError(ValueError, FloatingPointError):
    """A loss, a gradient or a weight is NaN or infinite."""


class DataError(DivergenceError):
    """An example holds NaN or an infinity, which makes its loss NaN or infinite."""
