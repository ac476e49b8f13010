"""`Vocabulary`: a number for each word."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from deeplayer.backend.validation import whole_number
from deeplayer.kernels.sequences.ragged import Ragged

_UNKNOWN_MARKER = re.compile(r"[<\[_@*]+(?i:unk|unknown|oov)[>\]_@*]*|UNK|UNKNOWN|OOV")
_OTHER_MARKER = re.compile(r"<.+>|\[.+\]|_.+_|[?*]?|unk|oov")


class Vocabulary:
    """Numbers `words` in order, or keeps the numbers of a mapping from words to numbers.

    The word `unknown`, numbered `unknown_id`, stands for all that are missing. By default it is a
    listed marker such as `<unk>` or `[UNK]`. If it is not listed, it is appended.
    Store the list `words` with the model, as `save`'s metadata.

    >>> import deeplayer as dl
    >>> vocabulary = dl.Vocabulary.from_sentences([["a", "fine", "film"], ["a", "bore"]])
    >>> vocabulary.words
    ['<unk>', 'a', 'fine', 'film', 'bore']
    >>> vocabulary.encode([["a", "long", "film"], []])
    Ragged([[1, 0, 3], []])
    """

    unknown_id = 0

    def __init__(
        self, words: Iterable[str] | Mapping[str, int], unknown: str | None = None
    ) -> None:
        self.words = _order_words(words)
        if unknown is None:
            if not self.words:
                raise ValueError("a vocabulary needs at least one word, such as the unknown one")
            unknown = _find_unknown(self.words)
        if unknown not in self.words:
            self.words.append(unknown)
        self._numbers = {word: number for number, word in enumerate(self.words)}
        self.unknown_id = self._numbers[unknown]
        if len(self._numbers) < len(self.words):
            [(word, _)] = Counter(self.words).most_common(1)
            raise ValueError(f"the word {word!r} is listed more than once")

    @property
    def unknown(self) -> str:
        return self.words[self.unknown_id]

    @classmethod
    def from_sentences(
        cls,
        sentences: Iterable[Sequence[str]],
        *,
        min_count: int = 1,
        max_size: int | None = None,
        unknown: str = "<unk>",
    ) -> Vocabulary:
        """The words that occur `min_count` times, commonest first, and in a tie as they came.
        `max_size` counts the unknown word too."""
        counts = Counter(itertools.chain.from_iterable(map(_to_list, sentences)))
        del counts[unknown]
        most = None if max_size is None else whole_number(max_size, "max_size", 1) - 1
        least = whole_number(min_count, "min_count", 1)
        words = (word for word, count in counts.most_common(most) if count >= least)
        return cls([unknown, *words], unknown)

    def encode(self, sentences: Iterable[Sequence[str]]) -> Ragged:
        """The number of each word of each sentence."""
        listed = list(map(_to_list, sentences))
        tokens, default = itertools.chain.from_iterable(listed), itertools.repeat(self.unknown_id)
        numbers = map(self._numbers.get, tokens, default)
        return Ragged(np.fromiter(numbers, np.int64), [len(words) for words in listed])

    def decode(self, sentences: Iterable[Iterable[int]]) -> list[list[str]]:
        """The word for each number of each sentence."""
        return [[self._get_word(number) for number in sentence] for sentence in sentences]

    def _get_word(self, number: int) -> str:
        if not 0 <= number < len(self):
            raise ValueError(f"word {number} is not a whole number from 0 to {len(self) - 1}")
        return self.words[number]

    def __len__(self) -> int:
        return len(self.words)

    def __iter__(self) -> Iterator[str]:
        return iter(self.words)

    def __contains__(self, word: object) -> bool:
        return word in self._numbers

    def __getitem__(self, word: str) -> int:
        if isinstance(word, int | np.integer) and word not in self._numbers:
            raise TypeError(f"vocabulary[{word}] takes a word; for a number use .words[{word}]")
        return self._numbers.get(word, self.unknown_id)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Vocabulary):
            return False
        return (self.words, self.unknown_id) == (other.words, other.unknown_id)

    def __repr__(self) -> str:
        return f"Vocabulary({len(self)} words)"


def _order_words(words: Iterable[str] | Mapping[str, int]) -> list[str]:
    if not isinstance(words, Mapping):
        # A set's order differs from one process to the next.
        return sorted(words) if isinstance(words, set | frozenset) else list(_to_list(words))
    numbers = {word: whole_number(n, f"the number of {word!r}", 0) for word, n in words.items()}
    if 0 not in numbers.values():  # Numbering from 1 reserves 0.
        numbers["<pad>" if "<unk>" in numbers else "<unk>"] = 0
    ordered = sorted(numbers, key=numbers.__getitem__)
    for expected, word in enumerate(ordered):
        if numbers[word] != expected:
            raise ValueError(
                f"the words' numbers must run from 0 without gaps or repeats, but {word!r} has "
                f"{numbers[word]} where {expected} is expected"
            )
    return ordered


def _find_unknown(words: list[str]) -> str:
    markers = [word for word in words if _UNKNOWN_MARKER.fullmatch(str(word))]
    # After the first word, one in capitals alone may be a word of the text.
    markers = [word for word in markers if word == words[0] or not word.isalpha()]
    if markers:
        return markers[0]
    return words[0] if _OTHER_MARKER.fullmatch(str(words[0])) else "<unk>"


def _to_list(words: Iterable[str]) -> Sequence[str]:
    if isinstance(words, str | bytes):  # It would be read letter by letter.
        raise ValueError(f"expected a list of words, got the text {words[:40]!r}; split it first")
    return words if isinstance(words, list) else list(words)
