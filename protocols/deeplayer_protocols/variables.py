"""The type variables of the protocols, and the array types that make rank static."""

from typing import Any, TypeAlias

import numpy as np
from typing_extensions import TypeVar

Array: TypeAlias = np.ndarray[tuple[Any, ...], np.dtype[Any]]  # noqa: UP040
"""An array of any rank."""
Matrix: TypeAlias = np.ndarray[tuple[int, int], np.dtype[Any]]  # noqa: UP040
"""An array of shape (batch, width)."""
Images: TypeAlias = np.ndarray[tuple[int, int, int, int], np.dtype[Any]]  # noqa: UP040
"""An array of shape (batch, channels, height, width)."""

I = TypeVar("I", default=Any)  # input
O = TypeVar("O", default=Any)  # output
A = TypeVar("A", default=Any)  # adjustment
X = TypeVar("X", default=Any)  # auxiliary data
dI = TypeVar("dI", default=I)  # gradient of the input
dO = TypeVar("dO", default=O)  # gradient of the output

# The same, for the other layers in a signature.
I2 = TypeVar("I2")
O2 = TypeVar("O2")
O3 = TypeVar("O3")
dI2 = TypeVar("dI2")
dO2 = TypeVar("dO2")
dO3 = TypeVar("dO3")
SomeArray = TypeVar("SomeArray", bound=Array)
