"""`Regressor`: a faster `MLPRegressor`, for any pipeline."""

from __future__ import annotations

from typing import Any, Self

from sklearn.base import RegressorMixin

import deeplayer as dl
from deeplayer.backend.arrays import Array
from deeplayer.interop.sklearn.mlp import BaseMLP, Targets
from deeplayer.interop.sklearn.mlp_data import Scaler, read_targets, read_weights


class Regressor(RegressorMixin, BaseMLP):  # type: ignore[misc]
    """A network under the squared error, with the main arguments of `MLPRegressor`, or the one that
    `build(input_count, output_count)` returns. It learns standardised targets, by `target_scaler_`.

    >>> from deeplayer.interop.sklearn import Regressor
    >>> X, y = [[0], [1]] * 50, [200_000, 300_000] * 50
    >>> Regressor(random_state=0).fit(X, y).predict([[1]]).round(-4)
    array([300000.])
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._fit(X, y, sample_weight, is_partial=False)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch. The first call's targets set their scale."""
        return self._fit(X, y, sample_weight, is_partial=True)

    def predict(self, X: Any) -> Array:
        [outputs] = self._compute_outputs(X)
        y: Array = outputs * self.target_scaler_.scale + self.target_scaler_.mean
        return y[:, 0] if self.n_outputs_ == 1 else y

    def _fit(self, X: Any, y: Any, sample_weight: Any, is_partial: bool) -> Self:
        X = self._read_training_features(X, is_partial or self.warm_start)
        y = read_targets(self, y, X, float).reshape(X.shape[0], -1)
        weights = read_weights(sample_weight, len(y))
        if not self.__sklearn_is_fitted__():
            self.n_outputs_, self.target_scaler_ = y.shape[1], Scaler.measure(y, weights)
        elif y.shape[1] != self.n_outputs_:
            raise ValueError(f"y has {y.shape[1]} outputs, but the model has {self.n_outputs_}")
        scaled = self.target_scaler_.transform(y, float)
        self._train(X, Targets(scaled, weights, dl.MSE, [self.n_outputs_]), is_partial)
        return self
