"""Which of the jobs on their way the ready tasks count on, and how many tasks that leaves without one."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from ....protocol.resources import Capacity
from ...scheduling.ready import ReadyQueue
from ...state.records import AgentState
from ..provisioner import Parts
from . import sizing
from .cluster import ClusterTopology
from .ladder import Ladder, Spare
from .packing import Demand

NOT_WORTH_A_NODE = 5.0  # seconds of work left for the nodes that we have

Jobs = dict[str, list[AgentState]]


class Shortfall(NamedTuple):
    """Ready tasks beyond those that the jobs on their way will take."""

    queue: ReadyQueue
    tasks: int
    shunned: frozenset[str]


class Starved(NamedTuple):
    """Ready tasks whose jobs are stuck, though they are as small as can be."""

    queue: ReadyQueue
    tasks: int
    shunned: frozenset[str]
    spares: frozenset[Spare]  # that its pool has


class Claims:
    """Worked out afresh for each review. It steps the ladder down for the jobs that it finds too large."""

    def __init__(self, parts: Parts, cluster: ClusterTopology, ladder: Ladder, jobs: Jobs) -> None:
        self._state, self._placement = parts.out.state, parts.placement
        self._cluster, self._ladder, self._jobs = cluster, ladder, jobs
        self.shortfalls: list[Shortfall] = []
        self.starved: list[Starved] = []
        self.counted_on = ladder.just_started & jobs.keys()
        self.too_large: set[str] = set()  # they are stuck where smaller ones may not be
        self.not_replaced_yet: set[str] = set()  # of `too_large`: no smaller job is in the queue for their tasks
        self._alone: dict[ReadyQueue, Capacity] = {}  # of a job for just one of its tasks
        self._unclaimed = self._on_their_way()
        for queue in parts.queues.active():
            if not (self._placement.is_stranded(queue) or self._is_nearly_done(queue)):
                self._claim_for(queue)
        self._keep_places_in_line()

    def _claim_for(self, queue: ReadyQueue) -> None:
        """Set the queue's tasks against the jobs that earlier queues have left unclaimed."""
        ladder, jobs, size = self._ladder, self._jobs, queue.size
        retries = [task for task in queue.retries if not self._state.retry_states[task].fenced_by]
        tasks = left = min(queue.room, queue.fresh_count + len(retries))
        unclaimed = self._unclaimed.get(queue.pool, {})
        own, too_large, spares = [], [], []
        for job, capacity in unclaimed.items():
            agent, gangs = jobs[job][0], len(jobs[job]) // size.nodes
            slots = min(capacity.slots(size), 1) if agent.once else capacity.slots(size)
            if not (slots and gangs and tasks) or self._placement.is_outgrown(agent, queue):
                continue
            if job in ladder.spares:
                spares.append(job)
            elif left > 0 and job in ladder.stuck and self._could_be_smaller(job, queue):
                ladder.step_down(queue.pool, size, agent.capacity.slots(size) * gangs)
                too_large.append(job)
            elif left > 0:
                unclaimed[job] = capacity.less(size, min(slots, math.ceil(left / gangs)))
                left -= slots * gangs
                own.append(job)
        short = [job for job in spares if ladder.spares[job] is Spare.SHORT]
        self.counted_on.update(own, short[:tasks])
        if tasks > 1:  # a large spare is of no use to a single task
            large = [job for job in spares if ladder.spares[job] is Spare.LARGE]
            self.counted_on.update(job for job in large if not self._holds_up(job, own, queue))
        self.too_large.update(too_large)
        if not any(self._state.jobs[job].id for job in own):
            self.not_replaced_yet.update(too_large)
        shunned = self._placement.shunned(retries[0], queue) if retries else frozenset()
        if left > 0:
            self.shortfalls.append(Shortfall(queue, left, shunned))
        if not ladder.stuck.isdisjoint(own):
            self.starved.append(Starved(queue, tasks, shunned, self._kinds_of(spares, queue.pool)))

    def _holds_up(self, spare: str, own: list[str], queue: ReadyQueue) -> bool:
        """Whether it is ahead of all the jobs that the tasks wait for. Where none may overtake, they never start."""
        ordered_at = self._jobs[spare][0].ordered_at
        if not own or not all(job in self._ladder.stuck and self._jobs[job][0].ordered_at > ordered_at for job in own):
            return False
        agents = self._state.agents.values()
        return not any(agent.up_at is not None and self._placement.suits(agent, queue) for agent in agents)

    def _kinds_of(self, spares: list[str], pool: str) -> frozenset[Spare]:
        """The kinds of spare that the pool has, counting a short one that has only just started."""
        kinds = {self._ladder.spares[job] for job in spares}
        if any(self._jobs[job][0].pool == pool for job in self._ladder.just_started & self._jobs.keys()):
            kinds.add(Spare.SHORT)
        return frozenset(kinds)

    def _keep_places_in_line(self) -> None:
        """A task that runs in a gap may be cut short, and would then have to queue from the back."""
        state, at_risk = self._state, Counter[str]()
        for agent in state.agents.values():
            if state.jobs[agent.job].order.min_walltime and not state.has_the_longest_walltime(agent):
                at_risk[agent.pool] += sum(not self._is_sure_to_fit(task) for task in agent.tasks)
        for pool, count in at_risk.items():
            waiting = (job for job in self._unclaimed.get(pool, ()) if job not in self._ladder.spares)
            self.counted_on.update([job for job in waiting if job not in self.counted_on][:count])

    def _is_sure_to_fit(self, task: int) -> bool:
        stage = self._state.stage_of[task]
        return not self._state.spec(task).checkpoint and bool(stage.successes or self._state.assigned[task].size.time)

    def _could_be_smaller(self, job: str, queue: ReadyQueue) -> bool:
        order, spec, size = self._state.jobs[job].order, queue.spec, queue.size
        if order.once or (self._cluster.gives_whole_nodes(spec, size) and len(self._jobs[job]) == size.nodes):
            return False
        if order.size == size:
            return order.slots > 1
        if queue not in self._alone:
            self._alone[queue] = sizing.size_jobs(self._cluster, spec, Demand(size, 1)).request.capacity
        return order.capacity.cpus > self._alone[queue].cpus or order.capacity.gpus > self._alone[queue].gpus

    def _on_their_way(self) -> dict[str, dict[str, Capacity]]:
        """By pool: the jobs that cannot be given work yet, with what each of their nodes will have."""
        coming: dict[str, dict[str, Capacity]] = {}
        for job, agents in self._jobs.items():
            is_whole = len(agents) == len(self._state.jobs[job].order.agents) or not agents[0].once
            if is_whole and not all(agent.up_at is not None and agent.in_step for agent in agents):
                coming.setdefault(agents[0].pool, {})[job] = agents[0].capacity
        return coming

    def _is_nearly_done(self, queue: ReadyQueue) -> bool:
        """Whether the agents that are up will finish it before another job would be of use."""
        if queue.retries:  # one that only waits out its back-off has a node already
            if queue.fresh_count or any(map(self._placement.may_retry, queue.retries)):
                return False
        elif not queue.stage.successes:
            return False
        agents = [agent for agent in self._state.agents.values() if agent.up_at is not None and not agent.once]
        slots = sum(agent.capacity.slots(queue.size) for agent in agents if self._placement.suits(agent, queue))
        return slots > 0 and (len(queue) / slots + 1) * queue.stage.mean_wall < NOT_WORTH_A_NODE
