"""From groups to launches: which share one, and which may overlap on another stream.

Groups of one level are independent, so they share a launch, each with its own range of blocks.
Whatever nothing waits for, such as the updates of all parameters, joins the last launch.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from deeplayer.compiler.cuda.chains import MOST_PARAMETERS, Chain, ParameterKey
from deeplayer.compiler.cuda.groups import Group, build_groups, build_resident_group

# A group is not postponed if that keeps more bytes of temporaries alive than this.
_MOST_POSTPONED_BYTES = 4 << 20
# A launch overlaps no more levels than this, since its operands stay alive meanwhile.
_MOST_OVERLAPPED_LEVELS = 4
# A plain group of a higher cost shares no launch with tiles, whose registers would slow it.
_MOST_SHARED_COST = 1 << 23


@dataclass(eq=False)
class Launch:
    """It starts at `level`, and must have ended before `deadline`. A `forked` one runs beside the
    main stream."""

    groups: list[Group]
    level: int
    deadline: int
    forked: bool = False

    @property
    def chains(self) -> list[Chain]:
        return [chain for group in self.groups for chain in group.chains]


def schedule_launches(chains: Sequence[Chain], may_be_resident: bool) -> list[Launch]:
    """In order of level. The one launch of each level that is not forked comes last in it."""
    if may_be_resident and (whole := build_resident_group(chains)):
        return [Launch([whole], 0, 1)]
    group_of = build_groups(chains)
    groups = list(dict.fromkeys(group_of.values()))
    successors = {
        group: {group_of[c] for chain in group.chains for c in chain.successors} - {group}
        for group in groups
    }
    last = max((group.level for group in groups), default=0)
    for group in groups:
        if not successors[group] and _count_temporary_bytes(group) <= _MOST_POSTPONED_BYTES:
            group.level = last

    launches: list[Launch] = []
    groups.sort(key=lambda group: group.level)
    for level, members in itertools.groupby(groups, lambda group: group.level):
        peers = []
        for part in _share_launches(list(members)):
            waiting = [other.level for group in part for other in successors[group]]
            deadline = min(level + _MOST_OVERLAPPED_LEVELS, last + 1, *waiting)
            peers.append(Launch(part, level, deadline, forked=True))
        peers.sort(key=lambda launch: -launch.deadline)
        peers[-1].forked, peers[-1].deadline = False, level + 1
        launches += peers
    return launches


def _count_temporary_bytes(group: Group) -> int:
    accesses = [access for chain in group.chains for access in chain.accesses]
    written = {access.symbol.buffer for access in accesses if access.writes}
    return sum(
        b.size for b in {access.symbol.buffer for access in accesses} - written if b.temporary
    )


def _share_launches(groups: Sequence[Group]) -> Iterator[list[Group]]:
    yield from ([group] for group in groups if not group.chains[0].works)
    plain = [group for group in groups if group.chains[0].is_plain]
    tiles = [group for group in groups if group.chains[0].works and group not in plain]
    # Blocks start in order, so those with the longest latency come first.
    plain.sort(key=lambda group: -len(group.chains))
    is_large = sum(chain.cost for group in plain for chain in group.chains) > _MOST_SHARED_COST
    serial = [group for group in plain if group.partition]
    parts = [tiles, plain] if is_large else [[*serial, *tiles, *plain[len(serial) :]]]
    for part in filter(None, parts):
        yield from _limit_parameters(part)


def _limit_parameters(groups: Sequence[Group]) -> Iterator[list[Group]]:
    launch: list[Group] = []
    parameters: set[ParameterKey] = set()
    for group in groups:
        own = {key for chain in group.chains for key in chain.parameters}
        # The margin is for floats that are passed by value in both widths.
        if launch and len(parameters | own) > MOST_PARAMETERS - 64:
            yield launch
            launch, parameters = [], set()
        launch.append(group)
        parameters |= own
    yield launch
