import pytest
from hypothesis import given
from hypothesis import strategies as st

import deeplayer as dl

texts = st.lists(st.lists(st.text(max_size=2) | st.just("<unk>"), max_size=6), max_size=5)


@given(texts, texts)
def test_known_words_come_back_and_the_others_are_unknown(seen, other):
    vocabulary = dl.Vocabulary.from_sentences(iter(seen))
    known = {word for sentence in seen for word in sentence}
    assert sorted(vocabulary) == sorted(known | {"<unk>"})
    expected = [[word if word in known else "<unk>" for word in words] for words in seen + other]
    assert vocabulary.decode(vocabulary.encode(iter(seen + other))) == expected


def test_rare_words_are_left_out():
    sentences = [["c", "b", "a"], ["a", "b", "a", "d"]]
    assert dl.Vocabulary.from_sentences(sentences, min_count=2).words == ["<unk>", "a", "b"]
    assert dl.Vocabulary.from_sentences(sentences, max_size=2, unknown="?").words == ["?", "a"]


def test_it_is_saved_with_the_model(tmp_path):
    vocabulary = dl.Vocabulary.from_sentences([["naïve", "2\xa01/2", "007", '"', "nan"]])
    dl.save(tmp_path / "m", dl.Embedding(len(vocabulary), 2), metadata={"words": vocabulary.words})
    assert dl.Vocabulary(dl.read_metadata(tmp_path / "m")["words"]) == vocabulary


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dl.Vocabulary(["?", "a", "a"]), "'a' is listed more than once"),
        (lambda: dl.Vocabulary({"a": 0, "b": 5}), "'b' has 5 where 1"),
        (lambda: dl.Vocabulary([]), "unknown"),
        (lambda: dl.Vocabulary(["?"]).encode(["a fine film"]), "split it"),
        (lambda: dl.Vocabulary(["?"]).decode([[-1]]), "word -1"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("given", "words", "unknown_id"),
    [
        (["the", "film"], ["the", "film", "<unk>"], 2),
        ([",", "UNK"], [",", "UNK", "<unk>"], 2),
        (["[PAD]", "[UNK]", "a"], ["[PAD]", "[UNK]", "a"], 1),
        (["?", "a"], ["?", "a"], 0),
        ({"b": 2, "<unk>": 0, "a": 1}, ["<unk>", "a", "b"], 0),
        ({"b": 2, "a": 1}, ["<unk>", "a", "b"], 0),
        ({"b": 0, "a": 1}, ["b", "a", "<unk>"], 2),
        ({"b", "a"}, ["a", "b", "<unk>"], 2),
    ],
)
def test_given_numbers_are_kept_and_the_unknown_word_has_its_own(given, words, unknown_id):
    vocabulary = dl.Vocabulary(given)
    assert vocabulary.words == words
    assert vocabulary["unseen"] == vocabulary.encode([["unseen"]]).values[0] == unknown_id
    assert dl.Vocabulary(vocabulary.words) == vocabulary


def test_a_layer_s_vocabulary_keeps_its_unknown_word_in_a_checkpoint(tmp_path):
    saved, loaded = dl.Embedding(2, 2), dl.Embedding(2, 2)
    saved.kept = dl.Vocabulary(["a", "other"], unknown="other")
    loaded.kept = dl.Vocabulary(["?"])
    dl.save(tmp_path / "model", saved)
    dl.load(tmp_path / "model", loaded)
    assert loaded.kept == saved.kept
