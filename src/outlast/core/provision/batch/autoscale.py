"""How many jobs the work calls for: which to ask for next, and which to give back."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import NamedTuple

from ....protocol.backend import JobRequest
from ....protocol.causes import NodeState
from ....protocol.plan import Site
from ....protocol.resources import Resources
from ...scheduling.ready import ReadyQueue
from ...state.records import AgentState, StageState
from ..provisioner import Parts
from . import sizing
from .claims import Claims, Jobs, Shortfall, Starved
from .cluster import JOBS, ClusterTopology
from .ladder import Ladder, Spare
from .outlook import work_for_later
from .packing import Demand
from .sizing import SHARE_ROUNDING, Sized
from .walltime import Experience

DEFAULT_POOL_NODES = 32
MOST_JOBS = 1000
MOST_SMALL_JOBS = 32  # that one pool keeps waiting in the queue
MOST_SHORT_SPARES = 16
MOST_SIZES_IN_A_JOB = 256  # more than a node holds at once
MOST_SIZES_TRIED = 32  # for a pool's next job. The others wait their turn
VERDICT_SECONDS = 20.0  # for which a job on a paused node is kept, in case the node is put on probation
YIELD_AFTER = 5.0  # an idle node makes way for a job of ours that is waiting
SURVEY_HOLDS_FOR = 15.0  # seconds, after which only the queue says what is free


class Order(NamedTuple):
    """Jobs to ask for, and the queue that they are for."""

    sized: Sized
    queue: ReadyQueue
    spare: Spare | None = None


class Autoscaler:
    """Keeps as many jobs as the ready work can use, within the site's limits."""

    def __init__(self, parts: Parts, cluster: ClusterTopology, ladder: Ladder) -> None:
        self._out, self._fleet, self._queues, self._placement = parts
        self._state, self._cluster = parts.out.state, cluster
        self._parts, self._ladder = parts, ladder
        self._unwanted_since: dict[str, float] = {}
        self._past_the_survey: set[str] = set()  # pools that have asked for every node that was idle at first
        self.limits_met: dict[str, str] = {}  # by pool: the limit of our own that keeps it from growing

    @property
    def _site(self) -> Site:
        return self._cluster.site

    def review(self, may_order: bool, at_quota: bool, has_met_quota: bool) -> Order | None:
        """Dismisses the agents that are of no use, and returns what to ask for next.

        The site's limit on submitted jobs is reached now if `at_quota`, and has been at some time if `has_met_quota`.
        """
        jobs = self._state.agents_by_job()
        claims, later = (
            Claims(self._parts, self._cluster, self._ladder, jobs),
            work_for_later(self._state, self._queues, self._cluster),
        )
        self.limits_met = {}
        order = self._next_order(claims, later)
        is_blocked = bool(claims.shortfalls) and (at_quota or (order is None and bool(self.limits_met)))
        kept = claims.counted_on | self._awaiting_successors(claims, jobs, may_order, at_quota)
        kept |= {
            agent.job for agent in self._state.agents.values() if self._fleet.health_checks.is_under_observation(agent)
        }
        kept |= set() if is_blocked else self._plugs(claims)
        for job in claims.too_large - kept:
            self._dismiss(jobs, job, "a smaller job may start sooner")
        pools_with_work = {queue.pool for queue in self._queues.active()} | later.keys()
        self._dismiss_the_idle(jobs, kept, pools_with_work, is_blocked, bool(claims.shortfalls) and may_order)
        if order is None and not has_met_quota:  # under a quota, its place in the queue is better spent
            order = next(filter(None, (self._spare_for(starved, claims) for starved in claims.starved)), None)
        return order if may_order else None

    def _awaiting_successors(self, claims: Claims, jobs: Jobs, may_order: bool, at_quota: bool) -> set[str]:
        """A job that is too large stays until a smaller one is in the queue, unless there is no room for both."""
        if at_quota or (self._site.nodes and may_order):
            return set()
        return {job for job in claims.not_replaced_yet if jobs[job][0].pool not in self.limits_met}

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
            awaits_verdict = any(map(self._awaits_verdict, agents))
            is_in_the_way = is_blocked or min(longest_wait, idle_for) > YIELD_AFTER
            if awaits_verdict and self._state.assigned:  # its failures can be tried there
                is_in_the_way = False
            is_spent = all(map(self._is_spent, agents)) or agents[0].pool not in pools_with_work
            # While the run lasts, some job should be there to take over from a coordinator that dies.
            awaits_relief = will_order and self._is_the_last(job, jobs)
            is_of_no_use = all(agent.unhealthy for agent in agents) or (
                is_spent and not (awaits_relief or awaits_verdict)
            )
            if idle_for > self._site.idle or is_in_the_way or is_of_no_use:
                self._dismiss(jobs, job, "it had no more work")

    def _awaits_verdict(self, agent: AgentState) -> bool:
        """Whether its node has just been paused, and may be put on probation in a moment."""
        node = self._state.node_history.out_of_service.get(agent.node)
        if node is None or not node.state.is_paused or agent.once:
            return False
        return self._out.now.wall - node.since < VERDICT_SECONDS

    def _plugs(self, claims: Claims) -> set[str]:
        """The jobs that are kept as plugs: they hold sick GPUs, which each job behind them would else get in turn."""
        if not self._state.node_history.sick_gpus:
            return set()
        plugs, agents = set(), self._state.agents.values()
        waiting = [self._state.jobs[agent.job].order for agent in agents if agent.up_at is None]
        for agent in filter(self._is_plug, agents):
            is_in_line = any(order.pool == agent.pool and agent.node not in order.excluded for order in waiting)
            if is_in_line or any(each.queue.pool == agent.pool for each in claims.shortfalls):
                plugs.add(agent.job)
        return plugs

    def _is_plug(self, agent: AgentState) -> bool:
        """Whether sick GPUs leave it too few for its task, on a node that has enough sound ones for another job."""
        size, stats = self._state.jobs[agent.job].order.size, self._state.node_history
        if size is None or agent.node not in stats.sick_gpus or agent.node in stats.out_of_service:
            return False
        return agent.capacity.gpus < size.gpus and agent.node not in self._placement.supply.short_of_gpus(size)

    def _may_ask_for(self, queue: ReadyQueue) -> bool:
        if queue.refusal and self._out.now.steady < queue.refusal.not_before:
            return False
        return not self._placement.supply.is_exhausted(queue.spec, queue.size, counts_paused=True)

    def _dismiss(self, jobs: Jobs, job: str, why: str) -> None:
        self._unwanted_since.pop(job, None)
        for agent in jobs.pop(job):
            self._fleet.dismiss(agent, why)

    def _is_the_last(self, job: str, jobs: Jobs) -> bool:
        return not any(other != job and self._state.jobs[other].id for other in jobs)

    def _is_spent(self, agent: AgentState) -> bool:
        """For one that no task counts on: whether it will never be given another."""
        node = self._state.node_history.out_of_service.get(agent.node)
        if agent.once:
            return agent.used or agent.up_at is not None or node is not None
        is_quarantined = node is not None and node.state is NodeState.QUARANTINED
        return agent.leaving is not None or agent.is_retiring or is_quarantined

    def _next_order(self, claims: Claims, later: dict[str, list[Demand]]) -> Order | None:
        """Every pool is looked at, since that notes which of them have met a limit."""
        shortfalls, orders = self._by_size(claims.shortfalls), dict[str, Order]()
        tries = Counter[str]()
        for shortfall in shortfalls:
            tries[pool := shortfall.queue.pool] += 1
            is_worth_sizing = pool not in orders and tries[pool] <= MOST_SIZES_TRIED
            if is_worth_sizing and (order := self._order_for(shortfall, shortfalls, claims, later)):
                orders[pool] = order
        return next(iter(orders.values()), None)

    def _by_size(self, shortfalls: list[Shortfall]) -> list[Shortfall]:
        """Those that may be asked for. The first of each pool and size stands for all, as if they were one stage."""
        firsts: dict[tuple[str, Resources, frozenset[str]], Shortfall] = {}
        for each in shortfalls:
            if self._may_ask_for(each.queue):
                key = each.queue.pool, each.queue.size, each.shunned
                firsts[key] = firsts[key]._replace(tasks=firsts[key].tasks + each.tasks) if key in firsts else each
        return list(firsts.values())

    def _order_for(
        self, shortfall: Shortfall, shortfalls: list[Shortfall], claims: Claims, later: dict[str, list[Demand]]
    ) -> Order | None:
        queue, spec, size = shortfall.queue, shortfall.queue.spec, shortfall.queue.size
        if self._nodes_left(queue, size.nodes, claims) < SHARE_ROUNDING and self._site.nodes_per_job == 1:
            self._note_limit(queue)  # the usual case in a long run, and not worth sizing a job for
            return None
        in_the_pool = (each for each in shortfalls if each.queue.pool == queue.pool and each is not shortfall)
        others = itertools.islice(in_the_pool, MOST_SIZES_IN_A_JOB)
        to_come = [*(Demand(each.queue.size, each.tasks) for each in others), *later.get(queue.pool, ())]
        idle_nodes = self._idle_nodes_left(queue)
        most_slots = self._ladder.most_slots(queue.pool, size)
        demand, experience = Demand(size, shortfall.tasks), self._experience(queue.stage)
        sized = sizing.size_jobs(self._cluster, spec, demand, to_come, experience, most_slots)
        request, room = sized.request, self._room(queue, sized, claims)
        if room < size.nodes:
            self._note_limit(queue)
            return None
        nodes = min(request.nodes, room)
        count = min(request.jobs, room // nodes, self._most_at_once(queue, sized, claims), idle_nodes or MOST_JOBS)
        if count < 1:
            return None
        return Order(sized._replace(request=_cut_to(request, count, shortfall.shunned)._replace(nodes=nodes)), queue)

    def _idle_nodes_left(self, queue: ReadyQueue) -> int | None:
        """A run's first whole-node jobs are only as many as the nodes that were idle, since more would be stuck."""
        spec, size = queue.spec, queue.size
        is_early = self._out.now.wall - self._state.began < SURVEY_HOLDS_FOR
        if not is_early or queue.pool in self._past_the_survey or self._cluster.mode(spec, size).name == JOBS:
            return None
        if (idle := self._cluster.idle_at_first(spec, size)) is None:
            return None
        if (left := idle - sum(agent.pool == queue.pool for agent in self._state.agents.values())) > 0:
            return left
        self._past_the_survey.add(queue.pool)
        self._ladder.step_down(queue.pool, size, self._cluster.usual_group(spec, size).capacity.slots(size))
        return None

    def _note_limit(self, queue: ReadyQueue) -> None:
        nodes = self._site.nodes
        self.limits_met[queue.pool] = f"the site's `nodes: {nodes}`" if nodes else "as many nodes as it may have"

    def _most_at_once(self, queue: ReadyQueue, sized: Sized, claims: Claims) -> int:
        """Small jobs are topped up only once half of them have started, which keeps both jobs and calls few."""
        if self._cluster.limits.is_searching(self._cluster.kind(queue.spec, queue.size)):
            return 1
        if sized.request.once or not sized.is_part:
            return MOST_JOBS
        agents = self._state.agents.values()
        waiting = {each.job for each in agents if each.pool == queue.pool and each.up_at is None}
        waiting -= claims.too_large | self._ladder.spares.keys()
        return MOST_SMALL_JOBS - len(waiting) if len(waiting) <= MOST_SMALL_JOBS // 2 else 0

    def _spare_for(self, starved: Starved, claims: Claims) -> Order | None:
        """A spare of a kind that the pool lacks. Short ones come first, so that the large one is not in their way."""
        queue, spec, size = starved.queue, starved.queue.spec, starved.queue.size
        most_slots = self._ladder.most_slots(queue.pool, size)
        demand, experience = Demand(size, starved.tasks), self._experience(queue.stage)
        for spare, slots in ((Spare.SHORT, most_slots), (Spare.LARGE, None)):
            if spare in starved.spares or not self._may_ask_for(queue):
                continue
            sized = sizing.size_jobs(self._cluster, spec, demand, (), experience, slots)
            if spare is Spare.SHORT:
                least = sized.least
                count = min(sized.request.jobs, MOST_SHORT_SPARES) if least else 0
            else:
                least = None
                count = 1 if most_slots is not None and sized.slots > most_slots else 0
            if self._site.nodes:  # should they all start, they must keep to that
                count = min(count, self._room(queue, sized, claims) // sized.request.nodes)
            if count > 0:
                request = _cut_to(sized.request, count, starved.shunned)._replace(least_seconds=least)
                return Order(sized._replace(request=request), queue, spare)
        return None

    def _room(self, queue: ReadyQueue, sized: Sized, claims: Claims) -> int:
        """How many more agents of this size the limits allow."""
        nodes_left = self._nodes_left(queue, sized.request.nodes, claims)
        share = sized.share
        if share >= 1 and not self._site.nodes:
            share = sizing.part_of_a_node(self._cluster, queue.spec, queue.size, sized.request.capacity)
        return min(int(nodes_left / share + SHARE_ROUNDING), MOST_JOBS - len(self._state.agents))

    def _experience(self, stage: StageState) -> Experience:
        return Experience(stage.longest_wall, stage.longest_cut, self._out.now.wall)

    def _nodes_left(self, queue: ReadyQueue, job_nodes: int, claims: Claims) -> float:
        """Jobs that are about to be replaced by smaller ones do not count."""
        agents = [agent for agent in self._state.agents.values() if agent.job not in claims.too_large]
        if self._state.node_history.sick_gpus:
            agents = [agent for agent in agents if not self._is_plug(agent)]
        spec, orders = queue.spec, [self._state.jobs[agent.job].order for agent in agents]
        if self._site.nodes:
            return self._site.nodes - sum(order.share for order in orders)
        if self._cluster.mode(spec, queue.size).name == JOBS:
            return MOST_JOBS
        most = min(DEFAULT_POOL_NODES, len(self._cluster.eligible(spec, queue.size)) or DEFAULT_POOL_NODES)
        outgrown = {agent.job for agent in agents if self._placement.is_outgrown(agent, queue)}
        uncounted = outgrown | self._ladder.spares.keys()
        own = [order for order in orders if order.pool == queue.pool and order.job not in uncounted]
        scraps = sum(order.share for order in own if order.share < 1)
        # The others are as large as their work was. While they leave some of a node's worth, another may be asked for.
        sizes = Counter(order.capacity for order in own if order.share >= 1)
        rest = sum(count * sizing.part_of_a_node(self._cluster, spec, queue.size, job) for job, count in sizes.items())
        return max(most, job_nodes) - scraps - int(rest + SHARE_ROUNDING)


def _cut_to(request: JobRequest, jobs: int, shunned: frozenset[str]) -> JobRequest:
    is_array = request.is_array and (request.once or jobs > 1)
    return request._replace(jobs=jobs, is_array=is_array, exclude=tuple(shunned))
