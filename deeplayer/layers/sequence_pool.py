"""One vector for each sequence."""

from __future__ import annotations

from typing import Any

from deeplayer import kernels
from deeplayer.kernels.sequences.words import Pooling, checked_pooling
from deeplayer_protocols import Function, Matrix
from deeplayer_protocols.widths import Layout


class SequencePool(Function[Any, Matrix, None], replayable=True):
    """The "sum", "mean" or "max" of each sequence's tokens, feature by feature.

    It takes a `Ragged`, or (batch, time, features), to (batch, features). An empty sequence gives
    zeros. Of equal maxima, the first takes the whole gradient.

    >>> import deeplayer as dl
    >>> dl.SequencePool("mean")(dl.Ragged([[2.0], [4.0], [9.0]], lengths=[2, 0, 1])).ravel()
    array([3., 0., 9.])
    """

    keeps_width = True
    _input_layout = Layout.FEATURES_LAST

    def __init__(self, mode: Pooling = "mean") -> None:
        self.mode = checked_pooling(mode)

    def inspectable_apply(self, x: Any, /) -> tuple[Matrix, None]:
        return kernels.sequence_pool(x, self.mode), None

    def backprop(self, x: Any, aux: None, gradient: Matrix, /) -> Any:
        return kernels.sequence_pool_wrt_x(gradient, x, self.mode)
