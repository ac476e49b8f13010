"""What goes wrong while loading data."""

import importlib
from types import ModuleType


class DatasetError(ValueError):
    """A file does not hold what it should. The message names the file and the cause."""


def import_extra(module: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module}: in deeplayer's clone, run pip install '.[datasets]'"
        ) from error
