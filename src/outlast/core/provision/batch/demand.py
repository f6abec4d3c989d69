"""The work that allocations are wanted for, and how much of it the pending ones will take."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from ....protocol.resources import Capacity
from ...scheduling.placement import Placement, has_the_longest_walltime
from ...scheduling.ready import ReadyQueue, ReadyQueues
from ...state.records import WAITING, StageState
from ...state.run import RunState
from . import sizing, tuning
from .allocation import Allocation, Spare
from .cluster import ClusterTopology
from .limits import SlotCaps, step_down
from .packing import READY, TaskGroup

UNKNOWN_COUNT = 1 << 20  # of tasks, in a stage that is still to be listed or added to


class Demand(NamedTuple):
    """What the run could use nodes for."""

    ready: list[ReadyQueue]
    later: dict[str, list[TaskGroup]]  # by pool


class Shortfall(NamedTuple):
    """Ready tasks that need more allocations."""

    queue: ReadyQueue
    tasks: int
    shunned: frozenset[str]  # nodes
    spares: frozenset[Spare | None] = frozenset()  # the kinds that its pool has


def demand_of(state: RunState, queues: ReadyQueues, cluster: ClusterTopology) -> Demand:
    """No node is kept for later work while that may wait for tasks that the user holds."""
    demand = Demand(queues.active(), {})
    if queues.held_count or state.is_over_budget or any(not hold.only for hold in state.holds[-1:]):
        return demand
    ready: Counter[StageState] = Counter()
    for queue in demand.ready:
        ready[queue.stage] += len(queue)
    waves: dict[str, int] = {}  # a stage comes one after the last of those that it needs
    for name, stage in state.stages.items():
        waves[name] = max((waves.get(need.stage, READY) for need in stage.spec.needs), default=READY) + 1
        is_unknown = not stage.listed or state.is_open_ended
        count = UNKNOWN_COUNT if is_unknown else stage.counts[WAITING] - ready[stage]
        if count > 0 and stage.wanted and not (stage.cut_off or stage.halted or stage.error):
            group = TaskGroup(stage.size_for(None), min(count, stage.spec.max_parallel or count), waves[name])
            demand.later.setdefault(cluster.pool(stage.spec, group.size), []).append(group)
    return demand


class PendingCapacity:
    """Sets the ready tasks, queue by queue, against the allocations that cannot be given work yet."""

    def __init__(
        self, demand: Demand, allocations: list[Allocation], cluster: ClusterTopology, placement: Placement
    ) -> None:
        self._state, self._placement, self._cluster = placement.state, placement, cluster
        self.shortfalls: list[Shortfall] = []  # beyond what the pending allocations will take
        self.starved: list[Shortfall] = []  # their allocations are stuck, though they are as small as can be
        self.counted_on: set[Allocation] = set()
        self.too_large: set[Allocation] = set()  # they are stuck where smaller ones may not be
        self.not_replaced_yet: set[Allocation] = set()  # of `too_large`: no smaller job is in the queue for their tasks
        self.slot_caps: SlotCaps = dict(cluster.limits.slot_caps)  # lowered for those that are too large
        self._alone: dict[ReadyQueue, Capacity] = {}  # of a job for just one of its tasks
        self._unclaimed: dict[str, dict[Allocation, Capacity]] = {}  # by pool: what is left of each node of them
        self._requeued = {each.agents[0]: each for each in allocations if each.job.requeues}
        for each in allocations:
            agents = each.agents
            is_whole = len(agents) == len(each.order.agents) or not each.order.once
            if (
                is_whole
                and agents[0].reserved_for is None
                and not all(agent.up_at is not None and agent.in_step for agent in agents)
            ):
                self._unclaimed.setdefault(each.order.pool, {})[each] = agents[0].capacity
        for queue in demand.ready:
            if not (placement.is_stranded(queue) or self._is_nearly_done(queue)):
                self._claim_for(queue)
        self._keep_places_in_the_queue(allocations)

    def _claim_for(self, queue: ReadyQueue) -> None:
        size, unclaimed = queue.size, self._unclaimed.get(queue.pool, {})
        retries = list(filter(self._placement.needs_a_job, queue.retries))
        requeued = self._requeued_for(queue)
        self.counted_on.update(requeued)
        tasks = left = max(0, min(queue.room - len(requeued), queue.fresh_count + len(retries)))
        own, too_large, spares = [], [], []
        for each, capacity in unclaimed.items() if tasks else ():
            agents = each.agents
            gangs, slots = len(agents) // size.nodes, min(capacity.slots(size), 1 if each.order.once else tasks)
            if not (slots and gangs) or self._placement.is_outgrown(agents[0], queue):
                continue
            if each.spare:
                spares.append(each)
            elif left > 0 and each.is_stuck and self._could_be_smaller(each, queue):
                step_down(self.slot_caps, queue.pool, size, agents[0].capacity.slots(size) * gangs)
                too_large.append(each)
            elif left > 0:
                unclaimed[each] = capacity.less(size, min(slots, math.ceil(left / gangs)))
                left -= slots * gangs
                own.append(each)
        self.counted_on.update(own, [each for each in spares if each.spare is Spare.BACKFILL][:tasks])
        if tasks > 1:  # a whole node is of no use to a single task
            large = (each for each in spares if each.spare is Spare.WHOLE_NODE)
            self.counted_on.update(each for each in large if not self._blocks(each, own, queue))
        self.too_large.update(too_large)
        if not any(each.job.id for each in own):
            self.not_replaced_yet.update(too_large)
        shunned = self._placement.shunned(retries[0], queue) if retries else frozenset()
        if left > 0:
            self.shortfalls.append(Shortfall(queue, left, shunned))
        if any(each.is_stuck for each in own):
            self.starved.append(Shortfall(queue, tasks, shunned, frozenset(each.spare for each in spares)))

    def _requeued_for(self, queue: ReadyQueue) -> list[Allocation]:
        """The jobs that its tasks keep, as far as those can still run them."""
        agents = filter(None, map(self._state.agent_reserved_for, queue.retries)) if self._requeued else ()
        return [
            self._requeued[each] for each in agents if each in self._requeued and self._placement.suits(each, queue)
        ]

    def _blocks(self, spare: Allocation, own: list[Allocation], queue: ReadyQueue) -> bool:
        """Whether it is ahead of all the jobs that the tasks wait for. Where none may overtake, they never start."""
        if not own or not all(each.is_stuck and each.order.at > spare.order.at for each in own):
            return False
        agents = self._state.agents.values()
        return not any(agent.up_at is not None and self._placement.suits(agent, queue) for agent in agents)

    def _keep_places_in_the_queue(self, allocations: list[Allocation]) -> None:
        """A task that runs in a gap may be cut short, and would then have to queue from the back."""
        at_risk = Counter[str]()
        for agent in (agent for each in allocations if each.order.min_walltime for agent in each.agents):
            if not has_the_longest_walltime(self._state, agent):
                at_risk[agent.pool] += sum(not self._is_sure_to_fit(task) for task in agent.tasks)
        for pool, count in at_risk.items():
            waiting = [each for each in self._unclaimed.get(pool, ()) if not (each.spare or each in self.counted_on)]
            self.counted_on.update(waiting[:count])

    def _is_sure_to_fit(self, task: int) -> bool:
        stage = self._state.stage_of[task]
        return not self._state.spec(task).checkpoint and bool(stage.successes or self._state.assigned[task].size.time)

    def _could_be_smaller(self, allocation: Allocation, queue: ReadyQueue) -> bool:
        order, spec, size = allocation.order, queue.spec, queue.size
        if order.once or (self._cluster.gives_whole_nodes(spec, size) and len(allocation.agents) == size.nodes):
            return False
        if order.size == size:
            return order.slots > 1
        if queue not in self._alone:
            self._alone[queue] = sizing.size_jobs(self._cluster, spec, TaskGroup(size, 1)).request.capacity
        return order.capacity.cpus > self._alone[queue].cpus or order.capacity.gpus > self._alone[queue].gpus

    def _is_nearly_done(self, queue: ReadyQueue) -> bool:
        """Whether the agents that are up will finish it before another job would be of use."""
        if queue.retries:  # one that only waits out its back-off has a node already
            if queue.fresh_count or any(map(self._placement.may_retry, queue.retries)):
                return False
        elif not queue.stage.successes:
            return False
        agents = [agent for agent in self._state.agents.values() if agent.up_at is not None and not agent.once]
        slots = sum(agent.capacity.slots(queue.size) for agent in agents if self._placement.suits(agent, queue))
        return slots > 0 and (len(queue) / slots + 1) * queue.stage.mean_wall < tuning.NOT_WORTH_A_NODE
