"""`BernoulliRBM`: a faster one than scikit-learn's, with its interface."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

import deeplayer as dl
from deeplayer import kernels
from deeplayer.backend.arrays import Array, aligned_copy, aligned_zeros
from deeplayer.backend.validation import checked, whole_number
from deeplayer.interop.sklearn.shared import is_within_unit_range, use_seed
from deeplayer.kernels.boltzmann.contrast import contrast
from deeplayer.rbm.likelihood import unchecked_pseudo_likelihood

_ROWS_AT_ONCE = 1024


def _iterate_blocks(X: Any, size: int) -> Iterator[Array]:
    for start in range(0, X.shape[0], size):
        block = X[start : start + size]
        yield block.toarray() if issparse(block) else block


@kernels.kernel
def _persistent_step(
    batch: Array, weight: Array, visible_bias: Array, hidden_bias: Array, chains: Array, lr: Array
) -> None:
    found = contrast(batch, (weight, visible_bias, hidden_bias), "binary", 1, True, chains)
    kernels.update(_apply_update, [weight], lr, found.correction, 0.0)
    kernels.update(_apply_update, [visible_bias], lr, found.model_visible, found.visible)
    kernels.update(_apply_update, [hidden_bias], lr, found.model_hidden, found.hidden)


def _apply_update(value: Any, lr: Any, model: Any, data: Any) -> Any:
    return value - lr * (model - data)


class BernoulliRBM(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A binary RBM trained by persistent CD, with the arguments, methods and fitted attributes of
    `sklearn.neural_network.BernoulliRBM`.

    Two things differ. `score_samples` counts every unit, so it is exact and not random. Values
    outside [0, 1] are trained on, but with a warning.

    >>> import numpy as np
    >>> from deeplayer.interop.sklearn import BernoulliRBM
    >>> model = BernoulliRBM(2, random_state=0).fit(np.eye(3))
    >>> model.components_.shape, model.to_rbm()
    ((2, 3), RBM(3, 2))
    """

    def __init__(
        self,
        n_components: int = 256,
        *,
        learning_rate: float = 0.1,
        batch_size: int = 10,
        n_iter: int = 10,
        verbose: int = 0,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.n_iter = n_iter
        self.verbose = verbose
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Start afresh, and make `n_iter` passes over the rows, in their order."""
        epochs = whole_number(self.n_iter, "n_iter", 0)
        X = self._prepare_input(X, afresh=True)
        with use_seed(self.random_state_):
            for epoch in range(epochs):
                self._learn(X, self.batch_size)
                if self.verbose:
                    score = self._compute_scores(X[:_ROWS_AT_ONCE]).mean()
                    print(f"epoch {epoch + 1}/{epochs}  pseudo-likelihood {score:.2f}")
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Take one step, with all of `X` as its batch."""
        X = self._prepare_input(X, afresh=not hasattr(self, "components_"))
        with use_seed(self.random_state_):
            self._learn(X, X.shape[0])
        return self

    def transform(self, X: Any) -> Array:
        """p(h = 1 | v) for each row, in the float dtype of `X`."""
        weight, _, bias = self._get_arrays()
        X = self._validate_input(X)
        weight, blocks = weight.astype(X.dtype, copy=False), _iterate_blocks(X, _ROWS_AT_ONCE)
        return np.concatenate([kernels.sigmoid(kernels.linear(v, weight, bias)) for v in blocks])

    def score_samples(self, X: Any) -> Array:
        """The pseudo-likelihood of each row: Σᵢ log p(vᵢ | all the other units)."""
        check_is_fitted(self)
        return self._compute_scores(self._validate_input(X))

    def gibbs(self, v: Any) -> Array:
        """The visible states, as booleans, after one Gibbs step from a row or from many."""
        weight, visible_bias, hidden_bias = self._get_arrays()
        v = v.toarray() if issparse(v) else np.asarray(v)
        with use_seed(getattr(self, "random_state_", self.random_state)):
            _, hidden = kernels.hidden_states(np.atleast_2d(v), weight, hidden_bias)
            _, visible = kernels.visible_states(hidden, weight, visible_bias)
        return visible.astype(bool).reshape(v.shape)

    def to_rbm(self) -> dl.RBM:
        """A copy as a layer, to sample from, stack, or measure the likelihood of."""
        arrays = self._get_arrays()
        rbm = dl.to(dl.RBM(*arrays[0].shape[::-1]), dtype=arrays[0].dtype)
        rbm.weight.value, rbm.visible_bias.value, rbm.hidden_bias.value = arrays
        return rbm

    def _prepare_input(self, X: Any, afresh: bool) -> Any:
        hidden = whole_number(self.n_components, "n_components", 1)
        chains = whole_number(self.batch_size, "batch_size", 1)
        checked("learning_rate", self.learning_rate, positive=True)
        X = self._validate_input(X, reset=afresh)
        if not is_within_unit_range(X):
            warnings.warn(
                f"binary units take values in [0, 1], got {X.min():g} to {X.max():g}; scale the "
                "data into that range, as MinMaxScaler does",
                stacklevel=3,
            )
        if afresh or not hasattr(self, "random_state_"):
            self.random_state_ = check_random_state(self.random_state)
        if afresh:
            drawn = self.random_state_.normal(0, 0.01, (hidden, X.shape[1]))
            self.components_ = aligned_copy(drawn, X.dtype)
            self.intercept_visible_ = aligned_zeros((X.shape[1],), X.dtype)
            self.intercept_hidden_ = aligned_zeros((hidden,), X.dtype)
        if afresh or not hasattr(self, "h_samples_"):
            self.h_samples_ = aligned_zeros((chains, hidden), X.dtype)
        return X

    def _learn(self, X: Any, batch_size: int) -> None:
        arrays, lr = self._get_arrays(), np.array(self.learning_rate, np.float64)
        for batch in _iterate_blocks(X, batch_size):
            _persistent_step(batch, *arrays, self.h_samples_, lr)

    def _compute_scores(self, X: Any) -> Array:
        blocks = _iterate_blocks(X, _ROWS_AT_ONCE)
        return np.concatenate([unchecked_pseudo_likelihood(v, *self._get_arrays()) for v in blocks])

    def _validate_input(self, X: Any, reset: bool = False) -> Any:
        floats = (np.float64, np.float32)
        return validate_data(self, X, accept_sparse="csr", dtype=floats, reset=reset)

    def _get_arrays(self) -> tuple[Array, Array, Array]:
        check_is_fitted(self)
        return self.components_, self.intercept_visible_, self.intercept_hidden_

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
