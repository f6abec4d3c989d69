"""How many jobs the work calls for: which to ask for next, and which to give back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ...core.engine import Engine
from ...core.placement import Lane
from ...core.state import SET_ASIDE, WAITING, Agent
from ...protocol.plan import Site
from ...protocol.resources import Capacity, Resources
from .cluster import Cluster
from .commands import Request

DEFAULT_POOL_NODES = 32
MOST_JOBS = 1000
NOT_WORTH_A_NODE = 5.0  # seconds of work left for the nodes that we have
YIELD_AFTER = 5.0  # an idle node makes way for a job of ours that is waiting


class Need(NamedTuple):
    lane: Lane
    tasks: int
    shunned: frozenset[str]


class Order(NamedTuple):
    request: Request
    lane: Lane
    share: float  # of a node, that each of its agents counts as


class Supply:
    def __init__(self, site: Site, cluster: Cluster, engine: Engine) -> None:
        self._site, self._cluster, self._engine = site, cluster, engine
        self._ledger, self._placement = engine.ledger, engine.placement
        self._unwanted_since: dict[str, float] = {}

    def review(self, now: float, may_order: bool, at_quota: bool) -> Order | None:
        """Dismisses the agents that are of no use, and returns what to ask for next."""
        jobs: dict[str, list[Agent]] = {}
        for agent in self._ledger.agents.values():
            jobs.setdefault(agent.job, []).append(agent)
        claimed: set[str] = set()
        unmet = list(self._unmet(jobs, claimed, now))
        order = next(filter(None, map(self._order_for, unmet)), None)
        is_blocked = bool(unmet) and (order is None or at_quota)
        waited = [now - jobs[job][0].ordered_at for job in claimed if jobs[job][0].up_at is None]
        to_come = self._work_to_come()
        for job, agents in list(jobs.items()):
            if job in claimed or any(agent.tasks for agent in agents):
                self._unwanted_since.pop(job, None)
                continue
            idle_for = now - self._unwanted_since.setdefault(job, now)
            is_in_the_way = is_blocked or (max(waited, default=0) > YIELD_AFTER and idle_for > YIELD_AFTER)
            is_spent = all(self._is_spent(agent) for agent in agents) or agents[0].pool not in to_come
            # While the run lasts, some job should be there to take over from a coordinator that dies.
            is_last = not any(other != job and "id" in self._ledger.jobs[other] for other in jobs)
            if idle_for > self._site.idle or is_in_the_way or (is_spent and not (is_last and unmet and may_order)):
                del self._unwanted_since[job], jobs[job]
                for agent in agents:
                    self._engine.agent_gone(agent, "cancelled", "it had no more work", now)
        return order if may_order else None

    def _is_spent(self, agent: Agent) -> bool:
        barred = self._ledger.tally.barred.get(agent.node)
        if agent.once:
            return agent.used or agent.up_at is not None or barred is not None
        return agent.leaving is not None or (barred is not None and barred.state == SET_ASIDE)

    def _unmet(self, jobs: dict[str, list[Agent]], claimed: set[str], now: float) -> Iterator[Need]:
        """Ready tasks beyond those that the jobs on their way will take."""
        coming: dict[str, dict[str, Capacity]] = {}
        for job, agents in jobs.items():
            is_whole = len(agents) == len(self._ledger.jobs[job]["agents"]) or not agents[0].once
            if is_whole and not all(agent.up_at and agent.in_step for agent in agents):
                coming.setdefault(agents[0].pool, {})[job] = agents[0].capacity
        for lane in self._placement.lanes():
            if self._placement.is_stranded(lane) or self._is_nearly_done(lane, now):
                continue
            retries = [task for task in lane.retries if not self._ledger.troubles[task].fenced_by]
            count = min(lane.room, len(lane.fresh) + len(retries))
            for job, capacity in coming.get(lane.pool, {}).items():
                gangs = len(jobs[job]) // lane.size.nodes
                slots = min(capacity.slots(lane.size), 1) if jobs[job][0].once else capacity.slots(lane.size)
                if count > 0 and slots and gangs:
                    coming[lane.pool][job] = capacity.less(lane.size, min(slots, -(-count // gangs)))
                    count -= slots * gangs
                    claimed.add(job)
            if count > 0:
                yield Need(lane, count, self._placement.shunned(retries[0], lane, now) if retries else frozenset())

    def _is_nearly_done(self, lane: Lane, now: float) -> bool:
        stage = lane.stage
        if lane.retries:  # one that only waits out its back-off has a node already
            ready = any(self._placement.may_retry(task, now) for task in lane.retries)
            if ready or lane.fresh:
                return False
        elif not stage.successes:
            return False
        agents = [agent for agent in self._ledger.agents.values() if agent.up_at and not agent.once]
        slots = sum(agent.capacity.slots(lane.size) for agent in agents if self._placement.suits(agent, lane, now))
        return slots > 0 and (len(lane) / slots + 1) * stage.mean_wall < NOT_WORTH_A_NODE

    def _order_for(self, need: Need) -> Order | None:
        lane, jobs = need.lane, self._ledger.jobs
        spec, agents = lane.stage.spec, self._ledger.agents.values()
        request = self._cluster.request(spec, lane.size, need.tasks, self._work_to_come().get(lane.pool, ()))
        share = self._cluster.share_of_node(spec, lane.size) if request.once else 1
        if self._site.nodes:
            room = self._site.nodes - sum(jobs[agent.job]["share"] for agent in agents)
        elif request.once:
            room = MOST_JOBS
        else:
            most = min(DEFAULT_POOL_NODES, len(self._cluster.eligible(spec, lane.size)) or 1)
            room = max(most, request.nodes) - sum(agent.pool == lane.pool for agent in agents)
        room = min(int(room / share + 1e-6), MOST_JOBS - len(agents))
        if room < lane.size.nodes:
            return None
        nodes = min(request.nodes, room)
        request = request._replace(nodes=nodes, jobs=min(request.jobs, room // nodes), exclude=tuple(need.shunned))
        return Order(request, lane, share)

    def _work_to_come(self) -> dict[str, list[tuple[Resources, int]]]:
        """By pool: the sizes of tasks that have yet to start, and how many there are."""
        pools: dict[str, list[tuple[Resources, int]]] = {}
        for lane in self._placement.lanes():
            pools.setdefault(lane.pool, []).append((lane.size, lane.room))
        for stage in self._ledger.stages.values():
            size = stage.learned.get(stage.spec.resources, stage.spec.resources)
            is_open_ended = not stage.listed or (self._ledger.plan.held_open and not self._ledger.is_closed)
            count = 1 << 20 if is_open_ended else stage.counts[WAITING]
            if count and stage.wanted and not (stage.cut_off or stage.halted or stage.error):
                count = min(count, stage.spec.max_parallel or count)
                pools.setdefault(self._cluster.pool(stage.spec, size), []).append((size, count))
        return pools
