"""`DBNClassifier`: pretraining and fine-tuning as one estimator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
)
from sklearn.preprocessing import StandardScaler
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

import deeplayer as dl
from deeplayer import kernels
from deeplayer.backend.arrays import Array
from deeplayer.interop.sklearn.shared import is_within_unit_range, use_seed


class DBNClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A `DBN`, pretrained by CD-`k` for `pretrain_epochs` a layer, then fine-tuned under a softmax
    head by Adam at `learning_rate` for `epochs`.

    With `visible_units="auto"` the units are binary if the data lies in [0, 1], and otherwise
    Gaussian. For Gaussian units each feature is standardised first, by `scaler_`. The fitted `dbn_`
    is the stack, and `model_` the stack with its head.

    >>> from deeplayer.interop.sklearn import DBNClassifier
    >>> X, y = [[0, 1], [1, 0]] * 50, ["no", "yes"] * 50
    >>> DBNClassifier((16,), random_state=0).fit(X, y).predict([[1, 0]]).tolist()
    ['yes']
    """

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (256, 256),
        *,
        visible_units: Literal["auto", "binary", "gaussian"] = "auto",
        pretrain_epochs: int = 10,
        k: int = 1,
        epochs: int = 50,
        learning_rate: float = 3e-3,
        batch_size: int = 32,
        dropout: float = 0.0,
        verbose: int = 0,
        random_state: Any = None,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.visible_units = visible_units
        self.pretrain_epochs = pretrain_epochs
        self.k = k
        self.epochs = epochs
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.dropout = dropout
        self.verbose = verbose
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, dtype=(np.float32, np.float64))
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        units = self.visible_units
        if units == "auto":
            units = "binary" if is_within_unit_range(X) else "gaussian"
        scaler = None
        if units == "gaussian":
            scaler = StandardScaler().set_output(transform="default")
            X = scaler.fit_transform(X)
        shared: dict[str, Any] = {"batch_size": self.batch_size, "progress": bool(self.verbose)}
        with use_seed(self.random_state):
            dbn = dl.DBN([X.shape[1], *np.ravel(self.hidden_layer_sizes)], visible_units=units)
            model = dbn.classifier(len(classes), dropout=self.dropout)
            adam = dl.Adam(model, self.learning_rate)
            errors = dl.pretrain(dbn, X, epochs=self.pretrain_epochs, k=self.k, **shared)
            history = dl.fit(
                model, X, labels, loss=dl.CrossEntropy, optimizer=adam, epochs=self.epochs, **shared
            )
        self.classes_, self.scaler_, self.dbn_, self.model_ = classes, scaler, dbn, model
        self.reconstruction_errors_ = [layer.loss for layer in errors.layers]
        self.loss_curve_ = history.loss
        return self

    def predict(self, X: Any) -> Array:
        best = self._compute_logits(X).argmax(axis=1)
        return np.asarray(self.classes_[best])

    def predict_proba(self, X: Any) -> Array:
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: Any) -> Array:
        return kernels.log_softmax(self._compute_logits(X))

    def _compute_logits(self, X: Any) -> Array:
        check_is_fitted(self)
        X = validate_data(self, X, dtype=(np.float32, np.float64), reset=False)
        logits: Array = dl.predict(self.model_, self.scaler_.transform(X) if self.scaler_ else X)
        return logits
