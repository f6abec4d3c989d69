"""The limits that a site does not announce, such as a QOS's or a submit filter's, as its refusals show them."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from ..protocol.backend import Obstacle
from ..protocol.resources import Resources

MINUTE, HOUR, DAY = 60.0, 3600.0, 86400.0
# Limits are mostly round numbers, so these are tried where the site names none.
ROUND_TIMES = (
    *(count * MINUTE for count in (1, 2, 5, 10, 15, 30)),
    *(count * HOUR for count in (1, 2, 4, 8, 12)),
    *(count * DAY for count in (1, 2, 4, 7, 14)),
)


class JobKind(NamedTuple):
    """Jobs that meet the same limits."""

    options: tuple[str, ...]
    pool: str
    size: Resources  # of the tasks that they are cut for

    @property
    def time_key(self) -> tuple[tuple[str, ...], bool]:
        """Sites often allow jobs with GPUs another time."""
        return self.options, self.size.gpus > 0


class Shape(NamedTuple):
    """How much a job asked for."""

    slots: int  # tasks at once; 0 for one task with no room to spare
    seconds: float


@dataclass
class Bound:
    """A limit lies between the most that has worked and the least that was refused."""

    works: float = 0
    fails: float = math.inf

    def refused(self, amount: float) -> None:
        self.fails = min(self.fails, amount)
        if self.works >= self.fails:  # the limit has been lowered
            self.works = 0

    def started(self, amount: float) -> None:
        if amount < self.fails:
            self.works = max(self.works, amount)


class SiteLimits:
    """Narrows each request to what has not been refused. A new coordinator learns it all again, in a few calls."""

    def __init__(self, announced_times: tuple[float, ...]) -> None:
        self._announced_times = announced_times
        self._slots: defaultdict[JobKind, Bound] = defaultdict(Bound)
        self._seconds: defaultdict[tuple[tuple[str, ...], bool], Bound] = defaultdict(Bound)
        self._cut_in_vain: set[JobKind] = set()  # their size was cut to nothing, and that was not it
        self.takes_least_time = True  # from a job that would make do with less than it asks for

    def most_slots(self, kind: JobKind) -> int | None:
        """To ask for next: halfway to what was refused. None if nothing was."""
        bound = self._slots[kind]
        return None if bound.fails == math.inf else int(bound.works + bound.fails) // 2

    def is_searching(self, kind: JobKind) -> bool:
        """Whether the next job is smaller than it may have to be, so that one such is enough."""
        return kind in self._cut_in_vain

    def longest(self, kind: JobKind) -> float:
        """That may yet be allowed."""
        return max(self._seconds[kind.time_key].fails - MINUTE, MINUTE)

    def seconds_for(self, kind: JobKind, wanted: float, needed: float) -> float:
        """What is wanted, or else what is known to work. Only a need for more is worth searching for the very limit."""
        bound = self._seconds[kind.time_key]
        if wanted <= self.longest(kind):
            return wanted
        if bound.works >= needed:
            return bound.works
        if bound.works:
            return max(bound.works, (bound.works + bound.fails) / 2 // MINUTE * MINUTE)
        for guesses in (self._announced_times, ROUND_TIMES):
            if shorter := [seconds for seconds in guesses if seconds < bound.fails]:
                return max(shorter)
        return MINUTE

    def accepted(self, kind: JobKind) -> None:
        if kind in self._cut_in_vain:
            self._cut_in_vain.remove(kind)
            del self._slots[kind]

    def started(self, kind: JobKind, shape: Shape) -> None:
        self._slots[kind].started(shape.slots)
        self._seconds[kind.time_key].started(whole_minutes(shape.seconds))

    def refused(self, kind: JobKind, shape: Shape, obstacle: Obstacle, shortest: float) -> Obstacle | None:
        """What to ask less of from now on. None if a task can have no less, or asking less is no use."""
        slots, seconds = self._slots[kind], self._seconds[kind.time_key]
        asked = whole_minutes(shape.seconds)
        may_be_shorter = asked > whole_minutes(shortest)
        if obstacle is Obstacle.UNKNOWN and shape.slots <= slots.works and asked <= seconds.works:
            return None  # as much has started before
        if obstacle is Obstacle.TIME and may_be_shorter:
            seconds.refused(asked)
            return obstacle
        if shape.slots:
            slots.refused(shape.slots)
            return Obstacle.SIZE
        if obstacle is Obstacle.UNKNOWN and may_be_shorter:
            self._cut_in_vain.add(kind)
            seconds.refused(asked)
            return Obstacle.TIME
        return None


def whole_minutes(seconds: float) -> float:
    """As a scheduler counts them."""
    return math.ceil(seconds / MINUTE) * MINUTE
