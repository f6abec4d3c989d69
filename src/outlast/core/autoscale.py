"""How many jobs the work calls for: which to ask for next, and which to give back."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ..protocol.causes import NodeState
from ..protocol.resources import Capacity
from . import sizing
from .cluster import JOBS, ClusterTopology
from .durations import Experience
from .entities import WAITING, AgentState, StageState
from .ladder import Ladder
from .provisioner import Parts
from .ready import ReadyQueue
from .sizing import Demand, Sized

DEFAULT_POOL_NODES = 32
MOST_JOBS = 1000
MOST_SMALL_JOBS = 32  # that one pool keeps waiting in the queue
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
    """Jobs to ask for, and the queue that they are for."""

    sized: Sized
    queue: ReadyQueue
    is_standing: bool = False  # see `Ladder`


@dataclass
class _Claims:
    """What the ready tasks make of the jobs that are on their way."""

    shortfalls: list[Shortfall] = field(default_factory=list)
    counted_on: set[str] = field(default_factory=set)
    too_large: set[str] = field(default_factory=set)  # they are stuck where smaller ones may not be
    not_replaced_yet: set[str] = field(default_factory=set)  # of those
    starved: list[ReadyQueue] = field(default_factory=list)  # even their smallest jobs are stuck


class Autoscaler:
    """Keeps as many jobs as the ready work can use, within the site's limits."""

    def __init__(self, parts: Parts, cluster: ClusterTopology, ladder: Ladder) -> None:
        self._out, self._fleet, self._queues, self._placement = parts
        self._state, self._cluster, self._site = parts.out.state, cluster, cluster.site
        self._ladder = ladder
        self._unwanted_since: dict[str, float] = {}
        self.limits_met: dict[str, str] = {}  # by pool: the limit of our own that keeps it from growing

    def review(self, may_order: bool, at_quota: bool, has_met_quota: bool) -> Order | None:
        """Dismisses the agents that are of no use, and returns what to ask for next."""
        jobs: Jobs = {}
        for agent in self._state.agents.values():
            jobs.setdefault(agent.job, []).append(agent)
        claims, later = self._claims(jobs), self._work_for_later()
        self.limits_met = {}
        orders = [self._order_for(shortfall, claims, later) for shortfall in claims.shortfalls]
        order = next(filter(None, orders), None)
        is_blocked = bool(claims.shortfalls) and (at_quota or (order is None and bool(self.limits_met)))
        awaiting_successors = {job for job in claims.not_replaced_yet if jobs[job][0].pool not in self.limits_met}
        kept = claims.counted_on if at_quota else claims.counted_on | awaiting_successors
        for job in claims.too_large - kept:
            self._dismiss(jobs, job, "a smaller job may start sooner")
        pools_with_work = {queue.pool for queue in self._queues.active()} | later.keys()
        self._dismiss_the_idle(jobs, kept, pools_with_work, is_blocked, bool(claims.shortfalls) and may_order)
        if order is None and not has_met_quota:  # under a quota, its place in the queue is better spent
            order = next(filter(None, (self._standing_order(queue, claims) for queue in claims.starved)), None)
        return order if may_order else None

    def _dismiss_the_idle(
        self, jobs: Jobs, kept: set[str], pools_with_work: set[str], is_blocked: bool, will_order: bool
    ) -> None:
        now = self._out.now.wall
        longest_wait = max((now - jobs[job][0].ordered_at for job in kept if jobs[job][0].up_at is None), default=0)
        for job, agents in list(jobs.items()):
            if job in kept or any(agent.tasks for agent in agents):
                self._unwanted_since.pop(job, None)
                continue
            idle_for = now - self._unwanted_since.setdefault(job, now)
            is_in_the_way = is_blocked or min(longest_wait, idle_for) > YIELD_AFTER
            is_spent = all(map(self._is_spent, agents)) or agents[0].pool not in pools_with_work
            # While the run lasts, some job should be there to take over from a coordinator that dies.
            awaits_relief = will_order and self._is_the_last(job, jobs)
            if idle_for > self._site.idle or is_in_the_way or (is_spent and not awaits_relief):
                self._dismiss(jobs, job, "it had no more work")

    def _dismiss(self, jobs: Jobs, job: str, why: str) -> None:
        self._unwanted_since.pop(job, None)
        self._ladder.standing.discard(job)
        for agent in jobs.pop(job):
            self._fleet.dismiss(agent, why)

    def _is_the_last(self, job: str, jobs: Jobs) -> bool:
        return not any(other != job and self._state.jobs[other].id for other in jobs)

    def _is_spent(self, agent: AgentState) -> bool:
        node = self._state.node_stats.quarantined.get(agent.node)
        if agent.once:
            return agent.used or agent.up_at is not None or node is not None
        if agent.leaving is not None or (node is not None and node.state is NodeState.SET_ASIDE):
            return True
        return any(
            queue.pool == agent.pool and self._placement.is_outgrown(agent, queue) for queue in self._queues.active()
        )

    def _claims(self, jobs: Jobs) -> _Claims:
        coming, claims = self._on_their_way(jobs), _Claims()
        for queue in self._queues.active():
            if self._placement.is_stranded(queue) or self._is_nearly_done(queue):
                continue
            retries = [task for task in queue.retries if not self._state.troubles[task].fenced_by]
            count = min(queue.room, queue.fresh_count + len(retries))
            if (count := self._claim(queue, count, coming.get(queue.pool, {}), jobs, claims)) > 0:
                shunned = self._placement.shunned(retries[0], queue) if retries else frozenset()
                claims.shortfalls.append(Shortfall(queue, count, shunned))
        return claims

    def _claim(self, queue: ReadyQueue, count: int, unclaimed: dict[str, Capacity], jobs: Jobs, claims: _Claims) -> int:
        """Count on the pool's coming jobs for that many of the queue's tasks. Returns how many are left over."""
        ladder, size, has_several = self._ladder, queue.size, count > 1
        own, too_large = [], []
        for job, capacity in unclaimed.items():
            agent, gangs = jobs[job][0], len(jobs[job]) // size.nodes
            slots = min(capacity.slots(size), 1) if agent.once else capacity.slots(size)
            if not (slots and gangs) or self._placement.is_outgrown(agent, queue):
                continue
            if job in ladder.standing:
                claims.counted_on.update([job] if has_several else [])
            elif count > 0 and job in ladder.stuck and self._could_be_smaller(jobs[job], queue):
                ladder.step_down(queue.pool, size, agent.capacity.slots(size) * gangs)
                too_large.append(job)
            elif count > 0:
                unclaimed[job] = capacity.less(size, min(slots, math.ceil(count / gangs)))
                count -= slots * gangs
                own.append(job)
        claims.counted_on.update(own)
        claims.too_large.update(too_large)
        if not any(self._state.jobs[job].id for job in own):
            claims.not_replaced_yet.update(too_large)
        if has_several and not ladder.stuck.isdisjoint(own) and ladder.standing.isdisjoint(unclaimed):
            claims.starved.append(queue)
        return count

    def _could_be_smaller(self, agents: list[AgentState], queue: ReadyQueue) -> bool:
        order, spec, size = self._state.jobs[agents[0].job].order, queue.stage.spec, queue.size
        if self._cluster.gives_whole_nodes(spec, size) and len(agents) == size.nodes:
            return False
        if order.size == size:
            return order.slots > 1
        alone = sizing.size_jobs(self._cluster, spec, Demand(size, 1)).request
        return order.capacity.cpus > alone.capacity.cpus or order.capacity.gpus > alone.capacity.gpus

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

    def _order_for(self, shortfall: Shortfall, claims: _Claims, later: dict[str, list[Demand]]) -> Order | None:
        queue, spec, size = shortfall.queue, shortfall.queue.stage.spec, shortfall.queue.size
        others = [each for each in claims.shortfalls if each.queue.pool == queue.pool and each is not shortfall]
        to_come = [*(Demand(each.queue.size, each.tasks) for each in others), *later.get(queue.pool, ())]
        most_slots = self._ladder.most_slots(queue.pool, size)
        demand, experience = Demand(size, shortfall.tasks), self._experience(queue.stage)
        sized = sizing.size_jobs(self._cluster, spec, demand, to_come, experience, most_slots)
        request, nodes_left = sized.request, self._nodes_left(queue, sized.request.nodes, claims)
        room = min(int(nodes_left / sized.share + _ROUNDING), MOST_JOBS - len(self._state.agents))
        if room < size.nodes:
            limit = f"the site's `nodes: {self._site.nodes}`" if self._site.nodes else "as many nodes as it may have"
            self.limits_met[queue.pool] = limit
            return None
        nodes = min(request.nodes, room)
        count = min(request.jobs, room // nodes, self._most_at_once(queue, sized, claims))
        if count < 1:
            return None
        is_array = request.is_array and (request.once or count > 1)
        request = request._replace(nodes=nodes, jobs=count, is_array=is_array, exclude=tuple(shortfall.shunned))
        return Order(sized._replace(request=request), queue)

    def _most_at_once(self, queue: ReadyQueue, sized: Sized, claims: _Claims) -> int:
        """Small jobs are topped up only once half of them have started, which keeps both jobs and calls few."""
        if self._cluster.limits.is_searching(self._cluster.kind(queue.stage.spec, queue.size)):
            return 1
        if sized.request.once or not sized.is_part:
            return MOST_JOBS
        agents = self._state.agents.values()
        waiting = {each.job for each in agents if each.pool == queue.pool and each.up_at is None} - claims.too_large
        return MOST_SMALL_JOBS - len(waiting) if len(waiting) <= MOST_SMALL_JOBS // 2 else 0

    def _standing_order(self, queue: ReadyQueue, claims: _Claims) -> Order | None:
        spec, size = queue.stage.spec, queue.size
        if self._ladder.most_slots(queue.pool, size) is None:
            return None
        sized = sizing.size_jobs(self._cluster, spec, Demand(size, queue.room), (), self._experience(queue.stage))
        request = sized.request._replace(jobs=1, is_array=False)
        if sized.slots <= 1 or (self._site.nodes and self._nodes_left(queue, request.nodes, claims) < request.nodes):
            return None
        return Order(sized._replace(request=request), queue, is_standing=True)

    def _experience(self, stage: StageState) -> Experience:
        return Experience(stage.longest_wall, stage.longest_cut, self._out.now.wall)

    def _nodes_left(self, queue: ReadyQueue, job_nodes: int, claims: _Claims) -> float:
        """Jobs that are about to be replaced by smaller ones do not count."""
        agents = [agent for agent in self._state.agents.values() if agent.job not in claims.too_large]
        spec, orders = queue.stage.spec, [self._state.jobs[agent.job].order for agent in agents]
        if self._site.nodes:
            return self._site.nodes - sum(order.share for order in orders)
        if self._cluster.mode(spec, queue.size).name == JOBS:
            return MOST_JOBS
        most = min(DEFAULT_POOL_NODES, len(self._cluster.eligible(spec, queue.size)) or DEFAULT_POOL_NODES)
        own = [order for order in orders if order.pool == queue.pool and order.job not in self._ladder.standing]
        return max(most, job_nodes) - sum(order.share for order in own)

    def _work_for_later(self) -> dict[str, list[Demand]]:
        """By pool: the tasks that are not ready yet."""
        ready: Counter[StageState] = Counter()
        for queue in self._queues.active():
            ready[queue.stage] += len(queue)
        pools: dict[str, list[Demand]] = {}
        for stage in self._state.stages.values():
            is_unknown = not stage.listed or self._state.is_open_ended
            count = UNKNOWN_COUNT if is_unknown else stage.counts[WAITING] - ready[stage]
            if count > 0 and stage.wanted and not (stage.cut_off or stage.halted or stage.error):
                demand = Demand(stage.size_for(None), min(count, stage.spec.max_parallel or count))
                pools.setdefault(self._cluster.pool(stage.spec, demand.size), []).append(demand)
        return pools
