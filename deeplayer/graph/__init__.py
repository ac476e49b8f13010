"""Graphs that are built anew for each example, under minnn's names. See docs/graph.md.

>>> import deeplayer.graph as mn
>>> model = mn.Model()
>>> weight, trainer = model.add_parameters((3, 2)), mn.SGDTrainer(model, lr=0.5)
>>> for _ in range(20):
...     _ = mn.reset_computation_graph()
...     loss = mn.log_loss(mn.dot(weight, [1.0, -1.0]), 2)
...     mn.backward(loss)
...     trainer.update()
>>> float(mn.forward(loss)) < 0.1
True
"""

import numpy as xp

from deeplayer.backend.random import seed as set_random_seed
from deeplayer.graph.functions import (
    avg,
    concatenate,
    dot,
    dropout,
    log_loss,
    lookup,
    max,
    relu,
    sigmoid,
    softmax,
    stack,
    sum,
    tanh,
)
from deeplayer.graph.layer import GraphLayer, take_adjustment
from deeplayer.graph.model import Initializer, Model
from deeplayer.graph.tape import ComputationGraph, GraphError, reset_computation_graph
from deeplayer.graph.tensor import (
    Op,
    Parameter,
    Tensor,
    apply,
    asnumpy,
    astensor,
    backward,
    forward,
)
from deeplayer.graph.trainers import (
    AdagradTrainer,
    AdamTrainer,
    MomentumTrainer,
    SGDTrainer,
    Trainer,
)

__all__ = [
    "AdagradTrainer",
    "AdamTrainer",
    "ComputationGraph",
    "GraphError",
    "GraphLayer",
    "Initializer",
    "Model",
    "MomentumTrainer",
    "Op",
    "Parameter",
    "SGDTrainer",
    "Tensor",
    "Trainer",
    "apply",
    "asnumpy",
    "astensor",
    "avg",
    "backward",
    "concatenate",
    "dot",
    "dropout",
    "forward",
    "log_loss",
    "lookup",
    "max",
    "relu",
    "reset_computation_graph",
    "set_random_seed",
    "sigmoid",
    "softmax",
    "stack",
    "sum",
    "take_adjustment",
    "tanh",
    "xp",
]
