"""Which ready task goes to which agent."""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterable

from ...base.compact.spans import to_spans
from ...protocol.facts import TasksAssigned
from ...protocol.resources import Resources, gpu_to_share, parts_in
from ..decisions import Recorder, SendTasks
from ..state.records import AgentState, StageState
from ..state.run import RunState
from ..state.stage_history import Outage
from .ready import ReadyQueue, ReadyQueues
from .topology import NodeSupply, Topology

QUEUE_SECONDS = 2.0  # of measured work kept waiting at an agent, so that short tasks never wait for us
MAX_QUEUED = 4000
QUEUED_PER_SUCCESS = 4  # trust is earned, so a node that has gone bad spoils little
SHORTEST_TASK = 1e-3
PATIENCE = 120.0  # for another node, before a retry settles for the one where it failed
RETURN_PATIENCE = 20.0  # for room on the node that a task is to be tried on again
END_MARGIN = 15.0  # an agent stops its tasks this long before its allocation ends
# A task that no allocation is long enough for still starts on an agent that has nearly all of its time left.
YOUNG = 60.0  # seconds for which an unused agent counts as such
MOST_OF_A_WALLTIME = 0.95
NEARLY = 0.9  # of the time that a job asked for, which still counts as all of it
GRACES_WORTH_STARTING = 3  # for a task with a checkpoint
FIRST_PORT, PORTS = 20000, 10000  # below the range that the kernel hands out


class Placement:
    """Assigns ready tasks to agents that have room. Only agents that were woken since they last had none are tried."""

    def __init__(self, out: Recorder, queues: ReadyQueues, topology: Topology) -> None:
        self._out, self.state = out, out.state
        self._queues = queues
        self._topology = topology
        self.supply = NodeSupply(out.state, topology)
        self._awake: dict[AgentState, None] = {}
        self._reserved: dict[AgentState, ReadyQueue] = {}  # during one round, for the next task of a larger size

    def wake(self, agents: Iterable[AgentState]) -> None:
        self._awake.update(dict.fromkeys(agents))

    def place(self, is_held: Callable[[StageState], bool]) -> None:
        """One round. The stages that are held get only their retries."""
        self._awake = {agent: None for agent in self._awake if agent.in_step and agent.gone is None}
        queues = (queue for queue in self._queues.in_order() if not self.state.awaits_outputs(queue.stage))
        if not self._awake or (following := next(queues, None)) is None:
            return
        self._reserved = {}
        while following is not None and not self._is_all_taken():
            queue, following = following, next(queues, None)
            agents = [agent for agent in self._awake if self.suits(agent, queue)]
            if outage := queue.stage.history.outage:  # so that each probe tries another node
                agents.sort(key=functools.partial(_last_failure, outage))
            self._place_retries(queue, agents)
            if is_held(queue.stage):
                continue
            agents = [agent for agent in agents if agent.reserved_for is None]
            self._place_fresh(queue, agents)
            if following is not None and queue.room:
                self._reserve(queue, agents)
            agents = [agent for agent in agents if self._reserved.get(agent, queue) is queue]
            self._send_beside(queue, agents)
            self._send_ahead(queue, agents)
        self._awake = {agent: None for agent in self._awake if agent.free.cpus > 0 or agent.wants_more_beside}

    def _is_all_taken(self) -> bool:
        """Whether no later queue could get anything, so that a thousand of them cost no more than a few."""
        return all(agent in self._reserved and agent.free.cpus <= 0 for agent in self._awake)

    def is_stranded(self, queue: ReadyQueue) -> bool:
        """Whether too few of the nodes that could run it are left, or the site has refused it for good."""
        if (refusal := queue.refusal) and refusal.is_final and self._out.now.steady < refusal.not_before:
            agents = self.state.agents.values()
            if not any(self.suits(agent, queue) for agent in agents):
                return True
        return self.supply.is_exhausted(queue.spec, queue.size)

    def suits(self, agent: AgentState, queue: ReadyQueue) -> bool:
        """Whether the agent could run the queue's tasks, once it has room."""
        return (
            agent.pool == queue.pool
            and agent.capacity.holds(queue.size)
            and (queue.size.host is None or agent.node in ("", queue.size.host))
            and agent.node not in self.state.node_history.out_of_service
            and not (agent.once and agent.used)
            and agent.leaving is None
            and agent.unhealthy is None
            and not agent.is_draining
            and self._has_time(agent, queue)
            and not (queue.stage.learned and not agent.is_irreplaceable and self.is_outgrown(agent, queue))
        )

    def is_outgrown(self, agent: AgentState, queue: ReadyQueue) -> bool:
        """Whether the tasks have come to need so much memory that a new job of its CPUs and GPUs would run more."""
        size, ordered_for = queue.size, self.state.jobs[agent.job].order.size
        if agent.once or ordered_for is None or not queue.stage.learned or (ordered_for.mem or 0) >= (size.mem or 0):
            return False
        renewed = agent.capacity._replace(mem=self._topology.most_memory(queue.spec, size))
        return agent.capacity.slots(size) < min(renewed.slots(size), queue.room)

    def may_retry(self, task: int) -> bool:
        retry_state = self.state.retry_states[task]
        return retry_state.not_before <= self._out.now.wall and not retry_state.fenced_by

    def needs_a_job(self, task: int) -> bool:
        """For a retry. A batch script may put its next attempt off for days, and no job is to stand idle meanwhile."""
        if self.state.spec(task).body.has_own_job:
            return self.may_retry(task) and self.state.agent_reserved_for(task) is None
        return not self.state.retry_states[task].fenced_by

    def shunned(self, task: int, queue: ReadyQueue) -> frozenset[str]:
        """The nodes that a retry should keep off, as long as there are others."""
        retry_state = self.state.retry_states[task]
        is_on_trial = retry_state.probing in self.state.node_history.out_of_service
        is_patient = self._out.now.wall - retry_state.since <= PATIENCE
        if not retry_state.avoid or not (is_patient or is_on_trial):
            return frozenset()
        if retry_state.probing:
            choices = [retry_state.avoid] if is_patient else []
            choices.append(frozenset([retry_state.probing]))
            return next((avoid for avoid in choices if self._site_has_others(queue, avoid)), frozenset())
        has_others = self._site_has_others if retry_state.needs_other_node else self._we_hold_others
        latest = frozenset(failure.node for failure in retry_state.failures[-1:])
        for avoid in (retry_state.avoid, latest):
            if has_others(queue, avoid):
                return avoid
        return frozenset()

    def _site_has_others(self, queue: ReadyQueue, avoid: frozenset[str]) -> bool:
        return self.supply.has_enough(queue.spec, queue.size, avoid)

    def _we_hold_others(self, queue: ReadyQueue, avoid: frozenset[str]) -> bool:
        held = (agent for agent in self.state.agents.values() if agent.up_at is not None and agent.node not in avoid)
        return bool(self._first_gang((agent for agent in held if self.suits(agent, queue)), queue.size))

    def _has_time(self, agent: AgentState, queue: ReadyQueue) -> bool:
        """Whether enough of its allocation is left for one of these tasks, or as much as any job would have."""
        now, deadline, stage = self._out.now.wall, agent.deadline, queue.stage
        if deadline is None or agent.up_at is None:
            return True
        needed = queue.size.time or (stage.longest_wall if stage.successes else stage.longest_cut)
        is_a_gamble = not (queue.size.time or stage.successes or queue.spec.checkpoint)
        if is_a_gamble and agent.must_not_gamble and not has_the_longest_walltime(self.state, agent):
            return False
        if checkpoint := queue.spec.checkpoint:
            needed = min(queue.size.time or stage.longest_wall or math.inf, GRACES_WORTH_STARTING * checkpoint["grace"])
        if now + needed + END_MARGIN <= deadline:
            return True
        order = self.state.jobs[agent.job].order
        if (order.min_walltime or order.walltime or 0) < needed and not has_the_longest_walltime(self.state, agent):
            return False
        # No later allocation would be any better for it.
        is_young = not agent.used and now - agent.up_at < YOUNG
        return is_young or now + (deadline - agent.up_at) * MOST_OF_A_WALLTIME <= deadline

    def _slots(self, agent: AgentState, size: Resources) -> int:
        free = agent.free.less(self._reserved[agent].size) if agent in self._reserved else agent.free
        if agent.once:
            return 0 if agent.used else min(free.slots(size), 1)
        slots = free.slots(size)
        if slots and size.gpus and agent.has_shared_gpus:
            return min(slots, gpu_slots(self.state, agent, size))
        return slots

    def _first_gang(self, agents: Iterable[AgentState], size: Resources) -> list[AgentState]:
        """Agents, each on its own node, that could run one task together. Empty if there are too few."""
        groups: dict[str, dict[str, AgentState]] = {}
        for agent in agents:
            group = groups.setdefault(agent.job if self._topology.gangs_share_a_job else "", {})
            group.setdefault(agent.node, agent)
            if len(group) == size.nodes:
                return sorted(group.values(), key=lambda member: member.hello.rank if member.hello else 0)
        return []

    def _place_retries(self, queue: ReadyQueue, agents: list[AgentState]) -> None:
        free = [agent for agent in agents if self._slots(agent, queue.size)] if queue.retries else []
        if not free:
            return
        probes = queue.stage.probes
        for task in queue.retries_in_order() if probes is None else sorted(probes & queue.retries.keys()):
            if not free or not queue.room:
                return
            if self.may_retry(task) and (gang := self._first_gang(self._candidates(task, queue, free), queue.size)):
                self._queues.remove(task)
                self._assign(gang, [task], queue.size)
                free = [agent for agent in free if self._slots(agent, queue.size)]

    def _candidates(self, task: int, queue: ReadyQueue, free: list[AgentState]) -> list[AgentState]:
        if own := self.state.agent_reserved_for(task):
            return [own] if own in free else []
        retry_state, free = self.state.retry_states[task], [agent for agent in free if agent.reserved_for is None]
        may_return = retry_state.returns_to and queue.size.nodes == 1
        if may_return and self._out.now.wall - retry_state.since < RETURN_PATIENCE:
            there = (agent for agent in self.state.agents.values() if agent.node == retry_state.returns_to)
            if any(agent.up_at is not None and self.suits(agent, queue) for agent in there):
                return [agent for agent in free if agent.node == retry_state.returns_to]
        shunned = self.shunned(task, queue)
        return [agent for agent in free if agent.node not in shunned]

    def _place_fresh(self, queue: ReadyQueue, agents: list[AgentState]) -> None:
        if queue.size.nodes == 1:
            for agent in agents:
                self._hand_out(queue, [agent], self._slots(agent, queue.size))
            return
        while queue.fresh_allowed and queue.room:
            gang = self._first_gang((agent for agent in agents if self._slots(agent, queue.size)), queue.size)
            if not gang:
                return
            self._hand_out(queue, gang, 1)

    def _reserve(self, queue: ReadyQueue, agents: list[AgentState]) -> None:
        """Keep smaller tasks from the room that the queue's next task is waiting for."""
        shunned: frozenset[str] = frozenset()
        if not queue.fresh_count:
            task = next(iter(queue.retries))
            if not self.may_retry(task):
                return
            shunned = self.shunned(task, queue)
        candidates = [agent for agent in agents if agent not in self._reserved and agent.node not in shunned]
        candidates.sort(key=lambda agent: (-agent.free.gpus if queue.size.gpus else 0, -agent.free.cpus, agent.id))
        for agent in self._first_gang(candidates, queue.size):
            self._reserved[agent] = queue

    def _send_beside(self, queue: ReadyQueue, agents: list[AgentState]) -> None:
        """Give a worker its next shard before it has finished the last, so that its window of calls stays full."""
        for agent in (agent for agent in agents if agent.wants_more_beside and not agent.once):
            agent.wants_more_beside &= agent.tasks
            for running in sorted(agent.wants_more_beside):
                if queue.room and queue.stage.probes is None and self._send_one_like(running, queue, agent):
                    agent.wants_more_beside.remove(running)

    def _send_one_like(self, running: int, queue: ReadyQueue, agent: AgentState) -> bool:
        state = self.state

        def is_alike(task: int) -> bool:
            is_of_its_stage = state.stage_of[task] is state.stage_of[running]
            return is_of_its_stage and state.details_of(task).get("set") == state.details_of(running).get("set")

        due = (task for task in queue.retries if self.may_retry(task) and self._candidates(task, queue, [agent]))
        if (retry := next(filter(is_alike, due), None)) is not None:
            self._queues.remove(retry)
            self._assign([agent], [retry], queue.size)
        elif (fresh := queue.next_fresh) is not None and is_alike(fresh):
            self._hand_out(queue, [agent], 1)
        else:
            return False
        return True

    def _send_ahead(self, queue: ReadyQueue, agents: list[AgentState]) -> None:
        """Queue short tasks at agents beyond their room, so that a slot never waits for the coordinator."""
        stage, size = queue.stage, queue.size
        if not stage.successes or stage.mean_wall > QUEUE_SECONDS or size.nodes > 1 or stage.spec.max_parallel:
            return
        if stage.spec.search:  # a trial that is sampled later knows more
            return
        fair_share = queue.fresh_count // len(self.state.agents) + 1
        for agent in agents:
            slots = agent.capacity.slots(size)
            worth = int(slots * QUEUE_SECONDS / max(stage.mean_wall, SHORTEST_TASK))
            depth = min(worth, agent.success_streak * QUEUED_PER_SUCCESS, MAX_QUEUED)
            queued = max(0, len(agent.tasks) - slots)
            if not agent.once and queued <= depth // 2:
                count = min(depth - queued, fair_share)
                retries = self._send_retries_ahead(queue, agent, count)
                self._hand_out(queue, [agent], count - retries)

    def _send_retries_ahead(self, queue: ReadyQueue, agent: AgentState, most: int) -> int:
        """Returns how many. Else they would wait for the stage's end, since an agent with a queue has no free slot."""
        if not (queue.retries and queue.fresh_count) or queue.stage.probes is not None:
            return 0
        due = (task for task in queue.retries if self.may_retry(task) and self._candidates(task, queue, [agent]))
        tasks = list(itertools.islice(due, max(0, most)))
        for task in tasks:
            self._queues.remove(task)
            self._assign([agent], [task], queue.size)
        return len(tasks)

    def _hand_out(self, queue: ReadyQueue, agents: list[AgentState], most: int) -> None:
        if most > 0 and (count := min(most, queue.fresh_allowed, queue.room)):
            self._assign(agents, self._queues.take_fresh(queue, count), queue.size)

    def _assign(self, agents: list[AgentState], tasks: list[int], size: Resources) -> None:
        state, names = self.state, [agent.id for agent in agents]
        port = self._free_port(tasks[0]) if len(agents) > 1 else None
        if state.own_revisions:
            batches = [list(batch) for _, batch in itertools.groupby(tasks, state.revision)]
        else:
            batches = [tasks]
        for batch in batches:
            self._out.record(TasksAssigned(names, to_spans(batch), size, port, state.revision(batch[0])))
        if state.stage_of[tasks[0]].spec.search:  # the others are sent once they have been sampled
            tasks = [task for task in tasks if not state.assigned[task].awaits_values]
        self._out.issue(SendTasks(agents, tasks))

    def _free_port(self, task: int) -> int:
        taken = {assignment.port for assignment in self.state.assigned.values()}
        offset = zlib.crc32(f"{self.state.plan.session}/{task}/{self.state.attempts[task]}".encode())
        ports = (FIRST_PORT + (offset + step) % PORTS for step in range(PORTS))
        return next(port for port in ports if port not in taken)


def _last_failure(outage: Outage, agent: AgentState) -> int:
    return outage.failed_on.get(agent.node, 0)


def gpu_slots(state: RunState, agent: AgentState, size: Resources) -> int:
    """Attempts that have started are where the agent has said. The others are put where it will put them."""
    loads: dict[str, float] = {}
    unplaced, whole = [], 0
    for assignment in (state.assigned[task] for task in sorted(agent.tasks)):
        if not assignment.size.shares_a_gpu:
            whole += int(assignment.size.gpus)
        elif gpus := (assignment.gpus or {}).get(agent.id):
            loads[gpus[0]] = loads.get(gpus[0], 0) + assignment.size.gpus
        else:
            unplaced.append(assignment.size.gpus)
    for part in unplaced:
        gpu = gpu_to_share(loads, part) or f"another {len(loads)}"
        loads[gpu] = loads.get(gpu, 0) + part
    empty = int(agent.capacity.gpus) - whole - len(loads)
    if empty < 0:
        return 0
    if not size.shares_a_gpu:
        return empty // int(size.gpus)
    return empty * parts_in(1, size.gpus) + sum(parts_in(1 - load, size.gpus) for load in loads.values())


def has_the_longest_walltime(state: RunState, agent: AgentState) -> bool:
    """Whether no later job would last longer than its own."""
    order = state.jobs[agent.job].order
    if not (order.walltime and order.max_walltime and agent.deadline and agent.up_at):
        return True
    walltime, least = agent.deadline - agent.up_at, order.min_walltime or order.walltime
    was_cut_by_the_site = walltime < NEARLY * least
    return was_cut_by_the_site or max(walltime / NEARLY, least) >= order.max_walltime
