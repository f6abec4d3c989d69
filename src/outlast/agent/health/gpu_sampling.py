"""Whose the load on a GPU is. nvidia-smi gives it for the whole card, and where it can, for each process."""

from __future__ import annotations

from collections.abc import Generator
from typing import NamedTuple

from ..attempts.attempt import Attempt
from ..attempts.usage import GpuLoad
from ..helpers import Answer, Call
from ..node import gpus
from ..node.gpus import GpuReading
from ..runner.parts import AgentParts
from ..runner.supervisor import Supervisor

ANSWER_SECONDS = 15.0


class Card(NamedTuple):
    """One GPU's load. The processes' ids are the host's, and so match none of ours if we are in a container."""

    whole: GpuLoad
    memory_mb: dict[int, float | None]  # by process
    utilisation: dict[int, float]

    def load_of(self, own: set[int], neighbours: list[set[int]]) -> GpuLoad:
        """That of an attempt with these processes. Each other attempt on the GPU has a set in `neighbours`."""
        listed = self.memory_mb.keys() | self.utilisation.keys()
        amounts = [self.memory_mb.get(pid) for pid in own & listed]
        memory = sum(filter(None, amounts)) if any(amounts) else None
        if not neighbours:
            return GpuLoad(self.whole.utilisation, self.whole.memory_mb if memory is None else memory)
        if listed and listed <= set().union(*neighbours):  # so none can be its own under another id
            return GpuLoad(0, 0)
        if self.whole.utilisation == 0:
            return GpuLoad(0, memory)
        if own & self.utilisation.keys() and any(self.utilisation.values()):
            return GpuLoad(min(100, sum(self.utilisation.get(pid, 0) for pid in own)), memory)
        return GpuLoad(None, memory)


class GpuSampler:
    """Credits each running attempt with its own load."""

    def __init__(self, parts: AgentParts, tasks: Supervisor) -> None:
        self._clock, self._tasks = parts.clock, tasks

    def sample(self, readings: dict[str, GpuReading]) -> Generator[Call, Answer, None]:
        """`readings` are of the cards that have just answered, by the ids that tasks see."""
        users = [each for each in self._tasks.attempts.values() if each.has_started and readings.keys() & each.gpus]
        if not users:
            return
        memory = gpus.parse_process_memory((yield Call(gpus.PROCESS_MEMORY, ANSWER_SECONDS)).output)
        utilisation = {}
        if any(attempt.work.size.shares_a_gpu for attempt in users):
            utilisation = gpus.parse_process_utilisation((yield Call(gpus.PROCESS_UTILISATION, ANSWER_SECONDS)).output)
        cards = {
            gpu: Card(
                GpuLoad(reading.utilisation, reading.memory_mb),
                {pid: amount for (name, pid), amount in memory.items() if name in reading.names},
                {pid: amount for (name, pid), amount in utilisation.items() if name in reading.names},
            )
            for gpu, reading in readings.items()
        }
        self._credit(users, cards)

    def _credit(self, users: list[Attempt], cards: dict[str, Card]) -> None:
        now = self._clock.monotonic()
        self._tasks.monitor.scan(now)
        pids = {attempt: {process.pid for process in attempt.all_processes} for attempt in users}
        for attempt in users:
            if attempt.usage.gpus and not attempt.has_ended:
                loads = {}
                for gpu in cards.keys() & attempt.gpus:
                    neighbours = [pids[other] for other in users if other.slot != attempt.slot and gpu in other.gpus]
                    loads[gpu] = cards[gpu].load_of(pids[attempt], neighbours)
                attempt.usage.gpus.add(loads, now)
