"""When a job that works is given up for a better one. On a busy cluster its place may be lost, so this is sparing."""

from __future__ import annotations

from ..protocol.backend import JobPhase, JobStatus, Obstacle, QueueSeen
from . import sizing
from .cluster import ClusterTopology
from .entities import AgentState
from .ladder import STEP, Ladder
from .provisioner import Parts
from .ready import ReadyQueue

FIRST_PAUSE, LONGEST_PAUSE = 30.0, 3600.0  # between trades; it doubles until one pays


class Renewal:
    """Trades a small job for a large one where only so many jobs are allowed, and knows which cannot be replaced."""

    def __init__(self, parts: Parts, cluster: ClusterTopology, ladder: Ladder) -> None:
        self._out, self._fleet, self._queues, self._state = parts.out, parts.fleet, parts.queues, parts.out.state
        self._cluster, self._ladder = cluster, ladder
        self._pause = FIRST_PAUSE
        self._not_before = 0.0
        self._traded: dict[str, int] = {}  # by pool: the slots of the job that was given up last

    def seen(self, look: QueueSeen, at_quota: bool) -> None:
        pending: dict[str, list[JobStatus]] = {}
        for agent in self._state.agents.values():
            if (status := look.jobs.get(agent.job)) and status.phase is JobPhase.PENDING:
                pending.setdefault(agent.pool, []).append(status)
        behind = {pool for pool, jobs in pending.items() if all(job.is_behind_others for job in jobs)}
        for agent in self._state.agents.values():
            agent.is_irreplaceable = agent.pool in behind
        for queue in self._queues.active():
            is_at_limit = at_quota or any(job.obstacle is Obstacle.JOBS for job in pending.get(queue.pool, ()))
            if is_at_limit and self._out.now.steady >= self._not_before:
                self._trade_up(queue)

    def arrived(self, agent: AgentState) -> None:
        if self._state.jobs[agent.job].order.slots > self._traded.get(agent.pool, 1 << 30):
            self._pause, self._not_before = FIRST_PAUSE, 0

    def _trade_up(self, queue: ReadyQueue) -> None:
        def slots(agent: AgentState) -> int:
            return max(1, agent.capacity.slots(queue.size))

        agents = [agent for agent in self._state.agents.values() if agent.pool == queue.pool and not agent.once]
        smallest = min((agent for agent in agents if agent.up_at is not None), key=slots, default=None)
        if smallest is None or any(agent.is_retiring for agent in agents):
            return
        demand = sizing.Demand(queue.size, queue.room)
        best = sizing.size_jobs(self._cluster, queue.spec, demand).slots
        was_a_part = self._state.jobs[smallest.job].order.share < 1
        if not was_a_part or best <= slots(smallest) or queue.room < STEP * slots(smallest):
            return
        smallest.is_retiring, self._traded[queue.pool] = True, slots(smallest)
        self._not_before, self._pause = self._out.now.steady + self._pause, min(2 * self._pause, LONGEST_PAUSE)
        self._ladder.reset(queue.pool, queue.size)
        for agent in agents:  # or one of them would take the place
            if agent.heard_at is None and self._state.jobs[agent.job].order.slots < best:
                self._fleet.dismiss(agent, "a larger job is to have its place")
