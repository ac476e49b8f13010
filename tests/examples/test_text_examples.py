import re
import statistics

import pytest

from deeplayer.datasets import read_labelled_text
from tests.examples.test_image_examples import accuracy, run


@pytest.mark.slow
def test_deep_cbow_runs_with_no_files(tmp_path):
    process = run("deep_cbow.py", tmp_path)
    assert accuracy(process) >= 95
    assert process.stdout.endswith("positive ||| A funny and moving film\n")
    assert not (tmp_path / "build/deep_cbow/model.safetensors").exists()  # a real run's place


@pytest.mark.slow
def test_deep_cbow_writes_predictions_and_a_model_that_knows_its_words(tmp_path):
    (tmp_path / "train").write_text("007 ||| Très bon\nno ||| so bad\n" * 100, "utf-8")
    (tmp_path / "test").write_text("no ||| BAD unseen\n007 ||| très ||| bon\n", "utf-8")
    files = "--train", "train", "--dev", "train", "--test", "test", "--output", "out"
    assert accuracy(run("deep_cbow.py", tmp_path, *files)) == 100
    written = read_labelled_text(tmp_path / "out" / "test-predictions.txt")
    assert written == read_labelled_text(tmp_path / "test")
    again = run("deep_cbow.py", tmp_path, "--load", "out/model.safetensors", "Bon")
    assert again.stdout == "007 ||| Bon\n"


@pytest.mark.slow
def test_deep_cbow_names_a_bad_line(tmp_path):
    (tmp_path / "train").write_text("a ||| b\nno label\n")
    process = run("deep_cbow.py", tmp_path, "--train", "train")
    assert (process.returncode, "line 2" in process.stderr) == (2, True)


@pytest.mark.data
def test_deep_cbow_on_the_treebank(tmp_path, data_folder):
    files = [f"--{name}={data_folder}/sst/sst-{name}.txt" for name in ("train", "dev", "test")]
    runs = [run("deep_cbow.py", tmp_path, *files, "--seed", seed) for seed in range(5)]
    assert statistics.fmean(map(accuracy, runs)) >= 42


@pytest.mark.slow
def test_the_recursive_network_generalises_to_deeper_trees(tmp_path):
    process = run("tree_network.py", tmp_path, "--epochs", 2)
    assert process.returncode == 0, process.stderr
    assert float(re.search(r"([\d.]+)%", process.stdout)[1]) >= 90
