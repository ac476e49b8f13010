"""Estimators for scikit-learn: `Classifier`, `Regressor`, `BernoulliRBM` and `DBNClassifier`."""

from deeplayer.interop.sklearn.classifier import DBNClassifier
from deeplayer.interop.sklearn.mlp_classifier import Classifier
from deeplayer.interop.sklearn.mlp_regressor import Regressor
from deeplayer.interop.sklearn.rbm import BernoulliRBM

__all__ = ["BernoulliRBM", "Classifier", "DBNClassifier", "Regressor"]
