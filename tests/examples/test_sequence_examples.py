import re

import pytest

from tests.examples.test_image_examples import run


@pytest.mark.slow
def test_the_character_gpt_learns_a_repeated_sentence(tmp_path):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog. " * 60)
    process = run("character_gpt.py", tmp_path, "--text", "text", "--steps", 50, "--length", 90)
    assert float(re.search(r"Validation loss: (\S+)", process.stdout)[1]) < 0.5
    assert "quick brown fox" in process.stdout.splitlines()[-1][32:]


@pytest.mark.slow
def test_the_forecaster_beats_the_last_season(tmp_path):
    ours, baseline = map(float, re.findall(r": (\d\.\d+)", run("forecaster.py", tmp_path).stdout))
    assert ours < baseline
