"""Decides which allocations to submit, drain and cancel. It changes nothing."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

from ....protocol.backend import JobRequest, Obstacle
from ....protocol.causes import NodeState
from ....protocol.resources import Capacity, Resources
from ...decisions import Moment
from ...scheduling.placement import Placement
from ...scheduling.ready import ReadyQueue
from ...state.records import AgentState
from ..provisioner import SHARE_ROUNDING
from . import sizing, tuning
from .allocation import Allocation, AllocationState, Spare
from .cluster import JOBS, ClusterTopology
from .demand import Demand, PendingCapacity, Shortfall
from .limits import SlotCaps, step_down
from .packing import TaskGroup
from .sizing import Sized
from .walltime import Experience


class Situation(NamedTuple):
    """What the planner reads of the run, beside its demand and its allocations."""

    placement: Placement
    now: Moment
    may_submit: bool
    may_trade: bool  # the queue has just been polled, and the last trade is long enough ago
    observed: Container[Allocation]  # they are kept until their health checks have been judged


class Submission(NamedTuple):
    """Jobs to ask for, and the queue that they are for."""

    sized: Sized
    queue: ReadyQueue
    spare: Spare | None = None


@dataclass
class Plan:
    """What to do now."""

    slot_caps: SlotCaps  # from now on
    submit: Submission | None = None
    drain: Allocation | None = None  # so that a larger one can have its place
    cancel: dict[Allocation, str] = field(default_factory=dict)  # and why
    idle: set[Allocation] = field(default_factory=set)  # that are kept for now
    limits_met: dict[str, str] = field(default_factory=dict)  # by pool: the limit of our own that keeps it from growing


def plan(demand: Demand, allocations: list[Allocation], cluster: ClusterTopology, situation: Situation) -> Plan:
    """`cluster` has the limits: those that the site announces, and those that have been learned."""
    unusable = {each: each.unusable for each in allocations if each.unusable and not each.is_busy}
    unusable |= {
        each: "the run's limit on nodes was lowered"
        for each in allocations
        if each.state is AllocationState.DRAINING and not each.has_started
    }
    decided = _Planner(demand, [each for each in allocations if each not in unusable], cluster, situation).plan()
    decided.cancel |= unusable
    return decided


class _Planner:
    """The workings of one call of `plan`."""

    def __init__(
        self, demand: Demand, allocations: list[Allocation], cluster: ClusterTopology, situation: Situation
    ) -> None:
        self._demand, self._allocations, self._cluster, self._situation = demand, allocations, cluster, situation
        self._placement, self._state, self._now = situation.placement, situation.placement.state, situation.now
        self._site, self._limits = cluster.site, cluster.limits
        self._pending = PendingCapacity(demand, allocations, cluster, situation.placement)
        self._plan = Plan(self._pending.slot_caps)

    def plan(self) -> Plan:
        plan, pending, limits = self._plan, self._pending, self._limits
        submission = self._next_submission()
        self._cancel_the_unneeded(
            bool(pending.shortfalls and (limits.at_quota or (plan.limits_met and not submission)))
        )
        if submission is None and not limits.has_met_quota:  # under a quota, its place in the queue is better spent
            submission = next(filter(None, map(self._spare_for, pending.starved)), None)
        if self._situation.may_trade:
            self._trade_up()
        if self._situation.may_submit and not plan.drain:  # after a trade, the next plan asks for a larger job
            plan.submit = submission
        return plan

    # What to cancel

    def _cancel_the_unneeded(self, is_blocked: bool) -> None:
        """`is_blocked` if tasks lack an allocation, and a limit keeps us from asking for one."""
        plan, pending, now = self._plan, self._pending, self._now.wall
        kept = pending.counted_on | self._awaiting_replacement() | (set() if is_blocked else self._holding_sick_gpus())
        kept.update(each for each in self._allocations if each in self._situation.observed)
        too_large = pending.too_large - kept
        plan.cancel |= {each: "a smaller job may start sooner" for each in self._allocations if each in too_large}
        longest_wait = max((now - each.order.at for each in kept if not each.has_started), default=0)
        pools_with_work = {queue.pool for queue in self._demand.ready} | self._demand.later.keys()
        for each in self._allocations:
            if each in kept or each in plan.cancel or each.is_busy or self._awaits_verdict(each):
                continue
            idle_for = now - (each.idle_since or now)
            is_in_the_way = is_blocked or min(longest_wait, idle_for) > tuning.YIELD_AFTER
            is_spent = each.order.pool not in pools_with_work or all(map(self._is_spent, each.agents))
            is_of_no_use = is_spent or all(agent.unhealthy for agent in each.agents)
            if idle_for > self._site.idle or is_in_the_way or is_of_no_use:
                plan.cancel[each] = "it had no more work"
            else:
                plan.idle.add(each)

    def _awaiting_replacement(self) -> set[Allocation]:
        """One that is too large stays until a smaller one is in the queue, unless there is no room for both."""
        if self._limits.at_quota or (self._site.nodes and self._situation.may_submit):
            return set()
        return {each for each in self._pending.not_replaced_yet if each.order.pool not in self._plan.limits_met}

    def _awaits_verdict(self, allocation: Allocation) -> bool:
        """Whether its node has just been paused, and may be cleared in a moment by the tasks that run elsewhere."""
        nodes = (self._state.node_history.out_of_service.get(agent.node) for agent in allocation.agents)
        since = max((node.since for node in nodes if node and node.state.is_paused), default=0)
        is_recent = self._now.wall - since < tuning.VERDICT_SECONDS
        return is_recent and bool(self._state.assigned) and not allocation.order.once

    def _is_spent(self, agent: AgentState) -> bool:
        """For one that no task counts on: whether it will never be given another."""
        node = self._state.node_history.out_of_service.get(agent.node)
        if agent.once:
            return agent.used or agent.up_at is not None or node is not None or agent.reserved_for is not None
        is_quarantined = node is not None and node.state is NodeState.QUARANTINED
        return agent.leaving is not None or agent.is_draining or is_quarantined

    def _holding_sick_gpus(self) -> set[Allocation]:
        """They are kept while others of their pool are to come, since each of those would get the same GPUs in turn."""
        holders = [(each, agent) for each in self._allocations for agent in each.agents if self._has_sick_gpus(agent)]
        waiting = [each.order for each in self._allocations if not each.has_started] if holders else []
        return {
            each
            for each, agent in holders
            if any(order.pool == agent.pool and agent.node not in order.excluded for order in waiting)
            or any(shortfall.queue.pool == agent.pool for shortfall in self._pending.shortfalls)
        }

    def _has_sick_gpus(self, agent: AgentState) -> bool:
        """So many that it cannot run its task, on a node that has enough sound ones for another job."""
        nodes, size = self._state.node_history, self._state.jobs[agent.job].order.size
        if size is None or agent.node not in nodes.sick_gpus or agent.node in nodes.out_of_service:
            return False
        return agent.capacity.gpus < size.gpus and agent.node not in self._placement.supply.short_of_gpus(size)

    # What to submit

    def _next_submission(self) -> Submission | None:
        """Every pool is sized, since that notes which of them have met a limit."""
        shortfalls, by_pool, tries = self._shortfalls_by_size(), dict[str, Submission](), Counter[str]()
        for shortfall in shortfalls:
            tries[pool := shortfall.queue.pool] += 1
            is_worth_sizing = pool not in by_pool and tries[pool] <= tuning.MOST_SIZES_TRIED
            if is_worth_sizing and (submission := self._submission_for(shortfall, shortfalls)):
                by_pool[pool] = submission
        return next(iter(by_pool.values()), None)

    def _shortfalls_by_size(self) -> list[Shortfall]:
        """Those that may be asked for. The first of each pool and size stands for all, as if they were one stage."""
        firsts: dict[tuple[str, Resources, frozenset[str]], Shortfall] = {}
        for each in self._pending.shortfalls:
            if self._may_ask_for(each.queue):
                key = each.queue.pool, each.queue.size, each.shunned
                firsts[key] = firsts[key]._replace(tasks=firsts[key].tasks + each.tasks) if key in firsts else each
        return list(firsts.values())

    def _may_ask_for(self, queue: ReadyQueue) -> bool:
        if queue.refusal and self._now.steady < queue.refusal.not_before:
            return False
        return not self._placement.supply.is_exhausted(queue.spec, queue.size, counts_paused=True)

    def _submission_for(self, shortfall: Shortfall, shortfalls: list[Shortfall]) -> Submission | None:
        queue = shortfall.queue
        if self._nodes_left(queue, queue.size.nodes) < SHARE_ROUNDING and self._site.nodes_per_job == 1:
            self._note_limit(queue)  # the usual case in a long run, and not worth sizing a job for
            return None
        in_the_pool = (each for each in shortfalls if each.queue.pool == queue.pool and each is not shortfall)
        others = [
            TaskGroup(each.queue.size, each.tasks) for each in itertools.islice(in_the_pool, tuning.MOST_SIZES_IN_A_JOB)
        ]
        idle_nodes = self._idle_nodes_left(queue)
        sized = self._size(shortfall, others + self._demand.later.get(queue.pool, []), self._slot_cap(queue))
        if (room := self._room(queue, sized)) < queue.size.nodes:
            self._note_limit(queue)
            return None
        nodes = min(sized.request.nodes, room)
        count = min(sized.request.jobs, room // nodes, self._most_at_once(queue, sized), idle_nodes or tuning.MOST_JOBS)
        request = _cut_to(sized.request, count, shortfall.shunned)._replace(nodes=nodes)
        return Submission(sized._replace(request=request), queue) if count > 0 else None

    def _spare_for(self, starved: Shortfall) -> Submission | None:
        """One of a kind that the pool lacks. Backfill jobs come first, so that the whole node is not in their way."""
        queue, cap = starved.queue, self._slot_cap(starved.queue)
        for spare in Spare:
            if spare in starved.spares or not self._may_ask_for(queue):
                continue
            sized = self._size(starved, [], cap if spare is Spare.BACKFILL else None)
            if spare is Spare.BACKFILL:
                least, count = sized.least, min(sized.request.jobs, tuning.MOST_BACKFILL_JOBS) if sized.least else 0
            else:
                least, count = None, int(cap is not None and sized.slots > cap)
            if self._site.nodes:  # should they all start, they must keep to that
                count = min(count, self._room(queue, sized) // sized.request.nodes)
            if count > 0:
                request = _cut_to(sized.request, count, starved.shunned)._replace(least_seconds=least)
                return Submission(sized._replace(request=request), queue, spare)
        return None

    def _size(self, shortfall: Shortfall, to_come: list[TaskGroup], most_slots: int | None) -> Sized:
        queue = shortfall.queue
        experience = Experience(queue.stage.longest_wall, queue.stage.longest_cut, self._now.wall)
        tasks = TaskGroup(queue.size, shortfall.tasks)
        return sizing.size_jobs(self._cluster, queue.spec, tasks, to_come, experience, most_slots)

    def _slot_cap(self, queue: ReadyQueue) -> int | None:
        return self._plan.slot_caps.get((queue.pool, queue.size))

    def _idle_nodes_left(self, queue: ReadyQueue) -> int | None:
        """A run's first whole-node jobs are only as many as the nodes that were idle, since more would be stuck."""
        spec, size, caps = queue.spec, queue.size, self._plan.slot_caps
        is_early = self._now.wall - self._state.began < tuning.SURVEY_HOLDS_FOR
        if not is_early or any(pool == queue.pool for pool, _ in caps) or self._cluster.mode(spec, size).name == JOBS:
            return None
        if (idle := self._cluster.idle_at_first(spec, size)) is None:
            return None
        if (left := idle - sum(len(each.agents) for each in self._in_pool(queue))) > 0:
            return left
        step_down(caps, queue.pool, size, self._cluster.usual_group(spec, size).capacity.slots(size))
        return None

    def _most_at_once(self, queue: ReadyQueue, sized: Sized) -> int:
        """Small jobs are topped up only once half of them have started, which keeps both jobs and calls few."""
        if sized.request.once or not sized.is_part:
            return tuning.MOST_JOBS
        waiting = sum(
            not (each.has_started or each.spare or each in self._pending.too_large) for each in self._in_pool(queue)
        )
        return tuning.MOST_SMALL_JOBS - waiting if waiting <= tuning.MOST_SMALL_JOBS // 2 else 0

    def _in_pool(self, queue: ReadyQueue) -> list[Allocation]:
        return [each for each in self._allocations if each.order.pool == queue.pool]

    def _note_limit(self, queue: ReadyQueue) -> None:
        nodes = self._site.nodes
        self._plan.limits_met[queue.pool] = f"the site's `nodes: {nodes}`" if nodes else "as many nodes as it may have"

    def _room(self, queue: ReadyQueue, sized: Sized) -> int:
        """How many more agents of this size the limits allow."""
        share = sized.share
        if share >= 1 and not self._site.nodes:
            share = sizing.part_of_a_node(self._cluster, queue.spec, queue.size, sized.request.capacity)
        fitting = int(self._nodes_left(queue, sized.request.nodes) / share + SHARE_ROUNDING)
        return min(fitting, tuning.MOST_JOBS - len(self._state.agents))

    def _nodes_left(self, queue: ReadyQueue, job_nodes: int) -> float:
        """Allocations that are about to be cancelled, or replaced by smaller ones, do not count."""
        spec, size, cluster = queue.spec, queue.size, self._cluster
        if not self._site.nodes and cluster.mode(spec, size).name == JOBS:
            return tuning.MOST_JOBS
        staying = (
            each for each in self._allocations if not (each in self._pending.too_large or each in self._plan.cancel)
        )
        counted = [(each, agent) for each in staying for agent in each.agents if not self._has_sick_gpus(agent)]
        if self._site.nodes:
            return self._site.nodes - sum(each.order.share for each, _ in counted)
        own = [
            each.order
            for each, agent in counted
            if agent.pool == queue.pool and not (each.spare or self._placement.is_outgrown(agent, queue))
        ]
        scraps = sum(order.share for order in own if order.share < 1)
        # The others are as large as their work was. While they leave some of a node's worth, another may be asked for.
        sizes = Counter(order.capacity for order in own if order.share >= 1)
        rest = sum(count * sizing.part_of_a_node(cluster, spec, size, job) for job, count in sizes.items())
        most = min(tuning.DEFAULT_POOL_NODES, len(cluster.eligible(spec, size)) or tuning.DEFAULT_POOL_NODES)
        return max(most, job_nodes) - scraps - int(rest + SHARE_ROUNDING)

    # What to drain

    def _trade_up(self) -> None:
        """Where no more allocations can be had, give up the smallest for a larger one."""
        waiting = Counter[tuple[str, Resources]]()
        for queue in self._demand.ready:
            waiting[queue.pool, queue.size] += queue.room
        for queue in self._demand.ready:
            if self._plan.drain or not (tasks := waiting.pop((queue.pool, queue.size), 0)):
                continue
            own = [each for each in self._in_pool(queue) if not each.order.once]
            obstacles = [each.status.obstacle for each in own if each.status and each.is_queued]
            if self._limits.at_quota or Obstacle.JOBS in obstacles:
                self._drain_the_smallest(own, queue, tasks, of_a_part=True)
            elif queue.pool in self._plan.limits_met and not obstacles:
                self._drain_the_smallest(own, queue, tasks, of_a_part=False)

    def _drain_the_smallest(self, own: list[Allocation], queue: ReadyQueue, tasks: int, of_a_part: bool) -> None:
        """A job is a part of a node where no more could be had. Any other small one was cut for less work."""
        size = queue.size
        slots = {each: max(1, _slots_of(each, each.agents[0].capacity, size)) for each in own if each.has_started}
        if not slots or any(each.state is AllocationState.DRAINING for each in own):
            return
        smallest = min(slots, key=slots.__getitem__)
        best = sizing.size_jobs(self._cluster, queue.spec, TaskGroup(queue.size, tasks)).slots
        is_worth_it = best > slots[smallest] and tasks >= tuning.SIZE_STEP * slots[smallest]
        if (smallest.order.share < 1) != of_a_part or not is_worth_it:
            return
        is_a_gain = best >= tuning.LEAST_GAIN * max(slots[smallest], _slots_of(smallest, smallest.order.capacity, size))
        if of_a_part or (is_a_gain and self._would_soon_be_empty(smallest.agents[0], queue)):
            self._plan.drain, self._plan.slot_caps[queue.pool, queue.size] = smallest, None
            waiting = (each for each in own if each.is_silent and not each.has_started)
            small = (each for each in waiting if each.order.slots < best)  # or one of them would take the place
            self._plan.cancel |= dict.fromkeys(small, "a larger job replaces it")

    def _would_soon_be_empty(self, agent: AgentState, queue: ReadyQueue) -> bool:
        """Or else has no room to waste. One long task would keep the rest of a draining job idle."""
        if len(agent.tasks) <= 1 and not agent.free.slots(queue.size):
            return True
        stages = {self._state.stage_of[task] for task in agent.tasks}
        return all(stage.successes and stage.longest_wall <= queue.stage.longest_wall for stage in stages)


def _slots_of(allocation: Allocation, per_node: Capacity, size: Resources) -> int:
    """How many tasks run at once on all of its nodes."""
    return per_node.slots(size) * (len(allocation.agents) // size.nodes)


def _cut_to(request: JobRequest, jobs: int, shunned: frozenset[str]) -> JobRequest:
    is_array = request.is_array and (request.once or jobs > 1)
    return request._replace(jobs=jobs, is_array=is_array, exclude=tuple(shunned))
