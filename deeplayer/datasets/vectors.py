"""Pretrained word vectors, in the text formats of GloVe and word2vec."""

import codecs
import gzip
import io
import itertools
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from deeplayer.backend.arrays import Matrix
from deeplayer.backend.validation import whole_number
from deeplayer.datasets.errors import DatasetError
from deeplayer.datasets.idx import GZIP_MAGIC
from deeplayer.vocabulary import Vocabulary

_BLOCK_LINES = 1024
# Only spaces and tabs part fields: other white space occurs in words.
_SEPARATOR = re.compile(r"[ \t]+")
_HEADER = re.compile(r"([0-9]{1,18})[ \t]+([0-9]{1,9})")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_UNDECODED = re.compile("[\0\udc80-\udcff]")


class WordVectors(NamedTuple):
    """`vectors[vocabulary[word]]` is the word's float32 vector."""

    vocabulary: Vocabulary
    vectors: Matrix


class _Line(NamedTuple):
    number: int
    text: str


def read_vectors(
    path: str | os.PathLike[str],
    *,
    limit: int | None = None,
    unknown: str = "<unk>",
    encoding: str = "utf-8",
) -> WordVectors:
    """Read lines of a word and its numbers, gzipped or not, after any header `count size`.

    Words keep the file's order, and `limit` takes only the first. If `unknown` is not among them,
    it is appended with a vector of zeros.

    >>> import pathlib
    >>> from deeplayer.datasets import read_vectors
    >>> _ = pathlib.Path("vectors.txt").write_text("the 0.5 1\\nfilm -2 0\\n")
    >>> vocabulary, vectors = read_vectors("vectors.txt")
    >>> vocabulary.words, vectors[vocabulary["film"]].tolist()
    (['the', 'film', '<unk>'], [-2.0, 0.0])
    """
    limit = None if limit is None else whole_number(limit, "limit", 1)
    with Path(path).expanduser().open("rb") as file:
        try:
            words, data, size = _parse_lines(_read_lines(file, encoding), limit)
        except DatasetError as error:
            raise DatasetError(f"{path}, {error}") from None
        except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
            raise DatasetError(f"{path} is damaged or cut short: {error}") from None
    vocabulary = Vocabulary(words, unknown)
    data += bytes(4 * size * (len(vocabulary) - len(words)))
    return WordVectors(vocabulary, np.frombuffer(data, np.float32).reshape(-1, size))


def _read_lines(file: Any, encoding: str) -> Iterator[_Line]:
    file = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP_MAGIC) else file
    if file.peek(4).startswith(b"PK\x03\x04"):
        raise DatasetError("line 1: this is a zip archive; extract the file of vectors first")
    if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-32" if file.peek(4).startswith(codecs.BOM_UTF32_LE) else "utf-16"
    with io.TextIOWrapper(file, encoding, "surrogateescape") as lines:
        for number, line in enumerate(lines, start=1):
            if ("\0" in line or not line.isascii()) and _UNDECODED.search(line):
                raise DatasetError(
                    f"line {number}: this is not {encoding} text; pass its encoding=, or convert "
                    "word2vec's binary format to text"
                )
            if text := line.removeprefix("\ufeff").strip(" \t\n"):
                yield _Line(number, text)


def _parse_lines(lines: Iterable[_Line], limit: int | None) -> tuple[list[str], bytearray, int]:
    """The words, their vectors' bytes, and the size of a vector."""
    first = list(itertools.islice(lines, 2))
    if not first:
        raise DatasetError("line 1: the file is empty; expected lines of a word and its numbers")
    sizes = [len(_SEPARATOR.split(line.text)) - 1 for line in first]
    header, count, size = _HEADER.fullmatch(first[0].text), None, sizes[0]
    if header and (int(header[2]) == 1 or sizes[1:] != [1]):
        count, size = map(int, header.groups())
        del first[0]
    if not size:
        raise DatasetError("line 1: expected a word and its numbers, parted by spaces or tabs")
    numbers: dict[str, int] = {}
    data = bytearray()
    for block in itertools.batched(
        itertools.islice(itertools.chain(first, lines), limit), _BLOCK_LINES
    ):
        words, texts = zip(*(_split_line(line, size) for line in block), strict=True)
        data += _parse_numbers(block, texts).data
        for word, line in zip(words, block, strict=True):
            if numbers.setdefault(word, line.number) != line.number:
                raise DatasetError(f"line {line.number}: {word!r} is also on line {numbers[word]}")
    if not numbers or (count is not None and len(numbers) != min(count, limit or count)):
        raise DatasetError(
            f"line 1: the header announces {count} words, but the file has {len(numbers)}"
        )
    return list(numbers), data, size


def _split_line(line: _Line, size: int) -> tuple[str, str]:
    """The word, which may have spaces as GloVe's ". . ." does, and its numbers."""
    word, _, text = line.text.partition(" ")
    if text and text.count(" ") == size - 1 and "  " not in line.text and "\t" not in line.text:
        return word, text
    fields = _SEPARATOR.split(line.text)
    if len(fields) <= size or any(map(_NUMBER.match, fields[1:-size])):
        raise DatasetError(
            f"line {line.number}: expected a word and {size} numbers, found {len(fields) - 1} "
            f"fields after {fields[0][:40]!r}"
        )
    return " ".join(fields[:-size]), " ".join(fields[-size:])


def _parse_numbers(block: Sequence[_Line], texts: Sequence[str]) -> Matrix:
    try:
        with np.errstate(over="ignore"):
            rows = np.loadtxt(texts, np.float32, comments=None, delimiter=" ", ndmin=2)
        if len(rows) == len(texts) and np.isfinite(rows).all():
            return rows
    except ValueError:
        pass
    if len(block) > 1:
        return np.concatenate([_parse_numbers([a], [b]) for a, b in zip(block, texts, strict=True)])
    fields = texts[0].split(" ")
    field = next((x for x in fields if not _NUMBER.fullmatch(x)), None)
    field = field or max(fields, key=lambda x: abs(float(x)))
    raise DatasetError(f"line {block[0].number}: {field[:40]!r} is not a finite float32 number")
