"""Which temporaries are stored as bfloat16: those that a call of a library rounds anyway."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from deeplayer.compiler.buffers.symbol import Buffer, Symbol
from deeplayer.compiler.cuda.chains import Node
from deeplayer.compiler.cuda.library import LibraryCall
from deeplayer.compiler.cuda.loops import Loop
from deeplayer.compiler.cuda.work import Work, squeezed


def narrow_buffers(
    nodes: Sequence[Node], results: Collection[Buffer], narrow: Collection[Buffer]
) -> tuple[list[Node], set[Buffer]]:
    """The nodes, with copies wherever a rounded operand must stay float32, and all buffers that
    hold bfloat16. Those in `narrow` do so already."""
    rounded: set[Buffer] = set()
    exact = set(results)
    for operand, is_rounded in _list_operands(nodes):
        (rounded if is_rounded else exact).add(operand)
    narrow = {*narrow, *(buffer for buffer in rounded - exact if buffer.temporary)}

    kept: list[Node] = []
    copies: dict[Buffer, dict[Symbol, Buffer]] = {}  # Those of each buffer that are up to date.
    for node in nodes:
        after = []
        if isinstance(node, Loop):
            narrow |= {own for own, binding in node.bindings.items() if binding.source in narrow}
            body, narrow = narrow_buffers(node.body, node.outer_buffers, narrow)
            node = replace(node, body=body)
        elif isinstance(node, LibraryCall) and node.rounded:
            operands = [*node.inputs, *node.outputs]
            for index in (index for index in node.rounded if operands[index].buffer not in narrow):
                x, part = operands[index], _sort_axes(operands[index])
                buffer = copies.get(x.buffer, {}).get(part) or Buffer(x.span * x.dtype.itemsize)
                copy = replace(part, buffer=buffer, start=0)
                if index >= len(node.inputs):
                    after.append(_create_copy(part, copy, node.label))
                elif buffer not in narrow:
                    kept.append(_create_copy(copy, part, node.label))
                    copies.setdefault(x.buffer, {})[part] = buffer
                narrow.add(buffer)
                operands[index] = replace(x, buffer=buffer, start=0)
            count = len(node.inputs)
            node = replace(node, inputs=operands[:count], outputs=operands[count:])
        kept += [node, *after]
        for access in (a for new in (node, *after) for a in new.accesses if a.writes):
            copies.pop(access.symbol.buffer, None)
    return kept, narrow


def _list_operands(nodes: Sequence[Node]) -> Iterator[tuple[Buffer, bool]]:
    """The buffer of each operand of a library, and whether that call rounds it."""
    for node in nodes:
        if isinstance(node, LibraryCall):
            for index, x in enumerate((*node.inputs, *node.outputs)):
                yield x.buffer, index in node.rounded
        elif isinstance(node, Loop):
            for buffer, is_rounded in _list_operands(node.body):
                yield node.get_source(buffer), is_rounded


def _sort_axes(x: Symbol) -> Symbol:
    """The elements of `x`, once each. A view and its transposes give the same."""
    return squeezed(x[*(slice(None) if step else slice(1) for step in x.steps)].transpose(x.order))


def _create_copy(target: Symbol, source: Symbol, label: str | None) -> Work:
    like = Symbol.new(source.shape, source.dtype)
    return Work(lambda code, place, x: [x], source.dtype, like, [source], [target], label=label)
