"""Groups: dependent chains in one launch, with a block's barriers in place of further launches.

Each block takes some rows through all of a group's chains. So layer normalisation is one launch,
and so are both passes of a narrow model. With one row, one block does everything.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from deeplayer.compiler.cuda.chains import MOST_PARAMETERS, Chain
from deeplayer.compiler.cuda.partitions import Partition, find_partition, list_row_counts

# Estimates for an H100: a launch in a graph, in microseconds; the terms that a block sums in one;
# and the blocks that run at that speed at once.
_LAUNCH_TIME, _BLOCK_RATE, _PARALLEL_BLOCKS = 2.0, 10_000, 400
_MOST_CHAINS = 48  # In a group. It bounds the time that NVRTC takes for one kernel.
# Up to this cost, one block takes a whole step sooner than several launches do.
MOST_RESIDENT_COST = 1 << 18


@dataclass(eq=False)
class Group:
    """It starts once all groups of lower levels have ended. Only a single chain has no partition.

    A `resident` group is a whole program, whose block loops over the steps.
    """

    chains: list[Chain]
    level: int
    partition: Partition | None = None
    resident: bool = False

    @property
    def delay(self) -> float:
        """The microseconds that are lost by having no more blocks than rows."""
        if self.partition is None:
            return 0
        blocks = min(self.partition.row_count / self.partition.fewest_rows, _PARALLEL_BLOCKS)
        cost = sum(chain.cost for chain in self.chains)
        return cost / _BLOCK_RATE * (1 / max(blocks, 1) - 1 / _PARALLEL_BLOCKS)


def build_resident_group(chains: Sequence[Chain]) -> Group | None:
    """The whole program as one block's loop, if it is a small one that updates state."""
    if (
        any(chain.guarded and chain.depth for chain in chains)
        and all(chain.is_plain for chain in chains)
        and sum(chain.cost for chain in chains) <= MOST_RESIDENT_COST
        and _fits_one_kernel(chains, 2 * _MOST_CHAINS)
    ):
        return Group(list(chains), 0, find_partition(dict.fromkeys(chains), 1), resident=True)
    return None


def build_groups(chains: Sequence[Chain]) -> dict[Chain, Group]:
    """The group of each chain, at the lowest level possible. `chains` are sorted by depth."""
    heights: dict[Chain, int] = {}
    for chain in reversed(chains):
        heights[chain] = 1 + max((heights[other] for other in chain.successors), default=0)
    groups: dict[Chain, Group] = {}
    for chain in chains:
        level = max((groups[other].level for other in chain.predecessors), default=-1)
        hosts = [*dict.fromkeys(groups[c] for c in chain.predecessors if groups[c].level == level)]
        # Rows are made coarser only for the longest path, or it would lose its parallelism.
        waiting = (c for host in hosts for member in host.chains for c in member.successors)
        is_critical = all(heights[c] <= heights[chain] for c in waiting if c not in groups)
        group = _merge_groups(hosts, chain, is_critical) or Group([chain], level + 1)
        groups |= dict.fromkeys(group.chains, group)
    return groups


def _merge_groups(hosts: Sequence[Group], chain: Chain, may_coarsen: bool) -> Group | None:
    chains = [*(member for host in hosts for member in host.chains), chain]
    if not (hosts and all(c.is_plain for c in chains) and _fits_one_kernel(chains, _MOST_CHAINS)):
        return None
    partitions = [host.partition for host in hosts if host.partition is not None]
    finest = math.gcd(*(partition.row_count for partition in partitions))
    counts = {math.gcd(finest, n) for n in (finest, *list_row_counts(chain))} - {0}
    if not may_coarsen:
        counts = {finest} if finest else counts - ({1} if chain.works[0].like.size > 1 else set())
    if chain.guarded and not chain.successors and chain.works[0].like.size > 1:
        counts -= {1}  # An update waits for the last launch, rather than delay a single block.
    for count in sorted(counts, reverse=True):
        row_sizes: dict[Chain, int | None] = dict.fromkeys(chains)
        for old in partitions:
            row_sizes |= {c: size * old.row_count // count for c, size in old.row_sizes.items()}
        if partition := find_partition(row_sizes, count):
            group = Group(chains, hosts[0].level, partition)
            if group.delay - sum(host.delay for host in hosts) <= _LAUNCH_TIME:
                return group
    return None


def _fits_one_kernel(chains: Sequence[Chain], most_chains: int) -> bool:
    if len(chains) > most_chains:
        return False
    return len({key for chain in chains for key in chain.parameters}) <= MOST_PARAMETERS // 2
