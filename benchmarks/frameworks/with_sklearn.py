"""scikit-learn's RBM. It trains by persistent CD, which does the same products as CD-1."""

from typing import Any

import numpy as np
from sklearn.neural_network import BernoulliRBM

from benchmarks.jobs import RBM_RATE, Job, Run


def prepare(job: Job, contestant: str) -> Run:
    weights = [array.copy() for array in job.weights]
    hidden, size = len(weights[0]), job.workload.batch
    model = BernoulliRBM(hidden, learning_rate=RBM_RATE, batch_size=size)
    model.components_, model.intercept_visible_, model.intercept_hidden_ = weights
    model.h_samples_ = np.zeros((size, hidden), np.float32)
    inputs, rng = job.batches(job.x), np.random.default_rng(0)

    def train(epochs: int) -> list[Any]:
        for visible in inputs * epochs:
            # The step inside `fit`, which would draw new weights; `partial_fit` widens to float64.
            model._fit(visible, rng)
        return weights

    return train
