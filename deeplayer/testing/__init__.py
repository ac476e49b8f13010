"""Check a layer's laws in one call, and generate cases for your own property tests.

`check_layer` and `check_loss` need nothing more. The strategies need Hypothesis, and are imported
when first asked for.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from deeplayer.testing.check import check_layer, check_loss
from deeplayer.testing.report import LawError

if TYPE_CHECKING:
    from deeplayer.testing.strategies import Case, Geometry, arrays, layers, pipelines, windows

__all__ = [
    "Case",
    "Geometry",
    "LawError",
    "arrays",
    "check_layer",
    "check_loss",
    "layers",
    "pipelines",
    "windows",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in {*__all__, "strategies"}:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        strategies = import_module(f"{__name__}.strategies")
        return getattr(strategies, name, strategies)
