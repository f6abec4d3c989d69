"""The coordinator's sense of time: how long to rest, how often to do what is costly, and which stages are due."""

from __future__ import annotations

from collections.abc import Callable

from ..base.background import Workers
from ..base.clock import Clock
from ..core.decisions import Moment
from ..core.engine import Engine
from ..core.state.records import AgentState, StageState
from ..core.state.run import RunState

# Seconds of rest between two steps. It grows by the factor BACKOFF while there is no news.
QUICKEST, SLOWEST, BACKOFF = 0.003, 0.2, 1.2
SLOWEST_WHILE_HELD_OPEN = 0.05
# While every agent has tasks queued, we rest for a share of the time that those will take.
SLOWEST_WITH_A_QUEUE, SHARE_OF_THE_QUEUE = 0.1, 0.25
AMPLE_QUEUE = 100  # tasks for each CPU, which count as enough however short they are
WHILE_ENDING, WHILE_ENDING_HERE = 0.02, 0.005
WHILE_EXPECTING, EXPECTED_WITHIN = 0.02, 2.0  # an agent that has just been ordered
READING_SHARE = 0.05  # of our time, while no mail comes
LONGEST_REST = 2.0
LONGEST_STEP = 3.0  # beyond this between two looks at the clock, we were suspended or waited for the run folder
SWEEP_EVERY = 1.0


class Pacing:
    """Rests briefly while things happen, and longer when they do not. As a clock, it stops when we do."""

    def __init__(self, state: RunState, clock: Clock, workers: Workers) -> None:
        self._state, self._clock, self._workers = state, clock, workers
        self._pause = QUICKEST
        self._least_pause = 0.0
        self._stood_still = 0.0
        self._polled_at = clock.monotonic()

    def now(self) -> Moment:
        now = self._clock.monotonic()
        self._stood_still += max(0, now - self._polled_at - LONGEST_STEP)
        self._polled_at = now
        return Moment(self._clock.time(), now - self._stood_still)

    def monotonic(self) -> float:
        return self.now().steady

    def time(self) -> float:
        return self._clock.time()

    def listened(self, has_news: bool, since: float) -> None:
        if has_news:
            self._pause, self._least_pause = QUICKEST, 0
        else:
            slowest = SLOWEST_WHILE_HELD_OPEN if self._state.plan.held_open else SLOWEST
            self._pause = min(self._pause * BACKOFF, slowest)
            self._least_pause = (self.now().steady - since) / READING_SHARE

    def rest(self) -> None:
        self._workers.wait(self._length_of_rest())

    def _length_of_rest(self) -> float:
        state = self._state
        if state.ending:
            return WHILE_ENDING_HERE if state.plan.site.is_local else WHILE_ENDING
        agents = state.agents.values()
        queued_for = min(map(self._can_be_left_for, agents), default=0)
        now = self._clock.time()
        is_expecting = any(agent.up_at is None and now - agent.ordered_at < EXPECTED_WITHIN for agent in agents)
        pause = min(self._pause, WHILE_EXPECTING) if is_expecting else self._pause
        return min(max(pause, self._least_pause, queued_for), LONGEST_REST)

    def _can_be_left_for(self, agent: AgentState) -> float:
        """Seconds in which it will not run out of tasks. Any one of those stands for the rest."""
        if agent.free.cpus >= 0 or not (agent.tasks and agent.capacity.cpus):
            return 0
        mean_wall = self._state.stage_of[next(iter(agent.tasks))].mean_wall
        if (queued := -agent.free.cpus / agent.capacity.cpus) > AMPLE_QUEUE:
            return SLOWEST_WITH_A_QUEUE
        return min(queued * mean_wall * SHARE_OF_THE_QUEUE, SLOWEST_WITH_A_QUEUE)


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


class Agenda:
    """The stages that may be due for a late listing or a merge: those that have changed, and once a second all."""

    def __init__(self, engine: Engine, clock: Clock) -> None:
        self._state, self._dependencies, self._clock = engine.state, engine.dependencies, clock
        self._touched: set[StageState] = set()
        self._next_sweep = 0.0

    def take(self, everything: bool) -> list[StageState]:
        state, now = self._state, self._clock.monotonic()
        touched = self._touched | self._dependencies.take_touched()
        # Listings and merges wait until outputs are published, so until then these stay on the agenda.
        self._touched = touched if state.unpublished else set()
        if everything or now >= self._next_sweep:
            self._next_sweep = now + SWEEP_EVERY
            return list(state.stages.values())
        return sorted(filter(state.is_current, touched), key=lambda stage: stage.place)
