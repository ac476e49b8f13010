"""A formula that would take its own pass over memory is computed as its readers pack their blocks.

A normalised activation is then never stored: the next convolution, its weight gradient and the
activation's gradient each compute it again. Nor is a normalisation's input gradient.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from deeplayer.compiler.buffers.nodes import Access, Map, Operand
from deeplayer.compiler.buffers.symbol import Buffer
from deeplayer.compiler.cpu.composition import can_follow, composed
from deeplayer.compiler.cpu.elementwise import cycles_of
from deeplayer.compiler.cpu.llvm.target import lanes_of
from deeplayer.compiler.cpu.stage import Stage

type Bodies = dict[Stage, list[Map | Stage]]

_PASS_CYCLES = 8  # To move one vector between memory and a core. Measured on Zen 3.


def inline_producers(bodies: Bodies, results: Collection[Buffer]) -> None:
    """Remove such formulas' stages from `bodies`, which lists the work that each stage absorbed."""
    stages = list(bodies)
    readers: dict[Buffer, set[int]] = defaultdict(set)
    writers: dict[Buffer, set[int]] = defaultdict(set)
    for position, stage in enumerate(stages):
        for access in _list_accesses(stage, bodies[stage]):
            (writers if access.writes else readers)[access.symbol.buffer].add(position)
    for position, stage in reversed(list(enumerate(stages))):
        if stage.calls or len(bodies[stage]) != 1:
            continue
        [producer] = bodies[stage]
        assert isinstance(producer, Map)
        made = {x.symbol.buffer for x in producer.outputs}
        read = {x.symbol.buffer for x in producer.inputs}
        positions = set().union(*(readers[buffer] for buffer in made))
        if (
            not any(stages[index].packings for index in positions)
            or any(not b.temporary or b in results or writers[b] != {position} for b in made)
            or any(position <= index <= max(positions) for b in read for index in writers[b])
        ):
            continue
        if _inline_into(producer, [stages[index] for index in sorted(positions)], bodies):
            del bodies[stage]
            stages[min(positions)].absorbed += stage.absorbed  # For a profile's labels.
            for buffer in read:
                readers[buffer] = readers[buffer] - {position} | positions


def _list_accesses(stage: Stage, body: Sequence[Map | Stage]) -> list[Access]:
    return [access for node in (stage, *body) for access in node.accesses]


def _inline_into(producer: Map, stages: Sequence[Stage], bodies: Bodies) -> bool:
    """Rewrite every reader in `stages`, or none of them."""
    made = {x.symbol.buffer for x in producer.outputs}
    rewritten: dict[Map | Stage, Map] = {}
    element_count = 0
    for stage in stages:
        sizes = {each.node: each.regions.extents.prod(axis=1).sum() for each in stage.packings}
        for reader in (*sizes, replace(stage, packings=[]), *bodies[stage]):
            if made.isdisjoint(access.symbol.buffer for access in reader.accesses):
                continue
            if isinstance(reader, Stage) or (node := _compose(producer, reader)) is None:
                return False
            rewritten[reader] = node
            element_count += sizes.get(reader, reader.outputs[0].symbol.size)
    size = producer.outputs[0].symbol.size
    input_count = sum(x.symbol.span >= size for x in producer.inputs)
    # A store moves each line twice: it is read before it is written.
    saved_passes = input_count + 2 * len(made) - len(stages) * (input_count - 1)
    saved_cycles = saved_passes * _PASS_CYCLES * size / lanes_of(producer.real)
    is_packed = any(each.node in rewritten for stage in stages for each in stage.packings)
    if not is_packed or cycles_of(producer) * (element_count / size - 1) > saved_cycles:
        return False
    for stage in stages:
        stage.packings = [x._replace(node=rewritten.get(x.node, x.node)) for x in stage.packings]
        bodies[stage] = [rewritten.get(node, node) for node in bodies[stage]]
        stage.cycles += cycles_of(producer)
    return True


def _compose(producer: Map, reader: Map) -> Map | None:
    """`reader` with `producer` inlined, if it reads each result at the index where it is made."""
    shapes = [[size for size in node.shape if size != 1] for node in (producer, reader)]
    if shapes[0] != shapes[1] or producer.indices is not None:
        return None
    inputs, outputs = (
        [Operand(x.symbol.reshape(reader.shape)) for x in operands]
        for operands in (producer.inputs, producer.outputs)
    )
    producer = replace(producer, inputs=inputs, outputs=outputs)
    made = {x.symbol.buffer for x in outputs}
    is_aligned = all(x in outputs for x in reader.inputs if x.symbol.buffer in made)
    if not is_aligned or not can_follow([producer], reader):
        return None
    return composed([producer, reader], made)
