"""What `Classifier` and `Regressor` share: their arguments, the model and the training."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

import deeplayer as dl
from deeplayer.backend.arrays import Array
from deeplayer.backend.validation import checked, whole_number
from deeplayer.interop.sklearn.mlp_data import Scaler, read_features
from deeplayer.interop.sklearn.shared import use_seed

_ACTIVATIONS: dict[str, Callable[[], dl.Layer]] = {
    "relu": dl.ReLU,
    "tanh": dl.Tanh,
    "logistic": dl.Sigmoid,
    "identity": dl.Identity,
}
_MAX_AUTO_BATCH_SIZE, _PREDICTION_BATCH_SIZE = 200, 2048


class Targets(NamedTuple):
    """`y` as `loss` takes it, with the number of outputs that each part of `loss` needs."""

    y: Any
    weights: Array | None
    loss: Any
    widths: list[int]
    strata: Array | None = None


class _Split(dl.Derived):
    """One tuple item for each of several losses."""

    def __init__(self, widths: list[int]) -> None:
        self.bounds = tuple(np.cumsum(widths)[:-1].tolist())

    def forward(self, x: Any, /) -> Any:
        return tuple(np.split(x, self.bounds, axis=1))


@dataclass(repr=False, eq=False)
class BaseMLP(BaseEstimator):  # type: ignore[misc]
    hidden_layer_sizes: int | Sequence[int] = (100,)
    activation: Literal["relu", "tanh", "logistic", "identity"] = "relu"
    _: KW_ONLY
    build: Callable[[int, int], dl.Layer] | None = None
    solver: Literal["adam", "sgd"] | Callable[[dl.Layer], dl.Optimizer] = "adam"
    alpha: float = 1e-4
    batch_size: int | Literal["auto"] = "auto"
    learning_rate_init: float = 1e-3
    max_iter: int = 200
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    verbose: bool = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    standardize: bool | Literal["auto"] = "auto"
    dtype: Any = "auto"

    def _read_training_features(self, X: Any, can_continue: bool) -> Any:
        """A fit that does not continue first discards the model, which it may not match."""
        if not can_continue:
            self.__dict__.pop("model_", None)
        return read_features(self, X, reset=not self.__sklearn_is_fitted__())

    def _train(self, X: Any, targets: Targets, is_partial: bool) -> None:
        epochs = 1 if is_partial else whole_number(self.max_iter, "max_iter", 1)
        if not self.__sklearn_is_fitted__():
            self._initialize(X, targets, is_partial)
        data, validation = (self._scale_features(X), targets.y, targets.weights), None
        if self.early_stopping and not is_partial:
            data, validation = self._hold_out(data, targets.strata)
        x, y, weights = data
        row_count = x.shape[0] if weights is None else int(np.count_nonzero(weights))
        batch_size = _MAX_AUTO_BATCH_SIZE if self.batch_size == "auto" else self.batch_size
        batch_size = min(whole_number(batch_size, "batch_size", 1), int(row_count))
        if isinstance(self.solver, str):  # As in scikit-learn, alpha is relative to a batch's sum.
            mean_weight = 1 if weights is None else float(weights.sum()) / row_count
            self.optimizer_.weight_decay = checked("alpha", self.alpha) / (batch_size * mean_weight)
        stopping = dl.EarlyStopping(
            whole_number(min(self.n_iter_no_change, epochs), "n_iter_no_change", 1) + 1,
            min_delta=checked("tol", self.tol),
            restore_best=validation is not None,
        )
        with use_seed(self._random_state):
            history = dl.fit(
                self.model_,
                x,
                y,
                loss=targets.loss,
                optimizer=self.optimizer_,
                epochs=epochs,
                batch_size=batch_size,
                sample_weights=weights,
                shuffle=self.shuffle,
                progress=bool(self.verbose),
                validation=validation,
                callbacks=[] if is_partial else [stopping],
            )
        self.history_, self.n_iter_, self.loss_ = history, len(history.loss), history.loss[-1]
        self.loss_curve_ += history.loss
        if self.n_iter_ == epochs and not is_partial:
            message = f"the loss has not converged to tol={self.tol} in max_iter={epochs} epochs"
            warnings.warn(message, ConvergenceWarning, stacklevel=4)

    def _initialize(self, X: Any, targets: Targets, is_partial: bool) -> None:
        _require_choice("standardize", self.standardize, ["auto", True, False])
        standardize = self.standardize
        if standardize == "auto":  # One batch may not show a column's range.
            standardize = not (issparse(X) or is_partial or self.build)
        elif standardize and issparse(X):
            raise ValueError("standardize=True would make the sparse X dense; use MaxAbsScaler")
        self.scaler_ = Scaler.measure(X, targets.weights) if standardize else None
        is_auto = isinstance(self.dtype, str) and self.dtype == "auto"
        # On so few rows, float64 takes no longer than float32.
        keeps_float64 = X.dtype == np.float64 and X.shape[0] <= _MAX_AUTO_BATCH_SIZE
        self.dtype_ = np.dtype((float if keeps_float64 else np.float32) if is_auto else self.dtype)
        self._random_state = check_random_state(self.random_state)
        with use_seed(self._random_state):
            model = (self.build or self._build_mlp)(X.shape[1], sum(targets.widths))
        if not isinstance(model, dl.Layer):
            raise TypeError(f"build(input_count, output_count) must return a layer, got {model!r}")
        model = model >> _Split(targets.widths) if len(targets.widths) > 1 else model
        self.optimizer_: Any = self._make_optimizer(dl.to(model, dtype=self.dtype_))
        self.model_, self.loss_curve_ = model, list[float]()

    def _build_mlp(self, input_count: int, output_count: int) -> dl.Layer:
        _require_choice("activation", self.activation, list(_ACTIVATIONS))
        hidden = [
            whole_number(n, "hidden_layer_sizes", 1) for n in np.ravel(self.hidden_layer_sizes)
        ]
        stages: list[dl.Layer] = []
        for inputs, outputs in zip([input_count, *hidden], [*hidden, output_count], strict=True):
            stages += (
                dl.Dense(inputs, outputs, initializer=dl.Glorot()),
                _ACTIVATIONS[self.activation](),
            )
        return dl.Chain(stages[:-1])

    def _make_optimizer(self, model: dl.Layer) -> dl.Optimizer:
        if callable(self.solver):
            return self.solver(model)
        _require_choice("solver", self.solver, ["adam", "sgd"])
        lr = checked("learning_rate_init", self.learning_rate_init, positive=True)
        has_bias = any(name.endswith("bias") for name in dl.parameters(model))
        groups = {"*bias": {"weight_decay": 0}} if has_bias else None
        if self.solver == "adam":
            return dl.Adam(model, lr, (self.beta_1, self.beta_2), self.epsilon, groups=groups)
        return dl.Momentum(
            model, lr, self.momentum, nesterov=self.nesterovs_momentum, groups=groups
        )

    def _hold_out(self, data: Any, strata: Array | None) -> list[Any]:
        """The training part and the validation part of `data`."""
        splits = train_test_split(
            np.arange(data[0].shape[0]),
            test_size=checked("validation_fraction", self.validation_fraction, 1, positive=True),
            stratify=strata,
            random_state=self._random_state,
        )
        return [dl.map_leaves(lambda part, rows=rows: part[rows], data) for rows in splits]

    def _scale_features(self, X: Any) -> Any:
        return X if self.scaler_ is None else self.scaler_.transform(X, self.dtype_)

    def _compute_outputs(self, X: Any) -> list[Array]:
        """The model's output in float64, as one matrix for each loss."""
        check_is_fitted(self)
        x = self._scale_features(read_features(self, X, reset=False))
        outputs = dl.predict(self.model_, x, batch_size=_PREDICTION_BATCH_SIZE)
        return [dl.to_device(part, "cpu").astype(float) for part in dl.flatten(outputs)[0]]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.target_tags.multi_output = True
        return tags


def _require_choice(name: str, value: Any, choices: list[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")
