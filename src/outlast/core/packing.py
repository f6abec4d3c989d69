"""How much of one node a pool's tasks can use, whichever stages and sizes they are of."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from ..protocol.resources import Capacity, Resources
from .cluster import NodeGroup

READY = 0  # the wave of the tasks that could start now


class Demand(NamedTuple):
    """Tasks of one size that have yet to start. Those of one `wave` are expected to be ready at the same time."""

    size: Resources
    tasks: int
    wave: int = READY


def first_tasks(work: list[Demand], most: int) -> list[Demand]:
    """So many of those that are ready, at most."""
    chosen = []
    for size, tasks, wave in work:
        if wave == READY and most > 0:
            chosen.append(Demand(size, min(tasks, most)))
            most -= tasks
    return chosen


def capacity_for(work: list[Demand], node: Capacity, group: NodeGroup, options_set_memory: bool) -> Capacity:
    """Enough for each size by itself, and for each wave side by side, as far as they fit the node."""
    waves: dict[int, Counter[Resources]] = {}
    for size, tasks, wave in work:
        waves.setdefault(wave, Counter())[Resources(size.cpus, size.mem, size.gpus)] += tasks
    alone = [{size: tasks} for wave in waves.values() if len(wave) > 1 for size, tasks in wave.items()]
    default_mem = None if options_set_memory else group.default_mem
    names_memory = any(each.size.mem for each in work)
    needs = [_side_by_side(each, node, group, default_mem, names_memory) for each in (*waves.values(), *alone)]
    return Capacity(max(need.cpus for need in needs), max(need.mem for need in needs), max(need.gpus for need in needs))


def _side_by_side(
    tasks: dict[Resources, int], node: Capacity, group: NodeGroup, default_mem: int | None, names_memory: bool
) -> Capacity:
    """Filled in the order given. Memory is left to the site, as 0, where that gives each task its due."""
    cpus = mem = gpus = count = 0
    for size, waiting in tasks.items():
        share = node.mem * size.cpus // group.capacity.cpus if names_memory and group.is_memory_known else 0
        own_mem = size.mem or default_mem or share
        left = Capacity(node.cpus - cpus, node.mem - mem, node.gpus - gpus)
        slots = min(left.slots(size._replace(mem=own_mem)), waiting)
        if count == 0:
            slots = max(1, slots)
        cpus, mem, gpus = cpus + slots * size.cpus, mem + slots * own_mem, gpus + size.gpus_for(slots)
        count += slots
    return Capacity(cpus, mem if names_memory or count > 1 else 0, gpus)
