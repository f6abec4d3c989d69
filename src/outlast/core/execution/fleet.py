"""Agents, from being ordered to being known dead: what they say, and what their silence means."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from ...base.errors import assert_never
from ...base.text import duration, printable, some_of
from ...protocol import facts, messages
from ...protocol.causes import Cause, Reason, StopKind
from ...protocol.messages import Departure, FromAgent
from ...protocol.steering import AgentResized
from ..decisions import OpenChannel, Recorder, SendMessage
from ..faults.health_checks import HealthChecks
from ..faults.node_health import NodeHealth
from ..scheduling.placement import Placement
from ..scheduling.topology import Topology
from ..state.records import AgentState
from .attempts import Attempts

SILENCE_CHECK_EVERY = 0.5
QUIET_BEATS = 2
MOST_HUNG_NODES = 3  # that are named
EXCUSED_BEATS = 4  # a suspended agent counts as silent for this many, so that its job is still polled often


class Fleet:
    """The only part of the core that records an agent's coming and going. The engine passes both to the provisioner."""

    def __init__(
        self,
        out: Recorder,
        topology: Topology,
        attempts: Attempts,
        placement: Placement,
        health_checks: HealthChecks,
        health: NodeHealth,
    ) -> None:
        self._out, self._state, self._topology = out, out.state, topology
        self._attempts, self._placement, self._health = attempts, placement, health
        self.health_checks = health_checks
        self._orders = 0
        self._early_faults: dict[AgentState, list[messages.GpuFault]] = {}  # found before the hello
        self._next_silence_check = 0.0
        self.arrivals: deque[AgentState] = deque()
        self.departures: deque[tuple[AgentState, Departure]] = deque()

    def take_charge(self) -> None:
        for agent in [*self._state.agents.values(), *self._state.unconfirmed.values()]:
            self._out.issue(OpenChannel(agent))
            if agent.up_at is not None:
                agent.heard_at = self._out.now.steady
            if agent.gone:
                self._out.issue(SendMessage(agent, messages.Quit()))
            elif agent.hello:
                has = agent.hello.capacity
                self._topology.learn(agent.node, has._replace(cpus=agent.cpus or has.cpus))

    def new_token(self) -> str:
        """A name that no job of this run has had."""
        self._orders += 1
        return f"{self._state.lease}x{self._orders}"

    def order(self, order: facts.JobOrdered) -> None:
        self._out.record(order)
        for name in order.agents:
            self._out.issue(OpenChannel(self._state.agents[name]))

    def lose(self, agent: AgentState, departure: Departure, is_dead: bool = True) -> None:
        """It gets no more work, and its attempts fail for this reason. It is not `is_dead` if it is only silent."""
        if agent.gone:
            return
        self._out.record(facts.AgentGone(agent.id, departure, self._out.now.wall, is_dead))
        self._out.issue(SendMessage(agent, messages.Quit()))
        self._attempts.lost_with(agent, departure)
        self.departures.append((agent, departure))
        if departure.cause is Cause.NOT_STARTED and (node := agent.node or agent.landed_on):
            self.health_checks.false_start(agent, node, departure.why)

    def dismiss(self, agent: AgentState, why: str) -> None:
        """For one that has no tasks."""
        self.lose(agent, Departure(Cause.CANCELLED, why))

    def recall(self) -> None:
        """Ask agents to give back their unstarted tasks, since the order or the spec of tasks may have changed."""
        for agent in self._state.agents.values():
            if any(self._state.assigned[task].started is None for task in agent.tasks):
                self._out.issue(SendMessage(agent, messages.Recall()))
        self._placement.wake(self._state.agents.values())

    def confirm_dead(self, agent: AgentState) -> None:
        if agent.id in self._state.unconfirmed:
            self._out.record(facts.AgentDead(agent.id))

    def confirm_dead_on(self, node: str) -> None:
        """The user says that nothing of ours still runs there."""
        for agent in list(self._state.unconfirmed.values()):
            if agent.node == node:
                self.confirm_dead(agent)

    def silence(self, agent: AgentState) -> float | None:
        """None until it has started."""
        return None if agent.heard_at is None else self._out.now.steady - agent.heard_at

    def give_up_on_the_silent(self, checked_at: float, is_suspended: Callable[[AgentState], bool]) -> None:
        if checked_at < self._next_silence_check:
            return
        self._next_silence_check = checked_at + SILENCE_CHECK_EVERY
        site = self._state.plan.site
        for agent in list(self._state.agents.values()):
            if agent.heard_at is None or checked_at - agent.heard_at <= site.lost_after:
                continue
            if is_suspended(agent):
                self.excuse(agent)
            else:
                why = f"{agent.node or 'its node'} was silent for {duration(site.lost_after)}"
                self.lose(agent, agent.leaving or Departure(Cause.NODE_LOST, why), is_dead=False)

    def is_quiet(self, agent: AgentState) -> bool:
        return (self.silence(agent) or 0) > QUIET_BEATS * self._state.plan.site.beat

    def excuse(self, agent: AgentState) -> None:
        """Its silence so far is not its own."""
        if agent.heard_at is not None:
            agent.heard_at = max(agent.heard_at, self._out.now.steady - EXCUSED_BEATS * self._state.plan.site.beat)

    def awaited_proofs(self) -> list[str]:
        """For `status`: what `no_overlap` waits for."""
        state = self._state
        if not state.unconfirmed:
            return []
        nodes = sorted(
            {state.departed[name].node for retry_state in state.retry_states.values() for name in retry_state.fenced_by}
        )
        if not nodes:
            return []
        remedy = f"if you know that it is, `outlast nodes --forgive {nodes[0]}`"
        return [f"proof that the attempt on {some_of(nodes)} is dead, because of `no_overlap`; {remedy}"]

    def hung_filesystems(self) -> list[str]:
        """For `status`: the paths that attempts wait for."""
        lines = []
        for agent in self._state.agents.values():
            if hung := [each for each in agent.hung_paths if each.task in agent.tasks]:
                tasks = some_of([self._state.ids[each.task] for each in hung])
                lines.append(f"the filesystem of {printable(hung[0].path)} to answer on {agent.node}, for {tasks}")
        return lines[:MOST_HUNG_NODES]

    def hear(self, agent: AgentState, mail: list[FromAgent], offset: int) -> None:
        agent.heard_at = self._out.now.steady
        beats = [message for message in mail if isinstance(message, messages.Heartbeat)]
        if beats and agent.up_at is None:
            agent.landed_on = beats[0].node
        for beat in beats:
            self._take_metrics(agent, beat)
            agent.gpu_use, agent.hung_paths = beat.gpus, beat.hung
        news = [message for message in mail if not isinstance(message, messages.Heartbeat)]
        progress: list[messages.Progress] = []  # taken together, so that a batch of successes is one fact
        for message in news:
            if isinstance(message, messages.Progress):
                progress.append(message)
            else:
                self._take_progress(agent, progress)
                progress = []
                self._take(agent, message)
        self._take_progress(agent, progress)
        if news:
            self._out.record(facts.MailRead(agent.id, offset))

    def _take_metrics(self, agent: AgentState, beat: messages.Heartbeat) -> None:
        state = self._state
        for task, attempt, rows in beat.rows:
            if task in agent.tasks and state.attempts[task] == attempt:
                state.assigned[task].rows = rows
        for live in beat.metrics:
            if live.task in agent.tasks and state.attempts[live.task] == live.attempt:
                assignment = state.assigned[live.task]
                earlier, curves = assignment.live.findings.curves if assignment.live else {}, live.findings.curves
                for key in earlier.keys() & curves.keys():  # an agent leaves out what has not changed
                    curves[key] = {
                        **earlier[key],
                        **curves[key],
                        "points": curves[key]["points"] or earlier[key]["points"],
                    }
                assignment.live, live.at = live, self._out.now.wall

    def _take_progress(self, agent: AgentState, progress: list[messages.Progress]) -> None:
        successes = [success for message in progress for success in message.succeeded]
        finished = {success.task for success in successes}
        starts = [start for message in progress for start in message.started if start.task not in finished]
        self._attempts.started(agent, starts, [each for message in progress for each in message.devices])
        made_from = [each for message in progress for each in message.made_from if each.task not in finished]
        self._attempts.recorded(agent, [each for message in progress for each in message.manifests], made_from)
        self._attempts.succeeded(agent, successes)

    def _take(self, agent: AgentState, message: FromAgent) -> None:  # noqa: C901, PLR0912 (a table, one case to a message)
        """Of an agent that has been given up, only results and its last word count."""
        if isinstance(message, messages.AttemptEnded):
            self._attempts.ended(agent, message.task, message.attempt, message.outcome)
            if agent.reserved_for == message.task and message.task not in self._state.assigned:
                self.lose(
                    agent, Departure(Cause.CANCELLED, "the attempt that its job was for has ended", Reason.REQUEUED)
                )
        elif isinstance(message, messages.Bye):
            self.lose(agent, message.departure)
            self.confirm_dead(agent)
        elif agent.gone or isinstance(message, messages.Heartbeat | messages.Progress):
            return
        elif isinstance(message, messages.Hello):
            self._greeted(agent, message)
        elif isinstance(message, messages.InStep):
            self._in_step(agent, message)
        elif isinstance(message, messages.CancelArray):
            self._attempts.cancel_array(message)
        elif isinstance(message, messages.WantsMore):
            agent.wants_more_beside.add(message.task)
            self._placement.wake([agent])
        elif isinstance(message, messages.GaveBack):
            self._attempts.returned(agent, message.tasks)
        elif isinstance(message, messages.Leaving):
            self._leaving(agent, message.departure)
        elif isinstance(message, messages.Unhealthy):
            self._unhealthy(agent, message)
        elif isinstance(message, messages.Healthy):
            self.health_checks.passed(agent)
            self._placement.wake([agent])
        elif isinstance(message, messages.GpuFault):
            self._gpu_fault(agent, message)
        elif isinstance(message, messages.WrittenOff):
            self._written_off(agent, message)
        elif isinstance(message, messages.Resized):
            self._resized(agent, message.cpus)
        elif isinstance(message, messages.HealthWarning):
            self._out.note(message.text, message.check)
        elif isinstance(message, messages.InjectionReport):
            self._out.record(facts.FaultInjected(agent.id, message, self._out.now.wall))
        else:
            assert_never(message)

    def _greeted(self, agent: AgentState, hello: messages.Hello) -> None:
        if hello.protocol != messages.VERSION:
            detail = f"it speaks protocol {messages.VERSION}, and this agent speaks {hello.protocol}"
            self.lose(agent, Departure(Cause.NOT_STARTED, messages.mismatch(hello.node, detail)))
            return
        now = self._out.now.wall
        ends_at = min(now, hello.clock) + hello.walltime if hello.walltime else None
        self._out.record(facts.AgentUp(agent.id, hello, now, ends_at))
        self._topology.learn(agent.node, hello.capacity)
        self.health_checks.greeted(agent)
        if agent.node in self._state.node_history.sick_gpus:
            self._health.tell_of_gpus(agent)
        self._placement.wake([agent])
        self.arrivals.append(agent)
        for fault in self._early_faults.pop(agent, ()):
            self._gpu_fault(agent, fault)

    def _in_step(self, agent: AgentState, message: messages.InStep) -> None:
        """Take back what never reached it, and repeat any stop that it may have missed."""
        if message.lease != self._state.lease:
            return
        agent.in_step = True
        self._health.tell_of_gpus(agent)
        self._attempts.returned(agent, sorted(agent.tasks.difference(message.holds)))
        for task in message.holds:
            assignment = self._attempts.held(agent, task)
            if how := assignment.stop if assignment else StopKind.VOID:
                self._out.issue(SendMessage(agent, messages.StopTask(task, how)))
        self._placement.wake([agent])

    def _leaving(self, agent: AgentState, departure: Departure) -> None:
        agent.leaving = departure
        if departure.cause is Cause.PREEMPTED:
            self._attempts.warn_peers(agent)

    def _unhealthy(self, agent: AgentState, message: messages.Unhealthy) -> None:
        if message.rechecks and not self._state.plan.is_ad_hoc:
            self.health_checks.failed(agent, message)
            return
        self._health.quarantine(message.node, message.why, check=message.check)
        agent.leaving = Departure(Cause.NODE_FAULT, message.why)
        if agent.up_at is None:
            self.lose(agent, agent.leaving)

    def _gpu_fault(self, agent: AgentState, fault: messages.GpuFault) -> None:
        if agent.hello is None:
            self._early_faults.setdefault(agent, []).append(fault)
        else:
            self._health.quarantine_gpu(agent.node, fault.gpu, fault.why, fault.check)

    def _resized(self, agent: AgentState, cpus: int) -> None:
        if agent.hello:
            self._out.record(AgentResized(agent.id, cpus))
            self._topology.learn(agent.node, agent.hello.capacity._replace(cpus=cpus))
            self._placement.wake([agent])

    def _written_off(self, agent: AgentState, held: messages.WrittenOff) -> None:
        self._out.record(facts.ResourcesWrittenOff(agent.id, held))
        self._placement.wake([agent])
        if held.cpus:
            self._out.note(f"{agent.node} has a process that cannot be killed. Its CPUs and GPUs are left unused.")
