"""How much of one node a pool's tasks can use, whichever stages and sizes they are of."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from ....protocol.resources import Capacity, Resources, gpu_to_share
from .cluster import NodeGroup

READY = 0  # the wave of the tasks that could start now


class TaskGroup(NamedTuple):
    """Tasks of one size that have yet to start. Those of one `wave` are expected to be ready at the same time."""

    size: Resources
    tasks: int
    wave: int = READY


def first_tasks(work: list[TaskGroup], most: int) -> list[TaskGroup]:
    """So many of those that are ready, at most."""
    chosen = []
    for size, tasks, wave in work:
        if wave == READY and most > 0:
            chosen.append(TaskGroup(size, min(tasks, most)))
            most -= tasks
    return chosen


def capacity_for(work: list[TaskGroup], node: Capacity, group: NodeGroup, options_set_memory: bool) -> Capacity:
    """Enough for each size by itself, and for each wave side by side, as far as they fit the node.

    Memory is left to the site, as 0, where that gives each task its due.
    """
    waves = _by_wave(work).values()
    alone = [{size: tasks} for wave in waves if len(wave) > 1 for size, tasks in wave.items()]
    default_mem = None if options_set_memory else group.default_mem
    names_memory = any(each.size.mem for each in work)
    cpus = mem = gpus = 0
    for together in (*waves, *alone):
        load = _Load(node)
        for size, tasks in together.items():
            share = node.mem * size.cpus // group.capacity.cpus if names_memory and group.is_memory_known else 0
            load.add(size._replace(mem=size.mem or default_mem or share), tasks)
        cpus, gpus = max(cpus, load.cpus), max(gpus, load.gpus)
        if names_memory or load.tasks > 1:
            mem = max(mem, load.mem)
    return Capacity(cpus, mem, gpus)


def jobs_filled_alike(work: list[TaskGroup], job: Capacity) -> int:
    """How many such jobs would get the same ready tasks as the first. In any more, part of each would stand idle."""
    load, ready = _Load(job), _by_wave(work)[READY]
    taken = {size: load.add(size if job.mem else size._replace(mem=None), tasks) for size, tasks in ready.items()}
    return min(ready[size] // count for size, count in taken.items() if count)


def _by_wave(work: list[TaskGroup]) -> dict[int, Counter[Resources]]:
    waves: dict[int, Counter[Resources]] = {}
    for size, tasks, wave in work:
        waves.setdefault(wave, Counter())[Resources(size.cpus, size.mem, size.gpus)] += tasks
    return waves


class _Load:
    """The tasks that have been put into some room. The first is taken even if it does not fit."""

    def __init__(self, room: Capacity) -> None:
        self._room = room
        self._shared: dict[str, float] = {}  # how much is taken of each GPU that is in use in parts
        self.tasks = self.cpus = self.mem = self.gpus = 0

    def add(self, size: Resources, most: int) -> int:
        """Returns how many were added."""
        for added in range(most):
            shared = gpu_to_share(self._shared, size.gpus) if size.shares_a_gpu else None
            more_gpus = 0 if shared else size.gpus_for(1)
            left = Capacity(self._room.cpus - self.cpus, self._room.mem - self.mem, self._room.gpus - self.gpus)
            if self.tasks and not left.holds(size._replace(gpus=more_gpus)):
                return added
            if size.shares_a_gpu:
                gpu = shared or str(self.gpus)
                self._shared[gpu] = self._shared.get(gpu, 0) + size.gpus
            self.tasks += 1
            self.cpus += size.cpus
            self.mem += size.mem or 0
            self.gpus += more_gpus
        return most
