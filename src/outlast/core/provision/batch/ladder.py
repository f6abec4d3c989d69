"""How much a pool asks for at a time: all of a node while that starts, and ever less while it does not."""

from __future__ import annotations

import enum

from ....protocol.backend import JobPhase, Obstacle, QueueSeen
from ....protocol.resources import Resources
from ...decisions import Recorder
from ...state.records import AgentState

STEP = 4  # between one size and the next
LEAST_PATIENCE, MOST_PATIENCE = 1.5, 60.0  # seconds for a job to start, before a smaller one is asked for
PATIENCE_OVER_WAIT = 1.5
UNEXPLAINED_WAIT = 10.0  # after which a job counts as stuck even though the scheduler gives no reason

Rung = tuple[str, Resources]  # a pool, and the size of the tasks that its jobs are cut for


def _step_for(size: Resources) -> int:
    """A job takes a whole GPU however few of the tasks that share one it holds, so those step more finely."""
    return 2 if size.shares_a_gpu else STEP


class Spare(enum.Enum):
    """A job that waits behind stuck ones, for a chance that they cannot take. No task counts on it."""

    SHORT = enum.auto()  # it makes do with less time, and so may start in a gap
    LARGE = enum.auto()  # in case a whole node comes free


class Ladder:
    """Steps down when a job is stuck in the queue, and up when all of a size have started."""

    def __init__(self, out: Recorder) -> None:
        self._out, self._state = out, out.state
        self._most_slots: dict[Rung, int] = {}
        self._last_wait: dict[str, float] = {}  # of the job that started last, by pool
        self.stuck: set[str] = set()  # jobs that wait for room, at the last poll
        self.just_started: set[str] = set()  # short spares that have started since the last poll
        self.spares: dict[str, Spare] = {}  # those that have not started, by job

    def most_slots(self, pool: str, size: Resources) -> int | None:
        return self._most_slots.get((pool, size))

    def patience(self, pool: str) -> float:
        """A pool that is at work can wait as long as this scheduler takes. One that is not wants any room at once."""
        if not any(agent.pool == pool and agent.up_at is not None for agent in self._state.agents.values()):
            return LEAST_PATIENCE
        return min(max(LEAST_PATIENCE, PATIENCE_OVER_WAIT * self._last_wait.get(pool, 0)), MOST_PATIENCE)

    def seen(self, look: QueueSeen) -> None:
        waiting = [agent for agent in self._state.agents.values() if agent.heard_at is None]
        patience = {pool: self.patience(pool) for pool in {agent.pool for agent in waiting}}
        self.stuck = set()
        for agent in waiting:
            status, waited = look.jobs.get(agent.job), self._out.now.wall - agent.ordered_at
            if status is None or status.phase is not JobPhase.PENDING or waited < patience[agent.pool]:
                continue
            is_unexplained = status.obstacle is Obstacle.UNKNOWN and waited > UNEXPLAINED_WAIT
            if status.obstacle in (Obstacle.SIZE, Obstacle.TIME, Obstacle.BOTH) or is_unexplained:
                self.stuck.add(agent.job)
        self.just_started = set()
        ordinary = [agent for agent in waiting if agent.job not in self.spares]
        starved = {agent.pool for agent in ordinary if agent.job in self.stuck}
        for agent in self._state.agents.values():
            if agent.up_at is not None and self._state.jobs[agent.job].order.min_walltime:
                agent.must_not_gamble = agent.pool not in starved

    def reset(self, pool: str, size: Resources) -> None:
        self._most_slots.pop((pool, size), None)

    def step_down(self, pool: str, size: Resources, stuck_slots: int) -> None:
        lower = max(1, stuck_slots // _step_for(size))
        self._most_slots[pool, size] = min(self._most_slots.get((pool, size), lower), lower)

    def arrived(self, agent: AgentState) -> None:
        order = self._state.jobs[agent.job].order
        self.stuck.discard(agent.job)
        self._last_wait[agent.pool] = self._out.now.wall - agent.ordered_at
        spare = self.spares.pop(agent.job, None)
        if order.min_walltime:  # the long jobs ahead of it may have started in the same moment
            agent.must_not_gamble = True
            self.just_started.add(agent.job)
        if order.size is None or order.min_walltime:
            return
        rung, slots = (agent.pool, order.size), max(1, order.slots)
        if spare is Spare.LARGE:
            self.reset(*rung)
        elif rung in self._most_slots and slots >= self._most_slots[rung] and not self._has_more_coming(agent.pool):
            self._most_slots[rung] = slots * _step_for(order.size)

    def _has_more_coming(self, pool: str) -> bool:
        agents = self._state.agents.values()
        return any(each.pool == pool and each.up_at is None and each.job not in self.spares for each in agents)
