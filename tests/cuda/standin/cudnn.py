"""Stands for `nvidia-cudnn-frontend`. Among its plans are some that must never be run."""

import enum
from types import SimpleNamespace

import numpy as np

from deeplayer import kernels
from deeplayer.compiler.ir.primitives import attention, images
from deeplayer.compiler.ir.window import Axis, Window
from tests.cuda.standin import state
from tests.cuda.standin.host import Fault
from tests.cuda.standin.operands import BFLOAT16, Operand, overwrite_workspace

__version__ = "0"
data_type = SimpleNamespace(FLOAT=np.dtype(np.float32), BFLOAT16=BFLOAT16, INT32=np.dtype(np.int32))
heur_mode = enum.Enum("heur_mode", "A FALLBACK")
numerical_note = enum.Enum(
    "numerical_note", "TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION NONDETERMINISTIC"
)
# Each plan's note, and its workspace in bytes, which is None if it does not build.
PLANS = [
    (numerical_note.NONDETERMINISTIC, 0),
    (None, None),
    (None, 1 << 40),
    (numerical_note.TENSOR_CORE, 0),
    (None, 1000),
]


class cudnnGraphNotSupportedError(Exception):
    pass


def backend_version():
    return 90000


def create_handle():
    state.refuse_under_capture("making a cuDNN handle")
    state.allocate_outside_pool()
    return SimpleNamespace(stream=0)


def set_stream(handle, stream):
    handle.stream = stream


class Tensor:
    def __init__(self, dim=None, stride=None, data_type=None):
        self.dim, self.stride, self.data_type, self.is_output = dim, stride, data_type, False

    def set_output(self, value):
        self.is_output = value
        return self

    def set_dim(self, dim):
        self.dim = dim
        return self

    def set_stride(self, stride):
        self.stride = stride
        return self

    def set_data_type(self, data_type):
        self.data_type = data_type
        return self


class pygraph:
    def __init__(self, *, io_data_type, intermediate_data_type, compute_data_type, handle):
        assert intermediate_data_type == compute_data_type == data_type.FLOAT
        self._stage, self._excluded, self._built = 0, [], set()

    def tensor(self, dim, stride, data_type):
        return Tensor(dim, stride, data_type)

    def _define(self, compute, inputs, output_count=1):
        """`compute(*inputs, *output shapes)` gives the outputs."""
        self._compute, self._inputs = compute, inputs
        self._outputs = [Tensor() for _ in range(output_count)]
        return self._outputs

    def conv_fprop(self, image, weight, **geometry):
        def compute(x, w, _):
            window = _create_window(w.shape, **geometry)
            return [images.convolution.reference(x, w, None, window, x.shape[1] // w.shape[1])]

        return self._define(compute, [image, weight])[0]

    def conv_dgrad(self, loss, filter, **geometry):
        def compute(gradient, w, shape):
            window, groups = _create_window(w.shape, **geometry), shape[1] // w.shape[1]
            return [images.convolution_wrt_x.reference(gradient, w, shape, window, groups)]

        return self._define(compute, [loss, filter])[0]

    def conv_wgrad(self, image, loss, **geometry):
        def compute(x, gradient, shape):
            window, groups = _create_window(shape, **geometry), x.shape[1] // shape[1]
            return [images.convolution_wrt_weight.reference(x, gradient, window, groups)]

        return self._define(compute, [image, loss])[0]

    def sdpa(self, q, k, v, *, generate_stats, attn_scale, use_causal_mask):
        def compute(q, k, v, *_):
            return attention.attention.reference(*_prepare(q, k, v, attn_scale, use_causal_mask))

        return self._define(compute, [q, k, v], 1 + generate_stats)

    def sdpa_backward(self, q, k, v, o, dO, stats, *, use_deterministic_algorithm, **options):
        def compute(q, k, v, result, gradient, log_totals, *_):
            operands, settings = _prepare(q, k, v, **options)
            upstream = gradient, log_totals, (result * gradient).sum(3, keepdims=True)
            return attention.attention_gradients.reference(operands, upstream, settings)

        if not use_deterministic_algorithm or stats.data_type != data_type.FLOAT:
            raise Fault("the backward pass must be deterministic, and its statistics float32")
        return self._define(compute, [q, k, v, o, dO, stats], 3)

    def _advance(self, stage):
        self._stage += 1
        if self._stage != stage:
            raise Fault("a graph is validated, built and planned once, in that order")

    def validate(self):
        self._advance(1)
        for tensor in (*self._inputs, *self._outputs):
            if min(tensor.stride) != 1 or tensor.is_output != (tensor in self._outputs):
                raise Fault(f"a tensor has strides {tensor.stride}, or is a virtual output")

    def build_operation_graph(self):
        self._advance(2)

    def create_execution_plans(self, heuristics):
        self._advance(3)

    def deselect_numeric_notes(self, notes):
        self._excluded += notes

    def get_execution_plan_count(self):
        return len(PLANS) if self._stage == 3 else 0

    def build_plan_at_index(self, index):
        state.refuse_under_capture("building a cuDNN plan")
        if PLANS[index][0] in self._excluded or PLANS[index][1] is None:
            raise cudnnGraphNotSupportedError(index)
        self._built.add(index)

    def get_workspace_size_plan_at_index(self, index):
        return PLANS[index][1]

    def execute_plan_at_index(self, tensor_dict, workspace, index, handle):
        note, workspace_size = PLANS[index]
        if index not in self._built or note is numerical_note.NONDETERMINISTIC:
            raise Fault(f"plan {index} is not built, or is not deterministic")
        if handle.stream != state.get_current_stream().ptr:
            raise Fault("cuDNN is on another stream than the kernels around it")
        if any(type(x) is not int or x % 16 for x in (workspace, *tensor_dict.values())):
            raise Fault("cuDNN takes addresses that are multiples of 16")
        inputs, outputs = (
            [Operand("a tensor", tensor_dict[x], x.data_type, x.dim, x.stride) for x in tensors]
            for tensors in (self._inputs, self._outputs)
        )

        def step():
            overwrite_workspace(workspace, workspace_size)
            values = [x.read(tf32=note is numerical_note.TENSOR_CORE) for x in inputs]
            with kernels.reference():
                results = self._compute(*values, *(tuple(x.shape) for x in outputs))
            for output, result in zip(outputs, results, strict=True):
                output.write(result)

        state.submit("cudnn", step)


def _create_window(weight_shape, *, pre_padding, post_padding, stride, dilation):
    return Window(*map(Axis, weight_shape[2:], stride, pre_padding, post_padding, dilation))


def _prepare(q, k, v, attn_scale, use_causal_mask):
    """cuDNN's causal mask starts at the top left."""
    counts = np.arange(1, q.shape[2] + 1) if use_causal_mask else np.full(q.shape[2], k.shape[2])
    limits = counts.astype(np.int32).reshape(1, 1, -1, 1)
    return attention.Operands(q, k, v, limits, (), None), attention.Settings(attn_scale)
