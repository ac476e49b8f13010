"""The protocols of deeplayer: layers, pipelines and adjustments, with no numerics."""

from .branches import Branches, Combinator, Fork
from .chain import Chain, Many
from .composite import Composite, Wrapper
from .errors import LayerError, ShapeError, StructureError
from .frozen import Frozen
from .function import Function, Lambda, Loss
from .layer import KeepsShape, Layer, is_replayable
from .learner import Learner
from .mode import is_recomputing, is_training, recomputing, training
from .optimizer import Optimizer
from .preserving import Preserving, PreservingFunction
from .repeat import Repeat
from .stages import Stages
from .trees import flatten, map_leaves, named_leaves, unflatten
from .values import DiffArithmetic, Movable, NoAdjustment, add, moved, scale
from .values import renew as renew
from .variables import Array, Images, Matrix

__all__ = [
    "Array",
    "Branches",
    "Chain",
    "Combinator",
    "Composite",
    "DiffArithmetic",
    "Fork",
    "Frozen",
    "Function",
    "Images",
    "KeepsShape",
    "Lambda",
    "Layer",
    "LayerError",
    "Learner",
    "Loss",
    "Many",
    "Matrix",
    "Movable",
    "NoAdjustment",
    "Optimizer",
    "Preserving",
    "PreservingFunction",
    "Repeat",
    "ShapeError",
    "Stages",
    "StructureError",
    "Wrapper",
    "add",
    "flatten",
    "is_recomputing",
    "is_replayable",
    "is_training",
    "map_leaves",
    "moved",
    "named_leaves",
    "recomputing",
    "scale",
    "training",
    "unflatten",
]
