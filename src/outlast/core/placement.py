"""Which ready task goes to which agent."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from ..protocol.resources import Capacity, Resources
from .ledger import Ledger
from .state import RUNNING, SET_ASIDE, Agent, StageState
from .topology import Topology

QUEUE_SECONDS = 2.0  # of measured work kept waiting at an agent, so that short tasks never wait for us
MAX_QUEUED = 4000
PATIENCE = 120.0  # for another node, before a retry settles for the one where it failed
END_MARGIN = 15.0  # an agent winds up this long before its allocation ends
YOUNG = 60.0


@dataclass(eq=False)
class Lane:
    """The ready tasks of one stage and one size."""

    stage: StageState
    size: Resources
    pool: str
    rank: int
    fresh: deque[int] = field(default_factory=deque)
    retries: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.fresh) + len(self.retries)

    @property
    def room(self) -> int:
        """How many more may start, by `max_parallel`."""
        limit = self.stage.spec.max_parallel
        return len(self) if limit is None else max(0, min(len(self), limit - self.stage.counts[RUNNING]))


class Placement:
    def __init__(
        self, ledger: Ledger, topology: Topology, assign: Callable[[list[Agent], list[int], Resources], None]
    ) -> None:
        self._ledger = ledger
        self._topology = topology
        self._assign = assign
        self._lanes: dict[tuple[StageState, Resources], Lane] = {}
        self._awake: dict[Agent, None] = {}  # those that may have room; the rest are not looked at

    def clear(self) -> None:
        self._lanes = {}

    def wake(self, agents: Iterable[Agent]) -> None:
        self._awake.update(dict.fromkeys(agents))

    def enqueue(self, stage: StageState, tasks: Iterable[int], first: bool = False) -> None:
        ledger = self._ledger
        usual = self._lane(stage, stage.learned.get(stage.spec.resources, stage.spec.resources))
        for task in tasks:
            lane = self._lane(stage, ledger.size(task)) if task in ledger.details else usual
            if task in ledger.troubles:
                lane.retries.append(task)
            elif first:
                lane.fresh.appendleft(task)
            else:
                lane.fresh.append(task)

    def remove(self, task: int) -> None:
        for lane in self._lanes.values():
            if task in lane.retries:
                lane.retries.remove(task)

    def lanes(self) -> list[Lane]:
        """Those with work, largest tasks first, so that small ones fill the gaps; then later stages first."""
        lanes = [lane for lane in self._lanes.values() if len(lane) and not lane.stage.halted]
        lanes.sort(key=lambda lane: (lane.size.nodes, lane.size.gpus, lane.size.cpus, lane.size.mem or 0, lane.rank))
        return lanes[::-1]

    def is_stranded(self, lane: Lane) -> bool:
        """Whether too few of the nodes that could run it are left."""
        barred = self._ledger.tally.barred
        if not barred:
            return False
        nodes = self._topology.eligible(lane.stage.spec, lane.size)
        lost = sum(node.state == SET_ASIDE and name in nodes for name, node in barred.items())
        return lost > 0 and len(nodes) - lost < lane.size.nodes

    def suits(self, agent: Agent, lane: Lane, now: float) -> bool:
        """Whether the agent could run the lane's tasks, once it has room."""
        return (
            agent.pool == lane.pool
            and agent.capacity.holds(lane.size)
            and (lane.size.host is None or agent.node in ("", lane.size.host))
            and agent.node not in self._ledger.tally.barred
            and not (agent.once and agent.used)
            and agent.leaving is None
            and self._has_time(agent, lane, now)
        )

    def shunned(self, task: int, lane: Lane, now: float) -> frozenset[str]:
        """The nodes that a retry should keep off, as long as there are others."""
        trouble = self._ledger.troubles.get(task)
        if not trouble or not trouble.avoid:
            return frozenset()
        if trouble.probing:
            return trouble.avoid if self.has_other_nodes(lane, trouble.avoid) else frozenset([trouble.probing])
        if now - trouble.since > PATIENCE:
            return frozenset()
        latest = frozenset(failure.node for failure in trouble.failures[-1:])
        for avoid in (trouble.avoid, latest):
            if trouble.insist:
                if self.has_other_nodes(lane, avoid):
                    return avoid
            elif any(
                agent.up_at is not None and agent.node not in avoid and self.suits(agent, lane, now)
                for agent in self._ledger.agents.values()
            ):
                return avoid
        return frozenset()

    def has_other_nodes(self, lane: Lane, avoid: frozenset[str]) -> bool:
        nodes = self._topology.eligible(lane.stage.spec, lane.size)
        unusable = sum(name in nodes for name in avoid.union(self._ledger.tally.barred))
        return len(nodes) - unusable >= lane.size.nodes

    def may_retry(self, task: int, now: float) -> bool:
        trouble = self._ledger.troubles.get(task)
        return trouble is None or (trouble.not_before <= now and not trouble.fenced_by)

    def place(self, now: float, is_held: Callable[[StageState], bool]) -> None:
        lanes = self.lanes()
        self._awake = {agent: None for agent in self._awake if agent.in_step and agent.gone is None}
        reserved: dict[Agent, Resources] = {}
        for lane in lanes if self._awake else ():
            agents = [agent for agent in self._awake if self.suits(agent, lane, now)]
            self._place_retries(lane, agents, reserved, now)
            if is_held(lane.stage):
                continue
            self._place_fresh(lane, agents, reserved)
            if lane is not lanes[-1] and lane.fresh and lane.room:
                self._reserve(lane, agents, reserved)
            elif lane is not lanes[-1] and lane.room and self.may_retry(lane.retries[0], now):
                shunned = self.shunned(lane.retries[0], lane, now)
                self._reserve(lane, [agent for agent in agents if agent.node not in shunned], reserved)
            self._queue_ahead(
                lane, [agent for agent in agents if agent not in reserved or reserved[agent] is lane.size]
            )
        if lanes:
            self._awake = {agent: None for agent in self._awake if agent.free.cpus > 0}

    def _lane(self, stage: StageState, size: Resources) -> Lane:
        if (stage, size) not in self._lanes:
            depth = len(stage.spec.needs) and list(self._ledger.stages).index(stage.spec.name)
            rank = depth * 1_000_000 - len(self._lanes)
            self._lanes[stage, size] = Lane(stage, size, self._topology.pool(stage.spec, size), rank)
        return self._lanes[stage, size]

    def _has_time(self, agent: Agent, lane: Lane, now: float) -> bool:
        if agent.ends_at is None or agent.up_at is None:
            return True
        if not agent.used and now - agent.up_at < YOUNG:
            return True  # no later allocation would be longer
        needed = lane.size.time or lane.stage.longest_wall
        if checkpoint := lane.stage.spec.checkpoint:
            needed = min(needed or math.inf, 3 * checkpoint["grace"])
        life = agent.ends_at - agent.up_at
        return now + min(needed + END_MARGIN, life * 0.95) <= agent.ends_at

    @staticmethod
    def _free(agent: Agent, reserved: dict[Agent, Resources]) -> Capacity:
        return agent.free.less(reserved[agent]) if agent in reserved else agent.free

    def _slots(self, agent: Agent, size: Resources, reserved: dict[Agent, Resources]) -> int:
        slots = self._free(agent, reserved).slots(size)
        return min(slots, not agent.used) if agent.once else slots

    def _gangs(self, agents: Iterable[Agent], size: Resources) -> Iterator[list[Agent]]:
        """Sets of agents, each on its own node, that could run one task together."""
        groups: dict[str, dict[str, Agent]] = {}
        for agent in agents:
            key = agent.job if self._topology.gangs_share_a_job else ""
            groups.setdefault(key, {}).setdefault(agent.node, agent)
            if len(groups[key]) == size.nodes:
                yield sorted(groups.pop(key).values(), key=lambda member: member.hello.get("rank", 0))

    def _place_retries(self, lane: Lane, agents: list[Agent], reserved: dict[Agent, Resources], now: float) -> None:
        free = [agent for agent in agents if self._slots(agent, lane.size, reserved)]
        for task in list(lane.retries) if free else ():
            if not free or not lane.room:
                return
            if not self.may_retry(task, now):
                continue
            shunned = self.shunned(task, lane, now)
            if gang := next(self._gangs((agent for agent in free if agent.node not in shunned), lane.size), None):
                lane.retries.remove(task)
                self._assign(gang, [task], lane.size)
                free = [agent for agent in free if self._slots(agent, lane.size, reserved)]

    def _place_fresh(self, lane: Lane, agents: list[Agent], reserved: dict[Agent, Resources]) -> None:
        if lane.size.nodes == 1:
            for agent in agents:
                self._hand_out(lane, [agent], self._slots(agent, lane.size, reserved))
            return
        while lane.fresh and lane.room:
            free = (agent for agent in agents if self._slots(agent, lane.size, reserved))
            if not (gang := next(self._gangs(free, lane.size), None)):
                return
            self._hand_out(lane, gang, 1)

    def _hand_out(self, lane: Lane, agents: list[Agent], count: int) -> None:
        if count > 0 and (count := min(count, len(lane.fresh), lane.room)):
            self._assign(agents, [lane.fresh.popleft() for _ in range(count)], lane.size)

    def _reserve(self, lane: Lane, agents: list[Agent], reserved: dict[Agent, Resources]) -> None:
        """Keep smaller tasks from the room that the lane's next task is waiting for."""
        unreserved = [agent for agent in agents if agent not in reserved]
        unreserved.sort(key=lambda agent: (-agent.free.gpus * bool(lane.size.gpus), -agent.free.cpus, agent.id))
        for agent in next(self._gangs(unreserved, lane.size), ()):
            reserved[agent] = lane.size

    def _queue_ahead(self, lane: Lane, agents: list[Agent]) -> None:
        stage = lane.stage
        if not stage.successes or stage.mean_wall > QUEUE_SECONDS / 2 or lane.size.nodes > 1 or stage.spec.max_parallel:
            return
        fair_share = len(lane.fresh) // len(self._ledger.agents) + 1
        for agent in agents:
            slots = agent.capacity.slots(lane.size)
            # Trust is earned by successes, so a node that has gone bad spoils little.
            depth = min(int(slots * QUEUE_SECONDS / max(stage.mean_wall, 1e-3)), agent.success_streak * 4, MAX_QUEUED)
            queued = max(0, len(agent.tasks) - slots)
            if not agent.once and queued <= depth // 2:
                self._hand_out(lane, [agent], min(depth - queued, fair_share))
