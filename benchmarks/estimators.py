"""`Classifier` and `Regressor` beside scikit-learn's networks, and an epoch on a sparse matrix.

python -m benchmarks.estimators [speed] [sparse] [scores]
"""

from __future__ import annotations

import sys
import time
import warnings
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import deeplayer as dl
from benchmarks.measure import seconds
from deeplayer.interop.sklearn import Classifier, Regressor

ROUND_COUNT = 3


def compare_speed() -> None:
    """Whole fits of new estimators, taken in turn. The first round warms the disk cache."""
    large = datasets.make_classification(100_000, 50, n_informative=20, random_state=0)
    cases = {"digits": (datasets.load_digits(return_X_y=True), 200), "100,000 × 50": (large, 10)}
    for name, ((x, y), epochs) in cases.items():
        settings = {"max_iter": epochs, "n_iter_no_change": epochs, "batch_size": 200}
        for dtype in ("float64", "float32"):
            times: dict[Any, list[float]] = {Classifier: [], MLPClassifier: []}
            for kind in [*times] * ROUND_COUNT:
                time.sleep(0.2)  # The other's threads stop spinning.
                times[kind].append(seconds(partial(kind(**settings).fit, x.astype(dtype), y)))
            ours, theirs = map(min, times.values())
            print(
                f"{name}, {dtype}, {epochs} epochs: {ours:.3f} s, "
                f"MLPClassifier {theirs:.3f} s, {theirs / ours:.1f}×"
            )


def time_sparse_epoch() -> None:
    generator, entry_count = np.random.default_rng(0), 4000 * 20
    entries = np.ones(entry_count, np.float32), generator.integers(400_000, size=entry_count)
    x = sparse.csr_array((*entries, np.arange(0, entry_count + 1, 20)), shape=(4000, 400_000))
    y = generator.integers(16, size=4000)
    options: dict[str, Any] = {"epochs": 1, "batch_size": 32, "progress": False}
    for kind in (dl.SGD, dl.Adam):
        model = dl.Dense(400_000, 16)
        fit = partial(dl.fit, model, x, y, loss=dl.CrossEntropy, optimizer=kind(model), **options)
        first, *others = (seconds(fit) for _ in range(ROUND_COUNT))
        print(f"sparse epoch, {kind.__name__}: {min(others):.3f} s, the first {first:.3f} s")


def compare_scores() -> None:
    """Accuracy or R² with default arguments, as the mean of five folds."""
    print("data set: ours, scikit-learn's, scikit-learn's after StandardScaler")
    for name in ("iris", "wine", "breast_cancer", "diabetes", "digits"):
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        is_regression = name == "diabetes"
        ours, theirs = (Regressor, MLPRegressor) if is_regression else (Classifier, MLPClassifier)
        folds = (KFold if is_regression else StratifiedKFold)(shuffle=True, random_state=0)
        peer = theirs(random_state=0)
        estimators = ours(random_state=0), peer, make_pipeline(StandardScaler(), peer)
        scores = [cross_val_score(each, x, y, cv=folds).mean() for each in estimators]
        print(f"{name}: {', '.join(f'{score:.3f}' for score in scores)}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", ConvergenceWarning)
    parts = {"speed": compare_speed, "sparse": time_sparse_epoch, "scores": compare_scores}
    for part in sys.argv[1:] or parts:
        parts[part]()
