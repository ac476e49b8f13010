import collections
import gzip

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deeplayer.datasets import DatasetError, read_labelled_text

CLEAN = "3 ||| A naïve film\n0 ||| Dull\n"
EXPECTED = ([["A", "naïve", "film"], ["Dull"]], ["3", "0"])


def read(folder, content, **options):
    path = folder / "sample.txt"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_labelled_text(path, **options)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN + "\ufeff",
        CLEAN.replace("\n0", "\n\ufeff0"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n \t\n\n"),
        CLEAN.replace(" ", "   "),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ||| ", "|||"),
        CLEAN.replace(" ||| ", "\xa0|||\xa0"),
        CLEAN.rstrip(),
        '3 |||" A naïve film"\n|||\n0 ||| Dull\n',
        "label ||| text\n" + CLEAN,
        "Label|||Sentence\n" + CLEAN.replace("\n0", "\nLabel|||Sentence\n0"),
        '"3 ||| A naïve film",,\n0 ||| Dull\n',
        gzip.compress(CLEAN.encode(), mtime=0),
    ],
)
def test_untidy_files_give_the_clean_result(tmp_path, content):
    assert read(tmp_path, content) == EXPECTED


@pytest.mark.parametrize(
    ("line", "words", "label"),
    [
        ("1 ||| a ||| b", ["a", "|||", "b"], "1"),
        ("1 |||", [], "1"),
        ('"1 ||| a, ""b"""', ["a,", '"b"'], "1"),
        ("007 ||| NaN", ["NaN"], "007"),
        ("very good ||| 2\xa01/2 stars", ["2\xa01/2", "stars"], "very good"),
    ],
)
def test_text_stays_as_written(tmp_path, line, words, label):
    assert read(tmp_path, line) == ([words], [label])


@pytest.mark.parametrize("line", ["no label here", " ||| only words", "3 || two bars"])
def test_a_line_with_no_label_is_named(tmp_path, line):
    with pytest.raises(DatasetError, match=r"sample\.txt, line 4: no label"):
        read(tmp_path, f"{CLEAN}\n{line}\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: the file is empty"),
        ("label ||| text\n\n", "the file is empty"),
        ("A film ||| 3\nDull ||| 0\n", "line 1: .*label before"),
        ("stars ||| opinion\n" + CLEAN, "line 1: the label 'stars'.*header"),
        (CLEAN + '"1 ||| a\nb"\n', "line 3: the quotation mark"),
        (CLEAN.rstrip() + "4 ||| Fine\n", "line 2: .*joined"),
        ("good ||| Finebad ||| Dull\nbad ||| Long\n", "line 1: .*joined"),
        (b"1 ||| a\r\n" * 9000 + b"1 ||| \xff", "line 9001: byte 0xff at offset 81006"),
        (gzip.compress(CLEAN.encode())[:-9], "cut short"),
    ],
    ids=range(9),
)
def test_a_doubtful_file_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(DatasetError, match=message):
        read(tmp_path, content)


def test_the_home_directory_is_expanded(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    assert read(tmp_path, CLEAN) == read_labelled_text("~/sample.txt")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(tmp_path, encoding):
    with pytest.raises(DatasetError, match=r"sample\.txt.*encoding="):
        read(tmp_path, CLEAN.encode(encoding))
    assert read(tmp_path, CLEAN.encode(encoding), encoding=encoding) == EXPECTED


words = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1)


labels = st.sampled_from(["good", "007x", "très bien", "-", "😀"])


@given(st.lists(st.tuples(st.lists(words.filter(lambda w: "|||" not in w)), labels), min_size=1))
def test_round_trip(tmp_path, rows):
    content = "".join(f"{label} ||| {' '.join(sentence)}\n" for sentence, label in rows)
    assert list(zip(*read(tmp_path, content), strict=True)) == rows


@settings(max_examples=300)
@given(
    st.lists(
        st.sampled_from([b"a", b"1", b"|||", b"|", b" ", b"\n", b"\r", b'"', b",", b"\x1f\x8b"])
        | st.binary(max_size=2)
    )
)
def test_any_bytes_are_refused_or_give_a_label_for_each_example(tmp_path, pieces):
    content = b"".join(pieces)
    try:
        sentences, labels = read(tmp_path, content)
    except DatasetError:
        return
    lines = [line for line in content.splitlines() if b"|||" in line]
    assert len(sentences) == len(labels) <= len(lines)
    assert len(labels) >= sum(b"a" in line or b"1" in line for line in lines)
    assert all(labels)
    assert all(word and " " not in word for sentence in sentences for word in sentence)


@pytest.mark.data
def test_the_sentiment_treebank(data_folder):
    sentences, labels = read_labelled_text(data_folder / "sst" / "sst-train.txt")
    assert len(sentences) == 8544
    assert collections.Counter(labels) == {"0": 1092, "1": 2218, "2": 1624, "3": 2322, "4": 1288}
