"""Dropout of whole words."""

from __future__ import annotations

from typing import Any

from deeplayer import kernels
from deeplayer.backend.validation import checked_rate, whole_number
from deeplayer_protocols import Function, is_training


class WordDropout(Function[Any, Any, None, None, None], replayable=True):
    """In the training mode, each word becomes the word `unknown` with probability `rate`.

    It goes before an `Embedding`, which so learns a vector for the words that it will not know.

    >>> import deeplayer as dl
    >>> with dl.training():
    ...     dl.WordDropout(1.0)(dl.Ragged.from_lists([[4, 1], [2]]))
    Ragged([[0, 0], [0]])
    """

    def __init__(self, rate: float, unknown: int = 0) -> None:
        self.rate, self.unknown = checked_rate(rate), whole_number(unknown, "unknown", 0)

    def inspectable_apply(self, words: Any, /) -> tuple[Any, None]:
        if not is_training() or not self.rate:
            return words, None
        return kernels.drop_words(words, self.rate, self.unknown, kernels.next_key()), None

    def backprop(self, words: Any, aux: None, gradient: None, /) -> None:
        return None
