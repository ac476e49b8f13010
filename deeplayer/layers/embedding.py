"""A vector for each word."""

from __future__ import annotations

from typing import Any

from deeplayer import kernels
from deeplayer.backend.initializers import Initializer, Normal
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.validation import whole_number
from deeplayer.kernels.sequences.sparse import SparseRows
from deeplayer.layers.weights import move_parameters
from deeplayer_protocols import Layer
from deeplayer_protocols.widths import Layout


class Embedding(Layer[Any, Any, dict[str, SparseRows], None, None], replayable=True):
    """y = weight[word] for each word's number, in a `Ragged` or in an array of any shape.

    `weight` is (words, size), and starts normal with standard deviation 1 / √size. The adjustment
    holds only the rows of the words that occurred. Words have no gradient, so that is `None`.

    >>> import deeplayer as dl
    >>> layer, words = dl.Embedding(1000, 8), dl.Ragged.from_lists([[7, 3, 7], [5]])
    >>> vectors = layer(words)
    >>> vectors.values.shape
    (4, 8)
    >>> layer.adjustment(words, None, vectors)
    ({'weight': SparseRows(3 of 1000 rows, width=8, dtype=float32)}, None)
    """

    _output_layout = Layout.ROWS | Layout.FEATURES_LAST

    def __init__(self, words: int, size: int, *, initializer: Initializer | None = None) -> None:
        self.words = whole_number(words, "words", 1)
        self.size = self.output_width = whole_number(size, "size", 1)
        self.weight = Parameter((words, size), initializer or Normal(0.0, size**-0.5))

    def inspectable_apply(self, words: Any, /) -> tuple[Any, None]:
        return kernels.lookup(words, self.weight.value), None

    def adjustment(
        self, words: Any, aux: None, gradient: Any, /
    ) -> tuple[dict[str, SparseRows], None]:
        rows = kernels.lookup_wrt_table(gradient, words, self.words)
        return {"weight": rows.astype(self.weight.dtype)}, None

    def backprop(self, words: Any, aux: None, gradient: Any, /) -> None:
        return None

    def move(self, adjustment: dict[str, SparseRows], /) -> None:
        move_parameters(self, adjustment)
