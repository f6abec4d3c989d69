"""The coordinator's sense of time: how long to rest, and how often to do what is costly."""

from __future__ import annotations

from collections.abc import Callable

from ..base.background import Workers
from ..base.clock import Clock
from ..core.events import Moment
from ..core.state import RunState

QUICKEST, SLOWEST, BACKOFF = 0.003, 0.2, 1.2
SLOWEST_WHILE_HELD_OPEN = 0.05
WHILE_STOCKED, STOCKED_TASKS = 0.1, 100  # when every agent has that many tasks queued for each CPU
WHILE_ENDING, WHILE_ENDING_HERE = 0.05, 0.005
READING_SHARE = 0.05  # of our time, while no mail comes
LONGEST_REST = 2.0
STOOD_STILL = 2.0  # a rest that overruns by this much means that we were suspended


class Pacing:
    """Rests briefly while things happen, and longer when they do not. Time slept through is no one's silence."""

    def __init__(self, state: RunState, clock: Clock, workers: Workers) -> None:
        self._state, self._clock, self._workers = state, clock, workers
        self._pause = QUICKEST
        self._least_pause = 0.0
        self._overslept = 0.0

    def now(self) -> Moment:
        return Moment(self._clock.time(), self._clock.monotonic() - self._overslept)

    def listened(self, has_news: bool, since: float) -> None:
        if has_news:
            self._pause, self._least_pause = QUICKEST, 0
        else:
            slowest = SLOWEST_WHILE_HELD_OPEN if self._state.plan.held_open else SLOWEST
            self._pause = min(self._pause * BACKOFF, slowest)
            self._least_pause = (self.now().steady - since) / READING_SHARE

    def rest(self) -> None:
        pause, before = self._length_of_rest(), self._clock.monotonic()
        self._workers.wait(pause)
        if (overrun := self._clock.monotonic() - before - pause) > STOOD_STILL:
            self._overslept += overrun

    def _length_of_rest(self) -> float:
        state = self._state
        if state.ending:
            return WHILE_ENDING_HERE if state.plan.site.backend == "local" else WHILE_ENDING
        agents = state.agents.values()
        is_stocked = bool(agents) and all(-agent.free.cpus > STOCKED_TASKS * agent.capacity.cpus for agent in agents)
        return min(max(self._pause, self._least_pause, WHILE_STOCKED if is_stocked else 0), LONGEST_REST)


class Throttle:
    """Does something at most every so many seconds, and for at most that share of the time."""

    def __init__(self, clock: Clock, every: float, share: float = 1) -> None:
        self._clock, self._every, self._share = clock, every, share
        self._due = 0.0

    def run(self, work: Callable[[], None]) -> None:
        began = self._clock.monotonic()
        if began >= self._due:
            work()
            self._due = began + max(self._every, (self._clock.monotonic() - began) / self._share)
