"""How many jobs the work calls for: which to ask for next, and which to give back."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..protocol.backend import JobRequest
from ..protocol.causes import NodeState
from ..protocol.resources import Capacity
from . import sizing
from .cluster import ClusterTopology
from .entities import WAITING, AgentState
from .provisioner import Parts
from .ready import ReadyQueue
from .sizing import Demand

DEFAULT_POOL_NODES = 32
MOST_JOBS = 1000
NOT_WORTH_A_NODE = 5.0  # seconds of work left for the nodes that we have
YIELD_AFTER = 5.0  # an idle node makes way for a job of ours that is waiting
UNKNOWN_COUNT = 1 << 20  # of tasks, in a stage that is still to be listed or added to
_ROUNDING = 1e-6  # shares of a node add up to just under a whole

Jobs = dict[str, list[AgentState]]


class Shortfall(NamedTuple):
    """Ready tasks beyond those that the jobs on their way will take."""

    queue: ReadyQueue
    tasks: int
    shunned: frozenset[str]


class Order(NamedTuple):
    """A request, and the queue that it is for."""

    request: JobRequest
    queue: ReadyQueue
    share: float  # of a node, that each of its agents counts as


class Autoscaler:
    """Keeps as many jobs as the ready work can use, within the site's limits."""

    def __init__(self, parts: Parts, cluster: ClusterTopology) -> None:
        self._out, self._fleet, self._queues, self._placement = parts
        self._state, self._cluster, self._site = parts.out.state, cluster, cluster.site
        self._unwanted_since: dict[str, float] = {}

    def review(self, may_order: bool, at_quota: bool) -> Order | None:
        """Dismisses the agents that are of no use, and returns what to ask for next."""
        now, to_come = self._out.now.wall, self._work_to_come()
        jobs: Jobs = {}
        for agent in self._state.agents.values():
            jobs.setdefault(agent.job, []).append(agent)
        shortfalls, claimed = self._shortfalls(jobs)
        orders = (self._order_for(shortfall, to_come) for shortfall in shortfalls)
        order = next((order for order in orders if order), None)
        is_blocked = bool(shortfalls) and (order is None or at_quota)
        longest_wait = max((now - jobs[job][0].ordered_at for job in claimed if jobs[job][0].up_at is None), default=0)
        for job, agents in list(jobs.items()):
            if job in claimed or any(agent.tasks for agent in agents):
                self._unwanted_since.pop(job, None)
                continue
            idle_for = now - self._unwanted_since.setdefault(job, now)
            is_in_the_way = is_blocked or min(longest_wait, idle_for) > YIELD_AFTER
            is_spent = all(map(self._is_spent, agents)) or agents[0].pool not in to_come
            # While the run lasts, some job should be there to take over from a coordinator that dies.
            awaits_relief = bool(shortfalls) and may_order and self._is_the_last(job, jobs)
            if idle_for > self._site.idle or is_in_the_way or (is_spent and not awaits_relief):
                del self._unwanted_since[job], jobs[job]
                for agent in agents:
                    self._fleet.dismiss(agent, "it had no more work")
        return order if may_order else None

    def _is_the_last(self, job: str, jobs: Jobs) -> bool:
        return not any(other != job and self._state.jobs[other].id for other in jobs)

    def _is_spent(self, agent: AgentState) -> bool:
        node = self._state.node_stats.quarantined.get(agent.node)
        if agent.once:
            return agent.used or agent.up_at is not None or node is not None
        return agent.leaving is not None or (node is not None and node.state is NodeState.SET_ASIDE)

    def _shortfalls(self, jobs: Jobs) -> tuple[list[Shortfall], set[str]]:
        """And the jobs on their way that some ready task is counting on."""
        coming = self._on_their_way(jobs)
        shortfalls, claimed = [], set()
        for queue in self._queues.active():
            if self._placement.is_stranded(queue) or self._is_nearly_done(queue):
                continue
            retries = [task for task in queue.retries if not self._state.troubles[task].fenced_by]
            count = min(queue.room, queue.fresh_count + len(retries))
            unclaimed = coming.get(queue.pool, {})
            for job, capacity in unclaimed.items():
                gangs = len(jobs[job]) // queue.size.nodes
                slots = min(capacity.slots(queue.size), 1) if jobs[job][0].once else capacity.slots(queue.size)
                if count > 0 and slots and gangs:
                    unclaimed[job] = capacity.less(queue.size, min(slots, math.ceil(count / gangs)))
                    count -= slots * gangs
                    claimed.add(job)
            if count > 0:
                shunned = self._placement.shunned(retries[0], queue) if retries else frozenset()
                shortfalls.append(Shortfall(queue, count, shunned))
        return shortfalls, claimed

    def _on_their_way(self, jobs: Jobs) -> dict[str, dict[str, Capacity]]:
        """By pool: the jobs that cannot be given work yet, with what each of their nodes will have."""
        coming: dict[str, dict[str, Capacity]] = {}
        for job, agents in jobs.items():
            is_whole = len(agents) == len(self._state.jobs[job].order.agents) or not agents[0].once
            if is_whole and not all(agent.up_at is not None and agent.in_step for agent in agents):
                coming.setdefault(agents[0].pool, {})[job] = agents[0].capacity
        return coming

    def _is_nearly_done(self, queue: ReadyQueue) -> bool:
        if queue.retries:  # one that only waits out its back-off has a node already
            if queue.fresh_count or any(map(self._placement.may_retry, queue.retries)):
                return False
        elif not queue.stage.successes:
            return False
        agents = [agent for agent in self._state.agents.values() if agent.up_at is not None and not agent.once]
        slots = sum(agent.capacity.slots(queue.size) for agent in agents if self._placement.suits(agent, queue))
        return slots > 0 and (len(queue) / slots + 1) * queue.stage.mean_wall < NOT_WORTH_A_NODE

    def _order_for(self, shortfall: Shortfall, to_come: dict[str, list[Demand]]) -> Order | None:
        queue, spec, size = shortfall.queue, shortfall.queue.stage.spec, shortfall.queue.size
        request = sizing.request_for(self._cluster, spec, Demand(size, shortfall.tasks), to_come.get(queue.pool, ()))
        share = sizing.share_of_node(self._cluster, spec, size) if request.once else 1
        room = min(int(self._nodes_left(queue, request) / share + _ROUNDING), MOST_JOBS - len(self._state.agents))
        if room < size.nodes:
            return None
        nodes = min(request.nodes, room)
        request = request._replace(nodes=nodes, jobs=min(request.jobs, room // nodes), exclude=tuple(shortfall.shunned))
        return Order(request, queue, share)

    def _nodes_left(self, queue: ReadyQueue, request: JobRequest) -> float:
        agents = self._state.agents.values()
        if self._site.nodes:
            return self._site.nodes - sum(self._state.jobs[agent.job].order.share for agent in agents)
        if request.once:
            return MOST_JOBS
        most = min(DEFAULT_POOL_NODES, len(self._cluster.eligible(queue.stage.spec, queue.size)) or 1)
        return max(most, request.nodes) - sum(agent.pool == queue.pool for agent in agents)

    def _work_to_come(self) -> dict[str, list[Demand]]:
        """By pool: the tasks that have yet to start, ready or not."""
        pools: dict[str, list[Demand]] = {}
        for queue in self._queues.active():
            pools.setdefault(queue.pool, []).append(Demand(queue.size, queue.room))
        for stage in self._state.stages.values():
            count = UNKNOWN_COUNT if not stage.listed or self._state.is_open_ended else stage.counts[WAITING]
            if count and stage.wanted and not (stage.cut_off or stage.halted or stage.error):
                demand = Demand(stage.size_for(None), min(count, stage.spec.max_parallel or count))
                pools.setdefault(self._cluster.pool(stage.spec, demand.size), []).append(demand)
        return pools
