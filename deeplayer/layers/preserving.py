"""The bases of the built-in `Derived` layers that keep their input's width and axis order."""

from __future__ import annotations

from typing import Any, Generic

from deeplayer.derivatives.derived import Derived
from deeplayer_protocols import Array, Preserving
from deeplayer_protocols.variables import I
from deeplayer_protocols.widths import Widths


class WidthPreservingDerived(Derived[I, I], Generic[I]):
    """A pipeline's known width and axis order pass through it."""

    keeps_width = True

    def widths(self) -> Widths:
        return Widths(kept=True, input_layout=self._input_layout, output_layout=None)


class PreservingDerived(WidthPreservingDerived[Array], Preserving[dict[str, Any], Any]):
    """It keeps the whole shape, so a pipeline's static rank passes through it too."""
