"""The derivatives of a scan are scans."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from deeplayer.backend.threads import get_num_threads
from deeplayer.compiler.ir import views
from deeplayer.compiler.ir.graph import Aliases, Graph, Op, Value
from deeplayer.compiler.ir.primitives.products import product
from deeplayer.compiler.ir.primitives.reductions import reduce
from deeplayer.compiler.ir.tracer import Tracer
from deeplayer.compiler.ir.tracing import get_trace, trace_graph
from deeplayer.compiler.passes.dead_code import eliminate_dead_code
from deeplayer.compiler.passes.recomputation import find_recomputable_values
from deeplayer.derivatives.adjustments import Adjustments
from deeplayer.derivatives.arrays.operations import multiply_matrices
from deeplayer.derivatives.arrays.scanning import Body, bind_scan, scan
from deeplayer.derivatives.arrays.subgraphs import borrow, inline_graph, split_arrays
from deeplayer.derivatives.pullbacks import Pullback, trace_pullback
from deeplayer.derivatives.rules.table import (
    FORWARD_RULES,
    LAYER_PRIMITIVES,
    REVERSE_RULES,
    Call,
    fill_zeros,
)
from deeplayer.derivatives.tape import Tape, make_sources

# A running total must stay in the second-level cache, and adding to it must cost little beside the
# product of each thread's rows. Tuned on recurrent cells and neural ODEs.
_MAX_CARRIED_ELEMENTS, _MIN_CARRIED_ROWS = 1 << 16, 20


def _find_active(body: Body, indices: Sequence[int]) -> list[int]:
    """The given inputs, and the float state that they may reach."""
    floats = [i for i, x in enumerate(body.graph.inputs[: body.state_count]) if x.dtype.kind == "f"]
    return sorted({*floats, *indices})


def _push_forward(call: Call, tangents: Sequence[Any]) -> list[Any]:
    body: Body = call.get("body")
    count = body.state_count
    active = _find_active(body, [index for index, t in enumerate(tangents) if t is not None])
    carried = [index for index in active if index < count]
    sliced = [index for index in active if count <= index < count + body.sequence_count]
    state, sequences, constants = body.partition(call.inputs)
    varying: list[int] = []

    def step(old: list[Tracer], slices: list[Tracer]) -> tuple[list[Any], list[Any]]:
        inputs = make_sources([*old[:count], *slices[: len(sequences)], *constants])
        given = [*old[count:], *slices[len(sequences) :]]
        given += [borrow(tangents[index]) for index in active[len(given) :]]
        seeds = {inputs[index].value: t for index, t in zip(active, given, strict=True)}
        tape = Tape()
        results = inline_graph(body.graph, inputs)
        pushed = tape.stop(results).push_forward(seeds)
        varying[:] = [i for i in range(count, len(results)) if pushed[i] is not None]
        new = [fill_zeros(pushed[index], results[index]) for index in carried]
        return results[:count] + new, results[count:] + [pushed[index] for index in varying]

    initial = [fill_zeros(tangents[index], state[index]) for index in carried]
    sequences_with_tangents = sequences + [tangents[index] for index in sliced]
    final, stacked = bind_scan(
        step, state + initial, sequences_with_tangents, body.length, body.reverse
    )
    pushed = [*final[count:], *stacked[len(stacked) - len(varying) :]]
    by_index = dict(zip([*carried, *varying], pushed, strict=True))
    return [by_index.get(index) for index in range(len(call.outputs))]


def _find_recomputed(ops: list[Op], varying: Sequence[Value]) -> set[Value]:
    """The results that the backward scan computes again: those that are the same at every step,
    and cheap ones whose operands take no more memory to stack."""
    dependent, recomputed = set(varying), set[Value]()
    for op in ops:
        if op.written or op.primitive is views.write_back or not dependent.isdisjoint(op.inputs):
            dependent.update(op.outputs)
        else:
            recomputed.update(op.outputs)
    graph = Graph(ops=ops)
    constants = {x for op in ops for x in op.inputs} - dependent
    aliases, cheap = Aliases(graph), find_recomputable_values(graph, constants)
    for op in ops:
        roots = {aliases[x] for x in op.inputs if x in dependent}
        sizes = [math.prod(x.shape) for x in roots]
        recomputed.update(x for x in op.outputs if x in cheap and sum(sizes) <= math.prod(x.shape))
    return recomputed


def _save_residuals(
    call: Call, outputs: Sequence[int], active: Sequence[int]
) -> tuple[Pullback, list[Any], set[int]]:
    """Trace the step's pullback from the cotangents of `outputs`, and make the forward scan stack
    what that reads. Returns it, its residuals, and the indices of those that are sequences."""
    body: Body = call.get("body")
    first_constant = body.state_count + body.sequence_count
    staged: list[Any] = []

    def run_step(*arguments: Tracer) -> list[Tracer]:
        inputs = [borrow(x) for x in arguments]
        sources, tape = [x.value for x in inputs], Tape()
        results = inline_graph(body.graph, inputs)
        tape.stop(results[index] for index in outputs)
        recomputed = _find_recomputed(tape.ops, sources[:first_constant])

        def pull_back(cotangents: list[Tracer]) -> Any:
            adjustments = call.adjustments and Adjustments(call.adjustments.layers)
            required = [sources[index] for index in active]
            pulled = tape.pull_back(cotangents, required, adjustments, call.is_masked, recomputed)
            return pulled, adjustments and adjustments.make_dense()

        staged.extend(trace_pullback(pull_back, tape.outputs))
        return results

    inner = trace_graph(run_step, body.graph.inputs)
    pullback, saved = staged[0], [x.value for x in staged[1]]
    operands = list(zip(inner.graph.inputs, [*call.inputs, *inner.free], strict=True))
    known = dict(operands[body.state_count :])
    op, count = call.op, body.state_count
    stacked = inner.graph.outputs[count:]
    stacked += [x for x in dict.fromkeys(saved) if x not in known and x not in stacked]
    inner.graph.outputs[count:] = stacked
    graph = replace(eliminate_dead_code(inner.graph), inputs=inner.graph.inputs[: len(op.inputs)])
    extended = replace(body, graph=graph)
    added = [Value(x.shape, x.dtype) for x in extended.get_output_types()[len(op.outputs) :]]
    op.settings, op.outputs = {"body": extended}, (*op.outputs, *added)
    known |= {
        x: call.read(output)
        for x, output in zip(stacked, op.outputs[count:], strict=True)
        if x not in known
    }
    constants = {value for value, _ in operands[first_constant:]}
    return (
        pullback,
        [known[x] for x in saved],
        {i for i, x in enumerate(saved) if x not in constants},
    )


class _SumOverSteps:
    """Plans the sum of a step's results over all steps.

    A weight's gradient is a sum of small products. Stacked, their operands give one large product.
    On the CPU, a step with many rows rather multiplies them at once, while they are in the cache.
    """

    def __init__(self) -> None:
        self._producers: dict[Value, Op] = {
            x: op for op in get_trace().graph.ops for x in op.outputs
        }
        self.stacked: list[Tracer] = []
        self.carried: list[Tracer] = []

    def plan(self, value: Value) -> Callable[[Sequence[Any], Sequence[Any]], Any]:
        """A function from the stacked arrays and the carried sums to the sum of `value`."""
        if self._is_carried(value):
            return self._carry(value)
        op = self._producers[value]
        if op.primitive is product:
            left, right = self._stack(op.inputs[0], True), self._stack(op.inputs[1], False)
            return lambda stacked, _: multiply_matrices(left(stacked).T, right(stacked))
        parts = [self.plan(x) for x in op.inputs]
        return lambda *found: Call(op, (), ()).apply_to(part(*found) for part in parts)

    def _is_carried(self, value: Value) -> bool:
        """Whether `value` is added to a running total as it is, and not term by term."""
        op = self._producers.get(value)
        if op is None:
            return True
        if op.primitive is views.reshape or _is_sum_of_equals(op):
            return all(map(self._is_carried, op.inputs))
        if op.primitive is product and [x.ndim for x in op.inputs] == [2, 2]:
            row_count = op.inputs[0].shape[1] / get_num_threads()
            is_small = math.prod(value.shape) <= _MAX_CARRIED_ELEMENTS
            return get_trace().device == "cpu" and is_small and row_count >= _MIN_CARRIED_ROWS
        return op.primitive is not views.transpose

    def _carry(self, value: Value) -> Callable[..., Any]:
        index = len(self.carried)
        self.carried.append(get_trace().wrap(value))
        return lambda stacked, carried: carried[index]

    def _stack(self, matrix: Value, is_transposed: bool) -> Callable[[Sequence[Any]], Any]:
        op, index = self._producers.get(matrix), len(self.stacked)
        if op is not None and op.primitive is views.transpose and op.settings["axes"] == (1, 0):
            return self._stack(op.inputs[0], not is_transposed)
        self.stacked.append(get_trace().wrap(matrix))

        def merge_steps(stacked: Sequence[Any]) -> Any:
            x = stacked[index].mT if is_transposed else stacked[index]
            return x.reshape(x.shape[0] * x.shape[1], x.shape[2])

        return merge_steps


def _is_sum_of_equals(op: Op) -> bool:
    instructions = getattr(op.settings.get("formula"), "instructions", ())
    types = [(x.shape, x.dtype) for x in (*op.inputs, *op.outputs)]
    is_add = [instruction.function for instruction in instructions] == [np.add]
    return is_add and op.primitive is not reduce and types == [types[0]] * 3


def _pull_back(call: Call, cotangents: Sequence[Any], indices: Sequence[int]) -> list[Any]:
    body: Body = call.get("body")
    count, active = body.state_count, _find_active(body, indices)
    carried = [index for index in active if index < count]
    seeded = [i for i in range(count, len(cotangents)) if cotangents[i] is not None]
    pullback, residuals, sequence_indices = _save_residuals(call, carried + seeded, active)
    sliced = sum(index < count + body.sequence_count for index in active)
    sequences = [cotangents[i] for i in seeded] + [residuals[i] for i in sorted(sequence_indices)]
    plans: list[Any] = []

    def step(old: list[Tracer], slices: list[Tracer]) -> tuple[list[Any], list[Any]]:
        remaining = iter(slices[len(seeded) :])
        saved = [next(remaining) if i in sequence_indices else x for i, x in enumerate(residuals)]
        pulled, adjustments = pullback([*old[: len(carried)], *slices[: len(seeded)]], saved)
        terms, template = split_arrays((pulled[sliced:], adjustments))
        outputs, output_template = split_arrays(pulled[len(carried) : sliced])
        sums = _SumOverSteps()
        plans[:] = (
            template,
            output_template,
            [sums.plan(x.value) for x in terms],
            sums.carried,
            len(outputs),
        )
        totals = [
            total + term for total, term in zip(old[len(carried) :], sums.carried, strict=False)
        ]
        new = [fill_zeros(g, x) for g, x in zip(pulled, old[: len(carried)], strict=False)]
        return new + totals, outputs + sums.stacked

    state = [fill_zeros(cotangents[index], call.inputs[index]) for index in carried]
    # A first trace of the step tells which sums it carries.
    bind_scan(step, state, sequences, body.length, not body.reverse)
    state += [fill_zeros(None, x) for x in plans[3]]
    final, stacked = bind_scan(step, state, sequences, body.length, not body.reverse)
    template, output_template, sums, _, output_count = plans
    for_constants, adjustments = template.fill(
        compute_sum(stacked[output_count:], final[len(carried) :]) for compute_sum in sums
    )
    if adjustments:
        call.adjustments.merge(adjustments)
    pulled = [*final[: len(carried)], *output_template.fill(stacked), *for_constants]
    by_index = dict(zip(active, pulled, strict=True))
    return [by_index[index] for index in indices]


FORWARD_RULES[scan], REVERSE_RULES[scan] = _push_forward, _pull_back
LAYER_PRIMITIVES.add(scan)
