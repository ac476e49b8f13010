"""Restricted Boltzmann machines, their stacks, contrastive divergence and likelihood."""

from deeplayer.rbm.annealing import Estimate, estimate_log_partition
from deeplayer.rbm.divergence import ContrastiveDivergence
from deeplayer.rbm.likelihood import log_likelihood, log_partition, pseudo_likelihood
from deeplayer.rbm.machine import RBM
from deeplayer.rbm.stack import DBN

__all__ = [
    "DBN",
    "RBM",
    "ContrastiveDivergence",
    "Estimate",
    "estimate_log_partition",
    "log_likelihood",
    "log_partition",
    "pseudo_likelihood",
]
