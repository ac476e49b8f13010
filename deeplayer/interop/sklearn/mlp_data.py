"""Validation and scaling of the data of `Classifier` and `Regressor`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.utils.validation import check_array, check_consistent_length, validate_data

from deeplayer.backend.arrays import Array
from deeplayer.training.data.columns import match_columns
from deeplayer.training.data.tables import convert_table, is_table

_CELLS_PER_BLOCK = 1 << 15  # In float64, a block stays in the L2 cache.


def read_features(estimator: Any, X: Any, reset: bool) -> Any:
    """An array or a CSR matrix. A table's columns are put in the order of the first table's."""
    if reset:
        estimator._column_names = None
    if not is_table(X):
        return validate_data(estimator, X, reset=reset, accept_sparse="csr")
    expected = estimator._column_names

    def order_columns(names: list[str]) -> list[int]:
        if reset:
            estimator._column_names = names
        return match_columns(names, expected or names, "X")

    features = check_array(convert_table(X, "X", order_columns), ensure_all_finite=False)
    if expected is None:
        validate_data(estimator, X, reset=reset, skip_check_array=True)
    return features


def read_targets(estimator: Any, y: Any, X: Any, dtype: Any) -> Any:
    if y is None:
        raise ValueError("fit requires y to be passed, but the target y is None")
    y = y.toarray() if issparse(y) else y
    targets = check_array(y, dtype=dtype, ensure_2d=False, input_name="y", estimator=estimator)
    check_consistent_length(X, targets)
    return targets


def read_weights(sample_weight: Any, row_count: int) -> Any:
    if sample_weight is None:
        return None
    given = np.full(row_count, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights = check_array(
        given, dtype=float, ensure_2d=False, ensure_non_negative=True, input_name="sample_weight"
    )
    if weights.shape != (row_count,):
        raise ValueError(f"sample_weight must have shape ({row_count},), got {weights.shape}")
    if not weights.any():
        raise ValueError("sample_weight is zero in every row")
    return weights


@dataclass
class Scaler:
    """Each column's weighted mean and standard deviation. Unlike `StandardScaler`, it writes the
    model's dtype in the same pass, and allocates nothing else of the data's size."""

    mean: Array
    scale: Array

    @staticmethod
    def measure(x: Array, weights: Array | None) -> Scaler:
        weights = np.ones(len(x)) if weights is None else weights
        origin = x[weights.argmax()].astype(float)  # A constant column then deviates by exactly 0.
        moments = np.zeros((2, x.shape[1]))
        for rows in _split_rows(x):
            deviations = x[rows] - origin
            moments += weights[rows] @ deviations, weights[rows] @ np.square(deviations)
        shift, square = moments / weights.sum()
        variance: Any = square - shift**2
        mean, std = origin + shift, np.sqrt(variance.clip(0))
        return Scaler(mean, np.where(std > 1e-14 * np.abs(mean), std, 1))

    def transform(self, x: Any, dtype: Any) -> Array:
        result, factor = np.empty(x.shape, dtype), 1 / self.scale
        for rows in _split_rows(x):
            block = x[rows].toarray() if issparse(x) else x[rows]
            centered, target = block - self.mean, result[rows]
            np.multiply(centered, factor, out=target)
        return result


def _split_rows(x: Any) -> Iterator[slice]:
    block_size = max(1, _CELLS_PER_BLOCK // x.shape[1])
    return (slice(start, start + block_size) for start in range(0, x.shape[0], block_size))
