"""When a job that works is given up for a better one. On a busy cluster its place may be lost, so this is sparing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container

from ....protocol.backend import JobPhase, JobStatus, Obstacle, QueueSeen
from ....protocol.resources import Resources
from ...scheduling.ready import ReadyQueue
from ...state.records import AgentState
from ..provisioner import Parts
from . import sizing
from .cluster import ClusterTopology
from .ladder import STEP, Ladder
from .packing import Demand

FIRST_PAUSE, LONGEST_PAUSE = 30.0, 3600.0  # between trades; it doubles until one pays
LEAST_GAIN = 2  # in slots, for a job that counts as a whole node


class Renewal:
    """Trades a small job for a large one where only so many are allowed, and knows which cannot be replaced."""

    def __init__(self, parts: Parts, cluster: ClusterTopology, ladder: Ladder) -> None:
        self._out, self._fleet, self._queues, self._state = parts.out, parts.fleet, parts.queues, parts.out.state
        self._cluster, self._ladder = cluster, ladder
        self._pause = FIRST_PAUSE
        self._not_before = 0.0
        self._traded: dict[str, int] = {}  # by pool: the slots of the job that was given up last

    def seen(self, look: QueueSeen, at_quota: bool, full_pools: Container[str]) -> None:
        """`full_pools` have as many nodes as the run allows them."""
        pending: dict[str, list[JobStatus]] = {}
        for agent in self._state.agents.values():
            if (status := look.jobs.get(agent.job)) and status.phase is JobPhase.PENDING:
                pending.setdefault(agent.pool, []).append(status)
        behind = {pool for pool, jobs in pending.items() if all(job.is_behind_others for job in jobs)}
        for agent in self._state.agents.values():
            agent.is_irreplaceable = agent.pool in behind
        waiting = Counter[tuple[str, Resources]]()
        for queue in self._queues.active():
            waiting[queue.pool, queue.size] += queue.room
        for queue in self._queues.active():
            if (tasks := waiting.pop((queue.pool, queue.size), 0)) and self._out.now.steady >= self._not_before:
                if at_quota or any(job.obstacle is Obstacle.JOBS for job in pending.get(queue.pool, ())):
                    self._trade_up(queue, tasks, of_a_part=True)
                elif queue.pool in full_pools and queue.pool not in pending:
                    self._trade_up(queue, tasks, of_a_part=False)

    def arrived(self, agent: AgentState) -> None:
        if self._state.jobs[agent.job].order.slots > self._traded.get(agent.pool, 1 << 30):
            self._pause, self._not_before = FIRST_PAUSE, 0

    def _trade_up(self, queue: ReadyQueue, tasks: int, of_a_part: bool) -> None:
        """A job is a part where no more could be had. Any other small one was asked for when there was less work."""

        def slots(agent: AgentState) -> int:
            return max(1, agent.capacity.slots(queue.size))

        agents = [agent for agent in self._state.agents.values() if agent.pool == queue.pool and not agent.once]
        smallest = min((agent for agent in agents if agent.up_at is not None), key=slots, default=None)
        if smallest is None or any(agent.is_retiring for agent in agents):
            return
        best = sizing.size_jobs(self._cluster, queue.spec, Demand(queue.size, tasks)).slots
        order = self._state.jobs[smallest.job].order
        if (order.share < 1) != of_a_part or best <= slots(smallest) or tasks < STEP * slots(smallest):
            return
        is_a_gain = best >= LEAST_GAIN * max(slots(smallest), order.capacity.slots(queue.size))
        if not of_a_part and not (is_a_gain and self._would_soon_be_empty(smallest, queue)):
            return
        smallest.is_retiring, self._traded[queue.pool] = True, slots(smallest)
        self._not_before, self._pause = self._out.now.steady + self._pause, min(2 * self._pause, LONGEST_PAUSE)
        self._ladder.reset(queue.pool, queue.size)
        for agent in agents:  # or one of them would take the place
            if agent.heard_at is None and self._state.jobs[agent.job].order.slots < best:
                self._fleet.dismiss(agent, "a larger job is to have its place")

    def _would_soon_be_empty(self, agent: AgentState, queue: ReadyQueue) -> bool:
        """Or else has no room to waste. One long task would keep the rest of a retired job idle."""
        if len(agent.tasks) <= 1 and not agent.free.slots(queue.size):
            return True
        stages = {self._state.stage_of[task] for task in agent.tasks}
        return all(stage.successes and stage.longest_wall <= queue.stage.longest_wall for stage in stages)
