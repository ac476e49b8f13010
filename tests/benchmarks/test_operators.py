import numpy as np
import pytest

from benchmarks.kernels import agree, summary
from deeplayer import kernels
from tests.test_catalogues import LAYERS

# These do no work of their own, or are timed as part of another row.
UNTIMED = """
    BMLSError kernel reference convert assign reshape concatenate_wrt_parts next_key positions
    activate activate_wrt_x elementwise update reduce mean_loss cross_entropy_with_gradient
    logistic normal_cdf uniform_at WordDropout TokenLoss RBM DBN
    Branches Chain Checkpointed Combinator Elementwise Frozen Lambda Many Repeat StreamingModel
    Identity Parallel Select
    Constant Glorot He LeCun Normal Uniform
"""


def test_results_agree_only_if_they_are_close():
    x = np.array([1.0, -2.0])
    assert agree(x + 1e-6, x)
    assert not any(agree(other, x) for other in (x + 0.1, x[:1], x * np.nan))


def test_the_summary_names_slow_rows_and_judges_both_targets():
    text = summary({"a, odd": 0.5, "b, odd": 32.0}, ["b, odd"])
    assert "1 of 2 rows under 0.9×; none: MISSED\n  a, odd: 0.50×" in text
    assert "Geometric mean 4.00×; at least 2×: met\nDIFFERENT RESULTS: b, odd" in text
    assert "none: met\nGeometric mean 1.00×; at least 2×: MISSED" in summary({"a": 1.0}, [])


@pytest.mark.peer
def test_every_kernel_and_layer_has_a_row():
    from benchmarks.operators.timing import names

    timed = {name.split()[0] for name in names()}
    assert sorted({*kernels.__all__, *LAYERS} - timed - set(UNTIMED.split())) == []


@pytest.mark.peer
def test_both_sides_of_each_row_compute_the_same():
    from benchmarks.operators.timing import names, prepare

    rows = [(name, 2) for name in names()]
    agreed = map(agree, prepare("ours", rows, False), prepare("theirs", rows, False))
    assert [name for name, same in zip(names(), agreed, strict=True) if not same] == []
