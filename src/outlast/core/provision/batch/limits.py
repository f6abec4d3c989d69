"""What a site allows beyond what it announces, as its refusals and its queue show."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from ....base.backoff import exponential
from ....protocol.backend import Obstacle
from ....protocol.facts import JobOrdered
from ....protocol.resources import Resources
from . import tuning
from .tuning import DAY, HOUR, MINUTE

# Limits are mostly round numbers, so these are tried where the site names none.
ROUND_TIMES = (
    *(count * MINUTE for count in (1, 2, 5, 10, 15, 30)),
    *(count * HOUR for count in (1, 2, 4, 8, 12)),
    *(count * DAY for count in (1, 2, 4, 7, 14)),
)
_GROWTHS = 20  # more than reach a day

SlotCaps = dict[tuple[str, Resources], int | None]  # by pool and size of task: the most to ask for in one job
TimeKey = tuple[tuple[str, ...], bool, int]  # a job's options, whether it has GPUs, and its nodes


class JobKind(NamedTuple):
    """Jobs that meet the same limits."""

    options: tuple[str, ...]
    pool: str
    size: Resources  # of the tasks that they are cut for

    @property
    def time_key(self) -> TimeKey:
        """Sites often allow another time to jobs with GPUs, and to those on several nodes."""
        return self.options, self.size.gpus > 0, self.size.nodes


class Shape(NamedTuple):
    """How much a job asked for."""

    slots: int  # tasks at once; 0 for one task with no room to spare
    seconds: float


@dataclass
class Bound:
    """A limit lies between the most that has worked and the least that was refused.

    A refusal in words that we do not know may have been a passing fault, so it is forgotten after a while.
    """

    works: float = 0
    fails: float = math.inf
    accepted: float = -1  # the most that was taken into the queue
    guesses: int = 0  # how often such refusals have set it
    forget_at: float = math.inf

    @property
    def is_sure(self) -> bool:
        return self.forget_at == math.inf or self.guesses > 1

    def refused(self, amount: float, guessed_at: float | None) -> None:
        if guessed_at is not None and self.forget_at == math.inf:
            self.forget_at = guessed_at + min(
                tuning.FIRST_DOUBT * tuning.DOUBT_GROWTH ** min(self.guesses, _GROWTHS), DAY
            )
            self.guesses += 1
        self.fails = min(self.fails, amount)
        if self.works >= self.fails:  # the limit has been lowered
            self.works = 0

    def started(self, amount: float) -> None:
        if amount < self.fails:
            self.works = max(self.works, amount)

    def forget(self) -> None:
        self.fails = self.forget_at = math.inf


class Limits:
    """Narrows each request to what has not been refused. A new coordinator learns it all again, in a few calls."""

    def __init__(self, announced_times: tuple[float, ...], max_array: int) -> None:
        self._announced_times = announced_times
        self._slots: defaultdict[JobKind, Bound] = defaultdict(Bound)
        self._seconds: defaultdict[TimeKey, Bound] = defaultdict(Bound)
        self._cut_in_vain: set[JobKind] = set()  # their size was cut to nothing, and that was not it
        self.takes_least_time = True  # from a job that would make do with less than it asks for
        self.max_array = max_array  # 0 where there are no arrays
        self.most_submitted = tuning.MOST_JOBS  # at once; a quota lowers it
        self.at_quota = False  # even a single job was refused as one too many, and none has been taken since
        self.has_met_quota = False  # at any time
        self.slot_caps: SlotCaps = {}  # that keep jobs small enough to start on a busy cluster
        self.next_trade_at = 0.0
        self._trades = 0  # in a row that have not paid
        self._traded_slots: dict[str, int] = {}  # by pool: of the job that was drained last

    def adjust_slot_cap(self, started: JobOrdered, is_whole_node: bool, has_more_coming: bool) -> None:
        """Sizes go up again once all the jobs of one size have started."""
        if started.slots > self._traded_slots.get(started.pool, started.slots):
            self._trades, self.next_trade_at = 0, 0
        if started.size is None or started.min_walltime:
            return
        key, slots = (started.pool, started.size), max(1, started.slots)
        if is_whole_node:
            self.slot_caps[key] = None
        elif slots >= (self.slot_caps.get(key) or math.inf) and not has_more_coming:
            self.slot_caps[key] = slots * _size_step(started.size)

    def traded(self, drained: JobOrdered, now: float) -> None:
        self.next_trade_at = now + exponential(tuning.FIRST_TRADE_PAUSE, self._trades, tuning.LONGEST_TRADE_PAUSE)
        self._trades, self._traded_slots[drained.pool] = self._trades + 1, max(1, drained.slots)

    def most_slots(self, kind: JobKind) -> int | None:
        """The slots to ask for next: halfway from what has worked to what was refused. None if nothing was."""
        bound = self._slots[kind]
        return None if bound.fails == math.inf else int(bound.works + bound.fails) // 2

    def most_slots_in(self, pool: str) -> int | None:
        """The same by what jobs for any of the pool's sizes have met."""
        bounds = [bound for kind, bound in self._slots.items() if kind.pool == pool]
        fails = min((bound.fails for bound in bounds), default=math.inf)
        works = max((bound.works for bound in bounds if bound.works < fails), default=0)
        return None if fails == math.inf else int(works + fails) // 2

    def longest(self, kind: JobKind) -> float:
        """The longest time that the site may yet allow."""
        bound = self._seconds[kind.time_key]
        return max(bound.fails - MINUTE, MINUTE) if bound.is_sure else math.inf

    def seconds_for(self, kind: JobKind, wanted: float, needed: float) -> float:
        """What is wanted, or else what is known to work. Only a need for more is worth searching for the very limit."""
        bound = self._seconds[kind.time_key]
        if whole_minutes(wanted) < bound.fails:
            return wanted
        if bound.works >= needed:
            return bound.works
        if bound.works:
            return max(bound.works, (bound.works + bound.fails) / 2 // MINUTE * MINUTE)
        for guesses in (self._announced_times, ROUND_TIMES):
            if shorter := [seconds for seconds in guesses if seconds < bound.fails]:
                return max(shorter)
        return MINUTE

    def known_to_work(self, kind: JobKind) -> float | None:
        """The longest time that such a job has started with."""
        return self._seconds[kind.time_key].works or None

    def has_accepted(self, kind: JobKind) -> bool:
        return self._slots[kind].accepted >= 0

    def forget_guesses(self, now: float) -> None:
        for bound in (*self._slots.values(), *self._seconds.values()):
            if now > bound.forget_at:
                bound.forget()

    def accepted(self, kind: JobKind, shape: Shape) -> None:
        slots, seconds = self._slots[kind], self._seconds[kind.time_key]
        slots.accepted = max(slots.accepted, shape.slots)
        seconds.accepted = max(seconds.accepted, whole_minutes(shape.seconds))
        if kind in self._cut_in_vain:
            self._cut_in_vain.remove(kind)
            slots.forget()

    def started(self, kind: JobKind, shape: Shape) -> None:
        self._slots[kind].started(shape.slots)
        self._seconds[kind.time_key].started(whole_minutes(shape.seconds))

    def refused(self, kind: JobKind, shape: Shape, obstacle: Obstacle, shortest: float, now: float) -> Obstacle | None:
        """What to ask less of from now on. None if a task can have no less, or asking less is no use."""
        slots, seconds = self._slots[kind], self._seconds[kind.time_key]
        asked, guessed_at = whole_minutes(shape.seconds), now if obstacle is Obstacle.UNKNOWN else None
        may_be_size = shape.slots > 0
        may_be_time = asked > whole_minutes(shortest) and obstacle is not Obstacle.SIZE
        if obstacle is Obstacle.UNKNOWN:  # what has been taken before is not the reason
            may_be_size &= shape.slots > slots.accepted
            may_be_time &= asked > seconds.accepted
        if may_be_size and not (may_be_time and obstacle is Obstacle.TIME):
            slots.refused(shape.slots, guessed_at)
            return Obstacle.SIZE
        if not may_be_time:
            return None
        if obstacle is Obstacle.UNKNOWN:
            self._cut_in_vain.add(kind)
        seconds.refused(asked, guessed_at)
        return Obstacle.TIME


def step_down(caps: SlotCaps, pool: str, size: Resources, stuck_slots: int) -> None:
    """Lower the cap, since a job of so many slots is stuck in the queue."""
    lower = max(1, stuck_slots // _size_step(size))
    caps[pool, size] = min(caps.get((pool, size)) or lower, lower)


def _size_step(size: Resources) -> int:
    return tuning.SIZE_STEP_FOR_SHARED_GPUS if size.shares_a_gpu else tuning.SIZE_STEP


def whole_minutes(seconds: float) -> float:
    """Rounded up to whole minutes, as a scheduler does, but still in seconds."""
    return math.ceil(seconds / MINUTE) * MINUTE
