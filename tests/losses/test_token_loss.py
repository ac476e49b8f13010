import numpy as np
import pytest

import deeplayer as dl
from deeplayer.testing import check_loss

TAGS = dl.Ragged.from_lists([[0, 2, 1], [], [1]])


def test_is_the_mean_over_tokens_and_not_over_sequences(rng):
    logits = TAGS.with_values(rng.normal(size=(4, 3)))
    loss = dl.TokenLoss(dl.CrossEntropy, TAGS)
    chances = np.exp(logits.values) / np.exp(logits.values).sum(1, keepdims=True)
    assert loss(logits) == pytest.approx(-np.log(chances[range(4), TAGS.values]).mean())
    assert loss.correct(logits) == ((chances.argmax(1) == TAGS.values).sum(), 4)
    check_loss(loss, logits)


@pytest.mark.parametrize(
    ("x", "message"),
    [(dl.Ragged(np.ones((4, 3)), [1, 0, 3]), r"\[1 0 3\].*\[3 0 1\]"), (np.ones((4, 3)), "Ragged")],
)
def test_other_lengths_are_refused(x, message):
    with pytest.raises(dl.ShapeError, match=message):
        dl.TokenLoss(dl.CrossEntropy, TAGS)(x)
