"""Typed, composable layers that state their own gradients, and train fast."""

from deeplayer import kernels
from deeplayer.backend import templates  # noqa: F401 (it registers a hook)
from deeplayer.backend.arrays import Sequences
from deeplayer.backend.devices import DeviceError, array_module, has_gpu, to_device
from deeplayer.backend.errors import DivergenceError
from deeplayer.backend.initializers import Constant, Glorot, He, Initializer, LeCun, Normal, Uniform
from deeplayer.backend.models import parameters, state, to
from deeplayer.backend.parameter import Parameter
from deeplayer.backend.precision import allow_bfloat16, allow_tf32
from deeplayer.backend.random import generator, seed
from deeplayer.backend.threads import get_num_threads, set_num_threads
from deeplayer.checkpoints.file import CheckpointError
from deeplayer.checkpoints.loading import load, read_metadata
from deeplayer.checkpoints.parts import PartialLoadWarning
from deeplayer.checkpoints.saving import save
from deeplayer.compiler.guards import ReplayError
from deeplayer.derivatives.arrays.errors import TracingError
from deeplayer.derivatives.by_name import compute_gradients, ravel_parameters, unravel_parameters
from deeplayer.derivatives.derived import Derived
from deeplayer.derivatives.objectives import objective
from deeplayer.derivatives.transforms import grad, jvp, scan, stop_gradient, vjp
from deeplayer.editing.lora import add_lora, merge_lora
from deeplayer.editing.reparametrize import reparametrize
from deeplayer.editing.traversal import get_layer, map_layers
from deeplayer.kernels import BMLSError
from deeplayer.kernels.sequences.ragged import Ragged
from deeplayer.kernels.sequences.sparse import SparseColumns, SparseRows
from deeplayer.layers.activations import (
    GELU,
    SELU,
    Elementwise,
    LeakyReLU,
    ReLU,
    Sigmoid,
    SiLU,
    Softplus,
    Tanh,
)
from deeplayer.layers.attention import CrossAttention, SelfAttention
from deeplayer.layers.augmentation import RandomCrop, RandomFlip
from deeplayer.layers.batch_norm import BatchNorm
from deeplayer.layers.branches import Concatenate, Product, Residual, Sum
from deeplayer.layers.checkpointed import Checkpointed
from deeplayer.layers.columns import Col2Im, Im2Col
from deeplayer.layers.conv1d import Conv1d
from deeplayer.layers.conv2d import Conv2d
from deeplayer.layers.conv_transpose2d import ConvTranspose2d
from deeplayer.layers.dense import Dense
from deeplayer.layers.dropout import Dropout
from deeplayer.layers.embedding import Embedding
from deeplayer.layers.group_norm import GroupNorm
from deeplayer.layers.layer_norm import LayerNorm
from deeplayer.layers.local_response_norm import LocalResponseNorm
from deeplayer.layers.matmul import MatMul
from deeplayer.layers.per_token import PerToken
from deeplayer.layers.pooling import AvgPool1d, AvgPool2d, GlobalAvgPool2d, MaxPool1d, MaxPool2d
from deeplayer.layers.positions import PositionalEmbedding, RotaryEmbedding
from deeplayer.layers.recurrent import GRU, LSTM
from deeplayer.layers.recurrent_ends import Bidirectional, LastStep
from deeplayer.layers.reshaping import Flatten, Reshape, Transpose
from deeplayer.layers.rms_norm import RMSNorm
from deeplayer.layers.sequence_pool import SequencePool
from deeplayer.layers.softmax import LogSoftmax, Softmax
from deeplayer.layers.standardize import Standardize
from deeplayer.layers.upsample import Upsample
from deeplayer.layers.weights import Weights, move_parameters
from deeplayer.layers.wiring import Identity, Parallel, Select
from deeplayer.layers.word_dropout import WordDropout
from deeplayer.losses.cross_entropy import CrossEntropy
from deeplayer.losses.ctc import CTCLoss
from deeplayer.losses.elementwise import L1, MSE, BinaryCrossEntropy, Huber
from deeplayer.losses.focal import FocalLoss
from deeplayer.losses.kl_divergence import KLDivergence
from deeplayer.losses.token_loss import TokenLoss
from deeplayer.optimizers.adaptive import Adagrad, Adam, AdamW, RMSProp
from deeplayer.optimizers.adaptive_step import AdaptiveStep
from deeplayer.optimizers.lbfgs import LBFGS
from deeplayer.optimizers.rule import Rule
from deeplayer.optimizers.schedules import CosineSchedule, StepSchedule, WarmUp
from deeplayer.optimizers.sgd import SGD, Momentum
from deeplayer.rbm.annealing import estimate_log_partition
from deeplayer.rbm.divergence import ContrastiveDivergence
from deeplayer.rbm.likelihood import log_likelihood, log_partition, pseudo_likelihood
from deeplayer.rbm.machine import RBM
from deeplayer.rbm.stack import DBN
from deeplayer.replay import engine as _engine  # noqa: F401 (it sets the protocols' hook)
from deeplayer.replay.inference import compile
from deeplayer.replay.step import TrainingStep
from deeplayer.streaming.generation import generate
from deeplayer.streaming.model import StreamingModel
from deeplayer.summary import Summary, summary
from deeplayer.training.averaging import EMA
from deeplayer.training.callbacks import Callback, Run
from deeplayer.training.data.examples import Items
from deeplayer.training.data.sources import Batches
from deeplayer.training.early_stopping import EarlyStopping
from deeplayer.training.evaluation import Evaluation, evaluate
from deeplayer.training.fit import fit
from deeplayer.training.history import History
from deeplayer.training.periodic import Checkpoint
from deeplayer.training.plateau import ReduceOnPlateau
from deeplayer.training.prediction import predict
from deeplayer.training.pretrain import StackHistory, pretrain
from deeplayer.training.profile import Profile, profile
from deeplayer.vocabulary import Vocabulary
from deeplayer_protocols import (
    Array,
    Branches,
    Chain,
    Combinator,
    Composite,
    DiffArithmetic,
    Fork,
    Frozen,
    Function,
    Images,
    KeepsShape,
    Lambda,
    Layer,
    LayerError,
    Learner,
    Loss,
    Many,
    Matrix,
    Movable,
    NoAdjustment,
    Optimizer,
    Preserving,
    PreservingFunction,
    Repeat,
    ShapeError,
    Stages,
    StructureError,
    Wrapper,
    add,
    flatten,
    is_recomputing,
    is_replayable,
    is_training,
    map_leaves,
    moved,
    named_leaves,
    recomputing,
    scale,
    training,
    unflatten,
)

__version__ = "0.2.0"

__all__ = [
    "DBN",
    "EMA",
    "GELU",
    "GRU",
    "L1",
    "LBFGS",
    "LSTM",
    "MSE",
    "RBM",
    "SELU",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdaptiveStep",
    "Array",
    "AvgPool1d",
    "AvgPool2d",
    "BMLSError",
    "BatchNorm",
    "Batches",
    "Bidirectional",
    "BinaryCrossEntropy",
    "Branches",
    "CTCLoss",
    "Callback",
    "Chain",
    "Checkpoint",
    "CheckpointError",
    "Checkpointed",
    "Col2Im",
    "Combinator",
    "Composite",
    "Concatenate",
    "Constant",
    "ContrastiveDivergence",
    "Conv1d",
    "Conv2d",
    "ConvTranspose2d",
    "CosineSchedule",
    "CrossAttention",
    "CrossEntropy",
    "Dense",
    "Derived",
    "DeviceError",
    "DiffArithmetic",
    "DivergenceError",
    "Dropout",
    "EarlyStopping",
    "Elementwise",
    "Embedding",
    "Evaluation",
    "Flatten",
    "FocalLoss",
    "Fork",
    "Frozen",
    "Function",
    "GlobalAvgPool2d",
    "Glorot",
    "GroupNorm",
    "He",
    "History",
    "Huber",
    "Identity",
    "Im2Col",
    "Images",
    "Initializer",
    "Items",
    "KLDivergence",
    "KeepsShape",
    "Lambda",
    "LastStep",
    "Layer",
    "LayerError",
    "LayerNorm",
    "LeCun",
    "LeakyReLU",
    "Learner",
    "LocalResponseNorm",
    "LogSoftmax",
    "Loss",
    "Many",
    "MatMul",
    "Matrix",
    "MaxPool1d",
    "MaxPool2d",
    "Momentum",
    "Movable",
    "NoAdjustment",
    "Normal",
    "Optimizer",
    "Parallel",
    "Parameter",
    "PartialLoadWarning",
    "PerToken",
    "PositionalEmbedding",
    "Preserving",
    "PreservingFunction",
    "Product",
    "Profile",
    "RMSNorm",
    "RMSProp",
    "Ragged",
    "RandomCrop",
    "RandomFlip",
    "ReLU",
    "ReduceOnPlateau",
    "Repeat",
    "ReplayError",
    "Reshape",
    "Residual",
    "RotaryEmbedding",
    "Rule",
    "Run",
    "Select",
    "SelfAttention",
    "SequencePool",
    "Sequences",
    "ShapeError",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "SparseColumns",
    "SparseRows",
    "StackHistory",
    "Stages",
    "Standardize",
    "StepSchedule",
    "StreamingModel",
    "StructureError",
    "Sum",
    "Summary",
    "Tanh",
    "TokenLoss",
    "TracingError",
    "TrainingStep",
    "Transpose",
    "Uniform",
    "Upsample",
    "Vocabulary",
    "WarmUp",
    "Weights",
    "WordDropout",
    "Wrapper",
    "add",
    "add_lora",
    "allow_bfloat16",
    "allow_tf32",
    "array_module",
    "compile",
    "compute_gradients",
    "estimate_log_partition",
    "evaluate",
    "fit",
    "flatten",
    "generate",
    "generator",
    "get_layer",
    "get_num_threads",
    "grad",
    "has_gpu",
    "is_recomputing",
    "is_replayable",
    "is_training",
    "jvp",
    "kernels",
    "load",
    "log_likelihood",
    "log_partition",
    "map_layers",
    "map_leaves",
    "merge_lora",
    "move_parameters",
    "moved",
    "named_leaves",
    "objective",
    "parameters",
    "predict",
    "pretrain",
    "profile",
    "pseudo_likelihood",
    "ravel_parameters",
    "read_metadata",
    "recomputing",
    "reparametrize",
    "save",
    "scale",
    "scan",
    "seed",
    "set_num_threads",
    "state",
    "stop_gradient",
    "summary",
    "to",
    "to_device",
    "training",
    "unflatten",
    "unravel_parameters",
    "vjp",
]
