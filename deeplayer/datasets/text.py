"""Files of `label ||| words`, one example a line."""

import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from deeplayer.datasets.errors import DatasetError
from deeplayer.datasets.idx import GZIP_MAGIC

_BYTE_ORDER_MARK = "\ufeff"
# Only spaces and tabs part words: treebanks join the halves of "2 1/2" with a no-break space.
_WORD = re.compile(r"[^ \t]+")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*+)"[,;]*')
_HEADER = re.compile(
    r"(?:#\s*)?(?:label|class|category|sentiment|polarity|rating|score|target|tag|y)s?\s*\|\|\|\s*"
    r"(?:text|word|token|sentence|phrase|review|document|content|message|tweet|x)s?",
    re.IGNORECASE,
)


class LabelledText(NamedTuple):
    """Sentences as lists of words, and the label of each as the file spells it."""

    sentences: list[list[str]]
    labels: list[str]


def read_labelled_text(path: str | os.PathLike[str], *, encoding: str = "utf-8") -> LabelledText:
    """Read lines of `label ||| words`, gzipped or not. Blank lines and a header are skipped.

    Words and labels stay as they are written: nothing is lower-cased or turned into a number.

    >>> import pathlib, tempfile
    >>> from deeplayer.datasets import read_labelled_text
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "reviews.txt")
    ...     _ = path.write_text("good ||| A fine film\\nbad ||| Dull\\n")
    ...     read_labelled_text(path)
    LabelledText(sentences=[['A', 'fine', 'film'], ['Dull']], labels=['good', 'bad'])
    """
    content = Path(path).expanduser().read_bytes()
    try:
        rows = list(_parse_rows(_decode(content, encoding)))
        _check_rows(rows)
    except DatasetError as error:
        raise DatasetError(f"{path}, {error}") from None
    # Interning keeps one copy of each word, however often it occurs.
    sentences = [list(map(sys.intern, _WORD.findall(row.sentence))) for row in rows]
    return LabelledText(sentences, [sys.intern(row.label) for row in rows])


class _Row(NamedTuple):
    line_number: int
    label: str
    sentence: str


def _decode(content: bytes, encoding: str) -> str:
    if content.startswith(GZIP_MAGIC):
        try:
            content = gzip.decompress(content)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DatasetError(f"the gzip data is damaged or cut short: {error}") from None
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        offset = len(content) - len(error.object) + error.start  # A codec may skip its mark.
        before = content[:offset].decode(encoding, "replace")
        line_number = 1 + len(re.findall(r"\r\n?|\n", before))
        raise DatasetError(
            f"line {line_number}: byte 0x{content[offset]:02x} at offset {offset} is not "
            f"{encoding} text; save the file as UTF-8, or pass its encoding="
        ) from None


def _parse_rows(text: str) -> Iterator[_Row]:
    for line_number, raw_line in enumerate(io.StringIO(text, newline=None), start=1):
        # Files joined end to end keep a byte-order mark, and a header, at each seam.
        line = raw_line.removeprefix(_BYTE_ORDER_MARK).strip()
        if cell := _QUOTED_CELL.fullmatch(line):
            line = cell[1].replace('""', '"').strip()
        if line in ("", "|||") or _HEADER.fullmatch(line):
            continue
        label, separator, sentence = line.partition("|||")
        # A spreadsheet that split the line at each bar quotes the words with their leading space.
        if (cell := _QUOTED_CELL.fullmatch(sentence)) and cell[1].startswith(" "):
            sentence = cell[1].replace('""', '"')
        label, sentence = label.strip(), sentence.strip()
        if not (separator and label):
            raise DatasetError(
                f"line {line_number}: no label; expected 'label ||| words', found {line[:60]!r}"
            )
        if label.startswith('"') and label.count('"') % 2:
            raise DatasetError(
                f"line {line_number}: the quotation mark before the label in {line[:60]!r} is not "
                "closed at the end of the line"
            )
        yield _Row(line_number, label, sentence)


def _check_rows(rows: list[_Row]) -> None:
    """Refuse what parses, but is unlikely to be what the file's author meant."""
    if not rows:
        raise DatasetError("line 1: the file is empty; expected lines of 'label ||| words'")
    labels = {row.label for row in rows[1:]}
    first = rows[0]
    has_numbers = len(rows) > 2 and all(map(_NUMBER.fullmatch, labels))
    if has_numbers and not _NUMBER.fullmatch(first.label):
        raise DatasetError(
            f"line {first.line_number}: the label {first.label!r} is the only one that is not a "
            "number; if the line is a header, delete it"
        )
    labels.add(first.label)
    if any(" " in label for label in labels) and all(_NUMBER.fullmatch(r.sentence) for r in rows):
        raise DatasetError(
            f"line {first.line_number}: every line has one number after '|||'; expected the label "
            "before it, and the words after"
        )
    label_lengths = set(map(len, labels))
    for row in rows:
        for before in map(str.rstrip, row.sentence.split("|||")[:-1]):
            if (
                any(before[-length:] in labels for length in label_lengths)
                or (before[-1:].isdigit() and _NUMBER.fullmatch(row.label))
                or before.lower().endswith("label")
                or _BYTE_ORDER_MARK in before
            ):
                raise DatasetError(
                    f"line {row.line_number}: a second 'label |||' at {before[-30:]!r}; if two "
                    "files were joined here, add the missing newline"
                )
