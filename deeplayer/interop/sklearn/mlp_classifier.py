"""`Classifier`: a faster `MLPClassifier`, for any pipeline."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import log_expit, log_softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets, is_multilabel
from sklearn.utils.validation import column_or_1d

import deeplayer as dl
from deeplayer.backend.arrays import Array
from deeplayer.interop.sklearn.mlp import BaseMLP, Targets
from deeplayer.interop.sklearn.mlp_data import read_targets, read_weights


@dataclass(repr=False, eq=False, kw_only=True)
class Classifier(ClassifierMixin, BaseMLP):  # type: ignore[misc]
    """A network under cross-entropy, with the main arguments of `MLPClassifier`, or the one that
    `build(input_count, output_count)` returns, which gives logits.

    `y` has any labels, in one column or several, or is a multilabel matrix of 0 and 1.
    `class_weight` is "balanced", a dict, or for several columns a list of dicts.

    >>> from deeplayer.interop.sklearn import Classifier
    >>> X, y = [[0, 1], [1, 0]] * 50, ["no", "yes"] * 50
    >>> Classifier(random_state=0).fit(X, y).predict([[1, 0]]).tolist()
    ['yes']
    """

    class_weight: Any = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._fit(X, y, None, sample_weight, is_partial=False)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Train for one epoch. The first call needs all the `classes`: for several columns, a list
        with those of each."""
        if classes is None and not self.__sklearn_is_fitted__():
            raise ValueError("classes must be passed on the first call to partial_fit")
        if isinstance(self.class_weight, str):
            raise ValueError(
                f"class_weight={self.class_weight!r} needs all the labels; give partial_fit a "
                "dict, from compute_class_weight"
            )
        return self._fit(X, y, classes, sample_weight, is_partial=True)

    def predict(self, X: Any) -> Array:
        logits = self._compute_outputs(X)
        if self._is_multilabel:
            return np.asarray(logits[0] > 0, self._labels[0].dtype)
        pairs = zip(self._labels, logits, strict=True)
        columns = [labels[part[:, : len(labels)].argmax(axis=1)] for labels, part in pairs]
        predictions: Array = np.stack(columns, axis=1) if len(columns) > 1 else columns[0]
        return predictions

    def predict_log_proba(self, X: Any) -> Any:
        logits = self._compute_outputs(X)
        if self._is_multilabel:
            return log_expit(logits[0])
        pairs = zip(self._labels, logits, strict=True)
        parts = [log_softmax(part[:, : len(labels)], axis=1) for labels, part in pairs]
        return parts if len(parts) > 1 else parts[0]

    def predict_proba(self, X: Any) -> Any:
        """One column for each of `classes_`. For several outputs, a list of such matrices."""
        return dl.map_leaves(np.exp, self.predict_log_proba(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows in which every output is right."""
        if not isinstance(getattr(self, "classes_", None), list):
            return float(super().score(X, y, sample_weight))
        is_correct = (self.predict(X) == np.asarray(y)).all(axis=1)
        return float(np.average(is_correct, weights=sample_weight))

    def _fit(self, X: Any, y: Any, classes: Any, sample_weight: Any, is_partial: bool) -> Self:
        X = self._read_training_features(X, is_partial or self.warm_start)
        y = read_targets(self, y, X, None)
        y = column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y
        check_classification_targets(y)
        columns = list(y.reshape(len(y), -1).T)
        if not self.__sklearn_is_fitted__():
            self._find_classes(columns, classes, is_multilabel(y))
        elif classes is not None and y.ndim == 1 and set(classes) != set(self.classes_):
            raise ValueError(f"classes={classes!r} differs from the first call's {self.classes_}")
        if len(columns) != len(self._labels):
            raise ValueError(f"y has {len(columns)} outputs, but the model has {len(self._labels)}")
        codes = list(map(_encode_labels, columns, self._labels))
        weights = self._weigh_rows(columns, codes, read_weights(sample_weight, len(y)))
        widths = [max(len(labels), 2) for labels in self._labels]
        if self._is_multilabel:
            targets = Targets(np.stack(codes, axis=1), weights, dl.BinaryCrossEntropy, [len(codes)])
        elif len(codes) > 1:
            targets = Targets(tuple(codes), weights, (dl.CrossEntropy,) * len(codes), widths)
        else:
            targets = Targets(codes[0], weights, dl.CrossEntropy, widths, strata=codes[0])
        self._train(X, targets, is_partial)
        return self

    def _find_classes(self, columns: list[Array], classes: Any, is_indicator: bool) -> None:
        is_nested = classes is not None and len(columns) > 1 and np.ndim(classes[0]) > 0
        self._is_multilabel: bool = bool(
            is_indicator and not is_nested and np.isin(columns, (0, 1)).all()
        )
        self.n_outputs_ = len(columns)
        self._labels: list[Array]
        self.classes_: Any
        if self._is_multilabel:
            self._labels = [np.array([0, 1], columns[0].dtype)] * len(columns)
            self.classes_ = np.arange(len(columns))
        else:
            given = classes if is_nested else [classes] * len(columns)
            self._labels = list(map(np.unique, columns if classes is None else given))
            self.classes_ = self._labels if len(columns) > 1 else self._labels[0]

    def _weigh_rows(self, columns: list[Array], codes: list[Array], given: Any) -> Any:
        """The sample weights, times each output's class weights."""
        settings, weights = self.class_weight, given
        if settings is None:
            return given
        settings = settings if isinstance(settings, list) else [settings] * len(columns)
        if len(settings) != len(columns):
            raise ValueError(f"class_weight has {len(settings)} dicts for {len(columns)} outputs")
        for setting, labels, column, code in zip(
            settings, self._labels, columns, codes, strict=True
        ):
            if isinstance(setting, str):  # A class that does not occur has no balanced weight.
                labels, code = np.unique(column, return_inverse=True)
            by_class = compute_class_weight(setting, classes=labels, y=column, sample_weight=given)
            by_class = np.where(np.isinf(by_class), 0, by_class)
            weights = by_class[code] * (1 if weights is None else weights)
        return read_weights(weights, len(codes[0]))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _encode_labels(column: Array, labels: Array) -> Array:
    codes: Array = np.searchsorted(labels, column).clip(max=len(labels) - 1)
    if len(unknown := column[labels[codes] != column]):
        raise ValueError(f"y has the label {unknown[:1].tolist()[0]!r}, which is not in {labels}")
    return codes
