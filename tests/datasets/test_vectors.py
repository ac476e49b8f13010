import gzip

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deeplayer.datasets import DatasetError, read_vectors

CLEAN = 'the 0.5 1\n"#é\u00a0 -2 3e-1\n. . . 4 5\n7 8 9\n'


def read(directory, content, **options):
    path = directory / "vectors.txt"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_vectors(path, **options)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "4 2\n" + CLEAN.replace("\n", " \r\n\r\n"),
        "\ufeff" + CLEAN.replace(" ", "\t").rstrip(),
        CLEAN.encode("utf-16"),
        gzip.compress(CLEAN.encode()),
    ],
)
def test_each_form_gives_the_clean_result(tmp_path, content):
    vocabulary, vectors = read(tmp_path, content)
    assert vocabulary.words == ["the", '"#é\u00a0', ". . .", "7", "<unk>"]
    assert np.array_equal(vectors, np.float32([[0.5, 1], [-2, 0.3], [4, 5], [8, 9], [0, 0]]))
    assert read(tmp_path, content, limit=1, unknown="the").vectors.shape == (1, 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a 1 2\nb 1\n", "line 2: expected a word and 2 numbers"),
        ("a 1 2\nb 1 2 3\n", "line 2: expected a word and 2 numbers"),
        ("a 1 2\nb 0,5 2\n", "line 2: '0,5' is not"),
        ("a 1 2\nb 1 1e50\n", "line 2: '1e50' is not"),
        ("a 1 2\na 3 4\n", "line 2: 'a' is also on line 1"),
        ("3 2\na 1 2\n", "announces 3 words, but the file has 1"),
        (b"1 2\na \x00\x00\x80\x3f", "binary"),
        (gzip.compress(CLEAN.encode())[:-9], "cut short"),
    ],
)
def test_damage_is_named(tmp_path, content, message):
    with pytest.raises(DatasetError, match=message):
        read(tmp_path, content)


PIECES = st.sampled_from(
    [b" ", b"\n", b"\t", b"\r", b"1", b"2", b"a", b"e", b"-", b".", b"\xc2\x85"]
)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(PIECES | st.binary(max_size=2), max_size=20).map(b"".join))
def test_any_bytes_give_vectors_or_a_dataset_error(tmp_path_factory, content):
    try:
        vocabulary, vectors = read(tmp_path_factory.getbasetemp(), content)
    except DatasetError:
        return
    assert len(vectors) == len(vocabulary)
    assert np.isfinite(vectors).all()
